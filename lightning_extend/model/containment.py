"""What keeps new classes to the inputs that look like them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.classifier import class_axis
from ..graph.modes import full_precision
from .regions import Regions

EDGE = 0.15  # The log-odds over which one of several classes comes to its full lead.


class Containment(nn.Module):
    """The state of one addition's containment. Plain rows that need no regions have only ``lowered``.

    Args:
        rank: The number of axes of each region, or None for no regions.
        native: Whether there are linear rows for a native export.
        relative: Whether the extension gives each class's lead over the base's best logit, and not a logit.

    Attributes:
        lowered: What each class's logit gives up for being rare, or for being inseparable from an old class.
        recall: The share of the training examples that the contained model finds, and that the linear rows do.
    """

    lowered: Tensor
    row_weight: Tensor
    row_bias: Tensor
    row_shift: Tensor
    recall: Tensor

    def __init__(self, classes: int, old: int, width: int, rank: int | None, native: bool, relative: bool) -> None:
        super().__init__()
        self.register_buffer("lowered", torch.zeros(classes))
        self.regions = None if rank is None else Regions(classes, old, rank, width)
        self.native, self.relative, self.active = native, relative, True
        if native:
            self.register_buffer("row_weight", torch.zeros(classes, width))
            self.register_buffer("row_bias", torch.zeros(classes))
            self.register_buffer("row_shift", torch.zeros(()))  # The budget's, which holds for other scores.
            self.register_buffer("recall", torch.zeros(2))

    def membership(self, features: Tensor, classifier: Any) -> Tensor:
        """The log-odds of lying in each class's region, for the classifier's input of each example, token or pixel."""
        assert self.regions is not None
        axis = class_axis(features)
        rows = features.movedim(axis, -1)
        with full_precision(rows):
            odds = self.regions(rows.flatten(0, -2), *rows_of(classifier, rows))
        return (odds - self.lowered.relu()).reshape(*rows.shape[:-1], -1).movedim(-1, axis)

    def rows(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the linear rows."""
        return self.row_weight, self.row_bias - self.lowered.relu() - self.row_shift

    def forget(self, column: int) -> None:
        """Erases what was kept of a class's examples."""
        if self.regions is not None:
            self.regions.forget(column)
        if self.native:
            self.row_weight[column], self.row_bias[column] = 0, 0


@contextmanager
def uncontained(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model ignores its regions, so that its new scores are linear in their final layer.

    A relative extension stays contained, because what it gives is no logit.
    """
    parts = [part for part in model.modules() if isinstance(part, Containment) and part.active and not part.relative]
    try:
        for part in parts:
            part.active = False
        yield
    finally:
        for part in parts:
            part.active = True


def rows_of(classifier: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a Linear or a 1x1 convolution."""
    bias = None if classifier.bias is None else classifier.bias.detach().to(like)
    return classifier.weight.detach().flatten(1).to(like), bias


def contained(lead: Tensor, membership: Tensor, several: bool) -> Tensor:
    """Each new class's lead over the base's best logit. It is positive only where the extension and region agree.

    It depends on its own class alone, so that one class can be removed without moving the others.
    """
    least = torch.minimum(lead, membership)
    if not several:
        return least
    # Within their regions the extension chooses among the classes, which it does better than the regions do.
    return least.clamp(max=0) + lead.relu() * (membership.relu() / EDGE).tanh()
