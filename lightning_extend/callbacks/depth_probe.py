"""Before training: which depth still holds the new target."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..analysis.probe import MAX_ROWS, ProbeResult, probe_along
from ..analysis.route import find_route
from ..batches import ModelIO
from ..errors import ExtendError
from ..modules.base import ExtendModule
from ..runtime.loaders import Pass, train_loader
from ..runtime.ranks import gather
from .base import ResultCallback
from .sampling import as_in_validation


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
        max_rows: int = MAX_ROWS,
        loader: Iterable[Any] | None = None,
        io: ModelIO | None = None,
    ) -> None:
        super().__init__(io)
        self.task, self.layers, self.max_rows, self.loader = task, layers, max_rows, loader

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        known: Any = pl_module.probe if isinstance(pl_module, ExtendModule) else None
        if trainer.global_step and trainer.ckpt_path is not None:  # The run that is resumed has shown it.
            self.result = known
        elif known is not None and self.layers is None and self.loader is None:
            self.report(known, trainer, pl_module, now=True)
        else:
            self.report(self._probe(trainer, pl_module), trainer, pl_module, now=True)

    def _probe(self, trainer: Trainer, pl_module: LightningModule) -> ProbeResult:
        loader = train_loader(trainer) if self.loader is None else self.loader
        if loader is None:
            raise ExtendError("DepthProbe has no data. Give the Trainer a training loader, or set loader=.")
        find = partial(find_route, io=self.io_of(pl_module), transferred=True)
        task: Any = self.task
        if isinstance(pl_module, ExtendModule):
            route_for = partial(find, pl_module.network, steps=())
            task = task or pl_module.task
        else:
            route_for = partial(find, pl_module)
        batches = Pass(loader, trainer, "train", shard=False, shuffle=True)
        # Every rank runs the model, which a sharded one needs, and all take rank zero's answer.
        with as_in_validation(trainer):
            result = probe_along(route_for, batches, task, self.layers, self.max_rows)
        return gather(result, trainer)[0]
