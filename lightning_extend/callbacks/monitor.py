"""The callbacks that count something on every validation or test batch."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..modules.base import ExtendModule
from ..reporting.result import Result
from ..reporting.terminal import progress
from ..runtime.loaders import Pass, precision, val_loaders
from ..runtime.ranks import Unpadded, gather
from .base import ResultCallback, is_ours
from .watch import SCORES, Outputs, Overhear, run


class Seen(NamedTuple):
    """One batch. ``old`` is empty without an old model."""

    new: Outputs
    old: Outputs
    target: Tensor | None
    mask: Tensor | None

    def first(self, rows: int) -> "Seen":
        return Seen(*Inputs(tuple(self), {}).map(lambda x: x[:rows]).args)


class Monitor(ResultCallback):
    """Decides when to measure and on which rows. A subclass writes ``update`` and ``conclude``.

    Monitors that see the same batches form a team, whose first member computes the outputs for all.
    """

    labelled = True  # whether it needs targets, in at least one loader

    def __init__(self, io: ModelIO | None, loader: Any) -> None:
        super().__init__(io)
        self.loader = loader
        self._team: list[Monitor] = [self]
        self._metrics: dict[Any, Any] = {}
        self._ears: dict[str, Overhear] = {}
        self._measured_at: int | None = None

    def update(self, loader: str, seen: Seen, pl_module: LightningModule) -> None:
        """Adds a batch to ``self._metrics``, a dict of metrics made with ``sync_on_compute=False``."""
        raise NotImplementedError

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> Result:
        """The finding, from the metrics of all ranks."""
        raise NotImplementedError

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Once per run, when the module has its weights and its device."""

    def read(self, output: Any, pl_module: LightningModule) -> Outputs:
        """What this monitor needs of the model's output."""
        return {SCORES: self.io_of(pl_module).get_scores(output)}

    def layers(self, pl_module: LightningModule) -> list[str]:
        """The layers whose outputs it needs too."""
        return []

    def old_outputs(self, inputs: Inputs, pl_module: LightningModule) -> Outputs:
        return {}

    def step_suffices(self, pl_module: LightningModule) -> bool:
        """Whether the scores that one of our own modules returned from its step can stand for the model's."""
        return True

    # One batch.

    def _read_all(self, output: Any, pl_module: LightningModule) -> Outputs:
        return {key: x for member in self._team for key, x in member.read(output, pl_module).items()}

    def _all_layers(self, pl_module: LightningModule) -> list[str]:
        return [layer for member in self._team for layer in member.layers(pl_module)]

    def _new_outputs(self, inputs: Inputs, pl_module: LightningModule) -> Outputs:
        model, layers = self.model_of(pl_module), self._all_layers(pl_module)
        return run(model, inputs, lambda output: self._read_all(output, pl_module), pl_module, layers)

    def _unpack(self, batch: Any, pl_module: LightningModule, loaders: int) -> tuple[Inputs, Tensor | None]:
        io = self.io_of(pl_module)
        required = loaders == 1 and any(member.labelled for member in self._team)
        target = io.get_target(batch) if required or io.has_target(batch) else None
        # Copies, because a step may edit its batch.
        inputs = io.get_inputs(batch, self.model_of(pl_module)).map(torch.clone)
        return inputs, None if target is None else target.clone()

    def _before_step(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self is not self._team[0] or self._uses_own_loader(trainer):
            return
        self._batch, name = self._unpack(batch, pl_module, len(self._loaders)), list(self._loaders)[dataloader_idx]
        if not is_ours(pl_module):
            if name not in self._ears:
                model, layers = self.model_of(pl_module), self._all_layers(pl_module)
                self._ears[name] = Overhear(pl_module, model, lambda out: self._read_all(out, pl_module), layers)
            self._ears[name].begin(self._batch[0])

    def _after_step(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self is not self._team[0] or self._uses_own_loader(trainer):
            return
        (inputs, target), name = self._batch, list(self._loaders)[dataloader_idx]
        mask, size = inputs.mask, inputs.size
        with precision(trainer):
            if ear := self._ears.get(name):
                ear.stop()
                inputs = ear.inputs() if self.io_of(pl_module).inputs is None else inputs
                new = ear.outputs(lambda: self._new_outputs(inputs, pl_module))
            elif isinstance(outputs, Mapping) and "scores" in outputs and self.step_suffices(pl_module):
                new = {SCORES: outputs["scores"]}
            else:
                new = self._new_outputs(inputs, pl_module)
            seen = Seen(new, self.old_outputs(inputs, pl_module), target, mask)
        rows = self._unpadded(name, self._loaders[name], size)
        for member in self._team:
            member.update(name, seen if rows == size else seen.first(rows), pl_module)

    # One round.

    def _uses_own_loader(self, trainer: Trainer) -> bool:
        return self.loader is not None and not trainer.testing

    def _begin_round(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.start(trainer, pl_module)
        loop: Any = trainer._active_loop
        combined = loop._combined_loader
        names = combined.iterables if isinstance(combined.iterables, Mapping) else range(len(combined.flattened))
        if len(names) != len(combined.flattened) or (combined._mode != "sequential" and len(names) > 1):
            raise ExtendError(f"{type(self).__name__} needs the loaders one by one: give a plain list or dict of them.")
        self._loaders = dict(zip(map(str, names), combined.flattened, strict=True))
        self._metrics, self._ears = {}, {}
        self._unpadded = Unpadded()

    def _end_round(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:  # its batches were measured only so that a wrong setting fails early
            return
        if self._uses_own_loader(trainer):
            self.measure(trainer, pl_module)
        self._finish(trainer, pl_module)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measured_at, self._ears = trainer.global_step, {}
        self.report(self.conclude(self.gathered(trainer), trainer, pl_module), trainer, pl_module)

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A pass of its own, over ``loader=`` or else the validation loaders."""
        if self is not self._team[0]:
            return
        loaders: Mapping[Any, Iterable[Any]]
        if self.loader is None:
            loaders, limit = val_loaders(trainer), trainer.limit_val_batches
        else:
            loaders, limit = self.loader if isinstance(self.loader, Mapping) else {"0": self.loader}, 1.0
        for member in self._team:
            member._metrics = {}
        for name, loader in loaders.items():
            for batch in progress(Pass(loader, pl_module.trainer, limit=limit), type(self).__name__):
                inputs, target = self._unpack(batch, pl_module, len(loaders))
                with precision(trainer):
                    new, old = self._new_outputs(inputs, pl_module), self.old_outputs(inputs, pl_module)
                for member in self._team:
                    member.update(str(name), Seen(new, old, target, inputs.mask), pl_module)

    def gathered(self, trainer: Trainer) -> dict[Any, Any]:
        """The metrics summed over the ranks, of which some may have seen no batch."""
        ranks = gather(self._metrics, trainer)
        merged: dict[Hashable, Metric] = {}
        for key, metric in (item for metrics in ranks for item in metrics.items()):
            if merged.setdefault(key, metric) is not metric:
                merged[key].merge_state(metric)
        return merged

    # Lightning's hooks.

    on_validation_epoch_start = on_test_epoch_start = _begin_round
    on_validation_batch_start = on_test_batch_start = _before_step
    on_validation_batch_end = on_test_batch_end = _after_step
    on_validation_epoch_end = on_test_epoch_end = _end_round

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.loader is None and not trainer.enable_validation:
            raise ExtendError(
                f"{type(self).__name__} measures on validation data, and this run has no validation. Give fit a "
                "validation loader and the module a validation_step, or give the callback loader=."
            )
        self._measured_at = None
        self.start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self.measure(trainer, pl_module)
            self._finish(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last finding must be of the model that fit returns.
        replaced = isinstance(pl_module, ExtendModule) and pl_module.finish_training()
        if replaced or self._measured_at != trainer.global_step:
            self.measure(trainer, pl_module)
            self._finish(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for ear in self._ears.values():
            ear.stop()
