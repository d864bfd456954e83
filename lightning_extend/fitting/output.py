"""One more output: what it is, and how it is learnt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..analysis.probe import choose_extension
from ..batches import Inputs
from ..errors import ExtendError
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..graph.classifier import find_classifier
from ..graph.survey import Survey
from ..model.extended import ExtendedModel
from ..model.halves import Served
from ..runtime.ranks import gather
from .addition_goal import AdditionGoal
from .data import Batch, TrainingData
from .features import Features, solve_alone
from .forward import CachedForward, Scores
from .learner import Learner
from .sample import Sample
from .state import ModelState
from .views import all_views


@dataclass(frozen=True, kw_only=True, eq=False)
class OutputGoal(AdditionGoal):
    name: str
    outputs: int
    output_names: list[str] | None

    @property
    def wants_probe(self) -> bool:
        return self.extension is None or self.extension.wants_probe

    def heading(self) -> dict[str, Any]:
        return {"name": self.name, "outputs": self.outputs, "classes": None}

    def describe(self, state: ModelState) -> dict[str, Any]:
        return super().describe(state) | {"output_names": self.output_names}

    def find_site(self, original: ExtendedModel, survey: Survey) -> Site:
        if original.base_names != []:
            try:
                original.classifier = find_classifier(survey, self.io)
            except ExtendError:
                # An output can be added to a model that is no classifier.
                if self.io.classifier is not None:
                    raise
        return Site.of(survey, original.classifier)

    def default_extension(self, state: ModelState, site: Site) -> Extension:
        return Head() if state.probe is None else choose_extension(state.probe, site)

    def check_before_probe(self, data: TrainingData) -> None:
        self.task.check(self.target(data.first.labels), self.outputs)

    def target(self, given: Tensor) -> Tensor:
        return self.task.target(given, (len(given), self.outputs))

    def check_scores(self, scores: Tensor) -> None:
        if scores.shape[1:] != (self.outputs,):
            raise ExtendError(f"The extension gives {tuple(scores.shape)}, not {self.outputs} scores per example.")

    def judged(self, served: Served, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        self.check_scores(served.scores)
        return served.scores, self.task.target(target, served.scores.shape)

    def reported(self, served: Served) -> dict[str, Tensor]:
        if served.old is None:
            return {"new": served.scores}
        return {"new": served.scores, "scores": served.old}


class OutputLearner(Learner):
    def __init__(self, forward: CachedForward, data: TrainingData) -> None:
        super().__init__(forward, data)
        assert isinstance(forward.goal, OutputGoal)
        self.goal, self.task = forward.goal, forward.goal.task
        self._standardises = False

    def solve(self, batches: Iterator[Batch]) -> None:
        extension, outputs = self.addition.extension, self.goal.outputs
        rows = self._extract(batches)
        self._take_units(torch.cat(gather(rows["y"].clone(), self.trainer)), anew=True)
        if not isinstance(extension, Head):
            solve_alone(extension, rows, [], self.trainer)
            return
        options = {"weight": rows["weight"], "folds": rows["keys"], "distributed": self.trainer.world_size > 1}
        linear = self.task.solve(rows["x"], self._standardised(rows["y"]), outputs, **options)
        extension.set_rows(linear.weight, linear.bias)

    def _extract(self, batches: Iterator[Batch]) -> dict[str, Tensor]:
        if isinstance(self.addition.extension, Head):
            views = all_views(self.data, batches, self.task.count_classes(self.goal.outputs))
        else:  # An extension that solves by itself knows no folds, so several views of one example would mislead it.
            views = ((batch, batch.keys) for batch in batches)
        features = Features(self.forward, self.trainer)
        for batch, keys in views:
            target = self.goal.target(batch.labels.cpu())
            labelled = self.task.present(target).reshape(len(target), -1).any(1)
            x = features.extract(batch).features[0][labelled]
            weight = batch.example_weights()[labelled]
            features.append(x=x, y=target[labelled], old=x[:, :0], keys=keys[labelled], weight=weight)
        return features.columns()

    def study(self, batches: Iterator[Batch], sample: Sample, resumed: bool) -> None:
        # These are copies, as a loader may fill one buffer again and again.
        own = [self.goal.target(batch.labels.to("cpu", copy=True)) for batch in batches]
        targets = torch.cat([target for share in gather(own, self.trainer) for target in share])
        self._take_units(targets, anew=not self.state.fitted)

    def _take_units(self, targets: Tensor, anew: bool) -> None:
        """Checks all the training targets, and takes the output's offset and scale from them."""
        goal = self.goal
        self.task.check(targets, goal.outputs)
        constant = self.task.unlearnable(targets)
        if constant:
            has_columns = targets.ndim > 1 and goal.outputs > 1
            which = f" {(goal.output_names or range(goal.outputs))[constant[0]]!r}" if has_columns else ""
            raise ExtendError(
                f"The target{which} is constant or missing throughout the training data, so there is nothing to learn. "
                "Check the labels, and that io=ModelIO(target=...) points at them."
            )
        units = self.task.units(targets)
        self._standardises = units is not None
        if units is not None and anew:
            self.addition.set_units(*units, targets.dtype)

    def _standardised(self, values: Tensor) -> Tensor:
        if not self._standardises:
            return values
        calibration = self.addition.calibration
        return (values - calibration.offset.to(values.device)) / calibration.scale.to(values.device)

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        self.goal.check_scores(scores.new)
        target = self.task.target(target, scores.new.shape)
        return self.task.loss(self._standardised(scores.new), self._standardised(target))
