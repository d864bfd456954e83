"""Labels that are each on or off by themselves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ExtendError
from ..graph.classifier import class_rows
from ..solvers.softmax import fit_logistic
from .task import (
    MISSING,
    ClassTask,
    LabelColumns,
    Readings,
    RowTarget,
    Task,
    f1_scores,
    is_missing,
    mean_of_present,
    with_class_axis,
)

TRUTH = {"1": 1.0, "1.0": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "0.0": 0.0, "false": 0.0, "no": 0.0, "": math.nan}


class OnOrOff(Task):
    """What one label and several have in common. A score is the logit of its label being on."""

    decides = True

    def convert(self, target: Tensor) -> Tensor:
        return super().convert(target).masked_fill(is_missing(target), torch.nan)

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        allowed = f"task={self.name!r} takes values from 0 to 1, and NaN or {MISSING} marks a missing label"
        return (target < 0) | (target > 1), allowed

    def unlearnable(self, targets: Tensor) -> list[int]:
        # One label of many may be absent from a small training set.
        constant = super().unlearnable(targets)
        return constant if len(constant) == targets.shape[1] else []

    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(scores.float(), target.nan_to_num().float(), reduction="none")
        return mean_of_present(losses, self.present(target))

    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        return fit_logistic(features, targets, **options)

    def predict(self, scores: Tensor) -> Tensor:
        return scores.float().sigmoid()

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        return ((scores > 0) != (target > 0.5)) & self.present(target)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        present = class_rows(self.present(target))
        predicted = class_rows(scores > 0) & present
        labelled = class_rows(target > 0.5)
        counts = [predicted & labelled, predicted, labelled, present]
        return torch.stack([rows.sum(0) for rows in counts]).cpu().double()

    def figures(self, counts: Tensor) -> dict[str, float]:
        right, predicted, labelled, present = counts
        if not present.any():
            return {}
        wrong = predicted + labelled - 2 * right
        accuracy = (present - wrong).sum() / present.sum()
        return {"accuracy": float(accuracy), "f1": float(f1_scores(right, predicted, labelled).mean())}

    def probe_errors(self, targets: Tensor, shift: Tensor | None) -> Tensor:
        # On and off weigh the same, so that a rare label counts. A guess is then wrong half the time.
        on = targets > targets.mean(0)
        alike = torch.where(on, on.sum(0), (~on).sum(0))
        wrong = 0.5 if shift is None else (shift > 0) != on
        return (wrong / alike).sum(1)

    def read(self, cells: Sequence[str], columns: LabelColumns) -> RowTarget:
        return columns.by_output([_truth(cell, columns) for cell in cells])

    def stratum(self, target: list[float]) -> int:
        # A row of several classes goes with its last, as new classes come last and are the scarce ones.
        return max((index for index, value in enumerate(target) if value == 1), default=-1)


class Binary(OnOrOff):
    name = "binary"
    outputs_are = "1"

    def takes(self, outputs: int) -> bool:
        return outputs == 1


class Multilabel(OnOrOff, ClassTask):
    name = "multilabel"
    target_is = "one value per output (for class ids, set task='multiclass')"

    def choices(self, rows: Tensor, classes: int) -> tuple[Tensor, int]:
        return off_or_on(rows[:, :classes]), 2

    def count_taken(
        self, scores: Tensor, given: Tensor, old: Tensor | None, num_old: int, readings: Readings
    ) -> dict[str, Tensor]:
        rows, target = self.rows(scores, given)
        self.check(target, rows.shape[1])
        known, labelled = self.present(target), target > 0.5
        chosen = known & (rows > 0)
        old_labels = labelled[:, :num_old]
        new_absent = (known & ~labelled)[:, num_old:]
        new_wrong = chosen[:, num_old:] & new_absent
        chance_of_a_wrong_one = 1 - (1 - rows[:, num_old:].sigmoid() * new_absent).prod(1)
        lost = old_labels[new_wrong.any(1)].sum(0)
        losers = lost.nonzero()[:, 0]
        counts = {
            "support": labelled.sum(0),
            "predicted": chosen.sum(0),
            "correct": (chosen & labelled).sum(0),
            "lost": lost,
            "losers": losers,
            "taken": old_labels[:, losers].T.float() @ new_wrong.float(),
            "mass": (chance_of_a_wrong_one * old_labels.sum(1)).sum(),
        }
        if old is None:
            return counts
        chosen_before = known[:, :num_old] & (class_rows(with_class_axis(old))[:, :num_old] > 0)
        return counts | {
            "compared": old_labels.sum(0),
            "old_predicted": chosen_before.sum(0),
            "old_correct": (chosen_before & old_labels).sum(0),
            "flipped": (chosen_before & old_labels & ~chosen[:, :num_old]).sum(0),
        }

    def check_columns(self, columns: Sequence[str], outputs: int) -> None:
        """Any will do: one column may list a row's classes, and a class without a column is missing."""

    def read(self, cells: Sequence[str], columns: LabelColumns) -> RowTarget:
        lists_classes = len(cells) == 1 and columns.outputs > 1 and not columns.named
        if not lists_classes:
            return super().read(cells, columns)
        names = [name.strip() for name in cells[0].split("|")]
        if len(names) == columns.outputs > 2 and set(names) <= {"0", "1", ""}:
            raise ExtendError(
                f"{cells[0]!r} holds a 0 or 1 for each class. List the row's classes, or give each class a column."
            )
        listed = {columns.class_id(name) for name in names if name}
        return [float(index in listed) for index in range(columns.outputs)]


def off_or_on(logits: Tensor) -> Tensor:
    """Each logit as a row of two log-probabilities: that its label is off, and that it is on."""
    logits = logits.reshape(-1, 1)
    return F.logsigmoid(torch.cat([-logits, logits], 1))


def _truth(cell: str, columns: LabelColumns) -> float:
    meant = columns.translate(cell)
    if meant not in TRUTH:
        raise ExtendError(f"{cell!r} is not 1 or 0, true or false, yes or no. Translate it with label_map=.")
    return TRUTH[meant]
