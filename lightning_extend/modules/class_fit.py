"""Closed-form fits of new classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..batches import Inputs
from ..graph.classifier import class_rows
from ..graph.taps import INPUT
from ..model.extended import ExtendedModel
from ..model.losses import MISSING
from ..solvers.softmax import fit_softmax

PIXELS = 128  # kept of each class in each image: neighbours add little, and all of them would not fit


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


def fit_new_rows(x: Tensor, total: Tensor, y: Tensor, old: int, new: int, **options: Any) -> nn.Linear:
    """With the old rows frozen, only their log-sum-exp ``total`` affects the fit, however many there are."""
    return fit_softmax(x, (y - old + 1).clamp(min=0), fixed_logits=total, classes=new + 1, **options)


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


def replayed(model: ExtendedModel, taps: list[str]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The features that earlier additions stored, with the model's scores and labels for them, if they still hold."""
    steps = [addition for addition in model.additions if addition.layout.classes]
    names = {name: index for index, name in enumerate(model.class_names or ())}
    if model.classifier is None or any(addition.layout.taps != taps for addition in steps):
        return None
    if taps != [model.classifier.name + INPUT]:
        return None
    stored: list[tuple[Tensor, str]] = []
    for addition in model.additions:
        stored = [] if addition.layout.trainable == "all" else stored  # the features have moved since
        stored += [
            pair for pair in zip(addition.calibration.replay, addition.layout.replay, strict=True) if pair[1] in names
        ]
    if not stored:
        return None
    x = torch.stack([row for row, _ in stored])
    layer: Any = model.base.get_submodule(model.classifier.name)
    scores = [layer(x.to(layer.weight.dtype)), *(addition([x], Inputs((x,), {})) for addition in steps)]
    return x, torch.cat(scores, 1), torch.tensor([names[name] for _, name in stored], device=x.device)
