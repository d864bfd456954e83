"""Closed-form fits of new classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..extensions.head import Head
from ..graph.modes import full_precision
from ..model.containment import rows_of
from ..model.losses import MISSING
from ..solvers.softmax import fit_logistic, fit_softmax
from . import replay
from .class_data import ENOUGH, Tally, check_labels_vary
from .class_rows import ClassSample, draw_order, labelled_rows
from .containing import BLENDS, STRAYS_WEIGHT, ContainmentFit, lift
from .extracted import Extracted
from .feed import Batch
from .ranks import gather
from .views import later_views, views_wanted

if TYPE_CHECKING:
    from .add_classes import AddClasses

STRAYS_TAKEN = 0.03
CHUNK = 4096


def solve_classes(module: "AddClasses", batches: Iterator[Batch]) -> ContainmentFit | None:
    """Solves the extension, and contains it if its classes compete with a classifier's."""
    module.extension.plan.pop("knee", None)  # An earlier fit may have set it.
    collected = _Collected(module)
    collected.read(batches)
    tally, rows = collected.tally, collected.data.columns(spare=BLENDS)
    containing = ContainmentFit(module, tally) if module.competes else None
    sample = ClassSample.of(rows, module) if module.competes else None
    if module.replay:
        labels = rows["y"].masked_fill(rows["traffic"], MISSING)
        replay.store(module.model, rows["x"], labels, rows["keys"], module.replay, module.trainer)
    if isinstance(head := module.extension, Head):
        if containing and sample and containing.needs_regions and module.trainable == "extension":
            _soften(head, rows["x"], sample)
            # Against a lone look-alike, the base's logits for all the other classes are only noise.
            containing.relative = tally.old_shown == 1 and not tally.traffic.any()
        l2 = _solve_rows(module, head, rows, tally, relative=containing is not None and containing.relative)
        if containing and sample and containing.needs_strays and l2 is not None:
            _leave_strays(containing, sample, collected.data, rows, l2)
    else:
        collected.data.solve_alone(head, rows, module.earlier_extensions)
    if containing and sample:
        _contain(module, containing, sample)
    return containing


def _soften(head: Head, features: Tensor, sample: ClassSample) -> None:
    """Rows that need not be linear tell new classes apart better if no large feature outweighs the others."""
    assert sample.x is not None
    head.plan["knee"] = float(f"{sample.x.abs().mean():.3g}") or 1.0
    for part in features.split(CHUNK):
        part.copy_(head.softened(part))


def _options(module: "AddClasses", rows: dict[str, Tensor], tally: Tally) -> dict[str, Any]:
    """The solver's weights and folds."""
    y, folds = rows["y"], rows["keys"]
    labelled, traffic = tally.weights(as_given=module.share is not None)
    weight = torch.where(rows["traffic"], traffic[y], (labelled * tally.labelled / tally.viewed.clamp(min=1))[y])
    scant_old = tally.has_old_rows and not tally.defended().any()
    if module.competes and (scant_old or (tally.examples[tally.old :] < ENOUGH).all()):
        # With next to nothing to hold out on one side, cross-validation votes for rows that are all bias.
        folds = torch.zeros_like(folds)
    return {"weight": weight, "folds": folds, "distributed": module.trainer.world_size > 1}


def _solve_rows(
    module: "AddClasses", head: Head, rows: dict[str, Tensor], tally: Tally, relative: bool
) -> float | None:
    """Returns the penalty, if it solved against frozen old logits."""
    x, y, old, new = rows["x"], rows["y"], rows["old"], len(module.new_classes)
    options = _options(module, rows, tally)
    if module.trainable == "classifier":
        head.set_rows(*fit_all_rows(x, old, y, module.learned["classifier"], new, **options))
    elif relative:
        weight, bias = fit_softmax(x, (y - tally.old + 1).clamp(min=0), classes=new + 1, **options).parameters()
        head.set_rows(weight[1:] - weight[0], bias[1:] - bias[0])
    elif tally.has_old_rows:
        layer: Any = fit_softmax(x, (y - tally.old + 1).clamp(min=0), fixed_logits=old, classes=new + 1, **options)
        head.set_rows(layer.weight, layer.bias)
        return layer.l2
    elif new > 1:
        head.set_rows(*fit_softmax(x, (y - tally.old).clamp(min=0), classes=new, **options).parameters())
    else:
        head.set_rows(x.new_zeros(1, x.shape[1]), x.new_zeros(1))
    return None


def _leave_strays(
    containing: ContainmentFit, sample: ClassSample, data: Extracted, rows: dict[str, Tensor], l2: float
) -> None:
    """Solves plain rows again if they take inputs of no class, with made-up ones as further old rows."""
    module, tally = containing.module, containing.tally
    head = module.extension
    assert isinstance(head, Head)
    with full_precision(sample.top):
        strays, old = containing.strays(sample)
        new = F.linear(strays, *(part.to(strays) for part in head.rows()))
    if (new.amax(1) - containing.for_rarity > old.amax(1)).sum() <= STRAYS_TAKEN * BLENDS:
        return
    weight = _options(module, rows, tally)["weight"]
    total, of_new = (
        sum(gather(float(part.sum()), module.trainer)) for part in (weight, weight[rows["y"] >= tally.old])
    )
    added, mine = STRAYS_WEIGHT * of_new / len(module.new_classes), slice(None if module.global_rank == 0 else 0)
    layer = fit_softmax(
        data.extended(rows["x"], strays[mine]),
        F.pad((rows["y"] - tally.old + 1).clamp(min=0), (0, len(strays[mine]))),
        l2 * total / (total + added),
        fixed_logits=torch.cat([rows["old"], old[mine].logsumexp(1, keepdim=True).to(rows["old"])]),
        weight=F.pad(weight, (0, len(strays[mine])), value=added / len(strays)),
        classes=len(module.new_classes) + 1,
        distributed=module.trainer.world_size > 1,
    )
    head.set_rows(layer.weight, layer.bias)


def _contain(module: "AddClasses", containing: ContainmentFit, sample: ClassSample) -> None:
    assert sample.x is not None
    tally, addition, top = containing.tally, module.addition, sample.top
    if module.trainable == "classifier":
        top = F.linear(sample.x, *rows_of(module.model.final_layer, sample.x)).amax(1)
    if containing.relative:
        top = torch.zeros_like(top)
    containing.fit(sample)
    scores = [addition.score([x.to(module.device)], None) + addition.withheld for x in sample.x.split(CHUNK)]
    margins = torch.cat(scores).cpu().float() - top[:, None]
    if containing.is_alone:
        raised = lift(margins[sample.y >= tally.old].amax(1))
        addition.calibration.offset.add_(raised)
        margins += raised
    containing.separate(margins, sample.y)
    if not containing.needs_regions and not addition.withheld.any():
        module.set_containment(None)


def solve_labels(module: "AddClasses", batches: Iterator[Batch]) -> None:
    data, head, new = Extracted(module.feed, module.memory), module.extension, len(module.new_classes)
    assert isinstance(head, Head)
    for batch, keys in data.views(batches, classes=2):
        frozen = data.frozen(batch)
        target = module.labels(module.io.get_target(batch.raw), frozen.old, batch.inputs)
        data.append(x=frozen.features[0], y=target[:, -new:], keys=keys)
    rows = data.columns()
    check_labels_vary(rows["y"], module.new_classes, module.trainer)
    linear = fit_logistic(rows["x"], rows["y"], folds=rows["keys"], distributed=module.trainer.world_size > 1)
    head.set_rows(linear.weight, linear.bias)


class _Collected:
    """The rows that a solver gets: labelled examples, old traffic, stored features, and further views."""

    def __init__(self, module: "AddClasses") -> None:
        self.module, self.tally, self.data = module, module.tally(), Extracted(module.feed, module.memory)
        self.linear = isinstance(module.extension, Head)

    def read(self, batches: Iterator[Batch]) -> None:
        module, tally, keys = self.module, self.tally, []
        for batch in batches:
            keys.append(self.data.keys(batch))
            self._add_batch(batch, keys[-1], module.io.get_target(batch.raw))
        for batch in module.held_out.traffic_to_fit():
            self._add_batch(batch, self.data.keys(batch), None)
        stored = replay.replayed(module.original, module.addition.layout.taps) if self.linear else None
        if stored is not None and module.global_rank == 0:
            x, old, y = stored
            tally.count(y)
            tally.tell_apart(y, lambda: torch.arange(len(y)))
            self._append([x], old, y, torch.arange(len(y)), torch.arange(len(y)))
        module.check_data(tally)
        if self.linear:
            self._read_views(keys)
        tally.viewed = sum(gather(tally.viewed, module.trainer), torch.tensor(0))

    def _read_views(self, keys: list[Tensor]) -> None:
        """Only examples of the classes that have few meet the base again."""
        module, tally = self.module, self.tally
        wanted = torch.tensor([views_wanted(module.feed, count) for count in tally.examples.tolist()])
        for view, place, batch in later_views(module.feed, int(wanted[tally.old :].max())):
            target = module.io.get_target(batch.raw)
            module.check_target(labels := target.nan_to_num(MISSING).long().cpu().reshape(batch.inputs.size, -1))
            kept = ((wanted[labels.clamp(min=0)] > view) & (labels != MISSING)).any(1)
            for part in batch.only(kept):
                self._add_batch(part, keys[place][kept], target[kept], view)

    def _add_batch(self, batch: Batch, keys: Tensor, target: Tensor | None, view: int = 0) -> None:
        """Old traffic has no target."""
        module, frozen = self.module, self.data.frozen(batch)
        if target is None:
            labels = module.predicted(frozen.old, batch.inputs)
        else:
            module.check_target(labels := module.labels(target, frozen.old, batch.inputs))
        features = frozen.features[:1] + [frozen.classifier_input] * module.feed.training.reads_more
        features, old, y, examples = labelled_rows(features, frozen.old, labels)
        examples = examples.cpu()
        if target is None:
            self.tally.label_traffic(old, keys[examples])
        elif not view:
            self.tally.count(y, examples if module.dense else None)
            self.tally.tell_apart(y, lambda: keys[examples])
            self.tally.follow(y, old)
        self._append(features, old, y, keys, examples, view, traffic=target is None)

    def _append(
        self,
        features: list[Tensor],
        old: Tensor,
        y: Tensor,
        keys: Tensor,
        examples: Tensor,
        view: int = 0,
        traffic: bool = False,
    ) -> None:
        module, old = self.module, old.to(features[0].dtype)
        columns = dict(zip(("x", "classifier_input"), features, strict=False))
        if module.competes:
            columns |= {"top": old.amax(1), "order": draw_order(keys, examples, view)}
        if not traffic:
            self.tally.count_views(y)
        if module.trainable == "classifier":
            old = old[:, len(module.original.base_names or ()) :]
        elif self.linear:  # frozen rows affect the fit only through this one number, however many there are
            old = old.logsumexp(1, keepdim=True)
        self.data.append(**columns, old=old, y=y, keys=keys[examples], traffic=torch.full((len(y),), traffic))


def fit_all_rows(x: Tensor, earlier: Tensor, y: Tensor, layer: Any, new: int, **options: Any) -> tuple[Tensor, Tensor]:
    """Re-fits ``layer`` from its own rows, and returns the new rows. ``earlier``: the logits of earlier additions."""
    old, fixed = len(layer.weight), earlier.shape[1]
    weight = layer.weight.detach().flatten(1).to(x)
    bias = weight.new_zeros(old) if layer.bias is None else layer.bias.detach().to(x)
    anchor = nn.Linear(x.shape[1], old + new, device="meta")
    anchor.weight = nn.Parameter(torch.cat([weight, weight.mean(0).expand(new, -1)]))
    anchor.bias = nn.Parameter(torch.cat([bias, bias.mean().expand(new)]))
    # The solver wants the fixed columns first.
    y = torch.where(y < old, y + fixed, torch.where(y < old + fixed, y - old, y))
    fixed_logits = earlier if fixed else None
    linear = fit_softmax(x, y, fixed_logits=fixed_logits, classes=old + fixed + new, anchor=anchor, **options)
    layer.weight.copy_(linear.weight[:old].reshape(layer.weight.shape))
    layer.bias.copy_(linear.bias[:old])
    return linear.weight[old:], linear.bias[old:]
