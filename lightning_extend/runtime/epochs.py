"""How long a run is, and which of its epochs a loader serves."""

import copy
import math
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from .copies import is_indexed, length_of
from .internals import adds_distributed_sampler

SERVED = "_lightning_extend_epochs"


def serving(loader: Any, epochs: range) -> Any:
    """The loader, marked as made for those epochs. A pass over it then runs in the first of them."""
    if not isinstance(loader, DataLoader):
        return loader
    marked = copy.copy(loader)
    vars(marked)[SERVED] = epochs
    return marked


def epochs_served(loader: Any) -> range | None:
    """The epochs that a reloaded loader was made for. None if it serves the whole run."""
    return getattr(loader, SERVED, None)


def first_epoch_served(loader: Any) -> int | None:
    epochs = epochs_served(loader)
    return None if epochs is None else epochs.start


def is_limited(limit: float) -> bool:
    """The whole number 1 is one batch, and the fraction 1.0 is all."""
    return isinstance(limit, int) or limit < 1


def within_limit(batches: int, limit: float) -> int:
    """How many of so many batches a ``limit_train_batches`` leaves."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def steps_per_epoch(loader: Any, trainer: Trainer) -> int | None:
    """The optimizer steps that the Trainer takes in an epoch of this loader. None if it has no length."""
    batches = length_of(loader)
    limit = trainer.limit_train_batches
    if batches is None:
        if not isinstance(limit, int):
            return None
        batches = limit
    elif is_indexed(loader) and adds_distributed_sampler(trainer) and not hasattr(loader.sampler, "num_replicas"):
        batches = math.ceil(batches / trainer.world_size)
    return max(1, math.ceil(within_limit(batches, limit) / trainer.accumulate_grad_batches))


def stated_epochs(trainer: Trainer) -> int | None:
    """``max_epochs``, or None if it sets no end."""
    epochs = trainer.max_epochs
    return None if epochs is None or epochs < 0 else max(epochs, 1)


def epochs_of_run(loader: Any, trainer: Trainer) -> int | None:
    """How many epochs of this loader the run lasts. None if that is not known."""
    ends = [stated_epochs(trainer)]
    steps = steps_per_epoch(loader, trainer)
    if trainer.max_steps > 0 and steps is not None:
        ends.append(math.ceil(trainer.max_steps / steps))
    return min((end for end in ends if end is not None), default=None)
