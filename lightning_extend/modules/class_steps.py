"""Gradient steps for new classes: their weights, their starting point and the old traffic."""

from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import Inputs
from ..graph.classifier import class_rows
from ..model.losses import MISSING, as_target, task_loss
from ..model.split import Scores
from .class_data import check_labels_vary
from .feed import Batch
from .sample import Sample

if TYPE_CHECKING:
    from .add_classes import AddClasses


class ClassSteps:
    """Checks and counts the training data, then gives each step's loss."""

    def __init__(self, module: "AddClasses", batches: Iterator[Batch], sample: Sample) -> None:
        self.module = module
        self.weight: Tensor | None = None
        self.has_traffic = False
        self._traffic: Iterator[Any] | None = None
        if module.task == "multilabel":
            new = len(module.new_classes)
            seen = [class_rows(self._read(batch)[0])[:, -new:].unique(dim=0).cpu() for batch in batches]
            check_labels_vary(torch.cat([torch.empty(0, new), *seen]), module.new_classes, module.trainer)
        else:
            self._count(batches)
        if not module.fitted:
            # Below the winning old score, and in the old scores' units, so that a fixed rate can close the gap.
            calibration, competes = module.addition.calibration, module.task == "multiclass"
            calibration.offset.fill_(sample.floor if competes else -2)
            calibration.scale.fill_(max(1, sample.lead / 2) if competes else 1)
            for parameter in getattr(module.extension, "out", nn.Identity()).parameters():
                parameter.zero_()

    def _read(self, batch: Batch) -> tuple[Tensor, Tensor]:
        module = self.module
        old = module.feed.rows(batch.inputs, batch.host)[-1]
        labels = module.labels(module.io.get_target(batch.raw), old, batch.inputs)
        module.check_target(labels)
        return labels, old

    def _count(self, batches: Iterator[Batch]) -> None:
        module, tally = self.module, self.module.tally()
        for batch in batches:
            if module.dense:
                labels, old = self._read(batch)
                labels = labels.flatten()
                tally.follow(labels, class_rows(old))
            else:  # only the new classes' examples need the base here
                labels = as_target(module.io.get_target(batch.raw), module.task, (batch.inputs.size, len(tally.names)))
                module.check_target(labels)
                if rows := (labels >= module.num_old).nonzero()[:, 0].tolist():
                    tally.follow(labels[rows], module.feed.rows(batch.inputs.rows(rows), batch.host.rows(rows))[-1])
            tally.count(labels[labels != MISSING])
        for batch in module.scan_traffic():
            old = module.feed.rows(batch.inputs, batch.host)[-1]
            tally.label_traffic(class_rows(old)[module.predicted(old, batch.inputs).flatten() != MISSING])
        tally.check(module.trainer)
        self.weight, traffic = (weight.to(module.device) for weight in tally.weights())
        self.traffic_weight = traffic * float(tally.traffic.sum() / tally.labelled.sum())
        self.has_traffic = bool(tally.traffic.any())

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        module = self.module
        loss = task_loss(*module.judged(self._unshifted(scores), target, inputs), module.task, self.weight)
        if not self.has_traffic:
            return loss
        self._traffic = self._traffic or self._endless_traffic()
        with isolate_rng():  # each restart of a loader draws a number, which would set a resumed run apart
            inputs, host, _ = module.feed.move(next(self._traffic))
        scores = module.feed.training.live(inputs, module.feed.rows(inputs, host))
        assert scores.teacher is not None
        joined, labels = module.joined(self._unshifted(scores)), module.predicted(scores.teacher, inputs)
        return loss + task_loss(joined, labels, module.task, self.traffic_weight) + module.distillation(scores, inputs)

    def _unshifted(self, scores: Scores) -> Scores:
        """Training must not learn to undo the budget."""
        return scores._replace(new=scores.new + self.module.addition.calibration.shift)

    def _endless_traffic(self) -> Iterator[Any]:
        loader = self.module.traffic_loader()
        # A resumed run goes on from where it left off.
        yield from islice(loader, self.module.trainer.fit_loop.total_batch_idx % (length_hint(loader) or 1), None)
        while True:
            yield from loader
