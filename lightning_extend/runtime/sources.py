"""The loaders that a Trainer would ask for, made without moving its run on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from ..errors import ExtendError
from .content import MOST_COMPARED, content_keys
from .copies import is_indexed, stream_copy
from .epochs import first_epoch_served, serving, stated_epochs, steps_per_epoch
from .internals import data_source, reload_interval
from .randomness import OwnRandomNumbers
from .ranks import gather
from .sampling import draws_of, loader_of
from .stages import in_stage

# A run with no stated end is followed for this many reloads. The second half of them must bring nothing new.
TRIAL_RELOADS = 64
UNSTATED_EPOCHS = 1000  # Lightning puts this in place of a max_epochs that was not given.


def train_loader(trainer: Trainer) -> Any:
    """The training loader as the user gave it, or None. Lightning has no public way to it before training starts."""
    with OwnRandomNumbers(trainer), in_stage(trainer, "train"):
        return _make_train_loader(trainer)


def train_loaders(trainer: Trainer) -> Iterator[Any]:
    """Each training loader that the run would read: one, unless the Trainer reloads it between epochs.

    A loader that repeats an earlier one is left out. Call it on every rank: they all get as many loaders.
    """
    if not reload_interval(trainer) or not data_source(trainer.fit_loop).is_defined():
        yield train_loader(trainer)
        return

    has_end = trainer.max_steps > 0 or stated_epochs(trainer) not in (None, UNSTATED_EPOCHS)
    seen = _SeenLoaders(trainer)
    for number, loader in enumerate(_reloaded(trainer)):
        if not has_end and number == TRIAL_RELOADS:
            return
        if not any(gather(seen.is_new(loader), trainer)):
            continue
        if not has_end and number >= TRIAL_RELOADS // 2:
            raise ExtendError(
                f"reload_dataloaders_every_n_epochs still brings new training data after {number} reloads, and the "
                "run has no stated end, so its data cannot all be read. Set max_steps, or max_epochs to other than "
                f"{UNSTATED_EPOCHS}, which is Lightning's default."
            )
        yield loader


def val_loaders(trainer: Trainer) -> dict[str, Any]:
    """The validation loaders by name (a mapping's keys, else positions). Empty if validation is off."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    source = data_source(loop)
    if not source.is_defined() or trainer.limit_val_batches == 0:
        return {}
    with OwnRandomNumbers(trainer), in_stage(trainer, "val"):
        loaders = source.dataloader()
    loaders = getattr(loaders, "iterables", loaders)
    if isinstance(loaders, Mapping):
        return {str(name): loader for name, loader in loaders.items()}
    if isinstance(loaders, list | tuple) and all(isinstance(loader, DataLoader) for loader in loaders):
        return {str(index): loader for index, loader in enumerate(loaders)}
    return {} if loaders is None else {"0": loaders}


def _make_train_loader(trainer: Trainer) -> Any:
    source = data_source(trainer.fit_loop)
    loader = source.dataloader() if source.is_defined() else None
    return getattr(loader, "original", loader)  # With cache="dataset" the source holds a stand-in.


def _reloaded(trainer: Trainer) -> Iterator[Any]:
    """The loader of each reload, up to the end of the run."""
    random_numbers = OwnRandomNumbers(trainer)
    end = stated_epochs(trainer)
    epoch = 0
    steps = 0
    while (end is None or epoch < end) and not 0 < trainer.max_steps <= steps:
        with random_numbers, in_stage(trainer, "train", epoch):
            loader = _make_train_loader(trainer)
        # An epoch of unknown length takes at least one step.
        epoch_steps = min(gather(steps_per_epoch(loader, trainer) or 1, trainer))
        epochs = range(epoch, epoch + reload_interval(trainer))
        if end is not None:
            epochs = epochs[: end - epoch]
        if trainer.max_steps > 0:
            epochs = epochs[: math.ceil((trainer.max_steps - steps) / epoch_steps)]
        yield serving(loader, epochs)
        epoch = epochs.stop
        steps += epoch_steps * len(epochs)


class _SeenLoaders:
    """Tells whether a reload brings other data. It reads batches to find out, and runs no model."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._contents: set[Any] = set()
        self._last_data: Any = None
        self._last_glance: Any = None

    def is_new(self, loader: Any) -> bool:
        trainer = self._trainer
        if is_indexed(loader):
            draws = draws_of(loader, trainer, "train")
            rows = hash((frozenset(draws.rows), frozenset((draws.weights() or {}).items())))
            batches = loader_of(loader, draws.shuffled().batches)
        else:
            rows = None
            batches = stream_copy(loader, trainer)
        keys = content_keys(batches, trainer, "train", first_epoch_served(loader))

        # The first batch shows if the same data set was pointed at other rows.
        data = getattr(loader, "dataset", loader)
        glance = (rows, next(keys, None))
        if data is self._last_data and glance == self._last_glance:
            return False
        self._last_data = data
        self._last_glance = glance

        later_keys = tuple(keys)
        if len(later_keys) + 1 >= MOST_COMPARED:  # Its other batches were not read, and may be new.
            return True
        content = (glance, hash(later_keys))
        is_new = content not in self._contents
        self._contents.add(content)
        return is_new
