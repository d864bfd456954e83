"""The interface of a task, and what the tasks with one value for each score share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import ExtendError, listing

MISSING = -100  # The class id of a missing label, as in torch's cross-entropy.
TASKS: dict[str, "Task"] = {}


class Task(ABC):
    """All that depends on the kind of target: its layout, its checks, the loss, the metrics and the linear solver.

    A subclass with a ``name`` is known under that name from then on. Unless it says otherwise, a target has one value
    for each score, and NaN marks a missing one. Neither ``target``, ``hide`` nor ``loss`` waits for the device.

    Attributes:
        competes: Whether the scores share one softmax, so that a new class can take from the old ones.
        decides: Whether a prediction is right or wrong, and not merely near or far.
    """

    name: ClassVar[str]
    competes = False
    decides = True
    missing: float = torch.nan
    target_is = "one value per output"
    outputs_are = "the number of targets"

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls()

    # Layout.

    def takes(self, outputs: int) -> bool:
        """Whether an addition can have that many scores."""
        return outputs >= 1

    def count_classes(self, outputs: int) -> int:
        """Among how many classes the examples divide."""
        return 2

    def target_shape(self, scores: tuple[int, ...]) -> tuple[int, ...]:
        return scores

    def target(self, given: Tensor, scores: Sequence[int]) -> Tensor:
        """A batch's target as the other methods take it, for scores of that shape."""
        wanted = self.target_shape(tuple(scores))
        if [size for size in given.shape if size != 1] != [size for size in wanted if size != 1]:
            raise ExtendError(
                f"The target has the shape {tuple(given.shape)}, but task={self.name!r} with scores of the shape "
                f"{tuple(scores)} needs {wanted}: {self.target_is}. Correct the target, the task or the number of "
                "outputs."
            )
        return self.convert(given.reshape(wanted))

    def convert(self, target: Tensor) -> Tensor:
        """Gives a target its dtype, and marks what is missing."""
        return target if target.dtype == torch.float64 else target.float()

    def present(self, target: Tensor) -> Tensor:
        return ~target.isnan()

    def hide(self, target: Tensor, where: Tensor) -> Tensor:
        """The target with some labels missing. ``where`` has the target's leading axes."""
        where = where.reshape(*where.shape, *[1] * (target.ndim - where.ndim))
        return target.masked_fill(where, self.missing)

    # Checks.

    @abstractmethod
    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        """Where a label has a value that this task cannot have, and a clause that says which it can."""

    def check(self, target: Tensor, outputs: int) -> None:
        wrong, allowed = self.out_of_range(target, outputs)
        if wrong.any():
            raise ExtendError(f"The label {listing(target[wrong].unique().tolist(), 5)} is out of range: {allowed}.")

    def unlearnable(self, targets: Tensor) -> list[int]:
        """The columns of all the training targets that make a fit pointless, because they never vary."""
        columns = targets.reshape(len(targets), -1).T
        return [index for index, column in enumerate(columns) if len(column[self.present(column)].unique()) < 2]

    # Fitting.

    def units(self, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """The offset and scale of each column, if the extension should learn standardised targets."""
        return None

    @abstractmethod
    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        """The mean over the labels that are present. ``class_weight`` should average 1 on the data."""

    @abstractmethod
    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        """The best linear layer. The options are the solvers' ``weight``, ``folds`` and ``distributed``."""

    # Metrics.

    @abstractmethod
    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        """Where a label is present and the decision is wrong."""

    @abstractmethod
    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        """A batch's sums, on the host. They add up over batches and ranks, and grow only linearly with the scores."""

    @abstractmethod
    def figures(self, counts: Tensor) -> dict[str, float]:
        """The metrics by name, from the sum of ``count`` over the data."""


def mean_of_present(losses: Tensor, present: Tensor) -> Tensor:
    return (losses * present).sum() / present.sum().clamp(min=1)


def f1_scores(right: Tensor, predicted: Tensor, labelled: Tensor) -> Tensor:
    """For each class, from its counts. It is zero for a class that is neither predicted nor labelled."""
    return 2 * right / (predicted + labelled).clamp(min=1)
