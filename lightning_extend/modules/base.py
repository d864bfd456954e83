"""What AddClasses, AddOutput and AddLayer share: a private base, the guard, and saving."""

import copy
import dataclasses
import time
import warnings
from collections import UserDict
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..batches import ModelIO, tensors_in
from ..errors import ExtendError, listing
from ..graph.digest import fingerprint
from ..graph.guard import Guard, named_tensors
from ..graph.modes import evaluating, follow_device, private_copy, unwrapped
from ..model import storage
from ..reporting.result import Result
from ..runtime.loaders import edits_batches, precision
from ..runtime.randomness import restore_random_state, save_random_state
from ..runtime.settings import refuse_settings, refuse_sharding
from . import optimizers
from .optimizers import LRSchedulerCallable, OptimizerCallable

STATE = "_extra_state"  # torch's key for get_extra_state
GUARD_SHARE = 0.02  # of the run's time


class _Cleanup(Callback):
    """Lightning calls no hook of the module after an error or Ctrl-C."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, ExtendModule):
            pl_module.teardown(str(trainer.state.fn))


class ExtendModule(LightningModule):
    """Holds ``model``, but registers only the parts of it that train, under ``learned``.

    So Lightning never averages, syncs, saves or switches the mode of a frozen weight. The ``state_dict`` describes the
    structure too, so loading one rebuilds a module that has seen no data.

    Attributes:
        original: A private copy of the model before this addition. Training never changes it.
        model: The model with the addition.
        results: What the module itself found out, for a report.
    """

    original: nn.Module
    model: nn.Module
    class_names: list[str] | None = None

    def __init__(
        self,
        base: nn.Module,
        io: ModelIO | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__()
        io = io or ModelIO()
        self.original = self.model = private_copy(plain_model(base, io))
        self.fingerprint = fingerprint(self.original.state_dict())
        self.io, self._given_io = dataclasses.replace(io, model=None), io
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.learned = nn.ModuleDict()
        self.results: list[Result] = []
        self._guard: Guard | None = None
        self._next_check = 0.0
        self._moved: tuple[Any, ...] = ()
        self.eval()

    # What a subclass supplies.

    @property
    def network(self) -> nn.Module:
        """The live copy of the base, whose layers have the names that the user knows."""
        return self.model

    @property
    def freezes(self) -> bool:
        """Whether some of the base's weights must stay as they are."""
        return True

    def describe(self) -> dict[str, Any]:
        """JSON values from which ``blank`` and ``rebuild`` restore all but the weights."""
        raise NotImplementedError

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO) -> Self:
        """A module with the description's constructor arguments."""
        raise NotImplementedError

    def rebuild(self, description: dict[str, Any]) -> None:
        """Takes the described structure. Must keep the parameters it has if they already fit."""
        raise NotImplementedError

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """The parameters to train, with their default peak rates."""
        raise NotImplementedError

    def prepare_model(self) -> None:
        """Builds what is still missing, from the Trainer's data."""
        raise NotImplementedError

    def unchanged_base(self) -> nn.Module:
        """The model before this addition, with the weights that it was given."""
        return self.original

    def export(self) -> nn.Module:
        """An independent ``nn.Module`` in eval mode: to serve, or as the base of the next addition."""
        return private_copy(self.model)

    # The model outside Lightning's sight.

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets the last of these around every hook, and nn.Module's checks are slow.
        (object.__setattr__ if name in ("model", "original", "_current_fx_name") else nn.Module.__setattr__)(
            self, name, value
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_guard": None, "_moved": ()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.original._apply(fn, recurse)
        self.model._apply(fn, recurse)
        follow_device(self.original)
        follow_device(self.model)
        return super()._apply(fn, recurse)

    def learn(self, **parts: nn.Module) -> None:
        """Registers the parts of ``model`` that are trained and saved."""
        self.learned = nn.ModuleDict(parts).train(self.training)

    @property
    def receiver(self) -> nn.Module:
        return getattr(self.original, "receiver", self.original)

    # Lightning's hooks.

    @property
    def _fitting(self) -> bool:
        return self._trainer is not None and self._trainer.state.fn == "fit" and self._trainer.state.status == "running"

    def configure_callbacks(self) -> list[Any]:
        # The last hook before Lightning would warn of a validation_step that has no loader.
        vars(self).pop("validation_step", None)
        if self.trainer.state.fn == "fit" and not self.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined():
            vars(self)["validation_step"] = None
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, WeightAveraging) for callback in callbacks):
            # It takes configure_model for a sign of sharding. Here that hook only builds the new part.
            warnings.filterwarnings("ignore", "You're using the WeightAveraging callback with a model that overrides")
        if not any(isinstance(callback, _Cleanup) for callback in callbacks):
            callbacks.append(_Cleanup())
        return []

    def configure_model(self) -> None:
        # Lightning makes the Trainer's device torch's default here, and a DataLoader cannot start under that.
        with torch.device("cpu"):
            self.prepare_model()

    def setup(self, stage: str) -> None:
        refuse_sharding(self.trainer)
        if self.freezes:
            floats = (x.dtype for x in named_tensors(self.original).values() if x.is_floating_point())
            refuse_settings(self.trainer, registered=False, dtype=next(floats, torch.float32))
        if stage == "fit":
            if any(isinstance(c, StochasticWeightAveraging) for c in self.trainer.callbacks):  # type: ignore[attr-defined]
                raise ExtendError(
                    "StochasticWeightAveraging copies the module before its new part exists. Use WeightAveraging."
                )
            self.train()

    # Not transfer_batch_to_device: overriding that makes Lightning warn in every run with a data module.
    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        host, moved = _held(batch), super()._apply_batch_transfer_handler(batch, device, dataloader_idx)
        if self._fitting and _identity(moved) != _identity(host) and not edits_batches(self):
            self._moved = host, moved, _identity(moved)
        return moved

    def on_host(self, batch: Any) -> Any:
        """The batch before its move to a card, where hashing it would wait, if it is the latest and unedited."""
        return self._moved[0] if self._moved and self._moved[2] == _identity(batch) else batch

    def configure_optimizers(self) -> Any:
        return optimizers.configure(self.trainer, self.parameter_groups(), self.optimizer, self.lr_scheduler)

    def on_train_start(self) -> None:
        held = {id(p) for optimizer in self.trainer.optimizers for g in optimizer.param_groups for p in g["params"]}
        if not any(id(p) in held for p in self.parameters()) and list(self.parameters()):
            raise ExtendError(
                "The optimizer holds none of the new parameters: it was built before them. "
                "Give it to the module as optimizer=, a function of the parameters."
            )

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_train_epoch_end(self) -> None:
        # Lightning steps a plateau scheduler after the epoch's checkpoint, so a resume would lose that step.
        for config in self.trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor in self.trainer.callback_metrics:
                config.scheduler.step(self.trainer.callback_metrics[config.monitor])  # type: ignore[arg-type]
        if time.perf_counter() >= self._next_check:
            self.check_guard()

    def finish_training(self) -> bool:
        """Gives the model its final values, once training has ended. True if they may not be the last validated."""
        return False

    def on_train_end(self) -> None:
        self.finish_training()
        self.check_guard()

    def teardown(self, stage: str) -> None:
        self._guard, self._moved = None, ()
        self.eval()

    def start_guard(self, outputs: Callable[[], Mapping[str, Tensor]] = dict) -> None:
        """From now to the end of ``fit``, these outputs and every tensor that is not learned must stay the same."""

        def frozen() -> dict[str, Tensor]:
            learned = set(map(id, named_tensors(self.learned).values()))
            return {name: x for name, x in named_tensors(self.model).items() if id(x) not in learned}

        def fixed() -> Mapping[str, Tensor]:
            with evaluating(self), precision(self.trainer):
                return outputs()

        self._guard = Guard(frozen, fixed)
        self.check_guard()

    def check_guard(self) -> None:
        if self._guard is not None:
            start = time.perf_counter()
            self._guard.check()
            self._next_check = start + (time.perf_counter() - start) / GUARD_SHARE

    # Saving.

    def get_extra_state(self) -> Tensor:
        return storage.encode(self._description())

    def set_extra_state(self, state: Tensor) -> None:
        description = storage.decode(state)
        storage.check_format(description)
        if description["module"] != self._kind():
            raise ExtendError(f"This was saved by {description['module']}, not {self._kind()}. Open it with lx.load.")
        check_base(description, self.fingerprint)
        with torch.inference_mode(False), torch.random.fork_rng([]):
            self.rebuild(description)

    def _kind(self) -> str:
        return next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("lightning_extend."))

    def _description(self) -> dict[str, Any]:
        fields = vars(self._given_io)
        functions = [name for name, value in fields.items() if callable(value)]
        described = self.describe()
        return {
            "format": storage.format_for(described),
            "written_by": version("lightning-extend"),
            "module": self._kind(),
            "base": self.fingerprint,
            "io": {name: value for name, value in fields.items() if value is not None and name not in functions},
            "io_functions": functions,
        } | described

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        save_random_state(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if STATE not in checkpoint["state_dict"]:
            raise ExtendError(f"This checkpoint was not written by {self._kind()}. Give one that was.")
        if self.trainer.state.fn == "fit":
            restore_random_state(self.trainer, checkpoint)

    def save(self, path: str | Path) -> None:
        """Writes what was trained, as safetensors and JSON, into a folder. An interrupted save keeps the last one."""
        if self.global_rank == 0:
            tensors = self.state_dict()
            storage.write(Path(path), storage.decode(tensors.pop(STATE)), tensors)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, base: nn.Module, io: ModelIO | None = None, **options: Any
    ) -> "ExtendModule":
        """As ``lx.load``. A checkpoint holds no base, so it must be given."""
        from .loading import load

        module = load(checkpoint_path, base, io)
        return module.to(options["map_location"]) if options.get("map_location") else module


def _held(batch: Any) -> Any:
    """A tokenizer's batch moves its tensors in place."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_held, batch))
    return copy.copy(batch) if isinstance(batch, UserDict) else batch


def _identity(batch: Any) -> list[tuple[int, int]]:
    """Of its tensors, since DDP puts them into new containers."""
    return [(id(x), 0 if x.is_inference() else x._version) for x in tensors_in(batch).values()]


def plain_model(base: nn.Module, io: ModelIO) -> nn.Module:
    if isinstance(base, torch.jit.ScriptModule):
        raise ExtendError("The layers of a TorchScript model cannot be read. Give the nn.Module that it was made from.")
    return base.model if isinstance(base, ExtendModule) else io.get_model(unwrapped(base))


def check_base(description: dict[str, Any], found: str) -> None:
    if description["base"] != found:
        earlier = [step["name"] for step in description.get("lineage", [])]
        raise ExtendError(
            "This was trained on another base: the weights differ. Give the very model that it was trained on, in the "
            "same dtype" + (f", with its earlier additions loaded: {listing(earlier)}." if earlier else ".")
        )
