"""How well ridge regression predicts each row from all the others, against guessing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ExtendError
from ..tasks import Task

MIN_ROWS = 8
MAX_GROUPS = 8  # Columns that miss different rows need a solve each.
PENALTIES = torch.logspace(-4, 3, 8).tolist()  # These are per row, on standardised features.


class Group(NamedTuple):
    """Columns of the target that are present in the same ``rows``, and their values there."""

    rows: Tensor
    targets: Tensor


class Holdout:
    """Scores any features of the same rows on one target, which is (rows, columns) with NaN for what is missing.

    The error is the task's ``probe_errors``. Losses are per row, and scaled so that those of ``guess`` average one.
    """

    def __init__(self, targets: Tensor, task: Task) -> None:
        outputs = task.count_outputs(targets)
        task.check(task.target(targets, (len(targets), outputs)), outputs)
        self.task = task
        self.rows = len(targets)
        self.groups = _groups(targets)
        self.columns = sum(group.targets.shape[1] for group in self.groups)
        self.guess = self._gathered([task.probe_errors(group.targets, None) for group in self.groups])

    def losses(self, features: Tensor) -> Tensor:
        shares = []
        for rows, targets in self.groups:
            shift = left_out(features[rows], self.task.probe_columns(targets))
            shares.append(self.task.probe_errors(targets, shift))
        return self._gathered(shares)

    def _gathered(self, shares: list[Tensor]) -> Tensor:
        total = torch.zeros(self.rows, dtype=torch.float64)
        for (rows, _), share in zip(self.groups, shares, strict=True):
            total[rows] += share
        return total * self.rows / self.columns


def _groups(targets: Tensor) -> list[Group]:
    """The columns that can be probed, grouped by the rows that they have. The groups with most rows come first."""
    varied = targets.nan_to_num(torch.inf).amin(0) < targets.nan_to_num(-torch.inf).amax(0)
    if not varied.any():
        raise ExtendError("The target is constant in the probed rows, so there is nothing to learn. Check it.")
    usable = varied & ((~targets.isnan()).sum(0) >= MIN_ROWS)
    if not usable.any():
        raise ExtendError(f"Probing needs at least {MIN_ROWS} labelled examples. Add data, or give extension=.")
    targets = targets[:, usable]
    patterns, pattern_of_column = (~targets.isnan()).unique(dim=1, return_inverse=True)
    groups = []
    for index in patterns.sum(0).argsort(descending=True, stable=True)[:MAX_GROUPS]:
        rows = patterns[:, index]
        groups.append(Group(rows, targets[rows][:, pattern_of_column == index]))
    return groups


def left_out(features: Tensor, targets: Tensor) -> Tensor:
    """Each row's exact leave-one-out ridge prediction, less the other rows' mean, in standard deviations.

    One eigendecomposition serves every penalty, and the one with the least squared error is taken.
    """
    x = _standardised(features.double())
    y = (targets - targets.mean(0)) / targets.std(0)
    rows = len(x)
    if rows <= x.shape[1]:
        values, vectors = torch.linalg.eigh(x @ x.T)
        basis = vectors * values.clamp(min=0).sqrt()
    else:
        values, vectors = torch.linalg.eigh(x.T @ x)
        basis = x @ vectors
    squares = basis.square()
    projected = basis.T @ y

    def errors(penalty: float) -> Tensor:
        shrink = 1 / (values + rows * penalty)
        residuals = y - basis @ (shrink[:, None] * projected)
        leverage = 1 / rows + squares @ shrink
        return residuals / (1 - leverage)[:, None]

    least = min(map(errors, PENALTIES), key=lambda error: float(error.square().sum()))
    return y * rows / (rows - 1) - least


def _standardised(x: Tensor) -> Tensor:
    x = x - x.mean(0)
    scale = x.square().mean(0).sqrt()
    # The floor keeps a feature that hardly varies from being blown up into noise.
    floor = float(scale.median()) / 10 + float(scale.max()) / 1e4
    return x / scale.clamp(min=floor or 1.0)
