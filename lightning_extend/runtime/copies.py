"""Copies of a loader that can be read without disturbing it: they have their own workers, samplers and generator."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from ..errors import ExtendError
from ..torch_internals import forget_workers
from .internals import combining_mode, datamodule_of


def is_indexed(loader: Any) -> bool:
    """Whether a sampler chooses the loader's rows. Anything else is a stream of batches."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def variant(loader: DataLoader[Any], **changes: Any) -> Any:
    """The loader with other rows, and its own workers and random numbers. A subclass's ``__iter__`` still applies."""
    # A stateful loader's own iterator would need its own samplers.
    other = object.__new__(DataLoader if hasattr(loader, "state_dict") else type(loader))
    fresh = {"generator": torch.Generator().manual_seed(0), "persistent_workers": False, "in_order": True}
    vars(other).update(vars(loader) | fresh | changes)
    forget_workers(other)
    return other


def with_copied_samplers(loader: DataLoader[Any], trainer: Trainer) -> Any:
    """The loader with samplers whose generators and counters may advance."""
    samplers = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
    shared = [loader.dataset, trainer, trainer.lightning_module, datamodule_of(trainer)]
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        shared.append(getattr(sampler, "data_source", None))
    try:
        copied = copy.deepcopy(samplers, {id(value): value for value in shared})
    except TypeError as error:
        raise ExtendError(
            f"The loader's sampler cannot be copied ({error}), so an extra pass would change what it draws next. "
            "Give a sampler that holds no open file, lock or running generator."
        ) from error
    return variant(loader, **copied)


def stream_copy(loader: Any, trainer: Trainer, seed: int | None = None) -> Iterable[Any]:
    """One epoch of any loader, or of several together, as the training loop would read it.

    ``seed`` is for the workers.
    """
    if isinstance(loader, Iterator) and not isinstance(loader, CombinedLoader):
        raise ExtendError(
            "The data is a one-shot iterator, so an extra pass would use up its batches. "
            "Give a DataLoader or a list of batches."
        )
    if isinstance(loader, CombinedLoader):
        return _Together(loader.iterables, combining_mode(loader), trainer, seed)
    if _holds_loaders(loader):
        return _Together(loader, "max_size_cycle", trainer, seed)
    if not isinstance(loader, DataLoader):
        return loader
    if is_indexed(loader):
        copied = with_copied_samplers(loader, trainer)
    else:
        # The copy is shallow, which is enough to keep an epoch counter in the data set from advancing.
        copied = variant(loader, dataset=copy.copy(loader.dataset))
    copied.generator.manual_seed(seed or 0)
    return copied


def length_of(batches: Any) -> int | None:
    """The number of batches, if it is known. A DataLoader has a ``__len__`` even where its data set has none."""
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


class _Together:
    """Several loaders, whose batches come in one collection."""

    def __init__(self, loaders: Any, mode: Any, trainer: Trainer, seed: int | None) -> None:
        self._combined = CombinedLoader(loaders, mode)
        self._combined.flattened = [stream_copy(loader, trainer, seed) for loader in self._combined.flattened]

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch, _, _ in self._combined:
                yield batch
        finally:
            self._combined.reset()

    def __len__(self) -> int:
        lengths = [len(loader) for loader in self._combined.flattened]
        rule = {"min_size": min, "sequential": sum}.get(combining_mode(self._combined), max)
        return rule(lengths)  # type: ignore[operator]


def _holds_loaders(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], DataLoader) or _holds_loaders(value[0])


def refuse_running_iterator(loader: Any) -> None:
    """Such a subclass, as timm's ``MultiEpochsDataLoader``, would give a copy the batches of the run itself."""
    # timm leaves its ``iterator`` empty until the first epoch, so the value would not show it.
    if isinstance(loader, DataLoader) and hasattr(loader, "iterator"):
        raise ExtendError(
            f"{type(loader).__name__} keeps one iterator running over all epochs, so it cannot be read apart from the "
            "run. Use a DataLoader with persistent_workers=True."
        )
