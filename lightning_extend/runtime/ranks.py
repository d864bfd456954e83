"""Exchanging values between the processes of a distributed run."""

from collections import Counter
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

T = TypeVar("T")


def gather(value: T, trainer: Trainer) -> list[T]:
    """Every rank's value, in rank order. Keep tensors on the CPU."""
    if trainer.world_size == 1:  # a process group may be left from an earlier run, with its other ranks gone
        return [value]
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


class Unpadded:
    """How many of each batch's rows count, in one pass. A DistributedSampler repeats rows to even out the ranks."""

    def __init__(self) -> None:
        self.drawn: Counter[object] = Counter()

    def __call__(self, key: object, loader: Any, size: int) -> int:
        """``key`` tells the pass's loaders apart."""
        batched = getattr(loader, "batch_sampler", None) is not None  # its truth would ask for a length
        sampler = getattr(loader.batch_sampler if batched else loader, "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return size
        left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) - self.drawn[key]  # type: ignore[arg-type]
        self.drawn[key] += size if batched else 1
        return max(0, min(size, left)) if batched else size * (left > 0)
