"""A fit of new labels, each of which is on or off by itself, so that none takes from an old one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...batches import Inputs
from ...errors import ExtendError
from ...extensions.head import Head
from ...graph.classifier import class_rows
from ...model.halves import Served
from ...runtime.ranks import gather
from ..data import Batch, TrainingData
from ..features import Features
from ..forward import CachedForward, Scores
from ..learner import Learner
from ..sample import Sample
from ..views import all_views
from .problem import ClassProblem
from .steps import joined, start_scores

FIRST_LOGIT = -2.0  # Most examples lack a given label.


class MultilabelLearner(Learner):
    def __init__(self, forward: CachedForward, data: TrainingData) -> None:
        super().__init__(forward, data)
        self.problem = ClassProblem(forward, data.reader)
        self.goal, self.task = self.problem.goal, self.problem.goal.task

    def solve(self, batches: Iterator[Batch]) -> None:
        head, new = self.addition.extension, self.problem.num_new
        assert isinstance(head, Head)
        features = Features(self.forward, self.trainer)
        for batch, keys in all_views(self.data, batches, self.task.count_classes(new)):
            frozen = features.extract(batch)
            target = self._new_columns(batch, frozen.old)
            features.append(x=frozen.features[0], y=target, keys=keys, weight=batch.example_weights())
        rows = features.columns()
        self._check_labels_vary(rows["y"])
        options = {"weight": rows["weight"], "folds": rows["keys"], "distributed": self.problem.distributed}
        linear = self.task.solve(rows["x"], rows["y"], new, **options)
        head.set_rows(linear.weight, linear.bias)

    def study(self, batches: Iterator[Batch], sample: Sample, resumed: bool) -> None:
        patterns = [torch.empty(0, self.problem.num_new)]
        for batch in batches:
            patterns.append(self._new_columns(batch, self.forward.frozen(batch).old).cpu().unique(dim=0))
        self._check_labels_vary(torch.cat(patterns))
        if not self.state.fitted:
            start_scores(self.addition, offset=FIRST_LOGIT, scale=1.0)

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        served = Served(joined(scores.old, scores.new), scores.old, None)
        return self.task.loss(*self.goal.judged(served, target, inputs))

    def _new_columns(self, batch: Batch, old: Tensor | None) -> Tensor:
        assert old is not None
        return class_rows(self.problem.checked_labels(batch.labels, old, batch.inputs))[:, -self.problem.num_new :]

    def _check_labels_vary(self, own: Tensor) -> None:
        targets = torch.cat(gather(own.clone(), self.trainer))
        for name, column in zip(self.goal.new_classes, targets.T, strict=True):
            if not (column > 0.5).any() or not (column < 0.5).any():
                raise ExtendError(f"The label {name!r} needs examples both with and without it. Add the missing kind.")
