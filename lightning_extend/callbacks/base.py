"""What the callbacks share."""

from typing import Any, cast

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from ..batches import ModelIO
from ..reporting.result import Result
from ..reporting.terminal import show
from ..runtime.publishing import publish


def is_ours(pl_module: nn.Module) -> bool:
    """Whether this is AddClasses, AddOutput or AddLayer, and not somebody's own module."""
    return any(kind.__module__.startswith("lightning_extend.modules.") for kind in type(pl_module).__mro__)


# mypy would find each of the two parents' hooks at odds with the other's.
_OtherCallback: Any = pytorch_lightning.Callback


class AnyCallback(Callback, _OtherCallback):
    """A callback that a Trainer or a LightningCLI accepts, from ``lightning`` or from ``pytorch_lightning``."""


class ResultCallback(AnyCallback):
    """A callback with a finding: ``report`` keeps and logs it, and the latest one is printed when the run ends.

    A subclass that overrides ``teardown`` calls this one too.
    """

    def __init__(self, io: ModelIO | None = None) -> None:
        self.io = io
        self.result: Result | None = None
        self._unshown = False

    def io_of(self, pl_module: LightningModule) -> ModelIO:
        """The callback's own ``io=``, else the module's, else the default rules."""
        inherited = getattr(pl_module, "io", None)
        return self.io or (inherited if isinstance(inherited, ModelIO) else ModelIO())

    def model_of(self, pl_module: LightningModule) -> nn.Module:
        """What to call: the plain model of one of our modules, or what ``io`` finds in any other."""
        return cast(nn.Module, pl_module.model) if is_ours(pl_module) else self.io_of(pl_module).get_model(pl_module)

    def report(self, result: Result, trainer: Trainer, pl_module: LightningModule) -> None:
        """Call it on every rank."""
        self.result, self._unshown = result, True
        publish(result, trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._unshown and self.result is not None:
            show(self.result)
        self._unshown = False
