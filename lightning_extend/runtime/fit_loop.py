"""What a fit asks of the Trainer's training loop. Each change to the Trainer is a context that undoes itself."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from .internals import data_source, save_if_due_later
from .loaders import as_step_gets, edits_batches, variant


@contextmanager
def temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def has_validation_data(trainer: Trainer) -> bool:
    return data_source(trainer.fit_loop.epoch_loop.val_loop).is_defined()


def has_transfer_hooks(trainer: Trainer) -> bool:
    return edits_batches(trainer.lightning_module, "on_before_batch_transfer")


def epochs_done(trainer: Trainer) -> int:
    """The count that the loop holds against ``max_epochs``."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def has_ended(trainer: Trainer) -> bool:
    """Whether an earlier fit has used up the Trainer's epochs or steps."""
    epochs = epochs_done(trainer)
    out_of_epochs = trainer.max_epochs is not None and 0 < trainer.max_epochs <= epochs
    return out_of_epochs or 0 < trainer.max_steps <= trainer.global_step


def share_done(trainer: Trainer) -> float:
    """How much of the run is over after the present optimizer step, from 0 to 1.

    It is worked out anew each time, since epochs may differ in length, and a tuner may change the limits.
    """
    shares = [0.0]
    if trainer.max_steps > 0:
        shares.append(trainer.global_step / trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        of_epoch = 0.0
        if math.isfinite(trainer.num_training_batches):
            batches = trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.num_training_batches
            taken, whole = (math.ceil(count / trainer.accumulate_grad_batches) for count in batches)
            of_epoch = taken / whole
        shares.append((trainer.current_epoch + of_epoch) / trainer.max_epochs)
    return min(1.0, max(shares))


@contextmanager
def room_for_one_step(trainer: Trainer, checkpoint: dict[str, Any] | None) -> Iterator[None]:
    """Lets the Trainer take one more step, validate after it and stop, however far it or the ``checkpoint`` has got."""
    loop = trainer.fit_loop
    epochs, steps = epochs_done(trainer), trainer.global_step
    if checkpoint is not None:
        epochs, steps = checkpoint["epoch"] + 1, checkpoint["global_step"]
    changes: list[tuple[Any, str, Any]] = [
        (trainer, "check_val_every_n_epoch", 1),
        (loop, "min_epochs", 0),
        (loop.epoch_loop, "min_steps", None),
    ]
    if trainer.log_every_n_steps:  # type: ignore[attr-defined]
        changes.append((trainer, "log_every_n_steps", 1))
    if loop.max_epochs is not None and 0 < loop.max_epochs <= epochs:
        changes.append((loop, "max_epochs", epochs + 1))
    if 0 < trainer.max_steps <= steps:
        changes.append((loop.epoch_loop, "max_steps", steps + 1))
    if isinstance(trainer.val_check_interval, int):
        changes.append((trainer, "val_check_interval", 1))
    with ExitStack() as undo:
        for change in changes:
            undo.enter_context(temporarily(*change))
        yield


def shorten_epoch_to_one_batch(trainer: Trainer) -> None:
    """So that the progress bar ends full. The next fit counts its batches anew."""
    trainer.fit_loop.max_batches = 1


def save_checkpoints(trainer: Trainer) -> None:
    """Asks each ``ModelCheckpoint`` whose interval the run did not reach to save now."""
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            save_if_due_later(saver, trainer)


@contextmanager
def training_on(stand_in: Any, trainer: Trainer) -> Iterator[None]:
    """Meanwhile the Trainer reads ``stand_in`` in place of its training loader."""
    source = data_source(trainer.fit_loop)
    with temporarily(source, "instance", stand_in):
        yield


def load_rows(loader: DataLoader[Any], indices: list[int], trainer: Trainer) -> Any:
    """Those rows of a loader's data set as a step would get them, or None if the loader skips them."""
    rows = variant(loader, batch_sampler=[indices], num_workers=0, prefetch_factor=None, timeout=0)
    batch = next(iter(rows))
    return None if batch is None else as_step_gets(batch, trainer.lightning_module)
