"""A linear layer or a small MLP on one tap."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..errors import ExtendError
from ..graph.classifier import class_axis
from ..graph.pooling import pool, real_rows
from .extension import Extension, Site


def channels(shape: tuple[int, ...]) -> int:
    """The width of one example's vector (D,), tokens (L, D) or map (C, H, W)."""
    return shape[0] if len(shape) == 3 else shape[-1]


def last_taps(site: Site) -> list[str]:
    """The taps that give the classifier's input for each score that the base returns."""
    if site.picked and not site.survey.problem(""):
        return [site.features, site.picked, ""]
    return [site.features]


def per_score(features: list[Tensor], mask: Tensor | None, dense: bool) -> Tensor:
    """One vector for each example, or with ``dense`` for each token or pixel."""
    if len(features) == 3:  # the token whose scores the base returned
        tokens, scores, returned = features
        place = (scores - returned[:, None]).abs().sum(2).argmin(1)
        return tokens.take_along_dim(place[:, None, None], 1)[:, 0]
    return features[0] if dense else pool(features[0], mask)


class Head(Extension):
    """Reads one tap, averaged over its positions. A linear head is convex, so it is solved, not trained.

    Args:
        tap: The layer to read. By default the classifier's input, which makes this the widened classifier.
        hidden: The widths of the hidden layers.
    """

    masks_padding = True
    mean: Tensor
    scale: Tensor

    def __init__(self, tap: str | None = None, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence) or not all(isinstance(width, int) and width > 0 for width in hidden):
            raise ExtendError(f"hidden={hidden!r} must list positive layer widths, such as hidden=[256].")
        self.tap, self.hidden = tap, list(hidden)

    def choose_taps(self, site: Site) -> list[str]:
        self.plan["dense"] = site.dense
        return last_taps(site) if self.tap is None else [self.tap]

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        widths = [channels(shapes[0]), *self.hidden]
        if "lr" not in vars(self):  # A rate that the user has set stays.
            self.lr = (0.1 if self.hidden else 0.25) / max(widths) ** 0.5
        self.register_buffer("mean", torch.zeros(widths[0]))
        self.register_buffer("scale", torch.ones(()))
        self.body = nn.Sequential(*(part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.GELU())))
        self.out = nn.Linear(widths[-1], outputs)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def prepare(self, features: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        return [per_score(features, mask, self.plan["dense"])]

    def softened(self, features: Tensor) -> Tensor:
        """The features that the rows read. With a ``knee`` in the plan, values beyond it grow only as a logarithm."""
        knee = self.plan.get("knee")
        return features if knee is None else (features / knee).asinh() * knee

    def adapt(self, features: list[Tensor], mask: Tensor | None) -> None:
        # One scale for all features: a unit that is quiet in the sample would explode under a scale of its own.
        rows = self.softened(real_rows(features[0], mask).float())
        self.mean.copy_(rows.mean(0))
        spread = (rows - self.mean).square().mean().sqrt()
        self.scale.fill_(float(spread) or 1.0)

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        axis = class_axis(features[0])
        standard = (self.softened(features[0]).movedim(axis, -1) - self.mean) / self.scale
        return self.out(self.body(standard)).movedim(-1, axis)

    @torch.no_grad()
    def set_rows(self, weight: Tensor, bias: Tensor) -> None:
        """Makes a linear head equal to these rows on raw features."""
        self.mean.zero_()
        self.scale.fill_(1)
        self.out.weight.copy_(weight)
        self.out.bias.copy_(bias)

    @torch.no_grad()
    def rows(self) -> tuple[Tensor, Tensor]:
        """A linear head's weight and bias on raw features."""
        weight = self.out.weight / self.scale
        return weight, self.out.bias - weight @ self.mean
