"""The share of wrong decisions."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .scores import as_rows, check_labels, classes_last, label_matrix, labelled_rows


class ErrorRate(Metric):
    """The share of examples, tokens or pixels whose top class is wrong, ignoring the label -100.

    With a 0/1 target shaped like the scores (binary or multilabel), the share of logits on the wrong side of zero.
    """

    full_state_update = False
    higher_is_better = False
    is_differentiable = False

    wrong: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("wrong", torch.tensor(0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, scores: Tensor, target: Tensor) -> None:
        if scores.shape == target.shape or classes_last(scores).shape[-1] == 1:
            labelled, known = label_matrix(scores, target)
            wrong = ((as_rows(scores) > 0) != labelled)[known]
        else:
            rows, labels = labelled_rows(scores, target)
            check_labels(labels, rows.shape[1])
            wrong = rows.argmax(1) != labels
        self.wrong += wrong.sum().to(self.wrong)
        self.count += len(wrong)

    def compute(self) -> Tensor:
        return self.wrong / self.count
