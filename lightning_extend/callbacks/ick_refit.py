"""Re-fitting the final layer whenever a stage of the learning rate ends."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..analysis.calling import find_call
from ..analysis.final_layers import FinalLayers
from ..analysis.refit import Refit, RefitResult, refit
from ..batches import ModelIO
from ..errors import ExtendError
from ..model.containment import uncontained
from ..modules.add_classes import AddClasses
from ..modules.add_output import AddOutput
from ..reporting.terminal import progress
from ..runtime.internals import is_a
from ..runtime.loaders import Pass, precision, val_loaders
from ..runtime.settings import refuse_sharding
from .base import ResultCallback, is_ours
from .sampling import first_batches, training_data
from .stages import Stages, is_last_validation


class ICKRefit(ResultCallback):
    """Solves the final layer before the validation that follows each stage boundary, and keeps it if it is better.

    The gain, logged as ``ick/gain``, says whether training has converged.

    Args:
        layer: The head to re-fit, if the module has several.
        apply: False only measures, and leaves the run bit-identical.
        l2: The penalty on the weights. By default it is cross-validated on the training data.
        loader: The held-out data. By default the validation loaders.
        train_loader: The data to fit. By default the training loader.
    """

    result: RefitResult | None

    def __init__(
        self,
        layer: str | None = None,
        apply: bool = True,
        *,
        l2: float | None = None,
        loader: Iterable[Any] | None = None,
        train_loader: Iterable[Any] | None = None,
        io: ModelIO | None = None,
    ) -> None:
        super().__init__(io)
        if l2 is not None and not 0 <= l2 < math.inf:
            raise ExtendError(f"l2 is {l2}. Give a penalty of zero or more, or None to cross-validate it.")
        self.layer, self.apply, self.l2, self.loader, self.train_loader = layer, apply, l2, loader, train_loader
        self._reset()

    def _reset(self) -> None:
        self.result, self._stages, self._due = None, Stages(), False
        self._batches, self._epoch_length = 0, math.inf  # the longest epoch so far; a whole epoch, once known
        self._final: FinalLayers | Any = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(layer=self.layer)

    def state_dict(self) -> dict[str, Any]:
        result = self.result and (self.result.layers, [tuple(refit) for refit in self.result.history])
        lengths = (self._batches, self._epoch_length)
        return {"stages": asdict(self._stages), "due": self._due, "lengths": lengths, "result": result}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stages, self._due = Stages(**state["stages"]), state["due"]
        self._batches, self._epoch_length = state["lengths"]
        self.result = state["result"] and RefitResult(state["result"][0], [Refit(*row) for row in state["result"][1]])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._reset()
        refuse_sharding(trainer)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if self.apply and is_a(callback, "WeightAveraging", "StochasticWeightAveraging"):
                raise ExtendError(
                    f"{type(callback).__name__} keeps weights of its own, which a re-fit would not reach. "
                    "Use ICKRefit(apply=False), and call refit_classifier after fit."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if isinstance(pl_module, AddClasses | AddOutput) and pl_module.solved:
            self.report(RefitResult([], [Refit(epoch=trainer.current_epoch, step=self._step)]), trainer, pl_module)
            return
        model: Any = pl_module.model if is_ours(pl_module) else pl_module
        io = self.io_of(pl_module)
        if isinstance(pl_module, AddOutput):
            io = replace(io, scores=pl_module.name)
        if not (batches := first_batches(self._training_data(trainer), pl_module, 1)):
            raise ExtendError("ICKRefit has no training batch to read. Check the loader.")
        learning = [p for group in _groups(trainer) for p in group["params"] if p.requires_grad]
        with precision(trainer), uncontained(model):
            call = find_call(model, io, batches[0], [self.layer] if self.layer else [])
            self._final = FinalLayers(call, batches[0], self.layer, learning)
            self._final.follow_validation(batches[0])
            self._final.read(batches)  # so that a wrong target is an error now, not at the first boundary
        self._held_out(trainer, pl_module)
        self._stages.rate = self._stages.rate or self._rate(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches = max(self._batches, batch_idx + 1)
        last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        self._epoch_length = batch_idx + 1 if last else min(self._epoch_length, trainer.num_training_batches)
        if self._final is not None and trainer.global_step != self._step:
            self._step = trainer.global_step
            self._due |= self._stages.passes(self._rate(trainer), trainer.current_epoch, -1 if last else batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._final is not None and (self._due or is_last_validation(trainer, self._epoch_length)):
            self._refit(trainer, pl_module, self.apply)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._final is not None and not trainer.enable_validation:
            last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
            if self._due or last or trainer.should_stop:
                self._refit(trainer, pl_module, self.apply)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.result is None:  # stopped early, within the first stage; no checkpoint would hold a change now
            self._refit(trainer, pl_module, apply=False)
        self._final = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._final = None

    def _refit(self, trainer: Trainer, pl_module: LightningModule, apply: bool) -> None:
        history = self.result.history if self.result else []
        if history and history[-1].step == trainer.global_step:  # a resumed run may validate again
            return
        limit = trainer.limit_train_batches
        if trainer.num_training_batches == math.inf and self._epoch_length == math.inf:  # the data may have no end
            limit = self._batches
        train = Pass(self._training_data(trainer), pl_module.trainer, limit=limit)
        val = chain.from_iterable(self._held_out(trainer, pl_module))
        with precision(trainer), uncontained(self._final.call.model):
            if isinstance(pl_module, AddClasses) and pl_module.max_cannibalisation:
                pl_module.addition.calibration.shift.zero_()  # it is calibrated anew next
            self._final.find()
            found = refit(
                self._final,
                progress(train, "Re-fitting the final layer"),
                filter(self._final.call.io.has_target, val),
                apply,
                self.l2,
                trainer.world_size > 1,
            )
        if found.accepted:  # momentum and moments belong to the weights that are gone
            for optimizer in trainer.optimizers:
                for parameter in (p for block in self._final.blocks for p in block.parameters):
                    optimizer.state.pop(parameter, None)
        self._due = False
        found = found._replace(epoch=trainer.current_epoch, step=trainer.global_step)
        self.report(RefitResult([block.name for block in self._final.blocks], [*history, found]), trainer, pl_module)

    def _training_data(self, trainer: Trainer) -> Any:
        return training_data(trainer, self.train_loader, "ICKRefit(train_loader=...)")

    def _held_out(self, trainer: Trainer, pl_module: LightningModule) -> list[Pass]:
        if self.loader is not None:
            return [Pass(self.loader, pl_module.trainer)]
        loaders = val_loaders(trainer) if trainer.enable_validation else {}
        if isinstance(pl_module, AddOutput) and len(loaders) > 1:
            loaders.pop("old", None)  # it has the labels of the base's task
        if not loaders:
            raise ExtendError(
                "ICKRefit judges a re-fit on held-out data. Give fit a validation loader, or set loader=."
            )
        return [Pass(loader, pl_module.trainer, limit=trainer.limit_val_batches) for loader in loaders.values()]

    def _rate(self, trainer: Trainer) -> float:
        weight = self._final.blocks[0].layer.weight
        group = next(group for group in _groups(trainer) if any(p is weight for p in group["params"]))
        return float(group.get("lr") or 0)


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
