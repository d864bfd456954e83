"""Each private name of Lightning that this package needs, behind one function."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader
from torch import nn


def is_a(value: object, *classes: str) -> bool:
    """``isinstance`` by name, because ``lightning`` and ``pytorch_lightning`` each have classes of their own."""
    return any(kind.__name__ in classes for kind in type(value).__mro__)


def callbacks_of(trainer: Trainer) -> list[Any]:
    """The Trainer's own list, which its type annotations leave out."""
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def data_source(loop: Any) -> Any:
    """What makes a loop's loaders: it has ``is_defined()``, ``dataloader()``, ``instance`` and ``name``."""
    return loop._data_source


def running_loaders(trainer: Trainer) -> tuple[dict[str, Any], bool]:
    """The loaders of the running validation or test loop by name, and whether it reads them one after another."""
    combined = trainer._active_loop._combined_loader  # type: ignore[union-attr]
    assert combined is not None
    given, loaders = combined.iterables, combined.flattened
    is_flat = not isinstance(given, Mapping) or len(given) == len(loaders)
    names = given if isinstance(given, Mapping) and is_flat else range(len(loaders))
    in_turn = is_flat and (combined._mode == "sequential" or len(loaders) == 1)
    return dict(zip(map(str, names), loaders, strict=True)), in_turn


def running_training_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders as the loop holds them, with Lightning's samplers. Empty before it has asked for them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def before_first_draw(trainer: Trainer, action: Callable[[], None]) -> None:
    """Calls ``action`` once: when the training loop next has its loaders, and has not started to read them."""
    loop = trainer.fit_loop

    def act_and_restore_loaders() -> None:
        del vars(loop)["_load_combined_loader_states"]
        action()
        loop._load_combined_loader_states()

    vars(loop)["_load_combined_loader_states"] = act_and_restore_loaders


def combining_mode(combined: CombinedLoader) -> Any:
    return combined._mode


def adds_distributed_sampler(trainer: Trainer) -> bool:
    """The Trainer's ``use_distributed_sampler``."""
    return trainer._accelerator_connector.use_distributed_sampler


def wrapped_sampler(sampler: Any) -> Any:
    """The user's sampler inside the wrapper with which Lightning shards it. Any other sampler is returned as it is."""
    if isinstance(sampler, DistributedSamplerWrapper):
        return sampler.dataset._sampler  # type: ignore[attr-defined]
    return sampler


def reload_interval(trainer: Trainer) -> int:
    """The Trainer's ``reload_dataloaders_every_n_epochs``, which its type annotations leave out."""
    return trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]


def overfits(trainer: Trainer) -> bool:
    """Whether ``overfit_batches`` is set, under which Lightning does not shuffle."""
    return trainer.overfit_batches > 0  # type: ignore[attr-defined]


def set_current_epoch(trainer: Trainer, epoch: int) -> None:
    trainer.fit_loop.epoch_progress.current.completed = epoch


def before_transfer(module: LightningModule, batch: Any, loader_index: int) -> Any:
    """The batch after ``on_before_batch_transfer`` of the data module, or else of the module."""
    return module._on_before_batch_transfer(batch, dataloader_idx=loader_index)


def logged_step(trainer: Trainer) -> int:
    """The step at which ``self.log`` records. ``global_step`` is one ahead of it in validation."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logged_step(trainer: Trainer, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def can_stop_early(trainer: Trainer) -> bool:
    """Whether ``min_epochs`` and ``min_steps`` are met."""
    return trainer.fit_loop._can_stop_early


def is_compiled(module: LightningModule) -> bool:
    """Whether the whole module went through ``torch.compile``."""
    return module._compiler_ctx is not None


def syncs_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def spawns_processes(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def averaged_module(averaging: Callback) -> nn.Module | None:
    """The copy that a ``WeightAveraging`` keeps, once it has one."""
    average = averaging._average_model  # type: ignore[attr-defined]
    return None if average is None else average.module


def pruned_parameters(pruning: Callback) -> list[torch.Tensor]:
    """What a ``ModelPruning`` will change."""
    return [getattr(layer, name) for layer, name in pruning._parameters_to_prune]  # type: ignore[attr-defined]


def save_if_due_later(saver: Any, trainer: Trainer) -> None:
    """Has a ``ModelCheckpoint`` save now, if it saves at an interval that this step did not reach."""
    has_interval = saver.every_n_epochs or saver._every_n_train_steps or saver._train_time_interval
    if has_interval and not saver._should_skip_saving_checkpoint(trainer):
        candidates = saver._monitor_candidates(trainer)
        saver._save_topk_checkpoint(trainer, candidates)
        saver._save_last_checkpoint(trainer, candidates)
