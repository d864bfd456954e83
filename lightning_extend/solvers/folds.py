"""Cross-validation folds that depend on the rows, not on their order or on the rank that holds them."""

import torch
from torch import Tensor

from .rows import Rows

FOLDS = 5
GOLDEN = -7046029254386353131  # 2**64 / golden ratio. It is odd, so multiplying by it shuffles the int64 values.
CONSTANT = 1e-12  # A variance below this share of the largest is a constant feature's rounding.


def scrambled(keys: Tensor) -> Tensor:
    return keys.long() * GOLDEN


def keys_of(rows: Rows, given: Tensor | None) -> Tensor:
    """The given keys, scrambled; or else a hash of each row, so that duplicates share a fold."""
    if given is not None:
        return scrambled(rows.aligned("folds", given))
    factors = torch.randint(2**62, (rows.width,), generator=torch.Generator().manual_seed(0), device="cpu")
    factors = factors.to(rows.device)
    keys = torch.empty(len(rows), dtype=torch.long, device=rows.device)
    for part in rows.parts():
        bits = rows.features[part].float().contiguous().view(torch.int32)
        keys[part] = (bits * factors).sum(1)
    return keys


def deal(rows: Rows, keys: Tensor, strata: Tensor | None = None, limit: int = 2**62) -> tuple[Tensor, Tensor]:
    """Deals the rows of each stratum round the folds, equal keys together.

    Returns:
        Each row's fold; -1, never held out, if that would leave its stratum with nothing to train on.
        And how many rows it stands for: 1, unless the largest strata are thinned to ``limit`` keys in all.
    """
    keys, mine = rows.gather(keys)
    if strata is None:
        strata = torch.zeros_like(keys)
    else:
        strata, _ = rows.gather(strata)

    # The distinct keys queue by stratum. One that occurs in several strata queues in the last of them.
    distinct, key_of_row = keys.unique(return_inverse=True)
    stratum_of_key = torch.zeros_like(distinct).scatter_reduce(0, key_of_row, strata, "amax", include_self=False)
    place_in_queue = stratum_of_key.argsort(stable=True).argsort()
    fold = (place_in_queue % FOLDS)[key_of_row]
    stands_for = _thin(stratum_of_key, place_in_queue, limit)[key_of_row]

    stratum_count = int(strata.max()) + 1
    rows_by_fold = (strata * FOLDS + fold).bincount(minlength=stratum_count * FOLDS).view(stratum_count, FOLDS)
    is_in_one_fold = (rows_by_fold > 0).sum(1) < 2
    fold = fold.masked_fill(is_in_one_fold[strata], -1)
    return fold[mine], stands_for[mine]


def _thin(stratum_of_key: Tensor, place_in_queue: Tensor, limit: int) -> Tensor:
    """How many keys each stands for, or 0 if it is dropped, when every stratum keeps at most the same number."""
    sizes = stratum_of_key.bincount()
    stratum_starts = sizes.cumsum(0) - sizes
    place_in_stratum = place_in_queue - stratum_starts[stratum_of_key]
    kept_by_cap = place_in_stratum.bincount().cumsum(0)
    cap = max(2 * FOLDS, int((kept_by_cap <= limit).sum()))
    stands_for = (sizes / cap).clamp(min=1)[stratum_of_key]
    return stands_for.masked_fill(place_in_stratum >= cap, 0)


def typical_variance(variance: Tensor) -> float:
    """The scale of the penalty. A median, so that one large or many constant features do not set it."""
    varying = variance[variance > CONSTANT * variance.max()]
    return float(varying.median()) if len(varying) else 1.0
