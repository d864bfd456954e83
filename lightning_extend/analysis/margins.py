"""How far the best new class leads the best old one, for each example, token or pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.classifier import class_axis

NO_CLASS = -1  # The label of old traffic.


class Margins(NamedTuple):
    """One entry for each row, on the host. A row goes to a new class when its ``lead`` exceeds the shift."""

    lead: Tensor
    winner: Tensor  # The best new class's id.
    labels: Tensor
    examples: Tensor  # Copies of an example, and its tokens or pixels, share a number.
    dense: bool  # Whether the rows are tokens or pixels.
    rounding: float  # By how much subtracting a shift from the scores may err.

    @classmethod
    def of(
        cls, scores: Tensor, num_old: int, keys: Tensor, labels: Tensor | None = None, real: Tensor | None = None
    ) -> "Margins":
        """``keys`` has one for each example. Rows with a negative label, or that are not ``real``, are left out."""
        scores = scores.detach().movedim(class_axis(scores), -1)
        if not 0 < num_old < scores.shape[-1] or (labels is not None and labels.shape != scores.shape[:-1]):
            raise ExtendError(
                f"A budget needs one label for each row of old and new logits. The scores are {tuple(scores.shape)}, "
                f"the labels {None if labels is None else tuple(labels.shape)}, and num_old is {num_old}."
            )
        top_old, (top_new, winner) = scores[..., :num_old].amax(-1).cpu(), scores[..., num_old:].cpu().max(-1)
        kept = torch.ones_like(winner, dtype=torch.bool) if labels is None else labels.cpu() >= 0
        if real is not None:
            kept &= real.cpu()
        labels = torch.full_like(winner, NO_CLASS) if labels is None else labels.cpu().long()
        top_old, top_new = top_old[kept].double(), top_new[kept].double()
        if not (top_new - top_old).isfinite().all() or (labels >= scores.shape[-1]).any():
            raise ExtendError(f"A held-out score is NaN or infinite, or a label is above {scores.shape[-1] - 1}.")
        size = float((top_old.abs() + top_new.abs()).max()) if kept.any() else 0.0
        rounding = max(torch.finfo(scores.dtype).eps, 1e-6) * size + 1e-12
        return cls(
            top_new - top_old,
            winner[kept] + num_old,
            labels[kept],
            keys[kept.nonzero()[:, 0]],
            scores.ndim > 2,
            rounding,
        )

    @classmethod
    def joined(cls, parts: Sequence["Margins"]) -> "Margins":
        none = torch.empty(0, dtype=torch.long)
        return cls(
            torch.cat([none.double(), *(part.lead for part in parts)]),
            torch.cat([none, *(part.winner for part in parts)]),
            torch.cat([none, *(part.labels for part in parts)]),
            torch.cat([none, *(part.examples for part in parts)]),
            any(part.dense for part in parts),
            max((part.rounding for part in parts), default=0.0),
        )

    def where(self, kept: Tensor) -> "Margins":
        return Margins(
            self.lead[kept], self.winner[kept], self.labels[kept], self.examples[kept], self.dense, self.rounding
        )

    @property
    def count_examples(self) -> int:
        return len(self.examples.unique())
