"""How far the best new class leads the best old one, for each example, token or pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.classifier import class_axis
from ..tasks import MULTICLASS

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
        """``keys`` has one for each example. Rows whose label is missing, or that are not ``real``, are left out."""
        scores = scores.detach().movedim(class_axis(scores), -1)
        if not 0 < num_old < scores.shape[-1] or (labels is not None and labels.shape != scores.shape[:-1]):
            raise ExtendError(
                f"A budget needs one label for each row of old and new logits. The scores are {tuple(scores.shape)}, "
                f"the labels {None if labels is None else tuple(labels.shape)}, and num_old is {num_old}."
            )
        top_old = scores[..., :num_old].amax(-1).cpu()
        top_new, winner = scores[..., num_old:].cpu().max(-1)
        if labels is None:
            labels = torch.full_like(winner, NO_CLASS)
        else:
            labels = MULTICLASS.convert(labels.cpu())
            MULTICLASS.check(labels, scores.shape[-1])
        kept = MULTICLASS.present(labels)
        if real is not None:
            kept &= real.cpu()
        top_old, top_new = top_old[kept].double(), top_new[kept].double()
        if not (top_new - top_old).isfinite().all():
            raise ExtendError("A held-out score is NaN or infinite. Check the inputs and the precision.")
        size = float((top_old.abs() + top_new.abs()).max()) if kept.any() else 0.0
        return cls(
            lead=top_new - top_old,
            winner=winner[kept] + num_old,
            labels=labels[kept],
            examples=keys[kept.nonzero()[:, 0]],
            dense=scores.ndim > 2,
            rounding=max(torch.finfo(scores.dtype).eps, 1e-6) * size + 1e-12,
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
