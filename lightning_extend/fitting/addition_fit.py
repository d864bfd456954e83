"""What the two fits of an added output or class share: the cached forward pass, validation and calibration."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..batches import tensors_in
from ..errors import ExtendError
from ..graph.digest import digest
from .addition_goal import AdditionGoal
from .data import TrainingData
from .evaluation import AdditionEvaluation
from .fit import Fit
from .forward import CachedForward
from .learner import Learner
from .state import ModelState

BUDGET_KEY = "learned.calibration.budget"


class AdditionFit(Fit):
    def __init__(self, goal: AdditionGoal, state: ModelState, data: TrainingData, learner: type[Learner]) -> None:
        super().__init__(state, data)
        if goal.distills and not state.scored:
            raise ExtendError("distill= needs the base's scores, and none were found. Set io=ModelIO(scores=...).")
        self.goal, self.addition = goal, state.addition
        self.forward = CachedForward(goal, state)
        self.learner = learner(self.forward, data)
        self._calibrated_for: str | None = None  # A hash of the weights that the calibration is of.

    def resume(self, checkpoint: dict[str, Any]) -> None:
        super().resume(checkpoint)
        if self.state.fitted and self.state.solved == self.takes_steps:
            saved, own = ("solved", "takes gradient steps") if self.takes_steps else ("trained by steps", "is solved")
            raise ExtendError(
                f"The checkpoint was {saved}, and this module {own}, so it cannot resume that run. Give it the same "
                "solver=, lr= and optimizer=, or open the checkpoint with lx.load and fit that."
            )

    def protected_outputs(self) -> Mapping[str, Tensor]:
        if not self.goal.freezes:
            return {}
        output = self.state.fresh_example().run(self.state.original)
        return {f"old {path}".strip(): x for path, x in tensors_in(output).items()}

    def calibrate(self) -> None:
        if self._calibrated_for != digest(self.state.learned.parameters()):
            with self.aside():
                self.learner.calibrate()
            self._calibrated_for = digest(self.state.learned.parameters())

    def start_evaluation(self) -> AdditionEvaluation:
        if not self.trainer.sanity_checking:
            self.calibrate()
        return AdditionEvaluation(self.data.reader, self.forward)

    def end_evaluation(self, evaluation: AdditionEvaluation) -> None:
        self.forward.batch_cache.end_epoch()

    def settle(self) -> bool:
        self.calibrate()
        return False

    def amend_saved(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        if not description["options"].get("max_cannibalisation"):
            return
        saved = (tensors[f"learned.{name}"] for name, _ in self.state.learned.named_parameters())
        if digest(saved) != self._calibrated_for:
            description["uncalibrated_budget"] = description["options"].pop("max_cannibalisation")
            tensors[BUDGET_KEY] = torch.zeros_like(tensors[BUDGET_KEY])
