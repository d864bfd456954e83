"""How far the old outputs moved."""

from typing import Any

import torch
from torch import Tensor

from ..errors import ExtendError
from ..tasks import class_task_named, is_missing
from .kinds import KindAwareMetric
from .scores import classes_last

_OLD, _NEW = 0, 1


class LogitDrift(KindAwareMetric):
    """The change of the first ``num_old`` scores from an old model to a new one.

    ``compute`` returns ``max`` and ``mean`` of the absolute change, ``kl`` (old to new, both normalised over the old
    classes), ``flip_rate`` (of the top old class), ``class_max``, ``class_mean`` and ``count`` (of rows). A score that
    becomes NaN has changed by infinity. With ``task="multilabel"`` or a single score, ``kl`` and ``flip_rate`` are
    means over the labels, each a sigmoid.
    """

    full_state_update = False
    higher_is_better = False
    is_differentiable = False

    largest: Tensor
    total: Tensor
    kl: Tensor
    flips: Tensor
    decisions: Tensor
    count: Tensor

    def __init__(self, num_old: int, task: str = "multiclass", **kwargs: Any) -> None:
        super().__init__(models=2, **kwargs)
        self.num_old = num_old
        self.task = class_task_named(task)
        self.add_state("largest", torch.zeros(num_old, dtype=torch.float32), "max")
        self.add_state("total", torch.zeros(num_old, dtype=torch.float32), "sum")
        self.add_state("kl", torch.zeros(2, 2, dtype=torch.float32), "sum")  # By the old and the new reading.
        self.add_state("flips", torch.tensor(0), "sum")
        self.add_state("decisions", torch.tensor(0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, new: Tensor, old: Tensor, target: Tensor | None = None) -> None:
        """``target`` has a label per token or pixel, and only marks those to ignore with -100 or NaN."""
        new, old = self._rows(new, old, target)
        if len(old):
            self._add_changes(new[:, : self.num_old], old[:, : self.num_old])
            self._add_decisions(new, old)

    def _add_changes(self, new: Tensor, old: Tensor) -> None:
        change = (new - old).abs().nan_to_num(torch.inf, torch.inf).masked_fill(_same(new, old), 0)
        self.largest = torch.maximum(self.largest, change.amax(0).to(self.largest))
        self.total += change.sum(0).to(self.total)
        self.count += len(change)

    def _add_decisions(self, new: Tensor, old: Tensor) -> None:
        new, width = self.task.choices(new, self.num_old)
        old, _ = self.task.choices(old, self.num_old)
        self.decisions += len(old)
        self.flips += (new[:, :width].argmax(1) != old[:, :width].argmax(1)).sum().to(self.flips)
        same = _same(new[:, :width], old[:, :width]).all(1)
        new_readings = self.readings(_NEW, new, width)
        for i, before in enumerate(self.readings(_OLD, old, width)):
            for j, after in enumerate(new_readings):
                self.kl[i, j] += _divergence(before, after, same).to(self.kl)

    def _rows(self, new: Tensor, old: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both models' scores as (rows, classes), in at least float32, without the rows to ignore."""
        shapes = f"{tuple(old.shape)} and the new {tuple(new.shape)}"
        new, old = classes_last(new.detach()), classes_last(old.detach())
        if new.shape[:-1] != old.shape[:-1] or min(new.shape[-1], old.shape[-1]) < self.num_old:
            raise ExtendError(
                f"The old scores have the shape {shapes}, so they do not share {self.num_old} classes. "
                "Check which model is the old one, or set io=ModelIO(scores=...)."
            )
        if target is not None and old.ndim > 2 and target.shape == old.shape[:-1]:
            present = ~is_missing(target)
            new, old = new[present], old[present]
        dtype = torch.promote_types(torch.promote_types(new.dtype, old.dtype), torch.float32)
        return new.flatten(0, -2).to(dtype), old.flatten(0, -2).to(dtype)

    def compute(self) -> dict[str, Tensor]:
        largest = self.largest if self.count else torch.full_like(self.largest, torch.nan)
        return {
            "max": largest.max(),
            "mean": self.total.mean() / self.count,
            "kl": self.kl[self.true_reading(_OLD), self.true_reading(_NEW)] / self.decisions,
            "flip_rate": self.flips / self.decisions,
            "class_max": largest,
            "class_mean": self.total / self.count,
            "count": self.count,
        }


def _same(new: Tensor, old: Tensor) -> Tensor:
    return (new == old) | (new.isnan() & old.isnan())


def _divergence(before: Tensor, after: Tensor, same: Tensor) -> Tensor:
    """The summed KL divergence of rows of log-probabilities. Rows that are the ``same`` add exactly zero."""
    terms = (before.exp() * (before - after)).masked_fill(before.isneginf(), 0)
    return terms.sum(1).nan_to_num(torch.inf, torch.inf).clamp(min=0).masked_fill(same, 0).sum()
