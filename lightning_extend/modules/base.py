"""The base class of the public modules. It turns Lightning's hooks into calls of one fit, and commits its result."""

import inspect
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..analysis.probe import ProbeResult
from ..batches import ModelIO, bind
from ..errors import ExtendError
from ..fitting.data import BatchReader, TrainingData
from ..fitting.evaluation import Evaluation
from ..fitting.fit import Fit
from ..fitting.goal import Goal
from ..fitting.state import ModelState
from ..graph.guard import named_tensors
from ..graph.modes import follow_device, unwrapped
from ..model import storage
from ..model.behaviour import check_behaviour
from ..model.identity import fingerprint
from ..reporting.result import Result
from ..reporting.terminal import show
from ..runtime.failure import AfterFailure
from ..runtime.fit_loop import has_validation_data
from ..runtime.internals import averaged_module, callbacks_of, logs_this_step, running_loaders
from ..runtime.publishing import publish
from ..runtime.randomness import restore_random_state, save_random_state
from ..runtime.settings import CASTS, refuse_settings, refuse_sharding
from ..torch_internals import EXTRA_STATE_KEY, ConversionHook, convert_tensors, is_scripted
from .given_base import GivenBase
from .saving import Saved, check_weights, describe_io

# A fit is carried out in these hooks, so a subclass that overrides one must call it too.
FIT_HOOKS = (
    *("configure_callbacks", "configure_model", "teardown", "on_load_checkpoint", "on_save_checkpoint"),
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end", "on_fit_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end", "on_test_epoch_start", "on_test_epoch_end"),
)


class ExtendModule(LightningModule, ConversionHook):
    """Holds a ``goal``, which never changes, and a ``state``, which only a fit that ends well replaces.

    Of the state's model it registers only the parts that train, under ``learned``. So Lightning never averages, syncs,
    saves or switches the mode of a frozen weight. The ``state_dict`` describes the structure too, so loading one
    rebuilds a module that has seen no data.
    """

    saved_as: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for hook in FIT_HOOKS:
            code = getattr(inspect.unwrap(vars(cls)[hook]), "__code__", None) if hook in vars(cls) else None
            if code is not None and hook not in code.co_names:
                raise ExtendError(f"{cls.__name__}.{hook} would replace a part of the fit. Call super().{hook} in it.")

    def __init__(self, base: GivenBase, goal: Goal, state: ModelState, lr: float | None) -> None:
        super().__init__()
        if lr is not None and not lr > 0:
            raise ExtendError(f"lr={lr!r} must be above zero.")
        self.goal, self.lr = goal, lr
        self._configured_lr = lr
        self.given_base, self._state = base, state
        self._fit: Fit | None = None
        self._fit_has_ended = False
        self._evaluation: Evaluation | None = None
        self.learned = state.learned
        self.eval()
        devices = {tensor.device for tensor in named_tensors(state.original).values()}
        if len(devices) == 1:  # This moves nothing, but Lightning's ``device`` would otherwise say that it is the CPU.
            self.to(devices.pop())

    # What a subclass supplies.

    def new_fit(self, draft: Any, data: TrainingData) -> Fit:
        raise NotImplementedError

    def new_evaluation(self, reader: BatchReader) -> Evaluation:
        """For ``validate`` and ``test``. A fit makes its own."""
        raise NotImplementedError

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO, block: nn.Module | None) -> Self:
        """A module with the description's constructor arguments."""
        raise NotImplementedError

    @property
    def class_names(self) -> list[str] | None:
        raise NotImplementedError

    # What it holds.

    @property
    def state(self) -> Any:
        """During a fit, that fit's draft."""
        return self._state if self._fit is None else self._fit.state

    @property
    def model(self) -> Any:
        """The model with the addition."""
        return self.state.model

    @property
    def original(self) -> Any:
        """A private copy of the model before this addition."""
        return self.state.original

    @property
    def network(self) -> nn.Module:
        """The live copy of the base, whose layers have the names that the user knows."""
        return self.goal.network(self.state)

    @property
    def receiver(self) -> nn.Module:
        return getattr(self.original, "receiver", self.original)

    @property
    def io(self) -> ModelIO:
        return self.goal.io

    @property
    def task(self) -> str:
        return self.goal.task.name

    @property
    def fitted(self) -> bool:
        return self.state.fitted

    @property
    def solved(self) -> bool:
        """Whether it was fitted in closed form."""
        return self.state.solved

    @property
    def probe(self) -> ProbeResult | None:
        """The depth probe's result, if the extension was placed by one."""
        return self.state.probe

    @property
    def results(self) -> list[Result]:
        """What the module itself found out, for a report."""
        return self.state.findings if self.probe is None else [self.probe, *self.state.findings]

    def unchanged_base(self) -> nn.Module:
        """The model before this addition, with the weights that it was given."""
        return self.given_base.unchanged(self.state) if self.goal.freezes else self.original

    def hold(self, state: ModelState) -> None:
        """Replaces the state. During a fit that is the draft, and the fit is planned anew for it."""
        if self._fit is None:
            self._state = state
            self._register_learned()
        elif state is not self._fit.state:
            self._fit.close()
            self._begin_fit(state, self._fit.data)

    def _register_learned(self) -> None:
        self.learned = self.state.learned.train(self.training)

    def before_conversion(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        for model in self._models():
            convert_tensors(model, convert, recurse)

    def after_conversion(self) -> None:
        for model in self._models():
            follow_device(model)
        self.state.move_example()

    def _models(self) -> list[nn.Module]:
        return [self.original, self.model] if self.state.built else [self.original]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_state": self.state, "_fit": None, "_evaluation": None}

    def build(self, example: Any) -> None:
        """Gives the new part its size, from an input."""
        inputs = bind(self.original, example)
        with torch.inference_mode(False):
            self.given_base.check_independent(inputs)
            self.hold(self.goal.build(self.state, inputs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.original.inputs(args, kwargs)
        if not self.state.built:
            with isolate_rng():
                self.build(inputs)
        return self.model.run(inputs, freeze_earlier=self.goal.trainable == "extension")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return None if batch is None else self.io.get_inputs(batch, self).run(self)

    # A fit, in the order of Lightning's hooks.

    def configure_callbacks(self) -> list[Any]:
        self.abandon_fit()  # The Tuner sets all callbacks aside, so an error in its sweep reaches none of ours.
        # This is the last hook before Lightning would warn of a validation_step that has no loader.
        vars(self).pop("validation_step", None)
        if self.trainer.state.fn == "fit" and not has_validation_data(self.trainer):
            vars(self)["validation_step"] = None
        callbacks = callbacks_of(self.trainer)
        if any(isinstance(callback, WeightAveraging) for callback in callbacks):
            # It takes configure_model for a sign of sharding. Here that hook only builds the new part.
            warnings.filterwarnings("ignore", "You're using the WeightAveraging callback with a model that overrides")
        if self.trainer.state.fn == "fit":
            AfterFailure.remove_from(self.trainer)
            callbacks_of(self.trainer).insert(0, AfterFailure(self.abandon_fit))
        return []

    def setup(self, stage: str) -> None:
        self._refuse_settings()

    def _refuse_settings(self) -> None:
        trainer = self.trainer
        refuse_sharding(trainer)
        if self.goal.freezes:
            refuse_settings(trainer, registered=False, dtype=self.given_base.dtype)
        averages = any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks_of(trainer))
        if averages and trainer.state.fn == "fit":
            raise ExtendError(
                "StochasticWeightAveraging copies the module before its new part exists. Use WeightAveraging."
            )

    def configure_model(self) -> None:
        trainer = self.trainer
        if trainer.state.fn != "fit" or self._fit is not None:  # WeightAveraging calls this hook too, before setup.
            return
        self._refuse_settings()
        if self.goal.freezes:
            self.given_base.check_unchanged(self._state)
        # Lightning makes the Trainer's device torch's default here, and a DataLoader cannot start under that.
        with torch.device("cpu"):
            start = self._state_on_device()
            data = TrainingData(BatchReader(trainer, self.io, start.original))
            self.given_base.check_independent(data.first.inputs)
            draft = self.goal.draft(start, data)
            self._note_behaviour(draft)
            self._begin_fit(draft, data)

    def _state_on_device(self) -> ModelState:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        if self.goal.freezes or trainer.precision not in CASTS:
            self.to(device)
            return self._state
        state = self._state.private_copy()  # A cast could not be undone if the fit failed.
        for model in (state.original, state.model):
            trainer.precision_plugin.convert_module(model).to(device)
        return state

    def _begin_fit(self, draft: ModelState, data: TrainingData) -> None:
        self._fit = self.new_fit(draft, data)
        self.training = True
        self._register_learned()
        self._fit.plan()

    @property
    def running_fit(self) -> Fit:
        assert self._fit is not None
        return self._fit

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if EXTRA_STATE_KEY not in checkpoint["state_dict"]:
            raise ExtendError(f"This checkpoint was not written by {self.saved_as}. Give one that was.")
        if self._fit is not None:
            self.set_extra_state(checkpoint["state_dict"][EXTRA_STATE_KEY])  # The fit must be one for its structure.
            self._fit.resume(checkpoint)
            restore_random_state(self.trainer, checkpoint)

    def configure_optimizers(self) -> Any:
        self._configured_lr = self.lr
        return self.running_fit.optimizers(self.lr)

    def on_fit_start(self) -> None:
        fit = self.running_fit
        if self.lr != self._configured_lr:  # A LearningRateFinder has just set it, and the schedule must follow.
            self.trainer.strategy.setup_optimizers(self.trainer)
        fit.start()
        if fit.checkpoint is None or not fit.takes_steps:  # Otherwise the average goes on from the checkpoint's.
            self._reset_averages()

    def _reset_averages(self) -> None:
        """A WeightAveraging's copy knows nothing of what a fit does outside its steps."""
        for callback in callbacks_of(self.trainer):
            average = averaged_module(callback) if isinstance(callback, WeightAveraging) else None
            if average is not None:
                average.load_state_dict(self.state_dict())

    def on_train_start(self) -> None:
        if not self.running_fit.is_ready:  # The Tuner trains from a callback's on_fit_start, which comes before ours.
            self.running_fit.start()
        self.running_fit.start_training()

    def on_train_epoch_start(self) -> None:
        self.running_fit.start_epoch()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        loss = self.running_fit.loss(batch)
        if loss is not None and self.running_fit.takes_steps and logs_this_step(self.trainer):
            self.log("train/step_loss", loss, prog_bar=True, batch_size=1)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.running_fit.backward_kernels():
            super().backward(loss, *args, **kwargs)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_train_epoch_end(self) -> None:
        self._log_agreed(self.running_fit.end_epoch(), prog_bar=True)
        # Lightning steps a plateau scheduler after the epoch's checkpoint, so a resume would lose that step.
        for config in self.trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor in self.trainer.callback_metrics:
                config.scheduler.step(self.trainer.callback_metrics[config.monitor])  # type: ignore[arg-type]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        save_random_state(self.trainer, checkpoint)
        if self._fit is not None:
            self._fit.add_to_checkpoint(checkpoint)
            checkpoint["state_dict"].update(self._saved(checkpoint["state_dict"]).state_dict())

    def finish_training(self) -> bool:
        """Gives the model its final values, once training has ended. True if they may not be the last validated."""
        return self.running_fit.settle()

    def on_train_end(self) -> None:
        self.running_fit.end_training()
        self._reset_averages()
        for result in self.state.findings:
            publish(result, self.trainer, self)

    def on_fit_end(self) -> None:
        self.running_fit.end()
        for warning in self.state.containment.warnings() if self.state.containment else ():
            rank_zero_warn(warning)
        for result in self.running_fit.summary():
            show(result)
        self._fit_has_ended = True

    def teardown(self, stage: str) -> None:
        if self._fit_has_ended:
            self._state = self.running_fit.state  # This one assignment commits the fit.
        self.abandon_fit()
        AfterFailure.remove_from(self.trainer)

    def abandon_fit(self) -> None:
        """Drops the running fit, if there is one, with its draft and its changes to the Trainer."""
        fit, self._fit = self._fit, None
        self._fit_has_ended, self._evaluation = False, None
        if fit is not None:
            fit.close()
            if fit.state is not self._state:  # The Trainer's optimizers still hold it, and Lightning will not move it.
                fit.state.learned.cpu()
            self.training = False
            self._register_learned()

    # Validation and testing.

    def on_validation_start(self) -> None:
        if not self.state.built:
            reader = BatchReader(self.trainer, self.io, self.original)
            with isolate_rng():
                self.build(reader.first_input(running_loaders(self.trainer)[0].values()))

    def on_validation_epoch_start(self) -> None:
        if self._fit is None:
            self._evaluation = self.new_evaluation(BatchReader(self.trainer, self.io, self.original))
        else:
            self._evaluation = self._fit.start_evaluation()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        assert self._evaluation is not None
        return None if batch is None else self._evaluation.step(batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        assert evaluation is not None
        self._log_agreed(evaluation.figures())
        if self._fit is not None and not self.trainer.sanity_checking:
            self._fit.end_evaluation(evaluation)

    on_test_start, on_test_epoch_start = on_validation_start, on_validation_epoch_start
    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def _log_agreed(self, figures: dict[str, float], prog_bar: bool = False) -> None:
        """For figures that every rank has already. This pair of flags neither syncs nor warns."""
        self.log_dict(figures, prog_bar=prog_bar, sync_dist=True, rank_zero_only=True)

    # Saving, loading and exporting.

    def _note_behaviour(self, state: ModelState) -> None:
        if state.behaviour is None and state.example is not None:
            state.behaviour = self.given_base.describe_behaviour(state.fresh_example(), self.goal.taps(state))

    def get_extra_state(self) -> Tensor:
        description = {
            "format": storage.FORMAT,
            "written_by": version("lightning-extend"),
            "module": self.saved_as,
            "base": self.given_base.fingerprint,
            "behaviour": self.state.behaviour,
            "lr": self.lr,
        }
        return storage.encode(description | describe_io(self.given_base.given_io) | self.goal.describe(self.state))

    def set_extra_state(self, encoded: Tensor) -> None:
        description = Saved.in_state_dict({EXTRA_STATE_KEY: encoded}).description
        if description["module"] != self.saved_as:
            raise ExtendError(f"This was saved by {description['module']}, not {self.saved_as}. Open it with lx.load.")
        check_weights(description, self.given_base.fingerprint)
        behaviour = description.get("behaviour")
        with torch.inference_mode(False), torch.random.fork_rng([]):
            if behaviour is not None and behaviour != self.state.behaviour:
                check_behaviour(self.given_base.copy, behaviour)
            state = self.goal.rebuild(self.state, description)
            state.behaviour = behaviour or state.behaviour
            self.hold(state)

    def _saved(self, state_dict: dict[str, Tensor]) -> Saved:
        saved = Saved.in_state_dict(state_dict)
        if self._fit is not None:
            self._fit.amend_saved(*saved)
        return saved

    def check_ready(self) -> None:
        """Refuses to ship a model that is not fitted, or whose frozen weights have changed."""
        self.goal.check_ready(self.state)
        if self.goal.freezes:
            self.given_base.check_unchanged(self.state)

    def save(self, path: str | Path) -> None:
        """Writes what was trained, as safetensors and JSON, into a folder. An interrupted save keeps the last one."""
        self.check_ready()
        self._note_behaviour(self.state)
        if self.global_rank == 0:
            storage.write(Path(path), *self._saved(self.state_dict()))

    def export(self, native: bool = False, example: Any = None) -> nn.Module:
        """An independent ``nn.Module`` in eval mode, with the same scores: to serve, or as the next base.

        With ``native``, added classes are merged into the base's own class. One wider matrix product rounds
        differently, so the change is measured on ``example``, printed, and kept in the model's ``rounding``.
        Contained classes get linear rows of their own, and ``recall`` has what that cost, before and after.
        """
        self.check_ready()
        model, notes = self.goal.export(self.state, native, example)
        if self.global_rank == 0:
            for note in notes:
                print(note)
        return model

    @classmethod
    def open(cls, path: Path, saved: Saved, base: nn.Module, io: ModelIO | None, block: nn.Module | None) -> Self:
        """The module that was ``saved`` at ``path``, on that base."""
        with storage.reading(path):
            io = saved.io(io)
            check_weights(saved.description, fingerprint(network_in(base, io)))
            module = cls.blank(base, saved.description, io, block)
            module.lr = saved.description.get("lr")
            module.load_state_dict(saved.state_dict())
        if "uncalibrated_budget" in saved.description:
            warnings.warn(
                f"{path} was saved between two validations, so max_cannibalisation="
                f"{saved.description['uncalibrated_budget']} does not hold for it, and this module has no budget. "
                "Load a checkpoint that follows a validation, or what save() wrote after the fit.",
                stacklevel=3,
            )
        return module

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, base: nn.Module, io: ModelIO | None = None, **options: Any
    ) -> "ExtendModule":
        """As ``lx.load``. A checkpoint holds no base, so it must be given."""
        # A subclass of the user's may have another constructor.
        public: Any = next(kind for kind in cls.__mro__ if "saved_as" in vars(kind))
        path = Path(checkpoint_path)
        module = public.open(path, Saved.read(path), base, io, options.get("block"))
        return module.to(options["map_location"]) if options.get("map_location") else module


def network_in(base: nn.Module, io: ModelIO) -> nn.Module:
    """The plain network of whatever was given as a base."""
    if is_scripted(base):
        raise ExtendError("The layers of a TorchScript model cannot be read. Give the nn.Module that it was made from.")
    if isinstance(base, ExtendModule):
        base.check_ready()
        return base.model
    return unwrapped(io.get_model(unwrapped(base)))


def take_base(base: nn.Module, io: ModelIO | None) -> GivenBase:
    io = io or ModelIO()
    return GivenBase(network_in(base, io), io)
