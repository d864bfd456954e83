"""Before training: which depth still holds the new target."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..analysis.probe import probe_depths
from ..batches import ModelIO
from ..errors import ExtendError
from ..reporting.terminal import show
from ..runtime.loaders import Pass, precision, train_loader
from ..runtime.publishing import publish
from .base import ResultCallback, is_ours


class DepthProbe(ResultCallback):
    """Shows and logs each depth's probe score, as ``probe/<layer>``, before the first step. It only reports.

    Args:
        task: "regression", "binary", "multiclass" or "multilabel". By default the module's, else read from the targets.
        layers: The taps to score. By default every depth.
        max_rows: The size of the sample.
        loader: The data to probe. By default the training loader.
    """

    def __init__(
        self,
        task: str | None = None,
        *,
        layers: list[str] | None = None,
        max_rows: int = 2048,
        loader: Iterable[Any] | None = None,
        io: ModelIO | None = None,
    ) -> None:
        super().__init__(io)
        self.task, self.layers, self.max_rows, self.loader = task, layers, max_rows, loader

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step:  # a resumed run has shown it
            self.result = getattr(pl_module, "probe", None) if is_ours(pl_module) else None
            return
        ours: Any = pl_module if is_ours(pl_module) else None
        result = getattr(ours, "probe", None) if self.layers is None and self.loader is None else None
        if result is None:
            loader = train_loader(trainer) if self.loader is None else self.loader
            if loader is None:
                raise ExtendError("DepthProbe has no data. Give the Trainer a training loader, or set loader=.")
            # Every rank runs the model, which a sharded one needs, and all take rank zero's answer.
            with precision(trainer):
                result = probe_depths(
                    ours.network if ours else pl_module,
                    Pass(loader, pl_module.trainer, shard=False, shuffle=True),
                    self.task or getattr(ours, "task", None),
                    io=self.io_of(pl_module),
                    layers=self.layers,
                    max_rows=self.max_rows,
                )
            result = trainer.strategy.broadcast(result)
        self.result = result
        publish(result, trainer, pl_module)
        show(result)
