"""How far the old outputs moved."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from ..errors import ExtendError
from ..tasks import MISSING
from .scores import are_probabilities, classes_last, is_multilabel, log_probabilities


class LogitDrift(Metric):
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
        super().__init__(**kwargs)
        self.num_old, self.sigmoid = num_old, is_multilabel(task) or num_old == 1
        self.add_state("largest", torch.zeros(num_old, dtype=torch.float32), "max")
        self.add_state("total", torch.zeros(num_old, dtype=torch.float32), "sum")
        self.add_state("kl", torch.tensor(0, dtype=torch.float32), "sum")
        self.add_state("flips", torch.tensor(0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, new: Tensor, old: Tensor, target: Tensor | None = None) -> None:
        """``target`` has a label per token or pixel, and only marks those to ignore with -100."""
        shapes = f"{tuple(old.shape)} and the new {tuple(new.shape)}"
        normalised = [are_probabilities(classes_last(scores)) & (not self.sigmoid) for scores in (old, new)]
        new, old = (classes_last(scores.detach())[..., : self.num_old] for scores in (new, old))
        if new.shape != old.shape or old.shape[-1] != self.num_old:
            raise ExtendError(
                f"The old scores have the shape {shapes}, so they do not share {self.num_old} classes. "
                "Check which model is the old one, or set io=ModelIO(scores=...)."
            )
        if target is not None and old.ndim > 2 and target.shape == old.shape[:-1]:
            new, old = new[target != MISSING], old[target != MISSING]
        dtype = torch.promote_types(torch.promote_types(new.dtype, old.dtype), torch.float32)
        new, old = new.flatten(0, -2).to(dtype), old.flatten(0, -2).to(dtype)
        if not len(old):
            return
        same = (new == old) | (new.isnan() & old.isnan())
        change = (new - old).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        if self.sigmoid:  # each label is a two-way choice between its logit and zero
            new, old = (F.pad(scores.reshape(-1, 1), (1, 0)) for scores in (new, old))
            same = same.reshape(-1, 1)
        before, after = map(log_probabilities, (old, new), normalised)
        terms = (before.exp() * (before - after)).masked_fill(before.isneginf(), 0)
        kl = terms.sum(1).nan_to_num(torch.inf, torch.inf).clamp(min=0).masked_fill(same.all(1), 0)
        self.largest = torch.maximum(self.largest, change.amax(0).to(self.largest))
        self.total += change.sum(0).to(self.total)
        self.kl += kl.sum().to(self.kl)
        self.flips += (new.argmax(1) != old.argmax(1)).sum().to(self.flips)
        self.count += len(change)

    def compute(self) -> dict[str, Tensor]:
        decisions = self.count * (self.num_old if self.sigmoid else 1)
        largest = self.largest if self.count else torch.full_like(self.largest, torch.nan)
        return {
            "max": largest.max(),
            "mean": self.total.mean() / self.count,
            "kl": self.kl / decisions,
            "flip_rate": self.flips / decisions,
            "class_max": largest,
            "class_mean": self.total / self.count,
            "count": self.count,
        }
