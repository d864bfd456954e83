"""One round of validation or testing."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..analysis.traffic import KEY
from ..errors import ExtendError
from ..graph.classifier import class_axis
from ..runtime.internals import running_loaders
from ..runtime.ranks import gather
from ..runtime.shards import counting_once
from .data import Batch, BatchReader
from .forward import CachedForward


class MeanLosses:
    """The mean losses of an epoch by name. ``self.log`` on every step would cost more than a small head's step."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, loss: Tensor, labels: int) -> None:
        """``loss`` is a mean over that many labels."""
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + loss.detach() * labels, count + labels

    def pop(self, trainer: Trainer) -> dict[str, float]:
        """The means over all ranks, which then start again."""
        own = {name: torch.tensor([float(total), count]).double() for name, (total, count) in self._sums.items()}
        self._sums = {}
        return {name: float(total / count.clamp(min=1)) for name, (total, count) in summed(own, trainer).items()}


def summed(own: dict[str, Tensor], trainer: Trainer) -> dict[str, Tensor]:
    """Sums by name over the ranks, of which some may lack a name."""
    sums: dict[str, Tensor] = {}
    for share in gather(own, trainer):
        for name, value in share.items():
            sums[name] = sums[name] + value if name in sums else value
    return sums


class Evaluation(ABC):
    """Made when the round starts."""

    def __init__(self, reader: BatchReader) -> None:
        self.reader, self.trainer = reader, reader.trainer
        self.stage = "test" if self.trainer.testing else "val"
        self.loaders = running_loaders(self.trainer)[0]
        self._unpadded = counting_once(self.trainer)

    def rows_that_count(self, batch: Batch, index: int) -> int:
        """Under DDP a sampler repeats some rows at the end, and a stream may give every rank the same."""
        return self._unpadded(index, list(self.loaders.values())[index], batch.inputs.size)

    @abstractmethod
    def step(self, raw: Any, index: int) -> dict[str, Tensor]:
        """Counts a batch of the loader ``index``, and returns what callbacks get."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """What to log, over all ranks."""


class AdditionEvaluation(Evaluation):
    """The task's loss and metrics on each loader, from the scores that the model serves."""

    def __init__(self, reader: BatchReader, forward: CachedForward) -> None:
        super().__init__(reader)
        self.forward, self.goal = forward, forward.goal
        self.counts: dict[str, Tensor] = {}
        self.losses = MeanLosses()

    def step(self, raw: Any, index: int) -> dict[str, Tensor]:
        goal, task = self.goal, self.goal.task
        name, prefix, labelled = list(self.loaders)[index], self.stage, True
        if len(self.loaders) > 1:
            prefix += f"/{name}"
            # Beside the task's own loader there may be unlabelled inputs, or the base's task.
            labelled = goal.io.has_target(raw) and (goal.needs_old or name != "old")
        if self.reader.host_copies.was_edited(raw):
            raise ExtendError(
                "A callback edits the validation batches. A fit's own passes, which place and calibrate the addition, "
                "do not see that. Make the edit in the data set or in on_after_batch_transfer."
            )
        batch = self.reader.read(raw, labelled)
        served = self.forward.served(batch)
        if not labelled:
            return goal.reported(served)

        scores, target = goal.judged(served, batch.labels, batch.inputs)
        task.check(target, scores.shape[class_axis(scores)])
        rows = self.rows_that_count(batch, index)
        target = task.hide(target, torch.arange(len(target), device=target.device) >= rows)
        self.counts[prefix] = self.counts.get(prefix, 0) + task.count(scores, target)
        loss = task.loss(scores, target)
        self.losses.add(f"{prefix}/loss", loss, int(task.present(target).sum()))
        return goal.reported(served) | {"loss": loss}

    def figures(self) -> dict[str, float]:
        figures = self.losses.pop(self.trainer)
        for prefix, counts in summed(self.counts, self.trainer).items():
            figures |= {f"{prefix}/{name}": value for name, value in self.goal.task.figures(counts).items()}
        if self.forward.state.traffic is not None:
            figures[KEY] = self.forward.state.traffic.rate
        return figures
