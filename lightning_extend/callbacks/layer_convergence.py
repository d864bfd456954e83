"""Which layers are still changing."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..analysis.convergence import FixedInputs, SimilarityResult, similarities
from ..analysis.route import find_route
from ..batches import ModelIO
from ..modules.base import ExtendModule
from ..runtime.loaders import Pass, val_loaders
from ..runtime.ranks import gather
from ..runtime.settings import refuse_sharding
from .base import ResultCallback
from .sampling import as_in_validation, training_data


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
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            refuse_sharding(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        held_out = next(iter(val_loaders(trainer).values()), None) if self.loader is None else self.loader
        loader = training_data(trainer, held_out, "LayerConvergence(loader=...)")
        batches = Pass(loader, trainer, "train" if held_out is None else "val", shard=False, shuffle=True)
        finder = partial(find_route, io=self.io_of(pl_module), transferred=True)
        model: Any = pl_module
        if isinstance(pl_module, ExtendModule):
            finder = partial(finder, steps=())
            model = pl_module.network
        with as_in_validation(trainer):
            self._fixed = FixedInputs(finder, model, batches, self.layers, self.examples)
            self._before = self._fixed.subspaces()
        self._step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fixed is None or trainer.global_step == self._step:
            return
        with as_in_validation(trainer):
            now = self._fixed.subspaces()
        directions = {layer: basis.shape[1] for layer, basis in now.items()}
        # BatchNorm statistics differ between ranks.
        scores, directions = gather((similarities(self._before, now), directions), trainer)[0]
        self._before = now
        self._step = trainer.global_step

        earlier = self.result.history if self.result else {}
        times = self.result.times if self.result else []
        history = {layer: [*earlier.get(layer, [math.nan] * len(times)), score] for layer, score in scores.items()}
        result = SimilarityResult(
            history, [*times, self._step], directions, self._fixed.examples, axis="step", against="the reading before"
        )
        self.report(result, trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget()
