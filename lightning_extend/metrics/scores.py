"""How to read a model's scores: their layout, their padding, and whether they are probabilities."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..graph.classifier import class_axis, resized
from ..tasks import MISSING, MULTICLASS
from ..tasks.task import with_class_axis

SUM_TOLERANCE = 1e-2  # Probabilities in bfloat16 sum to 1 only within 4e-3.


def classes_last(scores: Tensor) -> Tensor:
    """Of scores shaped (N,), (N, K), (N, tokens, K) or (N, K, H, W)."""
    scores = with_class_axis(scores)
    return scores.movedim(class_axis(scores), -1)


class ScoreKind:
    """Whether one model's scores are logits or probabilities. Keep one for each model, for a whole pass.

    Logits may sum to 1 by chance, and probabilities always do. So one row that is no distribution settles it for good,
    and until then the scores count as probabilities. Rows are (rows, classes), with all of the model's classes.
    """

    AS_LOGITS, AS_PROBABILITIES = 0, 1  # The positions in the list that ``readings`` gives.

    def __init__(self) -> None:
        self.probabilities = True

    def observe(self, rows: Tensor) -> None:
        """Takes these rows as evidence. A row with NaN is none."""
        if self.probabilities:
            rows = rows.detach().float()
            negative = (rows < 0).any(1)
            unnormalised = (rows.sum(1) - 1).abs() > SUM_TOLERANCE
            self.probabilities = rows.shape[1] > 1 and not (negative | unnormalised).any()

    def readings(self, rows: Tensor, classes: int | None = None) -> list[Tensor]:
        """Log-probabilities if the rows are logits and, unless that is ruled out, if they are probabilities.

        They are normalised over the first ``classes``. After the last batch, ``probabilities`` says which was right.
        """
        self.observe(rows)
        rows = rows[:, :classes]
        readings = [rows.log_softmax(1)]
        if self.probabilities:
            readings.append(rows.clamp(min=1e-30).log().log_softmax(1))
        return readings


def labelled_rows(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, classes) scores and (rows,) class ids, without the rows whose label is missing."""
    rows, labels = MULTICLASS.rows(scores, target)
    present = MULTICLASS.present(labels)
    return rows[present], labels[present]


def without_padding(target: Tensor | None, scores: Tensor, mask: Tensor | None) -> Tensor | None:
    """The target with -100 wherever token scores are padding."""
    if target is None or mask is None:
        return target
    are_tokens = scores.ndim == 3 and mask.shape == scores.shape[:2] == target.shape[:2]
    if not are_tokens:
        return target
    padding = (mask == 0).reshape(*mask.shape, *[1] * (target.ndim - 2))
    return torch.where(padding, MISSING, target if target.is_floating_point() else target.long())


def as_labelled(new: Tensor, old: Tensor, target: Tensor | None) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Both models' scores with their target. Maps are resized to their labels, singly, as that takes much memory."""
    are_maps = target is not None and target.ndim == 3 and new.ndim == old.ndim == 4 and len(target) == len(new)
    if target is None or not are_maps or new.shape[2:] == target.shape[1:]:
        yield new, old, target
        return
    for after, before, labels in zip(new.split(1), old.split(1), target.split(1), strict=True):
        yield resized(after.float(), labels[:, None]), resized(before.float(), labels[:, None]), labels


def drift_target(target: Tensor | None, scores: Tensor, mask: Tensor | None) -> Tensor | None:
    """As ``without_padding``, also where the tokens have no labels of their own."""
    unlabelled = scores.ndim == 3 and (target is None or target.shape != scores.shape[:2])
    return without_padding(mask if unlabelled else target, scores, mask)
