"""The interface of a task. Its defaults are those of a target with one number for each score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from ..errors import ExtendError, listing
from ..graph.classifier import class_rows

MISSING = -100  # The class id of a missing label, as in torch's cross-entropy.
TASKS: dict[str, "Task"] = {}

RowTarget = int | list[float]  # One example's target, as it is read from a file.
Columns = dict[str, Tensor | list[Any]]  # A table of predictions, by column name.
Readings = Callable[[Tensor], list[Tensor]]  # From rows of scores to each way to read them as log-probabilities.


class LabelColumns(Protocol):
    """What a task may ask of a table's label columns while it reads a row of them.

    Attributes:
        named: Whether the columns are named after the outputs.
    """

    outputs: int
    named: bool

    def class_id(self, label: str) -> int:
        """The class that a name, a synonym or an id stands for."""

    def translate(self, cell: str) -> str:
        """The cell after the user's ``label_map``, in lower case."""

    def by_output(self, values: list[float]) -> list[float]:
        """One value for each column, put in the order of the outputs. An output without a column gets NaN."""


class Task(ABC):
    """All that depends on the kind of target: its layout, its checks, the loss, the metrics and the linear solver.

    A subclass with a ``name`` is known under that name from then on. It must have a ``loss`` and a ``solve``. Unless it
    says otherwise, a target has one number for each score, and NaN marks a missing one. Neither ``target``, ``hide``
    nor ``loss`` waits for the device.

    Attributes:
        competes: Whether the scores share one softmax, so that a new class can take from the old ones.
        decides: Whether a prediction is right or wrong, and not merely near or far.
    """

    name: ClassVar[str]
    competes = False
    decides = False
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

    def count_outputs(self, targets: Tensor) -> int:
        """The fewest scores that could have these targets, which are (rows, columns)."""
        return targets.shape[1]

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

    def rows(self, scores: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """Any model's scores, and their target, with one row for each example, token or pixel."""
        scores = with_class_axis(scores)
        return class_rows(scores), class_rows(self.target(given, scores.shape))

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

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        """Where a label has a value that this task cannot have, and a clause that says which it can."""
        return target.isinf(), "a number must be finite, and NaN marks a missing one"

    def check(self, target: Tensor, outputs: int) -> None:
        wrong, allowed = self.out_of_range(target, outputs)
        if wrong.any():
            raise ExtendError(f"The label {listing(target[wrong].unique().tolist(), 5)} is out of range: {allowed}.")

    def unlearnable(self, targets: Tensor) -> list[int]:
        """The columns of all the training targets that make a fit pointless, because they never vary."""
        columns = targets.unsqueeze(-1).flatten(1).T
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

    # Predictions and metrics.

    def predict(self, scores: Tensor) -> Tensor:
        """The scores in the target's own terms."""
        return scores

    def prediction_columns(self, scores: Tensor, names: Sequence[str] | None) -> Columns:
        """What a table says of each example, from (examples, outputs) scores."""
        return named_columns(self.predict(scores), names, "output")

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        """Where a label is present and the decision is wrong."""
        return torch.zeros_like(target, dtype=torch.bool)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        """A batch's sums, on the host. They add up over batches and ranks, and grow only linearly with the scores."""
        target = target.cpu()
        errors = (self.predict(scores.detach().cpu().double()) - target)[self.present(target)]
        return torch.stack([errors.abs().sum(), errors.square().sum(), errors.new_tensor(len(errors))])

    def figures(self, counts: Tensor) -> dict[str, float]:
        """The metrics by name, from the sum of ``count`` over the data. Without a label there are none."""
        absolute, squared, labels = counts
        if not labels:
            return {}
        return {"mae": float(absolute / labels), "rmse": float((squared / labels).sqrt())}

    # The depth probe. Its targets are (rows, columns) in double precision, and none of them is missing.

    def probe_columns(self, targets: Tensor) -> Tensor:
        """What the probe's ridge regression should predict."""
        return targets

    def probe_errors(self, targets: Tensor, shift: Tensor | None) -> Tensor:
        """Each row's share of the error, scaled so that the shares of guessing sum to 1 for each column.

        ``shift`` is the prediction of ``probe_columns`` less the guess, in standard deviations, or None for the guess.
        """
        rows = len(targets)
        guess_error = (targets - targets.mean(0)) / targets.std(0) * rows / (rows - 1)
        error = guess_error if shift is None else guess_error - shift
        return (error.abs() / guess_error.abs().sum(0)).sum(1)

    def rows_for_a_branch(self, targets: Tensor) -> int:
        """With fewer examples than this, a solved head on the best depth is safer than a trained branch."""
        return 0

    # Labels in files.

    def check_columns(self, columns: Sequence[str], outputs: int) -> None:
        """Refuses label columns from which ``read`` could not make a target."""
        if len(columns) != outputs:
            raise ExtendError(
                f"The model has {outputs} outputs, and label_column is {listing(columns)}. "
                "Name one column for each output."
            )

    def read(self, cells: Sequence[str], columns: LabelColumns) -> RowTarget:
        """The target in one row's label cells. A blank cell is a missing value."""
        return columns.by_output([_number(cell) for cell in cells])

    def stratum(self, target: Any) -> int:
        """The group of a target that ``read`` gave. A validation split takes the same share of each group."""
        return -1


class ClassTask(Task):
    """A task whose scores are classes, so that new ones can follow the old, and the two can be compared."""

    decides = True

    @abstractmethod
    def choices(self, rows: Tensor, classes: int) -> tuple[Tensor, int]:
        """One row of scores for each decision among the first ``classes``, and how many columns it is between."""

    @abstractmethod
    def count_taken(
        self, scores: Tensor, given: Tensor, old: Tensor | None, num_old: int, readings: Readings
    ) -> dict[str, Tensor]:
        """What a batch adds to each state of ``metrics.Cannibalisation``. ``old`` are the old model's scores.

        So that a batch's cost is linear in the classes, "taken" has rows only for the old classes in "losers".
        """


def is_missing(labels: Tensor) -> Tensor:
    """Where class ids or on-off labels, of any dtype, are NaN or -100."""
    if labels.is_floating_point():
        return labels.isnan() | (labels == MISSING)
    return labels.long() == MISSING  # As an unsigned byte, -100 would be the class 156.


def with_class_axis(scores: Tensor) -> Tensor:
    """A model with one score may give it as (examples,)."""
    return scores.reshape(-1, 1) if scores.ndim < 2 else scores


def named_columns(values: Tensor, names: Sequence[str] | None, stem: str) -> Columns:
    """One column for each value of an example. Without distinct names, they are numbered after ``stem``."""
    columns = values.reshape(len(values), -1).T
    if not names or len(set(names)) < len(names):
        names = [stem] if len(columns) == 1 else [f"{stem}_{index}" for index in range(len(columns))]
    return dict(zip(names, columns, strict=True))


def mean_of_present(losses: Tensor, present: Tensor) -> Tensor:
    return losses.where(present, 0).sum() / present.sum().clamp(min=1)


def f1_scores(right: Tensor, predicted: Tensor, labelled: Tensor) -> Tensor:
    """For each class, from its counts. It is zero for a class that is neither predicted nor labelled."""
    return 2 * right / (predicted + labelled).clamp(min=1)


def _number(cell: str) -> float:
    problem = f"{cell!r} is not a plain number. Write it as 1234.5, or leave a missing value blank."
    try:
        value = float(cell or "nan")
    except ValueError:
        raise ExtendError(problem) from None
    if math.isinf(value):
        raise ExtendError(problem)
    return value
