"""What the old classes lose to the new ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtendError
from ..tasks import class_task_named
from .kinds import KindAwareMetric
from .scores import classes_last

_PER_CLASS = ("support", "predicted", "correct")
_PER_OLD_CLASS = ("lost", "compared", "old_predicted", "old_correct", "flipped")


class Cannibalisation(KindAwareMetric):
    """The share of old-class examples that a model gives to a new class, with every class's precision and recall.

    The first ``num_old`` scores are the old classes. With ``task="multilabel"`` an example counts once for each of its
    old labels, and is lost if the model gives it a new label that it does not have.

    ``compute`` returns the scalars ``rate``, ``worst``, ``mass`` and ``negative_flip_rate``; per class ``support``,
    ``precision`` and ``recall``; per old class ``class_rate``, ``lost``, ``negative_flips``, ``old_precision`` and
    ``old_recall``; and ``taken``, the (old, new) counts. What was not measured is NaN, as for a class with no examples.
    """

    full_state_update = False
    higher_is_better = False
    is_differentiable = False

    support: Tensor
    predicted: Tensor
    correct: Tensor
    lost: Tensor
    compared: Tensor
    old_predicted: Tensor
    old_correct: Tensor
    flipped: Tensor
    taken: Tensor
    mass: Tensor

    def __init__(self, num_old: int, num_new: int = 1, task: str = "multiclass", **kwargs: Any) -> None:
        super().__init__(models=1, **kwargs)
        if num_old < 1 or num_new < 0:
            raise ExtendError(f"num_old must be at least 1 and num_new at least 0, not {num_old} and {num_new}.")
        self.num_old, self.num_new = num_old, num_new
        self.task = class_task_named(task)
        for name in _PER_CLASS:
            self.add_state(name, torch.zeros(num_old + num_new, dtype=torch.long), "sum")
        for name in _PER_OLD_CLASS:
            self.add_state(name, torch.zeros(num_old, dtype=torch.long), "sum")
        self.add_state("taken", torch.zeros(num_old, num_new, dtype=torch.long), "sum")
        self.add_state(
            "mass", torch.zeros(2, dtype=torch.float32), "sum"
        )  # One for each reading; a lone one counts as both.

    def update(self, scores: Tensor, target: Tensor, old: Tensor | None = None) -> None:
        """``scores`` are the new model's logits. ``old`` are the old model's, needed for the negative flips."""
        classes = self.num_old + self.num_new
        old_is_too_narrow = old is not None and classes_last(old).shape[-1] < self.num_old
        if classes_last(scores).shape[-1] != classes or old_is_too_narrow:
            raise ExtendError(
                f"Expected {classes} new scores and {self.num_old} old ones, but they have the shapes "
                f"{tuple(scores.shape)} and {None if old is None else tuple(old.shape)}. Check num_old."
            )
        counts = self.task.count_taken(scores.detach().float(), target, old, self.num_old, partial(self.readings, 0))
        if self.taken.is_inference() and not torch.is_inference_mode_enabled():
            self.taken = self.taken.clone()  # Otherwise it could not change in place.
        self.taken.index_add_(0, counts.pop("losers").to(self.taken), counts.pop("taken").to(self.taken))
        for name, value in counts.items():
            state = getattr(self, name)
            setattr(self, name, state + value.to(state))

    def compute(self) -> dict[str, Tensor]:
        support = self.support[: self.num_old]
        rates = self.lost / support
        return {
            "rate": self.lost.sum() / support.sum(),
            "worst": rates[rates.nan_to_num(-1).argmax()],
            "mass": self.mass[self.true_reading(0)] / support.sum(),
            "negative_flip_rate": self.flipped.sum() / self.compared.sum(),
            "class_rate": rates,
            "lost": self.lost,
            "taken": self.taken.clone(),
            "negative_flips": self.flipped,
            "support": self.support,
            "recall": self.correct / self.support,
            "precision": _precision(self.correct, self.predicted, self.support),
            "old_recall": self.old_correct / self.compared,
            "old_precision": _precision(self.old_correct, self.old_predicted, self.compared),
        }


def _precision(correct: Tensor, predicted: Tensor, support: Tensor) -> Tensor:
    """0 for a class that is never predicted, and NaN for one with no examples."""
    return (correct / predicted.clamp(min=1)).masked_fill(support == 0, torch.nan)
