"""The order of a fit of classes that share a softmax: count, learn, contain, and hold the budget."""

import copy
from collections.abc import Iterator

from torch import Tensor

from ...batches import Inputs
from ...errors import ExtendError
from ..data import Batch, TrainingData
from ..forward import CachedForward, Scores
from ..learner import Learner
from ..sample import Sample
from .containing import ContainmentBuilder
from .extraction import ClassExtraction
from .held_out import HeldOut
from .problem import ClassProblem
from .solving import solve_classes
from .steps import ClassSteps


class ClassLearner(Learner):
    def __init__(self, forward: CachedForward, data: TrainingData) -> None:
        super().__init__(forward, data)
        self.problem = ClassProblem(forward, data.reader)
        self.goal = self.problem.goal
        self.held_out = HeldOut(self.problem)
        self.steps: ClassSteps | None = None
        self.containing: ContainmentBuilder | None = None

    def check_settings(self, solved: bool) -> None:
        goal, classifier = self.goal, self.state.original.classifier
        if goal.share is not None and not self.problem.needs_containment:
            raise ExtendError("share= weighs new classes against a classifier's, and the base has none. Drop it.")
        if goal.max_cannibalisation:
            self.held_out.require_rows()
        is_plain = classifier is not None and classifier.route == "direct" and not self.problem.dense
        if goal.replay and not (is_plain and solved):
            raise ExtendError("replay= stores the features of a solved fit on a plain classifier. Drop it here.")

    def solve(self, batches: Iterator[Batch]) -> None:
        self.addition.extension.plan.pop("knee", None)  # An earlier fit may have set it.
        extraction = ClassExtraction(self.problem, self.data)
        extraction.read(self.held_out.noting(batches), self.held_out.traffic_to_fit())
        self.containing = solve_classes(self.problem, extraction.features, extraction.counts)

    def study(self, batches: Iterator[Batch], sample: Sample, resumed: bool) -> None:
        saved = copy.deepcopy(self.addition.containment) if resumed else None
        saved_shape = self.addition.layout.containment
        self.steps = ClassSteps(self.problem, self.data, self.held_out)
        self.steps.study(self.held_out.noting(batches), sample)
        self.containing = self.steps.containing
        if saved is not None:  # A checkpoint's containment stays until the next step, as in an unbroken run.
            self.state.set_containment(saved_shape)
            self.state.learned["containment"].load_state_dict(saved.state_dict())

    def start_epoch(self) -> None:
        assert self.steps is not None
        self.steps.start_epoch()

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        assert self.steps is not None
        return self.steps.loss(scores, target, inputs)

    def calibrate(self) -> None:
        state, limit = self.state, self.goal.max_cannibalisation
        if self.steps is not None:
            self.steps.update_containment()
        if limit:
            state.budget, state.traffic = self.held_out.hold_budget(limit)
        else:
            state.traffic = self.held_out.traffic_taken("val")
        if self.containing is not None:
            self.containing.measure_recall()
            state.containment = self.containing.result(state.traffic)
