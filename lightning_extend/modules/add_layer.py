"""One more layer: the same function at first, then trained, and kept only if it is better."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..analysis.growth import Contest, Growth, Score, Step, contest, tally
from ..batches import ModelIO, bind
from ..errors import ExtendError, check_choice
from ..graph.modes import evaluating
from ..model.links import Link
from ..model.losses import Task, as_target
from ..reporting.terminal import show
from ..runtime.loaders import precision, val_loaders
from ..runtime.publishing import publish
from ..runtime.ranks import Unpadded, gather
from .inserted import Inserted, Trainable, snapshot
from .layer_passes import Passes
from .optimizers import LRSchedulerCallable, OptimizerCallable


class AddLayer(Inserted):
    """Inserts a layer into a trained network and trains it. The old outputs move, which is the purpose.

    After ``fit`` the module holds its best validated epoch, or the previous network's function if no epoch beat that.

    Args:
        base: The trained network. It is not changed.
        after: The layer whose output the new one takes; ``"<layer>:input"`` for its input; None for the first layer's.
            A list inserts several layers.
        example: A real input to size the layer from. By default the first training batch.
        block: Your own layer, which must keep its input's shape. It is added to that input through a gate.
        trainable: "layer" trains the new layer alone, and "all" the whole network.
        task: What the scores and targets are: "multiclass", "binary", "multilabel" or "regression".
        distill: The weight of imitating the previous network's scores.
        links: Ties between nodes, during training.
        force: Keep the trained layer even if it does not beat the previous network. Needs no validation data.
        cache: "auto" keeps the frozen work of each example, so that later epochs skip it.
        io: Overrides the rules that read a batch and the output.
        optimizer: A function from parameters to an optimizer. By default AdamW, with a warm-up and a cosine decay.
        lr_scheduler: A function from the optimizer to a scheduler.
    """

    def __init__(
        self,
        base: nn.Module,
        after: str | list[str | None] | None,
        example: Any = None,
        *,
        block: nn.Module | None = None,
        trainable: Trainable = "layer",
        task: Task = "multiclass",
        distill: float = 0.0,
        links: list[Link] | None = None,
        force: bool = False,
        cache: Literal["auto", False] = "auto",
        io: ModelIO | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(base, after, block, trainable, task, io, optimizer, lr_scheduler)
        self.distill, self.force, self.cache = distill, force, cache
        self.links: list[Any] = list(links) if isinstance(links, Sequence) else [] if links is None else [links]
        check_choice("cache", cache, Literal["auto", False])
        if not 0 <= distill < math.inf:
            raise ExtendError(f"distill={distill!r} must be a finite weight, zero or more.")
        if not all(isinstance(link, Link) for link in self.links):
            raise ExtendError("links= must be a list of lx.Link.")
        if task == "regression" and any(link.where == "previous_right" for link in self.links):
            raise ExtendError("A regression is never exactly right. Give the link a function as where=.")
        self._passes: Passes | None = None
        self._best: tuple[Contest, dict[str, Tensor]] | None = None
        if example is not None:
            self._insert(bind(self.original, example))

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO, block: nn.Module | None = None) -> Self:
        places = [layer["place"] for layer in description["layers"]]
        return cls(base, places, block=block, trainable=description["trainable"], task=description["task"], io=io)

    # Training.

    def setup(self, stage: str) -> None:
        if self._passes is not None:  # a fit was cut short
            self._abandon()
        super().setup(stage)
        if stage == "fit" and not self.force and not val_loaders(self.trainer):
            raise ExtendError(
                "AddLayer keeps the new layer only if it beats the previous network on held-out data. "
                "Give fit a validation loader, or set force=True to keep it unchecked."
            )

    def on_fit_start(self) -> None:
        batch = self._sample()
        inputs = self.io.get_inputs(batch, self.model)
        below = self.names if self.trainable == "layer" else []
        options = (self.task, self.distill, self.links, below, bool(self.cache))
        with precision(self.trainer), evaluating(self.model):
            self._passes = Passes(self.original, self.model, self.io, inputs, *options)
            self._measure(batch)  # bad labels stop the run here, with a clear message
        self.start_guard()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        assert self._passes is not None
        first, *more = (losses := self._passes.losses(batch, self.on_host(batch))).values()
        loss = sum(more, first)
        parts = {f"train/{name}": value for name, value in losses.items()} if more else {}
        size = len(self.io.get_target(batch))
        self.log_dict({"train/loss": loss, **parts}, on_step=False, on_epoch=True, sync_dist=True, batch_size=size)
        return loss

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        assert self._passes is not None
        self._passes.rows.end_epoch()

    def on_train_end(self) -> None:
        super().on_train_end()
        best = None if self._best is None else self._best[0]
        self._passes = self._best = None
        self.report(Step(self.names, self.current_epoch, best, self.force or bool(best and best.won)))

    def report(self, step: Step) -> None:
        """Keeps, logs and prints the outcome of a fit."""
        self.results = [Growth([step], "validation", self.task == "regression")]
        publish(self.results[0], self.trainer, self)
        show(self.results[0])

    def finish_training(self) -> bool:
        if self._best is not None and (self.force or self._best[0].won):
            self.learned.load_state_dict(self._best[1])
        elif not self.force:
            self.revert()
        return True

    def _abandon(self) -> None:
        self.finish_training()
        self._passes = self._best = None

    # Held-out data.

    def _measure(self, batch: Any, rows: int | None = None) -> tuple[Tensor, Tensor]:
        """The grown network's scores, and both networks' sums on the first ``rows``."""
        inputs = self.io.get_inputs(batch, self.model)
        if self._passes is not None:
            previous, scores = self._passes.scores(inputs, self.io.get_inputs(self.on_host(batch), self.model))
        else:
            previous, scores = (
                self.io.get_scores(inputs.map(Tensor.clone).run(m)) for m in (self.original, self.model)
            )
        target = as_target(self.io.get_target(batch), self.task, tuple(scores.shape))
        return scores, tally(previous[:rows], scores[:rows], target[:rows], self.task)

    def _contest(self, sums: Tensor) -> Contest:
        return contest(torch.stack(gather(sums, self.trainer)).sum(0))

    def on_validation_start(self) -> None:
        self._sums, self._unpadded = torch.zeros(5, dtype=torch.float64), Unpadded()
        self._candidate: dict[str, Tensor] = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        if self._fitting and not self._candidate:  # here, while a WeightAveraging has its weights swapped in
            self._candidate = snapshot(self.learned)
        loader = self.trainer._active_loop._combined_loader.flattened[dataloader_idx]  # type: ignore[union-attr]
        scores, sums = self._measure(batch, self._unpadded(dataloader_idx, loader, len(self.io.get_target(batch))))
        self._sums += sums
        return {"loss": (sums[3] / sums[4].clamp(min=1)).float(), "scores": scores}

    def on_validation_epoch_end(self) -> None:
        found, stage = self._contest(self._sums), "test" if self.trainer.testing else "val"
        figures = {"loss": found.grown.loss, "previous_loss": found.previous.loss}
        if self.task != "regression":
            figures |= {"error": found.grown.error, "previous_error": found.previous.error}
        named = {f"{stage}/{name}": value for name, value in figures.items()}
        # The ranks agree already: this pair of flags neither syncs nor warns.
        self.log_dict(named, sync_dist=True, rank_zero_only=True)
        if self._fitting and not self.trainer.sanity_checking and (not self._best or found.grown < self._best[0].grown):
            self._best = (found, self._candidate)
        self._candidate = {}
        if self._passes is not None and not self.trainer.sanity_checking:
            self._passes.batches.end_epoch()

    on_test_start, test_step, on_test_epoch_end = on_validation_start, validation_step, on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.io.get_inputs(batch, self.model).run(self.model)

    # Saving.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._best is not None and "optimizer_states" in checkpoint:
            (previous, grown, labels), weights = self._best
            checkpoint["best"] = (tuple(previous), tuple(grown), labels, weights)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._fitting and "best" in checkpoint:
            previous, grown, labels, weights = checkpoint["best"]
            self._best = (Contest(Score(*previous), Score(*grown), labels), weights)

    def _finish(self) -> None:
        super()._finish()
        if self._passes is not None and self.trainer.interrupted:
            self._abandon()
