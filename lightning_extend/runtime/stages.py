"""What a Trainer's loop does around a batch before its step: the stage, the epoch and the transfer hooks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from .internals import before_transfer, datamodule_of, set_current_epoch

Stage = Literal["train", "val", "test"]
RUNNING_STAGES = {"train": RunningStage.TRAINING, "val": RunningStage.VALIDATING, "test": RunningStage.TESTING}


@contextmanager
def in_stage(trainer: Trainer, stage: Stage, epoch: int | None = None) -> Iterator[None]:
    """Meanwhile the user's code finds the Trainer in that stage, and in that epoch if one is given."""
    module = trainer.lightning_module
    stage_before = trainer.state.stage
    epoch_before = trainer.current_epoch
    was_training = module.training
    try:
        trainer.state.stage = RUNNING_STAGES[stage]
        module.training = stage == "train"  # A hook may ask the module instead of the Trainer.
        if epoch is not None:
            set_current_epoch(trainer, epoch)
        yield
    finally:
        trainer.state.stage = stage_before
        module.training = was_training
        set_current_epoch(trainer, epoch_before)


def precision(trainer: Trainer) -> AbstractContextManager[Any]:
    """The autocast that the Trainer's steps run under. Hooks run outside it."""
    return trainer.precision_plugin.forward_context()


def as_step_gets(batch: Any, module: LightningModule, loader_index: int = 0) -> Any:
    """A loader's batch after the Trainer's conversion, transfer hooks and move to the device."""
    trainer = module.trainer
    batch = trainer.precision_plugin.convert_input(batch)
    batch = before_transfer(module, batch, loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def edits_batches(module: LightningModule, *more: str) -> bool:
    """Whether a hook of the user's may change a batch on or after its way to the device."""
    owners = [owner for owner in (module, datamodule_of(module.trainer)) if owner is not None]
    hooks = ["transfer_batch_to_device", "on_after_batch_transfer", *more]
    return any(is_overridden(hook, owner, _default_hooks(owner)) for hook in hooks for owner in owners)


def _default_hooks(owner: object) -> type:
    """Found by name, because ``lightning`` and ``pytorch_lightning`` each have a class of their own."""
    return next(kind for kind in reversed(type(owner).__mro__) if kind.__name__ == "DataHooks")
