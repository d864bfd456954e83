"""Features that an addition stores on request, so that the next one needs no examples of the earlier classes."""

from itertools import groupby, islice

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ...batches import Inputs
from ...graph.taps import INPUT
from ...model.extended import ExtendedModel
from ...runtime.ranks import gather


def store(model: ExtendedModel, features: Tensor, labels: Tensor, keys: Tensor, count: int, trainer: Trainer) -> None:
    """Gives the last addition ``count`` rows of each class that has none yet. The keys make the choice random."""
    names, addition = model.class_names or [], model.additions[-1]
    known = {name for earlier in model.additions[:-1] for name in earlier.layout.replay}
    chosen = []
    for label in labels[labels >= 0].unique().tolist():
        rows = (labels == label).nonzero()[:, 0]
        first = rows[keys[rows].argsort()[:count]]
        chosen += [(label, int(keys[row]), features[row].clone()) for row in first if names[label] not in known]
    chosen = sorted((row for share in gather(chosen, trainer) for row in share), key=lambda row: row[:2])
    kept = [row for _, group in groupby(chosen, lambda row: row[0]) for row in islice(group, count)]
    addition.layout.replay = [names[label] for label, _, _ in kept]
    addition.calibration.replay = torch.stack([x for _, _, x in kept]).to(addition.calibration.scale)


def replayed(model: ExtendedModel, taps: list[str]) -> tuple[Tensor, Tensor, Tensor] | None:
    """The stored features with the model's scores and labels for them, if they are what these taps read."""
    steps = [addition for addition in model.additions if addition.layout.classes]
    ids = {name: index for index, name in enumerate(model.class_names or ())}
    if model.classifier is None or taps != [model.classifier.name + INPUT]:
        return None
    stored: list[tuple[Tensor, str]] = []
    for addition in model.additions:
        stored = [] if addition.layout.trainable == "all" else stored  # the features have moved since
        rows = zip(addition.calibration.replay, addition.layout.replay, strict=True)
        stored += [(row, name) for row, name in rows if name in ids]
    if not stored or any(addition.layout.taps != taps for addition in steps):
        return None
    x = torch.stack([row for row, _ in stored])
    layer = model.final_layer
    scores = [layer(x.to(layer.weight).view(len(x), *layer.weight.shape[1:])).flatten(1)]
    for addition in steps:
        new = addition([x], Inputs((x,), {}))
        scores.append(model.contain(addition, new, scores[0], x) if addition.has_regions else new)
    return x, torch.cat(scores, 1), torch.tensor([ids[name] for _, name in stored], device=x.device)
