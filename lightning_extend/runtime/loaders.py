"""Extra passes over a Trainer's data that leave its run exactly as it would have been."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ..errors import ExtendError

Stage = Literal["train", "val", "test"]


class Loaded(NamedTuple):
    """One batch of a pass."""

    batch: Any  # As a step gets it.
    indices: list[int] | None  # Its rows in the data set, if the loader has such a thing.
    weights: torch.Tensor | None  # How often the sampler draws each row, 1 on average. None if all are drawn alike.


def train_loaders(trainer: Trainer) -> Iterator[Any]:
    """Each training loader that the run would read: one, unless the Trainer reloads it between epochs."""
    yield train_loader(trainer)


def ranks_have_own_rows(loader: Any, trainer: Trainer) -> bool:
    """Whether each rank's loader is another, so that a row index means nothing on another rank."""
    return False


def train_loader(trainer: Trainer) -> Any:
    """The training loader as the user gave it, or None. Lightning has no public way to it before training starts."""
    source = trainer.fit_loop._data_source
    with isolate_rng():
        loader = source.dataloader() if source.is_defined() else None
    return getattr(loader, "original", loader)  # cache="dataset" puts a stand-in there


def val_loaders(trainer: Trainer) -> dict[str, Any]:
    """The validation loaders by name (a mapping's keys, else positions). Empty if validation is off."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    if not loop._data_source.is_defined() or trainer.limit_val_batches == 0:
        return {}
    with isolate_rng():
        loaders: Any = loop._data_source.dataloader()
    loaders = getattr(loaders, "iterables", loaders)
    if isinstance(loaders, Mapping):
        return {str(name): loader for name, loader in loaders.items()}
    if isinstance(loaders, list | tuple) and all(isinstance(loader, DataLoader) for loader in loaders):
        return {str(index): loader for index, loader in enumerate(loaders)}
    return {} if loaders is None else {"0": loaders}


def precision(trainer: Trainer) -> AbstractContextManager[Any]:
    """The autocast that the Trainer's steps run under. Hooks run outside it."""
    return trainer.precision_plugin.forward_context()


class Pass:
    """A loader's batches as a step would get them, without touching its workers, generator or the global RNG.

    Args:
        shard: Each rank reads its own share, with no row twice. Otherwise every rank reads all.
        shuffle: A fixed random order, so that the first batches of sorted data are a fair sample.
        limit: As the Trainer's ``limit_train_batches``.
        seed: For the random numbers of augmentation. By default they go on from the run's own.
    """

    def __init__(
        self,
        loader: Any,
        trainer: Trainer,
        stage: Stage = "train",
        index: int = 0,
        *,
        shard: bool = True,
        shuffle: bool = False,
        limit: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if isinstance(loader, Iterator):
            raise ExtendError(
                "The data is a one-shot iterator, so an extra pass would use up its batches. "
                "Give a DataLoader or a list of batches."
            )
        self.module, self.seed = trainer.lightning_module, seed
        share = slice(trainer.global_rank, None, trainer.world_size) if shard else slice(None)
        self.limit = limit if isinstance(limit, int) else None
        self.batches: Iterable[Any] = loader
        self.shuffled = False  # whether the first rows are a fair sample of all
        if isinstance(loader, list | tuple):
            self.batches = _some(list(loader), limit, shuffle)[share]
        elif isinstance(loader, DataLoader):
            if isinstance(loader.dataset, IterableDataset):
                # A shallow copy, so that an epoch counter in the data set does not advance.
                self.batches = variant(loader, dataset=copy.copy(loader.dataset))
            elif loader.batch_sampler is None:
                self.batches = variant(loader, sampler=_some(_drawn(loader.sampler), limit, shuffle)[share])
            else:
                batches = _some(_index_batches(loader, shuffle, is_limited(limit)), limit, False)[share]
                self.batches = variant(loader, batch_sampler=batches)
                self.shuffled = shuffle and loader.batch_size is not None

    def __length_hint__(self) -> int:
        try:
            return len(self.batches) if isinstance(self.batches, Sized) else 0
        except TypeError:  # a DataLoader over an iterable data set
            return 0

    def __iter__(self) -> Iterator[Any]:
        # The pass has random numbers of its own, swapped in for each batch: a reader may stop or raise at any one.
        with isolate_rng():
            if self.seed is not None:
                reseed(self.seed)
            batches, state = (as_step_gets(batch, self.module) for batch in self._raw()), _collect_rng_states()
        while True:
            with isolate_rng():
                _set_rng_states(state)
                batch, state = next(batches, None), _collect_rng_states()
            if batch is None:
                return
            yield batch

    def loaded(self) -> Iterator[Loaded]:
        order = self.batches.batch_sampler if isinstance(self.batches, DataLoader) else None
        for place, batch in enumerate(self):
            yield Loaded(batch, order[place] if isinstance(order, list) else None, None)

    def _raw(self) -> Iterator[Any]:
        if self.seed is not None and isinstance(self.batches, DataLoader):
            self.batches.generator = torch.Generator().manual_seed(self.seed)  # which seeds the workers
        yield from islice(self.batches, self.limit)


def reseed(seed: int) -> None:
    for start in (torch.manual_seed, random.seed, np.random.seed):
        start(seed)


def is_limited(limit: float) -> bool:
    """The whole number 1 is one batch, and the fraction 1.0 is all."""
    return isinstance(limit, int) or limit < 1


def variant(loader: DataLoader[Any], **changes: Any) -> Any:
    """The loader with other rows, and its own workers and random numbers. A subclass's ``__iter__`` still applies."""
    # A stateful loader's own iterator would need its own samplers.
    other = object.__new__(DataLoader if hasattr(loader, "state_dict") else type(loader))
    fresh = {"generator": torch.Generator().manual_seed(0), "persistent_workers": False, "_iterator": None}
    vars(other).update(vars(loader) | fresh | {"in_order": True} | changes)
    return other


def as_step_gets(batch: Any, module: LightningModule) -> Any:
    """A loader's batch after the Trainer's conversion, transfer hooks and move to the device."""
    trainer = module.trainer
    return trainer.strategy.batch_to_device(
        module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    )


def edits_batches(module: LightningModule, *more: str) -> bool:
    """Whether a hook of the user's may change a batch on or after its way to the device."""
    datamodule = module.trainer.datamodule  # type: ignore[attr-defined]
    hooks = ["transfer_batch_to_device", "on_after_batch_transfer", *more]
    return any(is_overridden(hook, owner) for hook in hooks for owner in (module, datamodule))


def _index_batches(loader: DataLoader[Any], shuffle: bool, limited: bool) -> list[list[int]]:
    sampler: Any = loader.sampler
    if loader.batch_size is None:  # the user's own batch sampler
        return _some(_drawn(loader.batch_sampler), 1.0, shuffle)
    if isinstance(sampler, WeightedRandomSampler):  # one epoch of it would miss many rows
        rows = sampler.weights.nonzero()[:, 0].tolist()
    elif isinstance(sampler, RandomSampler | SequentialSampler):
        rows = list(range(len(sampler.data_source)))
    elif isinstance(sampler, DistributedSampler):
        rows = list(range(len(loader.dataset)))  # type: ignore[arg-type]
    else:  # it may keep to a subset, and the rest may be the validation rows
        rows = _drawn(sampler)
    rows = _some(rows, 1.0, shuffle or (limited and not isinstance(sampler, SequentialSampler)))
    return [rows[start : start + loader.batch_size] for start in range(0, len(rows), loader.batch_size)]


def _drawn(sampler: Any) -> list[Any]:
    """One epoch of a sampler, from a copy, so that its generator does not advance."""
    sources = [getattr(part, "data_source", None) for part in (sampler, getattr(sampler, "sampler", None))]
    with isolate_rng():
        return list(copy.deepcopy(sampler, {id(source): source for source in sources}))


def _some(items: list[Any], limit: float, shuffle: bool) -> list[Any]:
    if shuffle:
        items = [items[i] for i in torch.randperm(len(items), generator=torch.Generator().manual_seed(0)).tolist()]
    return items[: limit if isinstance(limit, int) else int(len(items) * limit)]
