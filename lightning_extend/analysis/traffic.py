"""Old traffic: unlabelled inputs that belong to no new class."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..batches import bind
from .margins import Margins

KEY = "cannibalisation/traffic"
BATCH = 64
# The share that a fit holds out. The first is part of the second, so it is unseen whatever the fit's settings were.
HELD_OUT, HELD_OUT_FOR_BUDGET = 0.2, 0.5


class TrafficTaken(NamedTuple):
    """The share of held-out old traffic that goes to a new class. For tokens or pixels it is a share of those."""

    rate: float
    examples: int

    @classmethod
    def of(cls, margins: Margins, shift: float = 0.0) -> "TrafficTaken | None":
        if not len(margins.lead):
            return None
        return cls(float((margins.lead > shift).double().mean()), margins.count_examples)

    def sentence(self) -> str:
        return f"Of old traffic, {self.rate:.2%} goes to a new class, on {self.examples:,} held-out inputs."


def is_held_out(keys: Tensor, share: float) -> Tensor:
    """By the examples' content, so that copies stay on one side, on every rank and in every run."""
    return keys % 1000 < round(1000 * share)


def traffic_batches(traffic: Any, model: nn.Module) -> Any:
    """A loader as it is. A tensor or a mapping of tensors is cut into batches."""
    if not isinstance(traffic, Tensor | Mapping):
        return traffic
    inputs = bind(model, traffic)
    return [inputs.rows(slice(start, start + BATCH)) for start in range(0, inputs.size, BATCH)]
