"""Hashes of a loader's batches, by which two loaders are compared."""

import io
import pickle
import uuid
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import xxhash
from lightning.pytorch import Trainer
from torch import Tensor

from ..graph.digest import digest
from ..logs import Fallbacks
from .randomness import OwnRandomNumbers
from .stages import Stage, in_stage
from .workers import from_shared_workers

MOST_COMPARED = 512  # Loaders that agree on this many batches are taken to be the same.


class _ContentPickler(pickle.Pickler):
    """An ordinary pickle of a tensor holds its address, and one of a class needs a name that can be imported."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            return digest([value])
        if isinstance(value, type):
            return value.__qualname__
        return None


def content_key(batch: Any, fallbacks: Fallbacks) -> str:
    """The same for two batches only if they hold the same values, in any process."""
    pickled = io.BytesIO()
    try:
        _ContentPickler(pickled).dump(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        fallbacks.give_up("looking for batches that are read twice", f"a batch cannot be pickled ({error})")
        return uuid.uuid4().hex
    return xxhash.xxh3_128_hexdigest(pickled.getbuffer())


def content_keys(batches: Iterable[Any], trainer: Trainer, stage: Stage, epoch: int | None = None) -> Iterator[str]:
    """The keys of the first batches. Every call has the same random numbers, so augmentation changes no key."""
    random_numbers = OwnRandomNumbers(trainer, seed=0)
    fallbacks = Fallbacks()
    first_batches = islice(from_shared_workers(batches, trainer), MOST_COMPARED)
    keys = (content_key(batch, fallbacks) for batch in first_batches)
    while True:
        with random_numbers, in_stage(trainer, stage, epoch):
            key = next(keys, None)
        if key is None:
            return
        yield key
