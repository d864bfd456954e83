"""The callbacks that count something on every validation or test batch."""

from collections.abc import Hashable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from ..analysis.route import Reading
from ..batches import ModelIO
from ..errors import ExtendError
from ..modules.base import ExtendModule
from ..reporting.result import Result
from ..runtime.internals import callbacks_of
from ..runtime.ranks import gather
from ..runtime.settings import refuse_sharding
from .base import ResultCallback
from .collector import Collector, Wants


class Monitor(ResultCallback):
    """Decides when to measure. A subclass writes ``wants``, ``update`` and ``conclude``.

    Monitors with the same ``io`` and ``loader`` share a collector, and the first of them acts for all.
    """

    def __init__(self, io: ModelIO | None, loader: Any) -> None:
        super().__init__(io)
        self.loader = loader
        self._metrics: dict[Any, Any] = {}
        self._group: list[Monitor] = []  # The monitors that this one acts for.
        self._collector: Collector | Any = None
        self._measured_at: int | None = None

    def wants(self, pl_module: LightningModule) -> Wants:
        return Wants()

    def update(self, loader: str, new: Reading, old: Reading | None, pl_module: LightningModule) -> None:
        """Adds a batch to ``self._metrics``, a dict of metrics made with ``sync_on_compute=False``."""
        raise NotImplementedError

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> Result:
        """The finding, from the metrics of all ranks."""
        raise NotImplementedError

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Once per run, when the module has its weights and its device."""

    def leave_device(self) -> None:
        """When a run has ended, well or not. Only the finding is kept."""
        self._metrics = {}
        if self._collector is not None:
            self._collector.forget_batches()

    def gathered(self, trainer: Trainer) -> dict[Any, Any]:
        """The metrics summed over the ranks, of which some may have seen no batch."""
        merged: dict[Hashable, Metric] = {}
        for metrics in gather(self._metrics, trainer):
            for key, metric in metrics.items():
                if merged.setdefault(key, metric) is not metric:
                    merged[key].merge_state(metric)
        return merged

    def _reads_own_loader(self, trainer: Trainer) -> bool:
        return self.loader is not None and not trainer.testing

    def _measure(self, monitors: list["Monitor"]) -> None:
        """A pass of its own, over ``loader=`` or else the validation loaders."""
        for monitor in monitors:
            monitor._metrics = {}
        self._collector.measure(monitors, self.loader)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measured_at = trainer.global_step
        for old_model in {monitor.wants(pl_module).old_model for monitor in self._group}:
            if old_model is not None:
                old_model.end_round()
        for monitor in self._group:
            monitor.report(monitor.conclude(monitor.gathered(trainer), trainer, pl_module), trainer, pl_module)

    # Lightning's hooks.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        refuse_sharding(trainer)
        io = self.io_of(pl_module)
        monitors = [callback for callback in callbacks_of(trainer) if isinstance(callback, Monitor)]
        group = [other for other in monitors if other.loader is self.loader and other.io_of(pl_module) == io]
        if self is group[0]:
            self._group = group
            self._collector = Collector(group, pl_module, io)
        else:
            self._group = []
            self._collector = group[0]._collector

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.loader is None and not trainer.enable_validation:
            raise ExtendError(
                f"{type(self).__name__} measures on validation data, and this run has no validation. Give fit a "
                "validation loader and the module a validation_step, or give the callback loader=."
            )
        self._measured_at = None
        self.start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.start(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._group and not self._reads_own_loader(trainer):
            for monitor in self._group:
                monitor._metrics = {}
            self._collector.begin_round()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._group and not self._reads_own_loader(trainer):
            self._collector.before_step(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._group and not self._reads_own_loader(trainer):
            self._collector.after_step(outputs, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The sanity check's batches were measured only so that a wrong setting fails early.
        if self._group and not trainer.sanity_checking:
            if self._reads_own_loader(trainer):
                self._measure(self._group)
            self._finish(trainer, pl_module)

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._group and not trainer.enable_validation:
            self._measure(self._group)
            self._finish(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last finding must be of the model that fit returns.
        replaced = isinstance(pl_module, ExtendModule) and pl_module.finish_training()
        if self._group and (replaced or self._measured_at != trainer.global_step):
            self._measure(self._group)
            self._finish(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.leave_device()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.leave_device()
        super().teardown(trainer, pl_module, stage)
