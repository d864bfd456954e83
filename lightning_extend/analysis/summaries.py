"""A layer's activations as two short vectors per example: what is there, and also where."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from ..graph.pooling import pool, token_mask

POOLED_WIDTH = 1024
PART_WIDTH = 96
PEAK_CHANNELS = 16
GRID = 3


def summarise(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pooled and the positional summary of vectors, tokens or maps. Without positions, the second has no width."""
    x = x.float()
    if x.ndim == 2 or (x.ndim == 4 and x.shape[2:] == (1, 1)):
        return sketch(x.flatten(1), POOLED_WIDTH).clone(), x.new_zeros(len(x), 0)
    means, parts, places = _map(x) if x.ndim == 4 else _tokens(x, mask)
    sketches = [sketch(part, PART_WIDTH) for part in (means, *parts)]
    return sketch(means, POOLED_WIDTH), torch.cat([*sketches, *places], 1)


def _map(x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Each channel's mean; its first moments across and down; and a few channels' peaks and coarse grid."""
    columns, rows = x.mean(2), x.mean(3)
    moments = [_first_moment(columns), _first_moment(rows)]
    # Where a channel peaks is not linear in the map, and stays exact under noise that drowns its moments.
    some = _some_channels(x.shape[1])
    few = x[:, some].contiguous()
    highs = [columns[:, some], rows[:, some], few.amax(2), few.amax(3)]
    lows = [-columns[:, some], -rows[:, some], -few.amin(2), -few.amin(3)]
    peaks = [(profile.argmax(2) + 0.5) / profile.shape[2] for profile in highs + lows]
    return columns.mean(2), moments, [*peaks, _grid(few).flatten(1)]


def _grid(x: Tensor) -> Tensor:
    """Adaptive average pooling to ``GRID`` cells a side, which MPS has only for sizes that divide."""
    for axis in (2, 3):
        size = x.shape[axis]
        edges = [(cell * size // GRID, math.ceil((cell + 1) * size / GRID)) for cell in range(GRID)]
        x = torch.stack([x.narrow(axis, start, stop - start).mean(axis) for start, stop in edges], axis)
    return x


def _first_moment(profile: Tensor) -> Tensor:
    return (profile * torch.linspace(-1, 1, profile.shape[2], device=profile.device)).mean(2)


def _tokens(x: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The mean token; the first, the last and the first moment; and where a few channels peak."""
    real = token_mask(x, mask)
    if real is None:
        real = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    position = real.cumsum(1) - 1  # Padding on either side does not count.
    examples = torch.arange(len(x), device=x.device)
    first = x[examples, real.int().argmax(1)]
    last = x[examples, position.argmax(1)]
    along = 2 * (position + 0.5) / real.sum(1, keepdim=True).clamp(min=1) - 1
    moment = pool(x * along[..., None], mask)
    few = x[..., _some_channels(x.shape[2])]
    peaks = torch.cat([few, -few], 2).masked_fill(~real[..., None], -torch.inf).argmax(1)
    return pool(x, mask), [first, last, moment], [position.gather(1, peaks).float()]


def _some_channels(channels: int) -> slice:
    """At most ``PEAK_CHANNELS``, evenly spaced."""
    return slice(None, None, math.ceil(channels / PEAK_CHANNELS))


def sketch(x: Tensor, width: int) -> Tensor:
    """At most ``width`` columns, each a sum of the input's with random signs (a count sketch)."""
    if x.shape[1] <= width:
        return x
    signed = F.pad(x * _signs(x.shape[1]).to(x.device), (0, -x.shape[1] % width))
    return signed.unflatten(1, (-1, width)).sum(1)


@lru_cache
def _signs(count: int) -> Tensor:
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
