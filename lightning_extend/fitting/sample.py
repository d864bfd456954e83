"""The first rows of the training data, from which an extension takes its scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..graph.pooling import real_rows, token_mask
from ..runtime.ranks import gather
from .data import TrainingData
from .features import check_finite
from .forward import CachedForward

ROWS = 256
AUGMENTED_ROWS = 64  # Fewer, as that work is never used again.
BYTES = 2**27


class Sample(NamedTuple):
    features: list[Tensor]
    mask: Tensor | None
    floor: float  # A score below every row's top old score.
    lead: float  # How far the typical top old score is above the others.
    power: float  # The mean square of the classifier's input, if the classifier trains.
    steady: bool  # Whether a row has one key in any batch.


def take_sample(forward: CachedForward, data: TrainingData) -> Sample:
    wanted = ROWS if data.repeats else AUGMENTED_ROWS
    parts: list[tuple[list[Tensor], Tensor | None]] = []
    old_scores, shapes = [], set()
    power, count = 0.0, 0
    for batch in data.scan("Sampling", shard=False, shuffle=True):
        inputs, frozen = batch.inputs, forward.frozen(batch)
        prepared = forward.train_halves.current(inputs, frozen, scored=False)[0]
        features = forward.addition.read(prepared.features, inputs)
        check_finite(features, count)
        parts.append((features, inputs.mask))
        if frozen.old is not None and frozen.old.numel():
            old = real_rows(frozen.old, inputs.mask)
            old_scores.append(torch.stack([old.amax(1), old.mean(1)], 1).float())
        if frozen.hidden is not None:
            power = float(real_rows(frozen.hidden, inputs.mask).float().square().mean())
        shapes.add(None if forward.row_cache.rowwise.drops_padding(batch.host) else inputs.tensors[0].shape[1:])
        count += inputs.size
        if count >= wanted or len(parts) * sum(x.nbytes for x in features) >= BYTES:
            break

    top, mean = (torch.cat(old_scores) if old_scores else torch.zeros(1, 2)).T
    floor = float(top.min() - top.std(correction=0) / 2) - 1
    lead, steady = float(top.median() - mean.min()), len(shapes) == 1
    floor, lead, power, steady = gather((floor, lead, power, steady), data.trainer)[0]
    features, mask = _joined(parts)
    return Sample(features, mask, floor, lead, power, steady)


def _joined(parts: list[tuple[list[Tensor], Tensor | None]]) -> tuple[list[Tensor], Tensor | None]:
    """Token axes are padded to one length. Batches of another size in any other way are left out."""
    first, first_mask = parts[0]
    fixed_from = [1 if token_mask(x, first_mask) is None else 2 for x in first]

    def fits(features: list[Tensor]) -> bool:
        return all(x.shape[axis:] == y.shape[axis:] for x, y, axis in zip(features, first, fixed_from, strict=True))

    alike = [(features, mask) for features, mask in parts if fits(features)]
    joined = [_stack([features[tap] for features, _ in alike]) for tap in range(len(first))]
    return joined, None if first_mask is None else _stack([mask for _, mask in alike])


def _stack(batches: list[Any]) -> Tensor:
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    return pad_sequence([row for batch in batches for row in batch], batch_first=True)
