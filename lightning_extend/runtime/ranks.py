"""Exchanging values between the processes of a distributed run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

T = TypeVar("T")


def gather(value: T, trainer: Trainer) -> list[T]:
    """Every rank's value, in rank order. Keep tensors on the CPU."""
    if trainer.world_size == 1:  # A process group may be left from an earlier run, with its other ranks gone.
        return [value]
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


class Unpadded:
    """How many of each batch's rows count, in one round of validation, so that each row counts on one rank.

    A DistributedSampler repeats rows to even out the ranks. ``shards.counting_once`` makes one that also knows the
    loaders that are not sharded at all.

    Args:
        counted_elsewhere: The loaders whose rows all count on another rank.
    """

    def __init__(self, counted_elsewhere: Sequence[Any] = ()) -> None:
        self._counted_elsewhere = counted_elsewhere
        self._drawn: Counter[object] = Counter()

    def __call__(self, key: object, loader: Any, size: int) -> int:
        """``key`` tells the round's loaders apart. The rows that count are the first of the batch's ``size``."""
        if any(loader is other for other in self._counted_elsewhere):
            return 0
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return size
        own_draws = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        left = max(0, own_draws - self._drawn[key])
        if batch_sampler is None:  # Each draw is a whole batch.
            self._drawn[key] += 1
            return size if left else 0
        self._drawn[key] += size
        return min(size, left)
