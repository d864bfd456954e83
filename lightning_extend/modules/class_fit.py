"""Closed-form fits of new classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..extensions.head import Head
from ..graph.classifier import class_rows
from ..model.losses import MISSING
from ..solvers.softmax import fit_logistic, fit_softmax
from . import replay
from .class_data import Tally, check_labels_vary
from .extracted import Extracted
from .feed import Batch

if TYPE_CHECKING:
    from .add_classes import AddClasses

PIXELS = 128  # kept of each class in each image: neighbours add little, and all of them would not fit


def solve_classes(module: "AddClasses", batches: Iterator[Batch]) -> None:
    data, head, new = Extracted(module.feed, module.memory), module.extension, len(module.new_classes)
    tally = _extract(module, batches, data)
    tally.check(module.trainer)
    rows, (labelled, traffic) = data.columns(), tally.weights()
    x, y, old = rows["x"], rows["y"], rows["old"]
    weight = torch.where(rows["traffic"], traffic[y], labelled[y])
    options: dict[str, Any] = {"weight": weight, "folds": rows["keys"], "distributed": module.trainer.world_size > 1}
    if not isinstance(head, Head):
        data.solve_alone(head, [step.extension for step in module.original.additions if step.layout.classes])
    elif module.trainable == "classifier":
        head.set_rows(*fit_all_rows(x, old, y, module.learned["classifier"], new, **options))
    elif module.num_old:
        joined = (y - module.num_old + 1).clamp(min=0)
        head.set_rows(*fit_softmax(x, joined, fixed_logits=old, classes=new + 1, **options).parameters())
    else:
        head.set_rows(*fit_softmax(x, y, classes=new, **options).parameters())
    if module.replay:
        replay.store(
            module.model, x, y.masked_fill(rows["traffic"], MISSING), rows["keys"], module.replay, module.trainer
        )


def solve_labels(module: "AddClasses", batches: Iterator[Batch]) -> None:
    data, head, new = Extracted(module.feed, module.memory), module.extension, len(module.new_classes)
    assert isinstance(head, Head)
    for batch in batches:
        features, _, old = data.frozen(batch)
        target = module.labels(module.io.get_target(batch.raw), old, batch.inputs)
        data.append(x=features[0], y=target[:, -new:], keys=data.keys(batch))
    rows = data.columns()
    check_labels_vary(rows["y"], module.new_classes, module.trainer)
    linear = fit_logistic(rows["x"], rows["y"], folds=rows["keys"], distributed=module.trainer.world_size > 1)
    head.set_rows(linear.weight, linear.bias)


def _extract(module: "AddClasses", batches: Iterator[Batch], data: Extracted) -> Tally:
    tally, linear = module.tally(), isinstance(module.extension, Head)

    def add(x: Tensor, old: Tensor, y: Tensor, keys: Tensor, traffic: bool = False) -> None:
        if traffic:
            tally.label_traffic(old)
        else:
            tally.count(y)
            tally.follow(y, old)
        old = old.to(x.dtype)
        if module.trainable == "classifier":
            old = old[:, len(module.original.base_names or ()) :]
        elif linear:  # frozen rows affect the fit only through this one number, however many there are
            old = old.logsumexp(1, keepdim=True)
        data.append(x=x, old=old, y=y, keys=keys, traffic=torch.full((len(y),), traffic))

    for traffic, source in ((False, batches), (True, module.scan_traffic())):
        for batch in source:
            features, _, old = data.frozen(batch)
            if traffic:
                labels = module.predicted(old, batch.inputs)
            else:
                module.check_target(labels := module.labels(module.io.get_target(batch.raw), old, batch.inputs))
            x, old, y, examples = labelled_rows(features[0], old, labels)
            add(x, old, y, data.keys(batch)[examples.cpu()], traffic)
    stored = replay.replayed(module.original, module.addition.layout.taps) if linear else None
    if stored is not None and module.global_rank == 0:
        add(*stored, torch.arange(len(stored[0])))
    return tally


def labelled_rows(features: Tensor, old: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Features, old scores, label and example index of each labelled example, token or sampled pixel."""
    if old.ndim < 4:
        where = (labels != MISSING).nonzero(as_tuple=True)
        return features[where], old[where], labels[where], where[0]
    parts = []
    for index, image in enumerate(labels):
        places = [(image == label).nonzero() for label in image.unique() if label != MISSING]
        for place in places:
            place = place[torch.linspace(0, len(place) - 1, min(PIXELS, len(place)), device=place.device).long()]
            # The scores are a bilinear enlargement of a linear map, so the features can be enlarged in their place.
            grid = ((place + 0.5) / place.new_tensor(image.shape) * 2 - 1).flip(1).to(features.dtype)
            sampled = F.grid_sample(features[index][None], grid[None, None], padding_mode="border", align_corners=False)
            row, column = place.T
            parts.append(
                (class_rows(sampled), old[index][:, row, column].T, image[row, column], torch.full_like(row, index))
            )
    empty = (class_rows(features)[:0], class_rows(old)[:0], labels.flatten()[:0], labels.flatten()[:0])
    x, scores, y, examples = map(torch.cat, zip(empty, *parts, strict=True))
    return x, scores, y, examples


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
