"""Cross-validation folds that depend on the rows, not on their order or on the rank that holds them."""

import torch
from torch import Tensor

from .rows import Rows

FOLDS = 5
_ODD = -7046029254386353131  # 2**64 / golden ratio: multiplying by it shuffles the int64 values


def scrambled(keys: Tensor) -> Tensor:
    return keys.long() * _ODD


def keys_of(rows: Rows, given: Tensor | None) -> Tensor:
    """The given keys, scrambled; or else a hash of each row, so that duplicates share a fold."""
    if given is not None:
        return scrambled(rows.aligned("folds", given))
    factors = torch.randint(2**62, (rows.width,), generator=torch.Generator().manual_seed(0), device="cpu")
    factors = factors.to(rows.device)
    keys = torch.empty(len(rows), dtype=torch.long, device=rows.device)
    for part, x in rows.chunks():
        keys[part] = (x.float().contiguous().view(torch.int32) * factors).sum(1)
    return keys


def deal(rows: Rows, keys: Tensor, strata: Tensor | None = None, limit: int = 2**62) -> tuple[Tensor, Tensor]:
    """Deals the rows of each stratum round the folds, equal keys together.

    Returns:
        Each row's fold; -1, never held out, if that would leave its stratum with nothing to train on.
        And how many rows it stands for: 1, unless the largest strata are thinned to ``limit`` keys in all.
    """
    keys, mine = rows.gather(keys)
    strata = torch.zeros_like(keys) if strata is None else rows.gather(strata)[0]
    distinct, group = keys.unique(return_inverse=True)
    home = torch.zeros_like(distinct).scatter_reduce(0, group, strata, "amax", include_self=False)
    sizes = home.bincount()
    position = home.argsort(stable=True).argsort()
    place = position - (sizes.cumsum(0) - sizes)[home]
    cap = max(2 * FOLDS, int((place.bincount().cumsum(0) <= limit).sum()))
    stands_for = ((place < cap) * (sizes / cap).clamp(min=1)[home])[group]
    fold = (position % FOLDS)[group]
    spread = (strata * FOLDS + fold).bincount(minlength=FOLDS * (int(strata.max()) + 1)).view(-1, FOLDS)
    alone = (spread > 0).sum(1) < 2
    return fold.masked_fill(alone[strata], -1)[mine], stands_for[mine]


def typical_variance(variance: Tensor) -> float:
    """The scale of the penalty. A median, so that one large or many constant features do not set it."""
    varying = variance[variance > 1e-12 * variance.max()]
    return float(varying.median()) if len(varying) else 1.0
