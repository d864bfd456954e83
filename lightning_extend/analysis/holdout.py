"""How well ridge regression predicts each row from all the others, against guessing."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import ExtendError, listing

TASKS = ("regression", "binary", "multiclass", "multilabel")
MIN_ROWS = 8
MAX_GROUPS = 8  # columns that miss different rows need a solve each
PENALTIES = torch.logspace(-4, 3, 8).tolist()  # per row, on standardised features


def infer_task(targets: Tensor, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point and targets.shape[1] == 1:
        return "multiclass"
    return "multilabel" if set(targets[~targets.isnan()].unique().tolist()) <= {0, 1} else "regression"


def labelled(targets: Tensor, task: str | None) -> Tensor:
    """Targets as (rows, columns) in double precision, with NaN for what is missing."""
    values = targets.detach().cpu().double().reshape(len(targets), -1)
    return values if task == "regression" else values.masked_fill(values == -100, torch.nan)


class Holdout:
    """Scores any features of the same rows on one target.

    The error is the mean absolute error for regression, and otherwise the error rate with classes weighted equally,
    so that a rare class counts. Losses are per row, and scaled so that those of ``guess`` average one.
    """

    def __init__(self, targets: Tensor, task: str) -> None:
        _check(targets, task)
        self.task, self.rows = task, len(targets)
        known = ~targets.isnan()
        varied = targets.nan_to_num(torch.inf).amin(0) < targets.nan_to_num(-torch.inf).amax(0)
        if not varied.any():
            raise ExtendError("The target is constant in the probed rows, so there is nothing to learn. Check it.")
        usable = varied & (known.sum(0) >= MIN_ROWS)
        if not usable.any():
            raise ExtendError(f"Probing needs at least {MIN_ROWS} labelled examples. Add data, or give extension=.")
        patterns, group = known[:, usable].unique(dim=1, return_inverse=True)
        largest = patterns.sum(0).argsort(descending=True, stable=True)[:MAX_GROUPS]
        self.groups = [(patterns[:, g], targets[:, usable][patterns[:, g]][:, group == g]) for g in largest]
        self.columns = sum(y.shape[1] for _, y in self.groups)
        self.guess = self._gathered([self._losses(y, None) for _, y in self.groups])

    def losses(self, features: Tensor) -> Tensor:
        found = []
        for rows, y in self.groups:
            coded = F.one_hot(y[:, 0].unique(return_inverse=True)[1]).double() if self.task == "multiclass" else y
            found.append(self._losses(y, left_out(features[rows], coded)))
        return self._gathered(found)

    def _losses(self, y: Tensor, shift: Tensor | None) -> Tensor:
        """Each row's share of the error. ``shift`` is the prediction minus the guess, in standard deviations."""
        if self.task == "regression":
            miss = (y - y.mean(0)) / y.std(0) * len(y) / (len(y) - 1)
            return ((miss if shift is None else miss - shift).abs() / miss.abs().sum(0)).sum(1)
        if self.task == "multiclass":
            _, ids, counts = y[:, 0].unique(return_inverse=True, return_counts=True)
            chance = 1 - 1 / len(counts)
            return (chance if shift is None else shift.argmax(1) != ids) / (counts[ids] * len(counts) * chance)
        positive = y > y.mean(0)
        counts = torch.where(positive, positive.sum(0), (~positive).sum(0))
        return ((0.5 if shift is None else (shift > 0) != positive) / counts).sum(1)

    def _gathered(self, shares: list[Tensor]) -> Tensor:
        total = torch.zeros(self.rows, dtype=torch.float64)
        for (rows, _), share in zip(self.groups, shares, strict=True):
            total[rows] += share
        return total * self.rows / self.columns


def left_out(features: Tensor, targets: Tensor) -> Tensor:
    """Each row's exact leave-one-out ridge prediction, less the other rows' mean, in standard deviations.

    One eigendecomposition serves every penalty, and the one with the least squared error is taken.
    """
    x = features.double() - features.double().mean(0)
    scale = x.square().mean(0).sqrt()
    x /= scale.clamp(min=float(scale.median()) / 10 + float(scale.max()) / 1e4 or 1.0)
    y, n = (targets - targets.mean(0)) / targets.std(0), len(x)
    if n <= x.shape[1]:
        values, vectors = torch.linalg.eigh(x @ x.T)
        basis = vectors * values.clamp(min=0).sqrt()
    else:
        values, vectors = torch.linalg.eigh(x.T @ x)
        basis = x @ vectors
    squares, projected = basis.square(), basis.T @ y
    shrinks = (1 / (values + n * penalty) for penalty in PENALTIES)
    misses = ((y - basis @ (s[:, None] * projected)) / (1 - 1 / n - squares @ s)[:, None] for s in shrinks)
    return y * n / (n - 1) - min(misses, key=lambda miss: float(miss.square().sum()))


def _check(targets: Tensor, task: str) -> None:
    values = targets[~targets.isnan()]
    if values.isinf().any():
        raise ExtendError("The target holds an infinite value. Mark a missing label with NaN.")
    if task == "multiclass" and targets.shape[1] != 1:
        raise ExtendError(
            f"A multiclass probe needs one class id per example, and the target has {targets.shape[1]} values each. "
            "Give ids, or choose task='multilabel' or 'regression'."
        )
    wrong = (values < 0) | ((values != values.round()) if task == "multiclass" else (values > 1))
    if task != "regression" and wrong.any():
        allowed = "class ids from 0" if task == "multiclass" else "values from 0 to 1"
        raise ExtendError(
            f"task={task!r} needs {allowed}, and the target holds {listing(values[wrong].unique().tolist(), 3)}. "
            "Correct the task, or mark a missing label with NaN or -100."
        )
