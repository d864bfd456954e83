"""The pass before gradient steps: it counts every label, and shows the base enough examples of each class."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...graph.classifier import class_rows
from ...model.halves import Frozen
from ...tasks import MISSING
from ..data import Batch
from ..features import Features
from .counts import classes_of_examples
from .problem import ClassProblem
from .sampling import draw_order, rows_with_labels

NEW_EXAMPLES = 1024  # So many of each new class meet the base before the steps do.
OLD_EXAMPLES = 512  # The old classes share these, within the bounds below.
FEWEST_OF_OLD_CLASS, MOST_OF_OLD_CLASS = 3, 32


class LabelScan:
    """With ``keeps_rows`` it also keeps what containment needs of the examples that met the base."""

    def __init__(self, problem: ClassProblem, keeps_rows: bool) -> None:
        self.problem, self.keeps_rows = problem, keeps_rows
        self.counts, self.features = problem.blank_counts(), Features(problem.forward, problem.trainer)
        each = min(MOST_OF_OLD_CLASS, max(FEWEST_OF_OLD_CLASS, OLD_EXAMPLES // max(1, problem.num_old)))
        self.room = torch.tensor([each] * problem.num_old + [NEW_EXAMPLES] * problem.num_new)

    def read(self, batches: Iterator[Batch], traffic: Iterator[Batch]) -> dict[str, Tensor]:
        problem, task = self.problem, self.problem.goal.task
        for batch in batches:
            if problem.dense:  # The labels' size follows from the scores', so every example meets the base.
                self._count(batch, self._follow(batch))
                continue
            labels = task.target(batch.labels, (batch.inputs.size, len(problem.names)))
            task.check(labels, len(problem.names))
            self._count(batch, labels)
            for part in batch.only(self._has_room(labels)):
                self._follow(part)
        for batch in traffic:
            self._follow(batch)
        return self.features.columns()

    def _count(self, batch: Batch, labels: Tensor) -> None:
        labels = labels.cpu()
        present = (labels != MISSING).nonzero(as_tuple=True)
        examples = present[0]
        self.counts.count(labels[present], batch.example_weights()[examples], examples if self.problem.dense else None)
        if self.counts.lacks_variety(labels[present]).any():  # Hashing every example would slow the pass.
            self.counts.tell_apart(labels[present], batch.keys[examples])

    def _has_room(self, labels: Tensor) -> Tensor:
        """Which examples hold a class of which more are wanted."""
        labels = labels.cpu().reshape(len(labels), -1)
        return ((self.room[labels.clamp(min=0)] > 0) & (labels != MISSING)).any(1)

    def _follow(self, batch: Batch) -> Tensor:
        """Runs the base, notes where it sends the rows, and returns their labels. Old traffic has no target."""
        problem, frozen = self.problem, self.problem.forward.frozen(batch)
        assert frozen.old is not None
        labels = problem.labels_of(batch, frozen.old)
        present = (labels != MISSING).nonzero(as_tuple=True)
        examples = present[0].cpu()
        scores = class_rows(frozen.old)[labels.flatten() != MISSING] if problem.num_old else frozen.old
        if batch.target is None:
            self.counts.label_traffic(scores, batch.keys[examples])
        else:
            self.counts.follow(labels[present], scores)

        if self.keeps_rows and self._has_room(labels).any():
            self._keep(batch, frozen, labels)
        self.room -= classes_of_examples(labels[present], examples, len(self.room)).bincount(minlength=len(self.room))
        return labels

    def _keep(self, batch: Batch, frozen: Frozen, labels: Tensor) -> None:
        prepared = self.problem.forward.train_halves.current(batch.inputs, frozen, scored=False)[0]
        assert prepared.classifier_input is not None and frozen.old is not None
        self.features.check([prepared.classifier_input], batch)
        rows = rows_with_labels([prepared.classifier_input], frozen.old, labels)
        self.features.append(
            classifier_input=rows.features[0],
            top=rows.old.amax(1).float(),
            y=rows.y,
            keys=batch.keys[rows.examples],
            order=draw_order(batch.keys, rows.examples),
        )
