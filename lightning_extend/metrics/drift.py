"""How far the old outputs moved."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import ExtendError
from ..tasks import MISSING
from .kinds import KindAwareMetric
from .scores import classes_last, is_multilabel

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
    count: Tensor

    def __init__(self, num_old: int, task: str = "multiclass", **kwargs: Any) -> None:
        super().__init__(models=2, **kwargs)
        self.num_old, self.sigmoid = num_old, is_multilabel(task) or num_old == 1
        self.add_state("largest", torch.zeros(num_old, dtype=torch.float32), "max")
        self.add_state("total", torch.zeros(num_old, dtype=torch.float32), "sum")
        self.add_state("kl", torch.zeros(2, 2, dtype=torch.float32), "sum")  # By the old and the new reading.
        self.add_state("flips", torch.tensor(0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, new: Tensor, old: Tensor, target: Tensor | None = None) -> None:
        """``target`` has a label per token or pixel, and only marks those to ignore with -100."""
        new, old = self._rows(new, old, target)
        if not len(old):
            return
        shared_new, shared_old = new[:, : self.num_old], old[:, : self.num_old]
        same = (shared_new == shared_old) | (shared_new.isnan() & shared_old.isnan())
        change = (shared_new - shared_old).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        self.largest = torch.maximum(self.largest, change.amax(0).to(self.largest))
        self.total += change.sum(0).to(self.total)
        self.count += len(change)

        if self.sigmoid:  # each label is a two-way choice between its logit and zero
            new, old = (F.pad(scores.reshape(-1, 1), (1, 0)) for scores in (shared_new, shared_old))
            self.flips += (new.argmax(1) != old.argmax(1)).sum().to(self.flips)
            self.kl += _divergence(old.log_softmax(1), new.log_softmax(1), same.flatten()).to(self.kl)
            return
        self.flips += (shared_new.argmax(1) != shared_old.argmax(1)).sum().to(self.flips)
        readings = self.readings(_OLD, old, self.num_old), self.readings(_NEW, new, self.num_old)
        for (i, before), (j, after) in product(*map(enumerate, readings)):
            self.kl[i, j] += _divergence(before, after, same.all(1)).to(self.kl)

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
            new, old = new[target != MISSING], old[target != MISSING]
        dtype = torch.promote_types(torch.promote_types(new.dtype, old.dtype), torch.float32)
        return new.flatten(0, -2).to(dtype), old.flatten(0, -2).to(dtype)

    def compute(self) -> dict[str, Tensor]:
        decisions = self.count * (self.num_old if self.sigmoid else 1)
        largest = self.largest if self.count else torch.full_like(self.largest, torch.nan)
        return {
            "max": largest.max(),
            "mean": self.total.mean() / self.count,
            "kl": self.kl[self.true_reading(_OLD), self.true_reading(_NEW)] / decisions,
            "flip_rate": self.flips / decisions,
            "class_max": largest,
            "class_mean": self.total / self.count,
            "count": self.count,
        }


def _divergence(before: Tensor, after: Tensor, same: Tensor) -> Tensor:
    """The summed KL divergence of rows of log-probabilities. Rows that are the ``same`` add exactly zero."""
    terms = (before.exp() * (before - after)).masked_fill(before.isneginf(), 0)
    return terms.sum(1).nan_to_num(torch.inf, torch.inf).clamp(min=0).masked_fill(same, 0).sum()
