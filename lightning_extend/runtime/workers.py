"""One set of workers for a run's extra passes over the same data, since a spawned worker takes seconds to start.

A spawned worker knows only what was pickled for it. So a set serves again only while the data pickles as it did then.
"""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader

from ..logs import Fallbacks
from ..torch_internals import stop_workers
from .copies import is_indexed, variant
from .internals import callbacks_of
from .worker_side import Pickled, Requests, RestartingData, unchanged

MOST_IDLE = 4  # Sets of workers that wait for another pass. Each holds its memory meanwhile.
LARGEST_PICKLE = 2**28  # bytes. Each worker keeps it beside the copy that it reads from.
SETTINGS = ("num_workers", "prefetch_factor", "pin_memory", "timeout")


def from_shared_workers(batches: Iterable[Any], trainer: Trainer) -> Iterator[Any]:
    """The batches of a copy of a loader, which starts workers of its own only if they cannot be shared."""
    if _can_share(batches) and trainer.state.status == TrainerStatus.RUNNING:
        yield from SharedWorkers.of(trainer).read(batches, trainer.training)
    else:
        yield from batches


def _can_share(loader: Any) -> bool:
    """A stream's place is kept inside its workers, so only new ones are sure to give the same rows.

    Forked workers start at once, and see changes that no pickle shows.
    """
    if not is_indexed(loader) or not loader.num_workers or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork"


class _Workers:
    """One set, which loads for one pass at a time."""

    def __init__(self, loader: DataLoader[Any], pickled: Pickled, for_training: bool) -> None:
        self.dataset = loader.dataset
        self.for_training = for_training
        self._pickled = pickled
        self._requests = Requests()
        self._loader = variant(
            loader,
            dataset=RestartingData(pickled),
            sampler=self._requests,
            batch_sampler=None,
            collate_fn=unchanged,
            worker_init_fn=None,
            persistent_workers=True,
        )

    def can_serve(self, loader: DataLoader[Any], pickled: Pickled) -> bool:
        same_settings = all(getattr(loader, name) == getattr(self._loader, name) for name in SETTINGS)
        return same_settings and pickled.equals(self._pickled)

    def read(self, loader: DataLoader[Any]) -> Iterator[Any]:
        self._requests.start_pass(loader)
        return iter(self._loader)

    def stop(self) -> None:
        stop_workers(self._loader)


class SharedWorkers(Callback):
    """Keeps the workers between passes. It is among the Trainer's callbacks until the run ends or fails."""

    def __init__(self) -> None:
        self._busy: list[_Workers] = []
        self._idle: list[_Workers] = []  # The one that has waited longest comes first.
        self._fallbacks = Fallbacks()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A data set that holds the Trainer takes its callbacks along to the workers.

    @classmethod
    def of(cls, trainer: Trainer) -> "SharedWorkers":
        for callback in callbacks_of(trainer):
            if isinstance(callback, cls):
                return callback
        shared = cls()
        callbacks_of(trainer).append(shared)
        return shared

    def read(self, loader: Any, for_training: bool) -> Iterator[Any]:
        pickled = self._pickled(loader)
        if pickled is None:
            yield from loader
            return

        workers = self._take_idle(loader, pickled)
        if workers is None:
            self._stop_idle(lambda outdated: outdated.dataset is loader.dataset)
            workers = _Workers(loader, pickled, for_training)
        self._busy.append(workers)
        try:
            yield from workers.read(loader)
        except GeneratorExit:  # The reader has seen enough.
            self._give_back(workers)
            raise
        except BaseException:  # A worker may have died.
            workers.stop()
            raise
        self._give_back(workers)

    def _pickled(self, loader: DataLoader[Any]) -> Pickled | None:
        try:
            pickled = Pickled(loader)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            reason = f"the data cannot be pickled ({error})"
        else:
            if len(pickled.content) <= LARGEST_PICKLE:
                return pickled
            reason = f"each would hold {len(pickled.content) >> 20:,} MiB of the data set twice"
        self._fallbacks.give_up("sharing loader workers between passes", reason)
        return None

    def _take_idle(self, loader: DataLoader[Any], pickled: Pickled) -> _Workers | None:
        for workers in self._idle:
            if workers.can_serve(loader, pickled):
                self._idle.remove(workers)
                return workers
        return None

    def _stop_idle(self, is_unwanted: Callable[[_Workers], bool]) -> None:
        for workers in list(filter(is_unwanted, self._idle)):
            self._idle.remove(workers)
            workers.stop()

    def _give_back(self, workers: _Workers) -> None:
        if workers not in self._busy:  # The run has ended, and has stopped them.
            return
        self._busy.remove(workers)
        self._idle.append(workers)
        if len(self._idle) > MOST_IDLE:
            self._idle.pop(0).stop()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Few runs read the training data apart from their steps after this, so its workers free their memory."""
        self._stop_idle(lambda workers: workers.for_training)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        # Lightning is looping over the present list.
        trainer.callbacks = [other for other in callbacks_of(trainer) if other is not self]  # type: ignore[attr-defined]
        running = self._busy + self._idle
        self._busy, self._idle = [], []
        for workers in running:
            workers.stop()
