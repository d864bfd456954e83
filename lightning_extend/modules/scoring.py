"""The usual metrics of each task."""

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics import classification as metrics

from ..graph.classifier import class_rows
from ..model.losses import Task
from ..runtime.ranks import gather
from ..tasks import MISSING


class Losses:
    """Mean losses of an epoch. ``self.log`` on every step would cost more than a small head's whole step."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, prefix: str, loss: Tensor, rows: int) -> None:
        total, count = self.sums.get(prefix, (0.0, 0))
        self.sums[prefix] = total + loss.detach() * rows, count + rows

    def pop(self, trainer: Trainer) -> dict[str, float]:
        """The means over all ranks, which then start again."""
        own, self.sums = self.sums, {}
        ranks = gather({prefix: (float(total), count) for prefix, (total, count) in own.items()}, trainer)
        sums = {prefix: [sum(rank[prefix][i] for rank in ranks if prefix in rank) for i in (0, 1)] for prefix in own}
        return {f"{prefix}/loss": total / max(count, 1) for prefix, (total, count) in sums.items()}


def task_metrics(task: Task, outputs: int, trainer: Trainer) -> dict[str, Metric]:
    synced: dict = {"sync_on_compute": trainer.world_size > 1}
    options: dict = synced | {"ignore_index": MISSING, "validate_args": False}
    if task == "regression":
        return {"mae": MeanAbsoluteError(**synced), "rmse": MeanSquaredError(squared=False, **synced)}
    if task == "multiclass" and outputs > 1:
        accuracy = metrics.MulticlassAccuracy(outputs, average="micro", **options)
        return {"accuracy": accuracy, "f1": metrics.MulticlassF1Score(outputs, **options)}
    if task == "multiclass":
        return {}
    if outputs == 1:
        return {"accuracy": metrics.BinaryAccuracy(**options), "f1": metrics.BinaryF1Score(**options)}
    accuracy = metrics.MultilabelAccuracy(outputs, average="micro", **options)  # type: ignore[assignment]
    return {"accuracy": accuracy, "f1": metrics.MultilabelF1Score(outputs, **options)}


def metric_inputs(scores: Tensor, target: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """Predictions and labels as the task's metrics take them, from a target that ``as_target`` gave."""
    if task == "multiclass":
        return class_rows(scores).argmax(1), target.flatten()
    if task == "regression":
        present = ~target.isnan()
        return scores[present].to(target.dtype), target[present]
    # Decided here: torchmetrics would take a batch of logits within [0, 1] for probabilities.
    return class_rows(scores > 0).long(), class_rows(target.round().nan_to_num(MISSING)).long()
