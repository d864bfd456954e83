"""A layer's activations as two short vectors per example: what is there, and also where."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from ..graph.pooling import pool, token_mask

POOLED_WIDTH = 1024
PART_WIDTH = 96
PEAK_CHANNELS = 16


def summarise(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pooled and the positional summary of vectors, tokens or maps. Without positions, the second has no width."""
    x = x.float()
    if x.ndim == 2 or (x.ndim == 4 and x.shape[2:] == (1, 1)):
        return sketch(x.flatten(1), POOLED_WIDTH).clone(), x.new_zeros(len(x), 0)
    means, parts, places = _map(x) if x.ndim == 4 else _tokens(x, mask)
    return sketch(means, POOLED_WIDTH), torch.cat([sketch(part, PART_WIDTH) for part in (means, *parts)] + places, 1)


def _map(x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    columns, rows = x.mean(2), x.mean(3)
    moments = [(p * torch.linspace(-1, 1, p.shape[2], device=x.device)).mean(2) for p in (columns, rows)]
    # Where a channel peaks is not linear in the map, and stays exact under noise that drowns its moments.
    some = slice(None, None, -(-x.shape[1] // PEAK_CHANNELS))
    few = x[:, some].contiguous()
    profiles = [columns[:, some], rows[:, some], few.amax(2), few.amax(3), -columns[:, some], -rows[:, some]]
    profiles += [-few.amin(2), -few.amin(3)]
    peaks = [(profile.argmax(2) + 0.5) / profile.shape[2] for profile in profiles]
    grid = F.adaptive_avg_pool2d(few, 3).flatten(1)
    return columns.mean(2), moments, [*peaks, grid]


def _tokens(x: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    real = token_mask(x, mask)
    real = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device) if real is None else real
    index, examples = real.cumsum(1) - 1, torch.arange(len(x), device=x.device)
    first, last = x[examples, real.int().argmax(1)], x[examples, index.argmax(1)]
    along = 2 * (index + 0.5) / real.sum(1, keepdim=True).clamp(min=1) - 1
    few = x[..., :: -(-x.shape[2] // PEAK_CHANNELS)]
    peaks = torch.cat([few, -few], 2).masked_fill(~real[..., None], -torch.inf).argmax(1)
    return pool(x, mask), [first, last, pool(x * along[..., None], mask)], [index.gather(1, peaks).float()]


def sketch(x: Tensor, width: int) -> Tensor:
    """At most ``width`` columns, each a sum of the input's with random signs (a count sketch)."""
    if x.shape[1] <= width:
        return x
    signed = F.pad(x * _signs(x.shape[1]).to(x.device), (0, -x.shape[1] % width))
    return signed.unflatten(1, (-1, width)).sum(1)


@lru_cache
def _signs(count: int) -> Tensor:
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
