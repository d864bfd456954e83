"""Numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..graph.float64 import has_float64
from ..solvers.ridge import fit_ridge
from .task import Task, mean_of_present


class Regression(Task):
    name = "regression"

    def convert(self, target: Tensor) -> Tensor:
        # Timestamps come as integers that float32 cannot tell apart.
        if target.dtype in (torch.int32, torch.int64) and has_float64(target.device):
            return target.double()
        return super().convert(target)

    def units(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        mean = targets.double().nanmean(0)
        return mean, (targets - mean).square().nanmean(0).sqrt()

    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        # Unlike a square, the absolute error keeps its pull as it nears zero, and an outlier cannot dominate it.
        # The difference comes before the cast, since large float64 targets would not survive one.
        errors = (scores - target.nan_to_num()).float()
        return mean_of_present(errors.abs(), self.present(target))

    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        return fit_ridge(features, targets, **options)
