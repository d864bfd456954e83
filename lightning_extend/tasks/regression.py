"""Numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..solvers.ridge import fit_ridge
from .task import Task, mean_of_present


class Regression(Task):
    name = "regression"
    decides = False

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        return target.isinf(), "a number must be finite, and NaN marks a missing one"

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

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(target, dtype=torch.bool)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        target = target.cpu()
        errors = (scores.cpu().double() - target)[self.present(target)]
        return torch.stack([errors.abs().sum(), errors.square().sum(), errors.new_tensor(len(errors))])

    def figures(self, counts: Tensor) -> dict[str, float]:
        absolute, squared, count = counts
        return {"mae": float(absolute / count), "rmse": float((squared / count).sqrt())}
