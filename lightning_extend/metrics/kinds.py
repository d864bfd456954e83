"""A base for the metrics whose figures depend on whether the scores are logits or probabilities."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from .scores import ScoreKind


class KindAwareMetric(Metric):
    """Leaves the choice between logits and probabilities to ``compute``, when every batch and rank has been seen.

    A subclass sums its figure under each of ``readings``, and ``compute`` takes the sum at ``true_reading``.
    """

    gave_logits: Tensor

    def __init__(self, models: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._kinds = [ScoreKind() for _ in range(models)]
        self._in_forward = False
        self.add_state("gave_logits", torch.zeros(models, dtype=torch.long), "max")

    def readings(self, model: int, rows: Tensor, classes: int | None = None) -> list[Tensor]:
        """As ``ScoreKind.readings``, for the model with that index."""
        kind = self._kinds[model]
        readings = kind.readings(rows, classes)
        if not kind.probabilities:
            self.gave_logits = self.gave_logits.clone()  # A state made in inference mode cannot change in place.
            self.gave_logits[model] = 1
        return readings

    def true_reading(self, model: int) -> int:
        return ScoreKind.AS_LOGITS if self.gave_logits[model] else ScoreKind.AS_PROBABILITIES

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # To give a batch's own value, torchmetrics resets the metric. What is known of the model must outlast that.
        self._in_forward = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._in_forward = False

    def reset(self) -> None:
        super().reset()
        if not self._in_forward:
            self._kinds = [ScoreKind() for _ in self._kinds]
