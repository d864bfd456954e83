"""Labels that are each on or off by themselves."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..graph.classifier import class_rows
from ..solvers.softmax import fit_logistic
from .task import MISSING, Task, f1_scores, mean_of_present


class Multilabel(Task):
    name = "multilabel"

    def convert(self, target: Tensor) -> Tensor:
        return super().convert(target).masked_fill(target == MISSING, torch.nan)

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        return (target < 0) | (target > 1), f"task={self.name!r} takes 0 to 1, and NaN marks a missing label"

    def unlearnable(self, targets: Tensor) -> list[int]:
        # One label of many may be absent from a small training set.
        constant = super().unlearnable(targets)
        return constant if len(constant) == targets.shape[1] else []

    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(scores.float(), target.nan_to_num().float(), reduction="none")
        return mean_of_present(losses, self.present(target))

    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        return fit_logistic(features, targets, **options)

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        return ((scores > 0) != (target > 0.5)) & self.present(target)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        present = class_rows(self.present(target))
        predicted, labelled = class_rows(scores > 0) & present, class_rows(target > 0.5)
        counts = [predicted & labelled, predicted, labelled, present]
        return torch.stack([rows.sum(0) for rows in counts]).cpu().double()

    def figures(self, counts: Tensor) -> dict[str, float]:
        right, predicted, labelled, present = counts
        wrong = predicted + labelled - 2 * right
        accuracy = (present - wrong).sum() / present.sum().clamp(min=1)
        return {"accuracy": float(accuracy), "f1": float(f1_scores(right, predicted, labelled).mean())}


class Binary(Multilabel):
    name = "binary"
    outputs_are = "1"

    def takes(self, outputs: int) -> bool:
        return outputs == 1
