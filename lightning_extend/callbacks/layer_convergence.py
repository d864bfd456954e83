"""Which layers are still changing."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..analysis.convergence import FixedInputs, SimilarityResult, similarities
from ..batches import ModelIO
from ..runtime.loaders import Pass, precision, val_loaders
from ..runtime.settings import refuse_sharding
from .base import ResultCallback, is_ours
from .sampling import training_data


class LayerConvergence(ResultCallback):
    """Logs ``svcca/<layer>`` after each epoch, and at each validation within one: the layer against its last reading.

    Args:
        layers: The layers to follow. By default every depth.
        examples: How many fixed inputs to keep. A layer is compared on at most a tenth as many directions.
        loader: Where to take them from. By default the first validation loader, else the training loader.
    """

    result: SimilarityResult | None

    def __init__(
        self,
        layers: list[str] | None = None,
        *,
        examples: int = 512,
        loader: Iterable[Any] | None = None,
        io: ModelIO | None = None,
    ) -> None:
        super().__init__(io)
        self.layers, self.examples, self.loader = layers, examples, loader
        self._forget()

    def _forget(self) -> None:
        self._fixed: FixedInputs | None = None
        self._before: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """Only the scores: the last reading is taken again from the restored weights."""
        return asdict(self.result) if self.result else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.result = SimilarityResult(**state)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_sharding(trainer)
            self.result = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = next(iter(val_loaders(trainer).values()), None) if self.loader is None else self.loader
        loader = training_data(trainer, loader, "LayerConvergence(loader=...)")
        model: Any = pl_module.network if is_ours(pl_module) else pl_module
        with precision(trainer):
            batches = Pass(loader, pl_module.trainer, shard=False, shuffle=True)
            self._fixed = FixedInputs(model, batches, self.layers, self.examples, self.io_of(pl_module))
            self._before, self._step = self._fixed.subspaces(), trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fixed is None or trainer.global_step == self._step:
            return
        with precision(trainer):
            now = self._fixed.subspaces()
        directions = {layer: basis.shape[1] for layer, basis in now.items()}
        # BatchNorm statistics differ between ranks.
        scores, directions = trainer.strategy.broadcast((similarities(self._before, now), directions))
        self._before, self._step = now, trainer.global_step
        earlier, times = (self.result.history, self.result.times) if self.result else ({}, [])
        history = {layer: [*earlier.get(layer, [math.nan] * len(times)), score] for layer, score in scores.items()}
        found = (history, [*times, self._step], directions, self._fixed.examples, "step", "the reading before")
        self.report(SimilarityResult(*found), trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget()
