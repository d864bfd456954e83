"""Closed-form fits of new classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..extensions.head import Head
from ..graph.modes import full_precision
from ..model.containment import rows_of
from ..runtime.ranks import gather
from ..solvers.softmax import fit_logistic, fit_softmax
from ..tasks import MISSING
from . import replay
from .class_data import ENOUGH, Tally, check_labels_vary
from .class_rows import ClassSample
from .class_table import ClassTable
from .containing import ContainmentFit, lift
from .extracted import Extracted
from .feed import Batch
from .strays import BLENDS, STRAYS_WEIGHT, make_strays

if TYPE_CHECKING:
    from .add_classes import AddClasses

STRAYS_TAKEN = 0.03  # Rows that take no more of them are left as they are.
CHUNK = 4096


def solve_classes(module: "AddClasses", batches: Iterator[Batch]) -> ContainmentFit | None:
    """Solves the extension, and contains it if its classes compete with a classifier's."""
    module.extension.plan.pop("knee", None)  # An earlier fit may have set it.
    table = ClassTable(module)
    table.read(batches)
    tally, rows = table.tally, table.data.columns(spare=BLENDS)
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
            _leave_strays(containing, sample, table.data, rows, l2)
    else:
        table.data.solve_alone(head, rows, module.earlier_extensions)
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
        strays, old = make_strays(containing, sample)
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
