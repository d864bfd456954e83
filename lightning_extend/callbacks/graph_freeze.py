"""Freezing what some outputs depend on, in somebody's own module."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from ..analysis.freeze import FreezeResult, dependencies, guard_of, plan_freeze, protected_names, route_to
from ..analysis.route import Route
from ..batches import ModelIO
from ..errors import ExtendError, OutputMovedError, listing
from ..graph.batch_norm import refuse_lossy_swaps
from ..graph.guard import Guard, named_tensors
from ..modules.base import ExtendModule
from ..runtime.internals import callbacks_of, is_a, pruned_parameters, syncs_batch_norm
from ..runtime.loaders import Pass
from ..runtime.ranks import gather
from ..runtime.settings import refuse_settings
from .base import ResultCallback
from .sampling import as_in_validation, training_data


class GraphFreeze(ResultCallback):
    """Freezes all that the named submodules' outputs depend on, and raises ``OutputMovedError`` if any of it moves.

    The module stays frozen after ``fit``, until ``callback.result.release(module)``.

    Args:
        protect: Submodules of the LightningModule, as ``named_modules()`` names them.
        batches: How many batches to trace.
        loader: The data to trace. By default the training loader.
    """

    result: FreezeResult

    def __init__(
        self,
        protect: str | Sequence[str],
        *,
        batches: int = 4,
        loader: Iterable[Any] | None = None,
        io: ModelIO | None = None,
    ) -> None:
        super().__init__(io)
        self.protect, self.batches, self.loader = protected_names(protect), batches, loader
        self._undo = ExitStack()
        self._forget()

    def _forget(self) -> None:
        self._undo.close()
        self._route: Route | Any = None
        self._guard: Guard | Any = None
        self._batch: Any = None
        self._unseen: dict[str, torch.nn.Parameter] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if isinstance(pl_module, ExtendModule):
            raise ExtendError(f"{type(pl_module).__name__} freezes and guards its own base. Remove GraphFreeze.")
        # No hook comes after the module has built its layers and before DDP and the optimizers take them.
        strategy = trainer.strategy
        set_up = strategy.setup

        def freeze_first(trainer: Trainer) -> None:
            self._undo.close()
            self._freeze(trainer, pl_module)
            set_up(trainer)

        vars(strategy)["setup"] = freeze_first
        self._undo.callback(vars(strategy).pop, "setup", None)

    def _freeze(self, trainer: Trainer, pl_module: LightningModule) -> None:
        floats = (p.dtype for p in pl_module.parameters() if p.is_floating_point())
        refuse_settings(trainer, registered=True, dtype=next(floats, torch.float32))
        trainer.strategy.model_to_device()
        loader = training_data(trainer, self.loader, "GraphFreeze(loader=...)")
        batches = list(Pass(loader, trainer, "train", shard=False, shuffle=True, limit=max(self.batches, 0)))
        with as_in_validation(trainer):
            self._route = route_to(pl_module, self.protect, batches, self.io_of(pl_module), transferred=True)
            plan = plan_freeze(self._route, self.protect, batches)
        self.result = gather(plan, trainer)[0]
        self._refuse_pruning(trainer, pl_module)
        if syncs_batch_norm(trainer):  # The guard is set after the swap, and would not see it.
            refuse_lossy_swaps(pl_module, set(map(pl_module.get_submodule, self.result.held)))
        self.result.apply(pl_module)
        self._batch = batches[0]
        self._unseen = {n: pl_module.get_parameter(n) for n in self.result.never_ran if n in self.result.trainable}

    def _refuse_pruning(self, trainer: Trainer, pl_module: LightningModule) -> None:
        frozen = {id(x): name for name, x in named_tensors(pl_module).items() if name in self.result.frozen}
        prunings = [callback for callback in callbacks_of(trainer) if is_a(callback, "ModelPruning")]
        pruned = [frozen[id(x)] for pruning in prunings for x in pruned_parameters(pruning) if id(x) in frozen]
        if pruned:
            raise OutputMovedError(
                f"ModelPruning would change {listing(pruned)}, which the protected outputs depend on. "
                "Keep its parameters_to_prune to layers that still learn."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.result.apply(pl_module)  # sync_batchnorm has replaced modules
        with as_in_validation(trainer):
            self._guard = guard_of(self._route, self.result, self._batch)
        self._check(trainer)
        # The count is in the message, so one more module in eval mode still draws the warning.
        self._undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", rf"Found {len(self.result.held)} module\(s\) in eval mode")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()
        self.report(self.result, trainer, pl_module, now=True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch = batch if self._unseen else None

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A parameter that never ran in the trace is traced when it first gets a gradient, before it can move."""
        woken = [name for name, p in self._unseen.items() if p.grad is not None]
        if not woken:
            return
        with as_in_validation(trainer):
            found = dependencies(self._route, self.protect, [self._batch])
        missed = [name for name in woken if name in found.tensors]
        if missed:
            raise OutputMovedError(
                f"On this batch the protected outputs depend on {listing(missed)}, which never ran in the trace and "
                "would now be trained. Raise GraphFreeze(batches=...), or give it a loader= that takes every branch."
            )
        self._unseen = {name: p for name, p in self._unseen.items() if name not in woken}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._guard is not None and not trainer.sanity_checking and not trainer.is_last_batch:
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.result.apply(pl_module)  # sync_batchnorm has put back new modules, in train mode
        self._forget()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget()

    def _check(self, trainer: Trainer) -> None:
        with as_in_validation(trainer):
            self._guard.check()
