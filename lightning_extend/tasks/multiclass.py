"""One class id for each example, token or pixel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ExtendError
from ..graph.classifier import class_axis, class_rows
from ..solvers.softmax import fit_softmax
from .task import MISSING, Task, f1_scores


class Multiclass(Task):
    name = "multiclass"
    competes = True
    missing = MISSING
    target_is = "one class id"
    outputs_are = "the number of classes"

    def takes(self, outputs: int) -> bool:
        return outputs >= 2

    def count_classes(self, outputs: int) -> int:
        return outputs

    def target_shape(self, scores: tuple[int, ...]) -> tuple[int, ...]:
        if len(scores) == 4:
            return (scores[0], *scores[2:])
        return scores[:-1]

    def convert(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            target = target.nan_to_num(MISSING)
            if target.frac().any():
                raise ExtendError("A label is out of range: task='multiclass' takes whole class ids. Try 'regression'.")
        return target.long()

    def present(self, target: Tensor) -> Tensor:
        return target != MISSING

    def out_of_range(self, target: Tensor, outputs: int) -> tuple[Tensor, str]:
        allowed = f"there are {outputs} classes, with the ids 0 to {outputs - 1}, and {MISSING} marks a missing label"
        return self.present(target) & ((target < 0) | (target >= outputs)), allowed

    def loss(self, scores: Tensor, target: Tensor, class_weight: Tensor | None = None) -> Tensor:
        rows = class_rows(scores.float())
        total = F.cross_entropy(rows, target.flatten(), class_weight, ignore_index=MISSING, reduction="sum")
        return total / self.present(target).sum().clamp(min=1)

    def solve(self, features: Tensor, targets: Tensor, outputs: int, **options: Any) -> nn.Linear:
        return fit_softmax(features, targets, classes=outputs, **options)

    def mistakes(self, scores: Tensor, target: Tensor) -> Tensor:
        return (scores.argmax(class_axis(scores)) != target) & self.present(target)

    def count(self, scores: Tensor, target: Tensor) -> Tensor:
        classes = scores.shape[class_axis(scores)]
        predicted, labels = scores.argmax(class_axis(scores)).cpu(), target.cpu()
        predicted, labels = predicted[self.present(labels)], labels[self.present(labels)]
        right = labels[predicted == labels]
        return torch.stack([ids.bincount(minlength=classes) for ids in (right, predicted, labels)]).double()

    def figures(self, counts: Tensor) -> dict[str, float]:
        right, predicted, labelled = counts
        if len(right) == 1:  # A single class is always right.
            return {}
        met = (predicted + labelled) > 0
        f1 = f1_scores(right, predicted, labelled)[met].sum() / met.sum().clamp(min=1)
        return {"accuracy": float(right.sum() / labelled.sum().clamp(min=1)), "f1": float(f1)}
