"""Re-fitting the final layer alone to its optimum ("Icing on the Cake", arXiv:1807.06540), if that helps."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..graph.modes import unwrapped
from ..model.addition import Calibration
from ..model.containment import uncontained
from ..model.extended import ExtendedModel
from ..reporting.result import Result, Status, Table
from ..reporting.terminal import progress
from ..solvers.rows import Rows, solving
from ..solvers.softmax import fit_logistic, fit_softmax
from .calling import find_call
from .final_layers import Block, Features, FinalLayers, Weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z = 1.645  # one-sided, at 5%
ON_DEVICE = 2**30  # bytes of features that are worth moving to the layer's device


class Refit(NamedTuple):
    """One re-fit. ``before`` and ``after`` are held-out accuracies; chance explains a gain of up to ``noise``."""

    before: float = math.nan
    after: float = math.nan
    gain: float = 0.0
    noise: float = 0.0
    accepted: bool = False
    epoch: int | None = None
    step: int | None = None

    @property
    def finding(self) -> str:
        return "still gaining" if self.gain > self.noise else "converged"


@dataclass(repr=False)
class RefitResult(Result):
    """The re-fits of some layers, in order. With no layers, the head was at its optimum by construction."""

    layers: list[str]
    history: list[Refit]

    title = "Final-layer re-fit"
    key = "ick"

    @property
    def gain(self) -> float:
        """Held-out accuracy after the latest re-fit minus before."""
        return self.history[-1].gain

    @property
    def accepted(self) -> bool:
        """Whether the model now has the latest re-fit."""
        return self.history[-1].accepted

    @property
    def converged(self) -> bool:
        return self.history[-1].finding == "converged"

    def scalars(self) -> dict[str, float]:
        return {"ick/gain": self.gain, "ick/accepted": float(self.accepted)}

    def status(self) -> Status:
        return "ok" if self.converged else "warn"

    def verdict(self) -> str:
        last = self.history[-1]
        layers = re.sub(r"'additions\.\d+\.extension[\w.]*'", "the added rows", listing(self.layers))
        if not self.layers:
            return "The head has converged: it was solved to its optimum, so there is nothing to re-fit."
        within = ", which is within noise" if 0 < last.gain <= last.noise else ""
        fate = "It was kept; these rows chose it." if last.accepted else "It was not kept."
        return (
            f"The final layer {'has converged' if self.converged else 'is still gaining'}: a re-fit of "
            f"{layers} takes held-out accuracy from {last.before:.1%} to {last.after:.1%}{within}. {fate}"
        )

    def table(self) -> Table:
        rows = [[r.epoch, r.step, r.before, r.after, r.gain, r.noise, r.accepted, r.finding] for r in self.history]
        columns = ["epoch", "step", "before", "after", "gain", "noise", "kept", "finding"]
        return Table(columns, rows[::-1], percent=columns[2:6])

    def draw(self, figure: "Figure") -> None:
        if self.layers:
            axes, steps = figure.subplots(), [refit.step or 0 for refit in self.history]
            axes.plot(steps, [100 * refit.before for refit in self.history], "o-", label="as trained")
            axes.plot(steps, [100 * refit.after for refit in self.history], "s--", label="re-fitted")
            axes.set(xlabel="step", ylabel="held-out accuracy (%)")
            axes.legend(frameon=False)


def refit_classifier(
    model: nn.Module,
    train: Iterable[Any],
    val: Iterable[Any],
    *,
    layer: str | None = None,
    apply: bool = True,
    l2: float | None = None,
    io: ModelIO | None = None,
) -> RefitResult:
    """Solves the final layer on ``train``, and puts it into the model if it is more accurate on ``val``.

    Frozen layers, and the old rows of an extended model, are never changed.

    Args:
        layer: The head to re-fit, if the model has several.
        apply: False only measures.
        l2: The penalty on the weights. By default it is cross-validated on ``train``.
    """
    model = unwrapped(model)
    inner = vars(model).get("model")  # AddClasses and AddOutput keep theirs unregistered
    model = model if inner is None else inner
    if apply and any(isinstance(part, Calibration) and part.budget for part in model.modules()):
        raise ExtendError(
            "A re-fit would undo this model's cannibalisation budget. Use apply=False, or ICKRefit during fit, "
            "which calibrates the budget again."
        )
    if any(map(_learns_a_lead, model.modules())):
        raise ExtendError(
            "The latest classes were solved against one old class alone, so their rows give a lead over it, not a "
            "logit, and cannot be re-fitted. To improve them, fit AddClasses again with more data."
        )
    with isolate_rng(), uncontained(model):
        batches = iter(progress(train, "Re-fitting the final layer"))
        if (first := next(batches, None)) is None:
            raise ExtendError("There are no training batches to re-fit on. Check the loader.")
        call = find_call(model, io or ModelIO(), first, [layer] if layer else [])
        final = FinalLayers(call, first, layer, _learning(model))
        final.follow_validation(first)
        found = refit(final, chain([first], batches), val, apply, l2)
    return RefitResult([block.name for block in final.blocks], [found])


def refit(
    final: FinalLayers,
    train: Iterable[Any],
    val: Iterable[Any],
    apply: bool,
    l2: float | None,
    distributed: bool = False,
) -> Refit:
    """With ``distributed``, each rank passes its share of the batches, and all come to the same weights."""
    seen, held = final.read(train), final.read(val)
    with solving(seen.rest, l2):
        total = Rows(seen.rest, distributed).sum
        # Rows that each sum to one are classes, perhaps smoothed or mixed; any others are labels of their own.
        if seen.target.ndim == 2 and final.classes > 1 and not total((~((seen.target.sum(1) - 1).abs() < 0.01)).sum()):
            seen.target, held.target = (x if x.ndim == 1 else x.argmax(1) for x in (seen.target, held.target))
        elif held.target.ndim == 2 and seen.target.ndim == 1:
            held.target = held.target.argmax(1)
        fit = _fit_classes if seen.target.ndim == 1 else _fit_labels
        weights = fit(final, seen, l2, distributed)
        before, after = (_right(final, held, w) for w in ([block.weights() for block in final.blocks], weights))
        counts = [before.sum(), after.sum(), (before != after).sum(), (~held.target.isnan()).sum()]
        was, now, differ, count = total(torch.stack(counts)).tolist()
    if not count:
        raise ExtendError("The held-out data have no labelled example, so a re-fit cannot be judged. Check the loader.")
    if accepted := apply and now > was:
        for block, chosen in zip(final.blocks, weights, strict=True):
            block.set(*chosen)
    return Refit(was / count, now / count, (now - was) / count, Z * math.sqrt(differ) / count, accepted)


def _fit_classes(final: FinalLayers, seen: Features, l2: float | None, distributed: bool) -> list[Weights]:
    """All free columns are solved together on the widest block's features, then each other block on its own.

    That is the joint optimum when the blocks read the same features, up to a shift and a scale.
    """
    present = Rows(seen.rest, distributed).sum(seen.target.bincount(minlength=final.classes)) > 0
    groups = {f"that {block.name!r} scores": present[block.columns] for block in final.blocks}
    for which, found in (groups | {"that are frozen": present[final.rest]}).items():
        if len(found) and not found.any():
            raise ExtendError(
                f"The training data have no example of the classes {which}, so a re-fit would learn never to predict "
                "them. Add labelled examples of them, or do not re-fit."
            )
    weights = [block.weights() for block in final.blocks]

    def solve(index: int, blocks: Sequence[Block], l2: float | None) -> float:
        block, free = blocks[0], torch.cat([torch.arange(final.classes)[block.columns] for block in blocks])
        labels, fixed, anchor = torch.full((final.classes,), -1), None, None
        labels[free] = torch.arange(len(free))
        if len(free) < final.classes:
            fixed = torch.cat([x[:, labels < 0].logsumexp(1, keepdim=True) for x in final.scores(seen, weights)])
        if not present[block.columns].all():  # an absent class keeps its row, and the others stay near theirs
            anchor = nn.utils.skip_init(nn.Linear, seen.inputs[index].shape[1], len(free)).requires_grad_(False)
            for parameter, value in zip(anchor.parameters(), weights[index], strict=True):
                parameter.zero_()[: len(value)] = value
        first, options = int(fixed is not None), _options(block, distributed)
        x, y = _near(seen.inputs[index], block), labels[seen.target] + first
        linear: Any = fit_softmax(x, y, l2, fixed_logits=fixed, classes=first + len(free), anchor=anchor, **options)
        weights[index] = block.rounded(linear.weight[: len(block.offset)], linear.bias[: len(block.offset)])
        return linear.l2

    l2 = solve(0, final.blocks, l2)
    for index, block in enumerate(final.blocks[1:], 1):
        own, first = (float(Rows(seen.inputs[i], distributed).moments()[1].mean()) for i in (index, 0))
        solve(index, [block], l2 * own / first if own and first else l2)
    return weights


def _fit_labels(final: FinalLayers, seen: Features, l2: float | None, distributed: bool) -> list[Weights]:
    return [
        block.rounded(
            *fit_logistic(
                _near(x, block), seen.target[:, block.columns], l2, **_options(block, distributed)
            ).parameters()
        )
        for block, x in zip(final.blocks, seen.inputs, strict=True)
    ]


def _options(block: Block, distributed: bool) -> dict[str, Any]:
    return {"distributed": distributed, "bias": block.layer.bias is not None}


def _near(features: Tensor, block: Block) -> Tensor:
    return features.to(block.layer.weight.device) if features.nbytes <= ON_DEVICE else features


def _right(final: FinalLayers, held: Features, weights: list[Weights]) -> Tensor:
    """Whether each held-out class, or each label, is predicted."""
    predicted = [x.argmax(1) if held.target.ndim == 1 else (x > 0).float() for x in final.scores(held, weights)]
    return torch.cat(predicted) == held.target


def _learns_a_lead(module: nn.Module) -> bool:
    if not isinstance(module, ExtendedModel) or not module.additions:
        return False
    containment = module.additions[-1].containment
    return containment is not None and containment.relative


def _learning(model: nn.Module) -> list[nn.Parameter]:
    """An extended model's base keeps its ``requires_grad`` flags although it is frozen."""
    frozen: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, ExtendedModel) and module.additions:
            frozen.update(module.additions[:-1].parameters())
            frozen.update(module.base.parameters() if module.additions[-1].layout.trainable == "extension" else ())
    return [p for p in model.parameters() if p.requires_grad and p not in frozen]
