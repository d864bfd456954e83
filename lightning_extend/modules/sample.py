"""The first rows of the training data, from which an extension takes its scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import ExtendError
from ..graph.pooling import real_rows, token_mask
from ..runtime.ranks import gather
from .feed import Feed

ROWS, BYTES = 256, 2**27


class Sample(NamedTuple):
    features: list[Tensor]
    mask: Tensor | None
    floor: float  # below every row's top old score
    lead: float  # how far the typical top old score is above the others
    power: float  # the mean square of the classifier's input, if the classifier trains
    steady: bool  # whether a row has one key in any batch


def take_sample(feed: Feed, loader: Any, repeats: bool) -> Sample:
    """Unless the data ``repeats``, this work is never used again, so there is less of it."""
    wanted = ROWS if repeats else ROWS // 4
    split, seen, scores, power, count = feed.training, [], [], 0.0, 0
    shapes = set()
    for batch in feed.scan(loader, "Sampling", shard=False, **feed.training_options() | {"shuffle": True}):
        inputs = batch.inputs
        features, _, hidden, old = split.unpack(feed.rows(inputs, batch.host))
        if split.trainable == "all":
            found = split.model.record(inputs)[1]
            features = split.addition.prepare(found, inputs.mask)
        features = split.addition.read(features, inputs)
        check_finite(features, count)
        seen.append((features, inputs.mask))
        if old is not None and old.numel():
            old = real_rows(old, inputs.mask)
            scores.append(torch.stack([old.amax(1), old.mean(1)], 1).float())
        if hidden is not None:
            power = float(real_rows(hidden, inputs.mask).float().square().mean())
        count += inputs.size
        shapes.add(None if feed.rows.rowwise.drops_padding(batch.host) else inputs.tensors[0].shape[1:])
        if count >= wanted or len(seen) * sum(x.nbytes for x in features) >= BYTES:
            break
    first, mask = seen[0]
    tokens = [token_mask(x, mask) is not None for x in first]
    # Token axes are padded to one length; batches of another size in any other way are left out.
    seen = [
        (features, mask)
        for features, mask in seen
        if all(x.shape[1 + t :] == y.shape[1 + t :] for x, y, t in zip(features, first, tokens, strict=True))
    ]
    joined = [_stack([features[i] for features, _ in seen]) for i in range(len(first))]
    mask = None if mask is None else _stack([mask for _, mask in seen])
    top, mean = (torch.cat(scores) if scores else torch.zeros(1, 2)).T
    floor = float(top.min() - top.std(correction=0) / 2) - 1
    figures = floor, float(top.median() - mean.min()), power, len(shapes) == 1
    return Sample(joined, mask, *gather(figures, feed.module.trainer)[0])


def check_finite(features: list[Tensor], start: int, ids: list[Any] | None = None) -> None:
    """``start`` is how many rows came before this batch."""
    for x in features:
        if not x.sum().isfinite() and not (finite := x.isfinite().flatten(1).all(1)).all():
            row = int(finite.int().argmin())
            which = f"the example {ids[row]!r}" if ids else f"example {start + row} of a pass over the data"
            raise ExtendError(
                f"The base's features are NaN or infinite for {which}. Look for NaN in the inputs, "
                "for inputs that were not normalised, or for overflow in half precision."
            )


def _stack(batches: list[Any]) -> Tensor:
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    return pad_sequence([row for batch in batches for row in batch], batch_first=True)
