"""One class id for each example, token or pixel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ExtendError, listing
from ..graph.classifier import class_axis, class_rows
from ..solvers.softmax import fit_softmax
from .multilabel import off_or_on
from .task import MISSING, ClassTask, Columns, LabelColumns, Readings, f1_scores, with_class_axis

BRANCH_ROWS_PER_CLASS = 50  # With ten, a branch fell ten points short of a solved head on its own tap.


class Multiclass(ClassTask):
    name = "multiclass"
    competes = True
    missing = MISSING
    target_is = "one class id"
    outputs_are = "the number of classes"

    # Layout and checks.

    def takes(self, outputs: int) -> bool:
        return outputs >= 2

    def count_classes(self, outputs: int) -> int:
        return outputs

    def count_outputs(self, targets: Tensor) -> int:
        return max(2, int(self.convert(targets).max()) + 1)

    def target_shape(self, scores: tuple[int, ...]) -> tuple[int, ...]:
        if len(scores) == 4:
            return (scores[0], *scores[2:])
        return scores[:-1]

    def rows(self, scores: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        scored_at_another_resolution = scores.ndim == 4 and given.ndim == 3 and scores.shape[2:] != given.shape[1:]
        if scored_at_another_resolution:
            scores = F.interpolate(scores.float(), given.shape[1:], mode="bilinear")
        rows = class_rows(with_class_axis(scores))
        if len(rows) != given.numel():
            raise ExtendError(
                f"Scores of shape {tuple(scores.shape)} need one class id per example, token or pixel, but the target "
                f"is {given.dtype} of shape {tuple(given.shape)}. For 0/1 targets shaped like the scores set "
                "task='multilabel'. Otherwise set io=ModelIO(target=..., scores=...)."
            )
        return rows, self.convert(given.flatten())

    def convert(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            target = target.masked_fill(target.isnan(), MISSING)
            broken = target.frac() != 0  # The fraction of an infinity is NaN, so that counts too.
            if broken.any():
                raise ExtendError(
                    f"The label {listing(target[broken].unique().tolist(), 3)} is out of range: task={self.name!r} "
                    "takes whole class ids. Try 'regression'."
                )
        return target.long()

    def present(self, target: Tensor) -> Tensor:
        return target != MISSING

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        allowed = f"there are {outputs} classes, with the ids 0 to {outputs - 1}, and {MISSING} marks a missing label"
        return self.present(target) & ((target < 0) | (target >= outputs)), allowed

    # Fitting.

    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        rows = class_rows(scores.float())
        total = F.cross_entropy(rows, target.flatten(), class_weight, ignore_index=MISSING, reduction="sum")
        return total / self.present(target).sum().clamp(min=1)

    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        return fit_softmax(features, targets, classes=outputs, **options)

    # Predictions and metrics.

    def predict(self, scores: Tensor) -> Tensor:
        return scores.float().softmax(class_axis(scores))

    def prediction_columns(self, scores: Tensor, names: Sequence[str] | None) -> Columns:
        probability, best = self.predict(scores).max(-1)
        return {"prediction": [names[i] if names else i for i in best.tolist()], "probability": probability}

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        return (scores.argmax(class_axis(scores)) != target) & self.present(target)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        classes = scores.shape[class_axis(scores)]
        present = self.present(target).cpu()
        predicted = scores.argmax(class_axis(scores)).cpu()[present]
        labels = target.cpu()[present]
        self.check(labels, classes)
        right = labels[predicted == labels]
        return torch.stack([_tally(ids, classes) for ids in (right, predicted, labels)]).double()

    def figures(self, counts: Tensor) -> dict[str, float]:
        right, predicted, labelled = counts
        if len(right) == 1 or not labelled.any():  # A single class is always right.
            return {}
        met = (predicted + labelled) > 0
        f1 = f1_scores(right, predicted, labelled)[met].mean()
        return {"accuracy": float(right.sum() / labelled.sum()), "f1": float(f1)}

    def choices(self, rows: Tensor, classes: int) -> tuple[Tensor, int]:
        if classes == 1:  # One score has no softmax, so it can only be a label's logit.
            return off_or_on(rows[:, 0]), 2
        return rows, classes

    def count_taken(
        self, scores: Tensor, given: Tensor, old: Tensor | None, num_old: int, readings: Readings
    ) -> dict[str, Tensor]:
        rows, target = self.rows(scores, given)
        classes = rows.shape[1]
        num_new = classes - num_old
        self.check(target, classes)
        present = self.present(target)
        rows, labels = rows[present], target[present]

        chosen = rows.argmax(1)
        is_old = labels < num_old
        lost = is_old & (chosen >= num_old)
        losers, loser = labels[lost].unique(return_inverse=True)
        taker = chosen[lost] - num_old
        counts = {
            "support": _tally(labels, classes),
            "predicted": _tally(chosen, classes),
            "correct": _tally(labels[chosen == labels], classes),
            "lost": _tally(labels[lost], num_old),
            "losers": losers,
            "taken": _tally(loser * num_new + taker, len(losers) * num_new).view(len(losers), num_new),
            "mass": torch.stack([reading[is_old, num_old:].exp().sum() for reading in readings(rows)]),
        }
        if old is None:
            return counts
        old_rows, _ = self.rows(old, given)
        chosen_before = old_rows[present, :num_old].argmax(1)
        right_before = chosen_before == labels
        return counts | {
            "compared": counts["support"][:num_old],
            "old_predicted": _tally(chosen_before, num_old),
            "old_correct": _tally(labels[right_before], num_old),
            "flipped": _tally(labels[right_before & (chosen != labels)], num_old),
        }

    # The depth probe.

    def probe_columns(self, targets: Tensor) -> Tensor:
        _, ids = targets[:, 0].unique(return_inverse=True)
        return F.one_hot(ids).double()

    def probe_errors(self, targets: Tensor, shift: Tensor | None) -> Tensor:
        # The classes weigh the same, so that a rare one counts.
        _, ids, sizes = targets[:, 0].unique(return_inverse=True, return_counts=True)
        guess_error = 1 - 1 / len(sizes)
        wrong = guess_error if shift is None else shift.argmax(1) != ids
        return wrong / (sizes[ids] * len(sizes) * guess_error)

    def rows_for_a_branch(self, targets: Tensor) -> int:
        return BRANCH_ROWS_PER_CLASS * len(targets.unique())

    # Labels in files.

    def check_columns(self, columns: Sequence[str], outputs: int) -> None:
        if len(columns) > 1:
            raise ExtendError(f"A {self.name} task takes one label_column, not {listing(columns)}.")

    def read(self, cells: Sequence[str], columns: LabelColumns) -> int:
        if not cells[0]:
            raise ExtendError("the label is empty. Fill it in, or move the row to old_traffic.")
        return columns.class_id(cells[0])

    def stratum(self, target: int) -> int:
        return target


def _tally(ids: Tensor, size: int) -> Tensor:
    return ids.bincount(minlength=size)
