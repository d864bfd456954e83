"""Cleaning up after an error or Ctrl-C, when Lightning calls no hook of the module."""

from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer

from .internals import callbacks_of


class AfterFailure(Callback):
    """Calls ``clean_up`` after the other callbacks' ``on_exception``, even if one of those raises too.

    Those must come first, as one may save the run. Lightning would stop at the first that raises, so this callback
    stands first in the list, and calls them itself.
    """

    def __init__(self, clean_up: Callable[[], None]) -> None:
        self.clean_up = clean_up

    @classmethod
    def remove_from(cls, trainer: Trainer) -> None:
        others = [callback for callback in callbacks_of(trainer) if not isinstance(callback, cls)]
        trainer.callbacks = others  # type: ignore[attr-defined]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        being_called = callbacks_of(trainer)
        later = being_called[being_called.index(self) + 1 :]
        self.remove_from(trainer)
        being_called.clear()  # The Trainer has a new list by now. Lightning's loop over the old one ends here.
        try:
            for callback in later:
                callback.on_exception(trainer, pl_module, exception)
        finally:
            self.clean_up()
