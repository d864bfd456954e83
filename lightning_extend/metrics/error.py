"""The share of wrong decisions."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ..errors import ExtendError
from ..tasks import task_named, task_of_scores


class ErrorRate(Metric):
    """The share of examples, tokens or pixels whose top class is wrong, ignoring the label -100.

    With a 0/1 target shaped like the scores (binary or multilabel), the share of logits on the wrong side of zero.
    ``task`` says which it is, in place of the shapes.
    """

    full_state_update = False
    higher_is_better = False
    is_differentiable = False

    wrong: Tensor
    count: Tensor

    def __init__(self, task: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task = None if task is None else task_named(task)
        if self.task is not None and not self.task.decides:
            raise ExtendError(f"task={task!r} has no error rate, as its predictions are near or far, never wrong.")
        self.add_state("wrong", torch.tensor(0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, scores: Tensor, target: Tensor) -> None:
        task = self.task or task_of_scores(scores, target)
        rows, labels = task.rows(scores, target)
        task.check(labels, rows.shape[1])
        self.wrong += task.mistakes(rows, labels).sum().to(self.wrong)
        self.count += task.present(labels).sum().to(self.count)

    def compute(self) -> Tensor:
        return self.wrong / self.count
