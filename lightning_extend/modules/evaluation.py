"""One round of validation or testing of AddClasses or AddOutput."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from ..graph.classifier import class_axis
from ..model.losses import task_loss
from ..runtime.ranks import Unpadded
from ..tasks import MISSING
from .scoring import Losses, metric_inputs, task_metrics

if TYPE_CHECKING:
    from .adder import Adder


class Evaluation:
    def __init__(self) -> None:
        self.metrics: dict[str, dict[str, Metric]] = {}
        self.losses, self.unpadded = Losses(), Unpadded()

    def step(self, module: "Adder", raw: Any, prefix: str, loaders: Any, counts: Any, index: int) -> dict[str, Any]:
        """``counts`` has each loader's number of batches."""
        if not module.built:
            module.predict_step(raw)
        batch, several = module.feed.read(raw), len(counts) > 1
        scores = module.evaluate(batch)
        if not isinstance(loaders, Mapping):
            loaders = dict(enumerate(loaders if isinstance(loaders, list | tuple) else [loaders]))
        name, loader = list(loaders.items())[index]
        prefix += f"/{name}" * several
        # Beside the task's own loader there may be unlabelled inputs, or the base's task.
        if several and (not module.io.has_target(raw) or (name == "old" and not module.needs_old)):
            return module.reported(scores)
        judged, target = module.judged(scores, module.io.get_target(raw), batch.inputs)
        module.check_target(target)
        rows, target = self.unpadded(index, loader, len(target)), target.clone()
        target[rows:] = MISSING if module.task == "multiclass" else torch.nan
        if prefix not in self.metrics:
            made = task_metrics(module.task, judged.shape[class_axis(judged)], module.trainer)
            self.metrics[prefix] = {key: metric.to(judged.device) for key, metric in made.items()}
        pair = metric_inputs(judged, target, module.task)
        for metric in self.metrics[prefix].values():
            metric.update(*pair)
        self.losses.add(prefix, loss := task_loss(judged, target, module.task), rows)
        return module.reported(scores) | {"loss": loss}

    def figures(self, trainer: Trainer) -> dict[str, Any]:
        """Over all ranks."""
        metrics = {f"{prefix}/{key}": metric for prefix, made in self.metrics.items() for key, metric in made.items()}
        return {key: metric.compute() for key, metric in metrics.items()} | self.losses.pop(trainer)
