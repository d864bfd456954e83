"""The classes of one run, as each part of their fit needs to see them."""

from typing import Any

from torch import Tensor

from ...batches import Inputs
from ...extensions.extension import Extension
from ...extensions.prototypes import Prototypes
from ..data import Batch, BatchReader
from ..forward import CachedForward
from .counts import ClassCounts
from .goal import ClassGoal
from .names import class_ids


class ClassProblem:
    """The goal and the state of a run, with the counts and names that follow from them.

    Attributes:
        num_old: How many classes there are already.
        num_new: How many are added.
        needs_containment: Whether they share a softmax with a classifier's, and so must be contained.
    """

    def __init__(self, forward: CachedForward, reader: BatchReader) -> None:
        assert isinstance(forward.goal, ClassGoal)
        self.forward, self.reader, self.trainer = forward, reader, reader.trainer
        self.goal, self.state, self.addition = forward.goal, forward.state, forward.addition
        self.model: Any = self.state.model
        self.old_names: list[str] = self.state.original.class_names or []
        self.names = self.old_names + self.goal.new_classes
        self.num_old, self.num_new = len(self.old_names), len(self.goal.new_classes)
        self.needs_containment = self.goal.needs_containment(self.state.original)
        self.dense = self.goal.is_dense(self.state)
        self.distributed = self.trainer.world_size > 1

    @property
    def base_classes(self) -> int:
        """How many of the old classes are the base's own, and not from an earlier addition."""
        return len(self.state.original.base_names or ())

    @property
    def earlier_extensions(self) -> list[Extension]:
        return [addition.extension for addition in self.state.original.additions if addition.layout.classes]

    def checked_labels(self, given: Tensor, old: Tensor, inputs: Inputs) -> Tensor:
        labels = self.goal.labels(given, old, inputs)
        self.goal.task.check(labels, len(self.names))
        return labels

    def labels_of(self, batch: Batch, old: Tensor) -> Tensor:
        """Old traffic has no target, and takes the base's own decisions for one."""
        if batch.target is None:
            return self.goal.predicted(old, batch.inputs)
        return self.checked_labels(batch.target, old, batch.inputs)

    def blank_counts(self) -> ClassCounts:
        extension = self.addition.extension
        known: list[int] = []
        if extension.solves_itself:  # Its classes compete with earlier ones on their own examples.
            known += range(self.base_classes, self.num_old)
        if isinstance(extension, Prototypes) and self.needs_containment:
            known += extension.known_classes(self.earlier_extensions)
        may_take = class_ids(self.goal.may_take, self.old_names, "may_take")
        return ClassCounts(self.names, self.num_old, may_take, known, self.needs_containment, self.goal.trainable)
