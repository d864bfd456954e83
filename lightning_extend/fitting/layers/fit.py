"""A fit of inserted layers, which ends on its best validated epoch, or on the previous network's function."""

from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ...analysis.growth import Contest, Growth, Score, Step
from ...errors import ExtendError
from ...graph.modes import evaluating
from ...graph.surgery import reached
from ...reporting.result import Result
from ...runtime.loaders import val_loaders
from .. import optimizers
from ..data import Batch, TrainingData
from ..fit import Fit
from .evaluation import Judging, LayerEvaluation
from .forward import LayerForward
from .goal import LayerGoal, LayerState, restore_flags, weights_on_host

LAYER_LR = 1e-3


class Best(NamedTuple):
    outcome: Contest
    weights: dict[str, Tensor]


class LayerFit(Fit):
    state: LayerState
    forward: LayerForward

    def __init__(self, goal: LayerGoal, state: LayerState, data: TrainingData) -> None:
        super().__init__(state, data)
        self.goal = goal
        self.best: Best | None = None
        self._validated_weights: dict[str, Tensor] = {}

    def plan(self) -> None:
        super().plan()
        goal, state = self.goal, self.state
        if not goal.force and not val_loaders(self.trainer):
            raise ExtendError(
                "AddLayer keeps the new layer only if it beats the previous network on held-out data. "
                "Give fit a validation loader, or set force=True to keep it unchecked."
            )
        self.undo.callback(restore_flags, state.model, state.original)
        state.model.requires_grad_(False)
        weights = [p.requires_grad_() for p in state.learned.parameters() if p.is_floating_point()]
        with evaluating(state.model):
            used = reached(state.model, lambda x: [goal.io.get_scores(x.run(state.model))], self._first.inputs, weights)
        # Weights that the scores do not depend on stay out too, as DDP would wait for their gradients.
        for weight, trains in zip(weights, used, strict=True):
            weight.requires_grad_(trains)
        if not any(used):
            raise ExtendError("There is nothing to train. Give after= a place, and block= a layer with weights.")

    @cached_property
    def _first(self) -> Batch:
        return self.data.first_of(shuffle=True)

    def resume(self, checkpoint: dict[str, Any]) -> None:
        super().resume(checkpoint)
        if "best" in checkpoint:
            previous, grown, labels, weights = checkpoint["best"]
            self.best = Best(Contest(Score(*previous), Score(*grown), labels), weights)

    def add_to_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.best is not None and "optimizer_states" in checkpoint:
            previous, grown, labels = self.best.outcome
            checkpoint["best"] = (tuple(previous), tuple(grown), labels, self.best.weights)

    def optimizers(self, lr: float | None) -> Any:
        model = self.state.model
        new = {p for name in self.state.names for p in model.get_submodule(name).parameters()}
        weights = [p for p in self.state.learned.parameters() if p.requires_grad]
        groups = [
            ([p for p in weights if p in new], LAYER_LR),
            ([p for p in weights if p not in new], optimizers.BASE_LR),
        ]
        return optimizers.configure(self.trainer, groups, self.goal.optimizer, self.goal.lr_scheduler, lr)

    def meet_data(self) -> None:
        batch = self._first
        self.forward = LayerForward(self.goal, self.state, batch.inputs)
        Judging(self.goal, self.data.reader, self.forward.scores).add(batch)  # Bad labels stop the run here.

    def loss(self, raw: Any) -> Tensor:
        batch = self.data.reader.read(raw)
        parts = self.forward.losses(batch, raw)
        first, *others = parts.values()
        loss = sum(others, first)
        self.losses.add("train/loss", loss, len(batch.labels))
        if others:
            for name, part in parts.items():
                self.losses.add(f"train/{name}", part, len(batch.labels))
        return loss

    def start_evaluation(self) -> LayerEvaluation:
        self._validated_weights = weights_on_host(self.state.learned)  # A WeightAveraging has swapped its own in.
        return LayerEvaluation(self.goal, self.data.reader, self.forward.scores)

    def end_evaluation(self, evaluation: LayerEvaluation) -> None:
        if self.best is None or evaluation.outcome.grown < self.best.outcome.grown:
            self.best = Best(evaluation.outcome, self._validated_weights)
        self._validated_weights = {}
        self.forward.batch_cache.end_epoch()

    def end_epoch(self) -> dict[str, float]:
        self.forward.row_cache.end_epoch()
        return super().end_epoch()

    @property
    def _is_kept(self) -> bool:
        return self.goal.force or (self.best is not None and self.best.outcome.won)

    def settle(self) -> bool:
        state = self.state
        if not self._is_kept:
            state.model.load_state_dict(state.original.state_dict() | state.untrained)
        elif self.best is not None:
            state.learned.load_state_dict(self.best.weights)
        return True

    def end_training(self) -> None:
        super().end_training()
        goal, state = self.goal, self.state
        outcome, kept = self.best and self.best.outcome, self._is_kept
        if goal.development is None:
            state.growth = Growth([], "validation", not goal.task.decides)
        else:
            outcome = self._judge_on(goal.development.loader)
            kept = goal.force or (kept and outcome.won)
            state.growth = goal.development.record
        state.growth.steps.append(Step(state.names, self.trainer.current_epoch, outcome, kept))
        self.best = None

    def _judge_on(self, loader: Any) -> Contest:
        judging = Judging(self.goal, self.data.reader, self.forward.scores)
        with self.aside():
            for batch in self.data.reader.scan(loader, "Judging the step", "val"):
                judging.add(batch)
        return judging.outcome()

    def summary(self) -> list[Result]:
        """Growth prints its record once, after the last step."""
        return super().summary() if self.goal.development is None else []
