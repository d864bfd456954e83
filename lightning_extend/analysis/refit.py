"""Re-fitting the final layer alone to its optimum ("Icing on the Cake", arXiv:1807.06540), if that helps."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import ModelIO, peek
from ..errors import ExtendError, listing
from ..graph.state import restoring
from ..metrics.scores import without_padding
from ..model.addition import Calibration
from ..model.containment import uncontained
from ..model.extended import ExtendedModel
from ..reporting.result import Result, Status, Table
from ..reporting.terminal import progress
from ..solvers.rows import Rows, solving
from ..solvers.softmax import fit_logistic, fit_softmax
from ..tasks import task_of_scores
from .final_layers import Block, Features, FinalLayers, Weights
from .route import OwnLoss, find_route, plain_model, tensors_of
from .route.loss import CALLED, RETURNED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z = 1.645  # one-sided, at 5%
ON_DEVICE = 2**30  # bytes of features that are worth moving to the layer's device
LOSS_ROUNDING = 1e-6  # A loss that rises by less than this share of itself has not worsened.

# A module's losses, by name, on a batch of the held-out loader with that index.
Loss = Callable[[Any, int], dict[str, float]]


class Refit(NamedTuple):
    """One re-fit. ``before`` and ``after`` are held-out accuracies; chance explains a gain of up to ``noise``.

    The module's own held-out losses are measured only for a re-fit that its accuracy would have had kept. The one
    given here is one that got worse, if any did.
    """

    before: float = math.nan
    after: float = math.nan
    gain: float = 0.0
    noise: float = 0.0
    accepted: bool = False
    epoch: int | None = None
    step: int | None = None
    loss_before: float | None = None
    loss_after: float | None = None
    loss_name: str | None = None

    @property
    def worsens_loss(self) -> bool:
        if self.loss_before is None or self.loss_after is None:
            return False
        return math.isnan(self.loss_after) or self.loss_after - self.loss_before > LOSS_ROUNDING * abs(self.loss_before)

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
        if last.worsens_loss:
            change = f"from {last.loss_before:.4g} to {last.loss_after:.4g}"
            name = "" if last.loss_name in (None, RETURNED) else f" ({last.loss_name})"
            fate = f"It was not kept, because it takes the module's own held-out loss{name} {change}."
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

    A model that has losses of its own, as a LightningModule's steps do, keeps no re-fit that worsens any of them.

    Frozen layers, and the old rows of an extended model, are never changed.

    Args:
        layer: The head to re-fit, if the model has several.
        apply: False only measures.
        l2: The penalty on the weights. By default it is cross-validated on ``train``.
    """
    given, model = model, plain_model(model)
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
    # The held-out data are read again if the module's loss must judge the re-fit.
    val = list(val) if isinstance(val, Iterator) else val
    with isolate_rng():
        first, batches = peek(progress(train, "Re-fitting the final layer"))
        if first is None:
            raise ExtendError("There are no training batches to re-fit on. Check the loader.")
        example = next(iter(val), first)
        route = find_route(given, example, io, head=layer)
        with uncontained(model):
            final = FinalLayers(route, example, layer, _learning(model))
        loss = loss_of(final, transferred=False)
        found = refit(final, ((batch, None) for batch in batches), [val], loss, apply, l2)
    return RefitResult([block.name for block in final.blocks], [found])


def loss_of(final: FinalLayers, transferred: bool) -> Loss:
    """The module's own loss. An extended model's is that of its task, which is what its module logs."""
    route = final.route
    if not isinstance(route.module, ExtendedModel):
        return OwnLoss(route.module, route.io, transferred)

    def task_loss(batch: Any, loader_index: int) -> dict[str, float]:
        reading = final.route.read(batch)
        assert reading.scores is not None and reading.target is not None
        task = task_of_scores(reading.scores, reading.target)
        target = without_padding(reading.target, reading.scores, reading.mask)
        assert target is not None
        return {RETURNED: float(task.loss(*task.rows(reading.scores, target)))}

    return task_loss


def refit(
    final: FinalLayers,
    train: Iterable[tuple[Any, Tensor | None]],
    val: Sequence[Iterable[Any]],
    loss: Loss,
    apply: bool,
    l2: float | None,
    distributed: bool = False,
) -> Refit:
    """Solves the final layers, and keeps them if they are more accurate and none of the module's losses is worse.

    Args:
        train: Batches, each with its examples' weights or None.
        val: The held-out loaders. Batches without labels are left out.
        distributed: Each rank passes its share of the batches, and all come to the same weights.
    """
    model = final.route.module
    with _without_budget(model):
        with uncontained(model):
            final.find()
            seen = final.read(train)
            held = final.read((batch, None) for _, batch in _labelled(val, final))
        total = Rows(seen.rest, distributed).sum
        with solving(seen.rest, l2):
            weights = _solve(final, seen, held, l2, distributed)
            if final.judge is None:
                counts = _counts_on_features(final, held, weights)
        if final.judge is not None:
            with uncontained(model):
                counts = _counts_in_step(final, val, weights, has_classes=seen.target.ndim == 1)
        found = _accuracies(total(counts))
        if not apply or found.gain <= 0:
            return found
        found = _with_losses(found, final, weights, loss, val, distributed)
    if found.worsens_loss:
        return found
    for block, chosen in zip(final.blocks, weights, strict=True):
        block.set(*chosen)
    return found._replace(accepted=True)


def _labelled(loaders: Sequence[Iterable[Any]], final: FinalLayers) -> Iterator[tuple[int, Any]]:
    """Each batch that has a target, with its loader's index."""
    io, target = final.route.io, (final.judge or final.route).plan.target
    for index, loader in enumerate(loaders):
        for batch in loader:
            if io.has_target(batch) or target.loss is not None or target.path in tensors_of(batch):
                yield index, batch


@contextmanager
def _without_budget(model: nn.Module) -> Iterator[None]:
    """A budget's shift was calibrated for the present rows, so it would favour them over any others."""
    extended = [part for part in model.modules() if isinstance(part, ExtendedModel) and part.additions]
    shifts = [part.additions[-1].calibration.shift for part in extended[:1]]
    before = [shift.clone() for shift in shifts]
    try:
        for shift in shifts:
            shift.zero_()
        yield
    finally:
        for shift, value in zip(shifts, before, strict=True):
            shift.copy_(value)


def _solve(final: FinalLayers, seen: Features, held: Features, l2: float | None, distributed: bool) -> list[Weights]:
    """Also gives both targets one form: class ids, or a number for each score."""
    if seen.target.ndim == 2 and final.classes > 1:
        # Rows that each sum to one are classes, perhaps smoothed or mixed. Any others are labels of their own.
        sums_to_one = (seen.target.sum(1) - 1).abs() < 0.01
        if not Rows(seen.rest, distributed).sum((~sums_to_one).sum()):
            seen.target = seen.target.argmax(1)
    if seen.target.ndim == 2:
        return _fit_labels(final, seen, l2, distributed)
    if held.target.ndim == 2:
        held.target = held.target.argmax(1)
    return _fit_classes(final, seen, l2, distributed)


def _counts_on_features(final: FinalLayers, held: Features, weights: list[Weights]) -> Tensor:
    present = [block.weights() for block in final.blocks]
    before, after = (_right(final.scores(held, chosen), held.target) for chosen in (present, weights))
    return _counts(before, after, held.target)


def _counts_in_step(
    final: FinalLayers, val: Sequence[Iterable[Any]], weights: list[Weights], has_classes: bool
) -> Tensor:
    counts = torch.zeros(4, dtype=torch.long)
    for _, batch in _labelled(val, final):
        before, target = final.judged(batch)
        with _trying(final.blocks, weights):
            after, _ = final.judged(batch)
        if has_classes and target.ndim == 2:
            target = target.argmax(1)
        counts += _counts(_right([before], target), _right([after], target), target)
    return counts


def _counts(before: Tensor, after: Tensor, target: Tensor) -> Tensor:
    """How many were right before, are right after, have changed, and have a label."""
    return torch.stack([before.sum(), after.sum(), (before != after).sum(), (~target.isnan()).sum()])


def _accuracies(counts: Tensor) -> Refit:
    was, now, differ, count = counts.tolist()
    if not count:
        raise ExtendError("The held-out data have no labelled example, so a re-fit cannot be judged. Check the loader.")
    return Refit(was / count, now / count, (now - was) / count, Z * math.sqrt(differ) / count)


def _with_losses(
    found: Refit,
    final: FinalLayers,
    weights: list[Weights],
    loss: Loss,
    val: Sequence[Iterable[Any]],
    distributed: bool,
) -> Refit:
    """Before and after come from the same batches and the same random numbers, and are means by example, as logged."""
    sums: dict[str, Tensor] = {}
    for index, batch in _labelled(val, final):
        before = loss(batch, index)
        if not before:
            continue
        with _trying(final.blocks, weights):
            after = loss(batch, index)
        for name, value in before.items():
            if not math.isnan(value):  # The mean over a batch without a label is NaN.
                row = torch.tensor([value, after.get(name, math.nan), 1], dtype=torch.float64)
                sums[name] = sums.get(name, 0) + final.route.size_of(batch) * row
    if distributed:
        sums = _summed_over_ranks(sums)
    judged = []
    for name in sorted(sums, key=lambda name: (len(name), name)):  # Of two names, the shorter is likelier the whole.
        was, now, count = sums[name].tolist()
        judged.append(found._replace(loss_before=was / count, loss_after=now / count, loss_name=name))
    return _deciding(judged) if judged else found


def _summed_over_ranks(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """A step may log a loss on some batches only, so the ranks need not have the same names."""
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(shares, sums)
    names = {name for share in shares for name in share}
    return {name: torch.stack([share[name] for share in shares if name in share]).sum(0) for name in names}


def _deciding(judged: list[Refit]) -> Refit:
    """Of one re-fit as each loss judges it, the first that is worse, or else the first.

    A loss that the re-fit leaves as it was is about another part of the module. The unnamed losses that a step calls
    count only if it names none that is about this part.
    """
    moved = [found for found in judged if found.loss_after != found.loss_before]
    named = [found for found in moved if found.loss_name != CALLED]
    counting = named or moved or judged
    return next((found for found in counting if found.worsens_loss), counting[0])


@contextmanager
def _trying(blocks: Sequence[Block], weights: list[Weights]) -> Iterator[None]:
    with ExitStack() as stack:
        for block, chosen in zip(blocks, weights, strict=True):
            stack.enter_context(restoring(block.layer, parameters=True))
            block.set(*chosen)
        yield


def _fit_classes(final: FinalLayers, seen: Features, l2: float | None, distributed: bool) -> list[Weights]:
    """All free columns are solved together on the widest block's features, then each other block on its own.

    That is the joint optimum when the blocks read the same features, up to a shift and a scale.
    """
    present = Rows(seen.rest, distributed).sum(seen.target.bincount(minlength=final.classes)) > 0
    _require_examples(final, present)
    weights = [block.weights() for block in final.blocks]

    def solve(index: int, blocks: Sequence[Block], l2: float | None) -> float:
        block = blocks[0]
        free = torch.cat([torch.arange(final.classes)[block.columns] for block in blocks])
        # The solver's classes are the free ones, after one that stands for all the fixed ones, if there are any.
        has_fixed = len(free) < final.classes
        labels = torch.zeros(final.classes, dtype=torch.long)
        labels[free] = torch.arange(len(free)) + int(has_fixed)
        options = _options(block, seen, distributed)
        options["classes"] = len(free) + int(has_fixed)
        if has_fixed:
            fixed = [x[:, labels == 0].logsumexp(1, keepdim=True) for x in final.scores(seen, weights)]
            options["fixed_logits"] = torch.cat(fixed)
        if not present[block.columns].all():  # An absent class keeps its row, and the others stay near theirs.
            options["anchor"] = _as_layer(weights[index], len(free))
        linear: Any = fit_softmax(_near(seen.inputs[index], block), labels[seen.target], l2, **options)
        width = len(block.offset)
        weights[index] = block.rounded(linear.weight[:width], linear.bias[:width])
        return linear.l2

    def variance(index: int) -> float:
        return float(Rows(seen.inputs[index], distributed).moments()[1].mean())

    l2 = solve(0, final.blocks, l2)
    for index, block in enumerate(final.blocks[1:], 1):
        # The same penalty on features of another scale would be another penalty.
        own, widest = variance(index), variance(0)
        solve(index, [block], l2 * own / widest if own and widest else l2)
    return weights


def _require_examples(final: FinalLayers, present: Tensor) -> None:
    groups = {f"that {block.name!r} scores": present[block.columns] for block in final.blocks}
    groups["that are frozen"] = present[final.rest]
    for which, found in groups.items():
        if len(found) and not found.any():
            raise ExtendError(
                f"The training data have no example of the classes {which}, so a re-fit would learn never to predict "
                "them. Add labelled examples of them, or do not re-fit."
            )


def _as_layer(weights: Weights, rows: int) -> nn.Module:
    """A layer with these weights in its first rows, and zeros in the rest."""
    layer = nn.utils.skip_init(nn.Linear, weights[0].shape[1], rows).requires_grad_(False)
    for parameter, value in zip(layer.parameters(), weights, strict=True):
        parameter.zero_()[: len(value)] = value
    return layer


def _fit_labels(final: FinalLayers, seen: Features, l2: float | None, distributed: bool) -> list[Weights]:
    weights = []
    for block, x in zip(final.blocks, seen.inputs, strict=True):
        linear = fit_logistic(_near(x, block), seen.target[:, block.columns], l2, **_options(block, seen, distributed))
        weights.append(block.rounded(*linear.parameters()))
    return weights


def _options(block: Block, seen: Features, distributed: bool) -> dict[str, Any]:
    is_weighted = Rows(seen.rest, distributed).sum((seen.weight != 1).sum()) > 0
    weight = seen.weight if is_weighted else None
    return {"weight": weight, "distributed": distributed, "bias": block.layer.bias is not None}


def _near(features: Tensor, block: Block) -> Tensor:
    return features.to(block.layer.weight.device) if features.nbytes <= ON_DEVICE else features


def _right(scores: Iterable[Tensor], target: Tensor) -> Tensor:
    """Whether each held-out class, or each label, is predicted. The scores come some rows at a time."""
    predicted = [x.argmax(1) if target.ndim == 1 else (x > 0).float() for x in scores]
    return torch.cat(predicted) == target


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
