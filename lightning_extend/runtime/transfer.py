"""A batch as it was before it moved to the device, where hashing it would make a step wait."""

import copy
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from ..batches import tensors_in
from ..torch_internals import edit_count
from .loaders import edits_batches


class HostCopies:
    """Remembers the latest batch that the Trainer moved, on both sides."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._host: Any = None  # None if the move made no copy, or a hook may have edited it.
        self._moved: Any = None  # Kept alive, so that no other tensor can get the ids of its own.
        self._identity: list[tuple[int, int]] | None = None

    def was_edited(self, batch: Any) -> bool:
        """Whether a step's batch differs from the one that the Trainer has just moved."""
        return self._identity is not None and self._identity != _identity(batch)

    def on_host(self, batch: Any) -> Any:
        """The batch itself, unless it is the latest that was moved and nothing has edited it since."""
        return batch if self._host is None or self.was_edited(batch) else self._host

    @contextmanager
    def watching(self, trainer: Trainer) -> Iterator[None]:
        move = trainer.strategy.batch_to_device
        may_be_edited = edits_batches(trainer.lightning_module)

        def move_and_remember(batch: Any, *args: Any, **kwargs: Any) -> Any:
            host = _kept_apart(batch)
            moved = move(batch, *args, **kwargs)
            self._moved, self._identity = list(tensors_in(moved).values()), _identity(moved)
            is_a_copy = self._identity != _identity(host) and not may_be_edited
            self._host = host if is_a_copy else None
            return moved

        vars(trainer.strategy)["batch_to_device"] = move_and_remember
        try:
            yield
        finally:
            del vars(trainer.strategy)["batch_to_device"]
            self._forget()


def _kept_apart(batch: Any) -> Any:
    """A tokenizer's batch moves its tensors in place, so it is copied first."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_kept_apart, batch))
    return copy.copy(batch) if isinstance(batch, UserDict) else batch


def _identity(batch: Any) -> list[tuple[int, int]]:
    """A batch is known by its tensors and their edits, because DDP puts them into new containers."""
    return [(id(x), edit_count(x)) for x in tensors_in(batch).values()]
