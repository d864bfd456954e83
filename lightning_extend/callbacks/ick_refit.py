"""Re-fitting the final layer whenever a stage of the learning rate ends."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from ..analysis.final_layers import FinalLayers
from ..analysis.refit import Refit, RefitResult, loss_of, refit
from ..analysis.route import find_route, plain_model
from ..batches import ModelIO
from ..errors import ExtendError
from ..model.containment import uncontained
from ..modules.add_classes import AddClasses
from ..modules.add_output import AddOutput
from ..reporting.terminal import progress
from ..runtime.internals import callbacks_of, is_a
from ..runtime.loaders import Pass, train_loaders, val_loaders
from ..runtime.settings import refuse_sharding
from .base import ResultCallback, io_of_module
from .sampling import as_in_validation, training_data
from .stages import Stages, is_last_validation


class ICKRefit(ResultCallback):
    """Solves the final layer before the validation that follows each stage boundary, and keeps it if it is better.

    Better is more accurate on held-out data, and no worse by the module's own loss. The gain, logged as
    ``ick/gain``, says whether training has converged.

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
        self._stages = Stages()
        self._due = False
        self._batches = 0  # The longest epoch so far.
        self._epoch_length = math.inf  # A whole epoch, once it is known.
        self._final: FinalLayers | Any = None

    @property
    def state_key(self) -> str:
        return type(self).__qualname__ + repr({"layer": self.layer})

    def state_dict(self) -> dict[str, Any]:
        result = self.result and (self.result.layers, [tuple(refit) for refit in self.result.history])
        lengths = (self._batches, self._epoch_length)
        return {"stages": asdict(self._stages), "due": self._due, "lengths": lengths, "result": result}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stages, self._due = Stages(**state["stages"]), state["due"]
        self._batches, self._epoch_length = state["lengths"]
        self.result = state["result"] and RefitResult(state["result"][0], [Refit(*row) for row in state["result"][1]])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        self._reset()
        refuse_sharding(trainer)
        for callback in callbacks_of(trainer):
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
        training = Pass(self._training_data(trainer), trainer, "train", shard=False, shuffle=True, limit=1)
        first = next(iter(training), None)
        if first is None:
            raise ExtendError("ICKRefit has no training batch to read. Check the loader.")
        io = self._io_of_head(pl_module)
        # A validation step is traced on a batch of its own kind, and training batches are then given that form.
        held_out = (next(iter(batches), None) for batches in self._held_out(trainer, pl_module, shard=False))
        example = next((batch for batch in held_out if batch is not None and io.has_target(batch)), first)
        learning = [p for group in _groups(trainer) for p in group["params"] if p.requires_grad]
        with as_in_validation(trainer), uncontained(plain_model(pl_module)):
            route = find_route(pl_module, example, io, head=self.layer, transferred=True)
            self._final = FinalLayers(route, example, self.layer, learning)
            self._final.read([(first, None)])  # A wrong target is then an error now, not at the first boundary.
            if self.apply:
                loss_of(self._final, transferred=True)(example, 0)  # And so is a loss that cannot be computed.
        self._stages.rate = self._stages.rate or self._rate(trainer)

    def _io_of_head(self, pl_module: LightningModule) -> ModelIO:
        io = self.io_of(pl_module)
        if isinstance(pl_module, AddOutput):
            return replace(io, scores=pl_module.name)
        # Another callback's ``scores`` may well name the old head, which is not the one to re-fit.
        return io if self.io is not None else replace(io, scores=io_of_module(pl_module).scores)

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
        held_out = self._held_out(trainer, pl_module)
        train = progress(self._training_batches(trainer), "Re-fitting the final layer")
        loss = loss_of(self._final, transferred=True)
        with as_in_validation(trainer):
            found = refit(self._final, train, held_out, loss, apply, self.l2, trainer.world_size > 1)
        if found.accepted:  # momentum and moments belong to the weights that are gone
            for optimizer in trainer.optimizers:
                for parameter in (p for block in self._final.blocks for p in block.parameters):
                    _forget(optimizer, parameter)
        self._due = False
        found = found._replace(epoch=trainer.current_epoch, step=trainer.global_step)
        self.report(RefitResult([block.name for block in self._final.blocks], [*history, found]), trainer, pl_module)

    def _training_data(self, trainer: Trainer) -> Any:
        return training_data(trainer, self.train_loader, "ICKRefit(train_loader=...)")

    def _training_batches(self, trainer: Trainer) -> Iterator[tuple[Any, Tensor | None]]:
        """The batches of every loader that the run reads, each with the weights that its sampler gives its rows."""
        limit = trainer.limit_train_batches
        if trainer.num_training_batches == math.inf and self._epoch_length == math.inf:  # The data may have no end.
            limit = self._batches
        for loader in train_loaders(trainer) if self.train_loader is None else [self.train_loader]:
            for loaded in Pass(loader, trainer, "train", limit=limit).loaded():
                yield loaded.batch, loaded.weights

    def _held_out(self, trainer: Trainer, pl_module: LightningModule, shard: bool = True) -> list[Iterable[Any]]:
        """The held-out loaders, each at the position of its ``dataloader_idx``."""
        if self.loader is not None:
            return [Pass(self.loader, trainer, "val", shard=shard)]
        loaders = val_loaders(trainer) if trainer.enable_validation else {}
        if not loaders:
            raise ExtendError(
                "ICKRefit judges a re-fit on held-out data. Give fit a validation loader, or set loader=."
            )
        passes: list[Iterable[Any]] = []
        for index, (name, loader) in enumerate(loaders.items()):
            if name == "old" and isinstance(pl_module, AddOutput) and len(loaders) > 1:
                passes.append([])  # It has the labels of the base's task.
            else:
                passes.append(Pass(loader, trainer, "val", index, shard=shard, limit=trainer.limit_val_batches))
        return passes

    def _rate(self, trainer: Trainer) -> float:
        weight = self._final.blocks[0].layer.weight
        group = next(group for group in _groups(trainer) if any(p is weight for p in group["params"]))
        return float(group.get("lr") or 0)


def _forget(optimizer: Optimizer, parameter: Tensor) -> None:
    """Leaves the optimizer as if it had never stepped this parameter."""
    if isinstance(optimizer, Adagrad) and (state := optimizer.state.get(parameter)):
        # An older torch makes Adagrad's state only in the constructor, and fails without it.
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.pop(parameter, None)


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
