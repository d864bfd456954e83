"""The fit that AddClasses and AddOutput share: one look at the data, then a closed-form solution or gradient steps."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..batches import Inputs, ModelIO, tensors_in
from ..errors import ExtendError, check_choice
from ..extensions.adapted import Adapted
from ..extensions.extension import Extension
from ..extensions.head import Head
from ..graph.modes import evaluating
from ..model.losses import distillation
from ..model.split import Scores, Split, Trainable
from ..runtime.loaders import Pass, is_limited, precision, train_loader
from .attached import Attached
from .changes import Changes, hurry, trim_gradients
from .evaluation import Evaluation
from .feed import Batch, CacheMode, Feed
from .optimizers import LRSchedulerCallable, OptimizerCallable, weight_decay
from .sample import Sample, take_sample
from .scoring import Losses

Solver = Literal["auto", "gradient"]
ANCHOR = 1e-3  # pulls old rows back under gradient steps, relative to the features' mean square


class Adder(Attached):
    def __init__(
        self,
        base: nn.Module,
        extension: Extension | None,
        trainable: Trainable,
        distill: float,
        solver: Solver,
        cache: CacheMode,
        memory: float,
        optimizer: OptimizerCallable | None,
        lr_scheduler: LRSchedulerCallable | None,
        io: ModelIO | None,
    ) -> None:
        check_choice("solver", solver, Solver)
        check_choice("cache", cache, CacheMode)
        if not (distill >= 0 and memory >= 0):
            raise ExtendError(f"distill={distill} and memory={memory} must not be negative.")
        super().__init__(base, extension, trainable, io, optimizer, lr_scheduler)
        self.distill = float(distill) if trainable != "extension" else 0.0  # exact outputs leave nothing to distil
        self.solver, self.cache, self.memory = solver, cache, memory
        self._feed: Feed | None = None
        self._evaluation, self._losses = Evaluation(), Losses()
        self._resumed = False
        self._changes = Changes()

    # What a subclass supplies.

    dense = False  # whether there is a label per token or pixel
    needs_old = False  # whether the task's loss reads the old scores

    def judged(self, scores: Scores, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The scores that the task is judged on, and their target."""
        raise NotImplementedError

    def check_target(self, target: Tensor) -> None:
        raise NotImplementedError

    def solve(self, batches: Iterator[Batch]) -> None:
        raise NotImplementedError

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        """Checks the training labels, and takes from them what gradient steps need."""
        raise NotImplementedError

    def objective(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def reported(self, scores: Scores) -> dict[str, Any]:
        """What an evaluation step hands to callbacks."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The plain constructor arguments that a loaded module needs to be fitted again as this one was."""
        return {name: getattr(self, name) for name in ("trainable", "task", "distill", "solver", "cache", "memory")}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"options": self.options()}

    # Set-up.

    @property
    def solves(self) -> bool:
        """Whether ``fit`` solves in closed form. An optimizer or scheduler of the user's asks for gradient steps."""
        extension = self.extension
        if hasattr(extension, "solve"):
            return True
        asked = self.solver == "gradient" or self.optimizer is not None or self.lr_scheduler is not None
        return type(extension) is Head and not extension.hidden and self.freezes and not asked and not self.distill

    @property
    def feed(self) -> Feed:
        if self._feed is None or self._feed.training.model is not self.model:
            training = Split(self.original, self.model, self.needs_old or self.distill > 0, pairs=True)
            judging = Split(self.original, self.model, self.scored and self.freezes)
            self._feed = Feed(self, self.io, training, judging, self.memory)
        return self._feed

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_feed": None, "_changes": Changes()}

    def setup(self, stage: str) -> None:
        self._evaluation, self._losses, self._resumed = Evaluation(), Losses(), False
        super().setup(stage)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._resumed = True

    def prepare_model(self) -> None:
        super().prepare_model()
        if self._fitting:
            self._get_ready()

    def rebuild(self, description: dict[str, Any]) -> None:
        before = self.model
        super().rebuild(description)
        if self.model is not before and self._resumed and self._fitting:  # the checkpoint's structure is another
            self._restore()
            self._get_ready()

    def _get_ready(self) -> None:
        if hasattr(self.extension, "solve") and (self.trainable != "extension" or self.task != "multiclass"):
            raise ExtendError(
                f"{type(self.extension).__name__} tells classes apart, and takes no gradient steps. "
                "Use task='multiclass' and trainable='extension', or another extension."
            )
        if self.distill and not self.scored:
            raise ExtendError("distill= needs the base's scores, and none were found. Set io=ModelIO(scores=...).")
        if self.solves:
            # DDP and a gradient scaler both need the one step's optimizer to get a gradient.
            self._changes.set(self.addition.calibration.shift, "requires_grad", True)
        else:
            trim_gradients(self, self._changes)

    def _restore(self) -> None:
        self._changes.undo()
        self._feed = None

    def configure_optimizers(self) -> Any:
        if self.solves:
            return torch.optim.SGD([self.addition.calibration.shift], lr=0.0)
        configured = super().configure_optimizers()
        # It shuts the paths that a position does not need. A classifier loses accuracy by it.
        if self.optimizer is None and self.extension.decays and self.task == "regression":
            configured["optimizer"].param_groups[0]["weight_decay"] = weight_decay(self.trainer, self.extension.lr)
        return configured

    def _old_outputs(self) -> Mapping[str, Tensor]:
        return {f"old {path}".strip(): x for path, x in tensors_in(self.example.run(self.original)).items()}

    def on_fit_start(self) -> None:
        before = copy.deepcopy(self.state_dict())
        try:
            self.meet_data()
        except ExtendError as error:
            self.load_state_dict(before)  # a refused fit leaves the model as it was
            if type(error) is ExtendError and is_limited(self.trainer.limit_train_batches):
                raise ExtendError(
                    f"{error} Only the batches within limit_train_batches or fast_dev_run were read."
                ) from None
            raise
        if self.solved:
            hurry(self.trainer, self._changes)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging) and callback._average_model is not None and not self._resumed:
                callback._average_model.module.load_state_dict(self.state_dict())

    def meet_data(self) -> None:
        """Solves, or readies the gradient steps."""
        feed, loader = self.feed, train_loader(self.trainer)
        if self.freezes:
            self.start_guard(self._old_outputs)
        feed.batches.on = bool(self.cache) and self.freezes
        with evaluating(self), precision(self.trainer):
            if self.cache and (self.freezes or feed.training.old):
                checked = Split(self.original, self.model, self.scored, pairs=True)
                masks_padding = self.extension.masks_padding or not self.freezes
                (feed.once if self.solves else feed.rows).verify(
                    self.original, self.example, checked.frozen, masks_padding
                )
                feed.training.verify_adapters(self.example)
            if not self.solves:
                self._prepare_steps(loader)
            elif not (self._resumed and self.solved):
                self.solve(feed.scan(loader, "Extracting features", **feed.training_options()))
        streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
        if streams and not list(Pass(loader, self.trainer, limit=1)):
            raise ExtendError(
                "The training data can be read only once, and a fit reads it several times. "
                "Give a data set whose __iter__ starts again from its first example."
            )
        self.fitted, self.solved = True, self.solves

    def _prepare_steps(self, loader: Any) -> None:
        feed = self.feed
        repeats, feed.store.spills = feed.repeats(loader), not feed.endless(loader)
        sample = take_sample(feed, loader, repeats)
        if not self.fitted:
            with torch.autocast(self.device.type, enabled=False):
                self.extension.adapt(sample.features, sample.mask)
        # The inputs themselves are needed wherever part of the base still runs.
        fixed = self.cache == "dataset" and self.freezes and not isinstance(self.extension, Adapted) and not self.dense
        batches = feed.fix(loader) if fixed else feed.scan(loader, "Reading the data", **feed.training_options())
        self.study(
            feed.extracted(batches) if fixed or (repeats and sample.steady and feed.covers(loader)) else batches, sample
        )
        feed.share()
        self._anchor = ANCHOR * sample.power

    # Steps.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.solved:
            return 0 * sum(p.sum() for p in self.parameters() if p.requires_grad)  # type: ignore[return-value]
        inputs, target, frozen = self.feed.step(batch, frozen=self.freezes or self.distill > 0)
        scores = self.feed.training.live(inputs, frozen, self.scored)
        loss = self.objective(scores, target, inputs) + self.distillation(scores, inputs) + self.anchoring()
        self._losses.add("train", loss, len(target))
        if self.trainer._logger_connector.should_update_logs:
            self.log("train/step_loss", loss, prog_bar=True, batch_size=len(target))
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.feed.training.adapted.kernels():
            super().backward(loss, *args, **kwargs)

    def distillation(self, scores: Scores, inputs: Inputs) -> Tensor | float:
        old, teacher = scores.old, scores.teacher
        if not self.distill or old is None or teacher is None:
            return 0.0
        labels = self.needs_old and self.task == "multilabel"
        softmax = self.classifier is not None and self.classifier.classes > 1 and not labels
        return self.distill * distillation(old, teacher, softmax, inputs.mask)

    def anchoring(self) -> Tensor | float:
        if self.trainable != "classifier" or self.classifier is None:
            return 0.0
        before = self.original.base.get_submodule(self.classifier.name).parameters()
        pairs = zip(self.learned["classifier"].parameters(), before, strict=True)
        return self._anchor / 2 * sum((now - then.detach()).square().sum() for now, then in pairs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        if self.solved and self._resumed and self.trainer.fit_loop._can_stop_early:
            self.trainer.should_stop = True
            return -1
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # One step that changes nothing lets the Trainer validate and write its checkpoint as usual.
        if self.solved and self.global_step > 0:
            self.trainer.should_stop = True

    def on_train_epoch_start(self) -> None:
        if self.current_epoch:
            self.feed.spot_check()

    def on_train_epoch_end(self) -> None:
        self.feed.rows.end_epoch()
        self.feed.store.spills = True
        self.log_dict(self._losses.pop(self.trainer), prog_bar=True, sync_dist=True, rank_zero_only=True)
        super().on_train_epoch_end()

    def evaluate(self, batch: Batch) -> Scores:
        return self.feed.judging.live(batch.inputs, self.feed.batches(batch.inputs, batch.host), self.scored)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        trainer = self.trainer
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        return self._evaluation.step(self, batch, "val", trainer.val_dataloaders, counts, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        trainer = self.trainer
        return self._evaluation.step(
            self, batch, "test", trainer.test_dataloaders, trainer.num_test_batches, dataloader_idx
        )

    def on_validation_epoch_end(self) -> None:
        figures, self._evaluation = self._evaluation.figures(self.trainer), Evaluation()
        self.log_dict(figures, sync_dist=True, rank_zero_only=True)  # the ranks agree already
        if self._feed is not None and not self.trainer.sanity_checking:
            self._feed.batches.end_epoch()

    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, stage: str) -> None:
        if self._feed is not None:
            self._feed.close()
        self._restore()
        super().teardown(stage)
