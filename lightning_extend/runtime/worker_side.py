"""How a running worker starts each pass as a new one would. Workers import this file, so it does without Lightning."""

import io
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Pickled:
    """What a loader would give to new workers: its data set, ``collate_fn`` and ``worker_init_fn``.

    Tensors and multiprocessing's objects stay outside the pickle, because workers share them and see them change.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.shared: list[Any] = []
        file = io.BytesIO()
        _Pickler(file, self.shared).dump((loader.dataset, loader.collate_fn, loader.worker_init_fn))
        self.content = file.getvalue()

    def equals(self, other: "Pickled") -> bool:
        return self.content == other.content and list(map(id, self.shared)) == list(map(id, other.shared))

    def load(self) -> tuple[Any, Any, Any]:
        return _Unpickler(io.BytesIO(self.content), self.shared).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor) and not type(value).__module__.startswith("multiprocessing."):
            return None
        self._shared.append(value)
        return len(self._shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


class Request(NamedTuple):
    """One batch of one pass. ``key`` is a list of the data set's keys if the loader makes the batches."""

    pass_number: int
    seed: int
    key: Any
    is_batched: bool


class Requests:
    """A sampler for one pass after another."""

    def __init__(self) -> None:
        self._pass = Request(0, 0, None, False)
        self._keys: Iterable[Any] = ()

    def start_pass(self, loader: DataLoader[Any]) -> None:
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))
        self._keys = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._pass = Request(self._pass.pass_number + 1, seed, None, loader.batch_sampler is not None)

    def __iter__(self) -> Iterator[Request]:
        return (self._pass._replace(key=key) for key in self._keys)


class RestartingData(Dataset[Any]):
    """Gives whole batches. For each pass, each worker takes a new copy of the data, and is seeded and initialised."""

    def __init__(self, pickled: Pickled) -> None:
        self._pickled = pickled
        self._pass_number: int | None = None
        self._dataset: Any = None
        self._collate: Any = None

    def __getitem__(self, request: Request) -> Any:
        if request.pass_number != self._pass_number:
            self._restart(request.seed)
            self._pass_number = request.pass_number
        dataset = self._dataset
        if not request.is_batched:
            return self._collate(dataset[request.key])
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(request.key))
        return self._collate([dataset[key] for key in request.key])

    def _restart(self, base_seed: int) -> None:
        worker = get_worker_info()
        assert worker is not None
        self._dataset, self._collate, initialise = self._pickled.load()
        seed = base_seed + worker.id
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        # The user's code asks this frozen record for its own data set and seed.
        object.__setattr__(worker, "dataset", self._dataset)
        object.__setattr__(worker, "seed", seed)
        if initialise is not None:
            initialise(worker.id)


def unchanged(batch: Any) -> Any:
    return batch
