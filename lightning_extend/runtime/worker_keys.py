"""How a pass seeds workers that are already running. They import this file, so it does without Lightning."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch


class SeededKeys:
    """A sampler whose keys can be replaced between passes. Each reaches its worker with a seed for that batch."""

    def __init__(self) -> None:
        self.keys: Iterable[Any] = ()
        self.seed = 0

    def __iter__(self) -> Iterator[Any]:
        seeds = random.Random(self.seed)
        for key in self.keys:
            yield _SeededKey(key, seeds.getrandbits(32))


class _SeededKey:
    """A worker unpickles it just before it loads the batch, and gets the bare key.

    A wrapper around the data set could seed too, but ``get_worker_info().dataset`` would then not be the user's.
    """

    def __init__(self, key: Any, seed: int) -> None:
        self.key = key
        self.seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_seeding, (self.key, self.seed)


def _after_seeding(key: Any, seed: int) -> Any:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return key
