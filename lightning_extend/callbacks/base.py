"""What the callbacks share."""

from dataclasses import fields, replace
from typing import Any

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer

from ..batches import ModelIO
from ..modules.base import ExtendModule
from ..reporting.result import Result
from ..reporting.terminal import show
from ..reporting.text import printable
from ..runtime.internals import callbacks_of
from ..runtime.publishing import publish

# mypy would find each of the two parents' hooks at odds with the other's.
_OtherCallback: Any = pytorch_lightning.Callback


class AnyCallback(Callback, _OtherCallback):
    """A callback that a Trainer or a LightningCLI accepts, from ``lightning`` or from ``pytorch_lightning``."""


class ResultCallback(AnyCallback):
    """A callback with a finding: ``report`` keeps and logs it, and the latest one is printed when the run ends.

    A finding lasts until the next fit, or until a run on another module. A subclass that overrides ``setup`` or
    ``teardown`` calls this one's too.
    """

    def __init__(self, io: ModelIO | None = None) -> None:
        self.io = io
        self.result: Result | None = None
        self._module: LightningModule | None = None
        self._unshown = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" or not self.is_about(pl_module):
            self._withdraw(trainer)
        self._module = pl_module

    def is_about(self, pl_module: LightningModule) -> bool:
        """Whether its finding, if it has one, is about this module."""
        return self._module is pl_module

    def io_of(self, pl_module: LightningModule) -> ModelIO:
        """The callback's own ``io=``. Else each field is the module's, or the one that the other callbacks agree on."""
        io = self.io or _shared_io(pl_module)
        # One of our modules has already taken its base out of the part that ``model`` names.
        return replace(io, model=None) if isinstance(pl_module, ExtendModule) else io

    def report(self, result: Result, trainer: Trainer, pl_module: LightningModule, now: bool = False) -> None:
        """Call it on every rank. With ``now`` it is printed at once, and not when the run ends."""
        self._withdraw(trainer)
        self.result = result
        self._unshown = not now
        publish(result, trainer, pl_module)
        if now:
            show(result)

    def _withdraw(self, trainer: Trainer) -> None:
        """Drops the finding and its keys, of which the next finding may not have all."""
        if self.result is not None:
            for key in self.result.scalars():
                trainer.callback_metrics.pop(printable(key), None)
        self.result = None
        self._unshown = False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._unshown and self.result is not None:
            show(self.result)
        self._unshown = False


def io_of_module(pl_module: LightningModule) -> ModelIO:
    """The module's ``io`` attribute, unless it means something else by that name."""
    io = getattr(pl_module, "io", None)
    return io if isinstance(io, ModelIO) else ModelIO()


def _shared_io(pl_module: LightningModule) -> ModelIO:
    io = io_of_module(pl_module)
    given = [c.io for c in callbacks_of(pl_module.trainer) if isinstance(c, ResultCallback) and c.io is not None]
    for field in fields(ModelIO):
        values = [getattr(other, field.name) for other in given if getattr(other, field.name) is not None]
        if getattr(io, field.name) is None and values and all(value == values[0] for value in values):
            io = replace(io, **{field.name: values[0]})
    return io
