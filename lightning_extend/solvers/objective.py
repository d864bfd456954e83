"""The penalised cross-entropy of a linear layer, for several folds at once, in one pass over the features."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.products import inner
from .curvature import Curvature, accumulate
from .rows import Rows

KEPT = 2**24  # logits that are kept between steps; more than that are computed anew


class Point(NamedTuple):
    """The objective at one set of parameters, (folds, groups, classes, width + 1) with the bias last."""

    at: Tensor
    value: float
    gradient: Tensor
    held_out: float
    curvature: Curvature | None
    logits: list[Tensor] | None


@dataclass
class Objective:
    """Independent softmaxes ("groups") over the same features: one for a classifier, one per target for sigmoids.

    Attributes:
        rows: The features.
        labels: (groups, examples). The class, or -1 for the fixed one.
        weight: (groups, examples). Sums to one in each group, over all ranks.
        fixed: (examples,). A logit that takes part in every softmax, or None.
        anchor: (groups, classes, width + 1). What the penalty pulls the weights towards, and where the search starts.
        free: (classes,). The rows that may change.
        tied: (classes,). Rows whose changes sum to zero.
        held: (folds, 1, examples). The examples that each fold holds out, or None to train on all.
        bias: Whether the biases may change.
    """

    rows: Rows
    labels: Tensor
    weight: Tensor
    fixed: Tensor | None
    anchor: Tensor
    free: Tensor
    tied: Tensor
    held: Tensor | None = None
    bias: bool = True

    def __post_init__(self) -> None:
        self._tied, self._free = self.tied.to(self.anchor.dtype), self.free.to(self.anchor.dtype)[:, None]
        self._share, self._index = self._tied / self._tied.sum().clamp(min=1), self.labels.clamp(min=0)

    def project(self, change: Tensor) -> Tensor:
        """Makes a change the nearest one that is allowed, in place."""
        change.addcmul_(self._tied[:, None], (self._share @ change)[..., None, :], value=-1).mul_(self._free)
        if not self.bias:
            change[..., -1] = 0
        return change

    def logits(self, at: Tensor) -> list[Tensor] | None:
        """The logits of each chunk, if they are few enough to keep."""
        outputs = at[..., 0].numel()
        return None if self.rows.total * outputs > KEPT else [_logits(at, x) for _, x in self.rows.chunks(outputs)]

    def slope(self, logits: list[Tensor], change: list[Tensor], size: float) -> float:
        """The derivative of the loss at ``logits + size * change`` by ``size``, without reading the features."""
        total, start = self.weight.new_zeros(()), 0
        for z, dz in zip(logits, change, strict=True):
            part = slice(start, start := start + z.shape[-1])
            total += self._residual(z.add(dz, alpha=size), part).flatten() @ dz.flatten()
        return float(self.rows.sum(total))

    def __call__(
        self, at: Tensor, l2: float, curvature: Curvature | None = None, logits: list[Tensor] | None = None
    ) -> Point:
        """``curvature`` is shown every residual on the way."""
        rows, flat = self.rows, at.flatten(0, 2)
        gradient, losses = torch.zeros_like(flat), flat.new_zeros(2, dtype=torch.float64)
        for index, (part, x) in enumerate(rows.chunks(len(flat))):
            residual = self._residual(_logits(at, x) if logits is None else logits[index].clone(), part, losses)
            accumulate(gradient, residual, x)
            if curvature is not None:
                curvature.see(residual.abs_(), x, part)
        change = at - self.anchor
        change[..., -1] = 0
        gradient = self.project(rows.sum(gradient).view_as(at).add_(change, alpha=l2))
        loss_value, held_out = rows.sum(losses).tolist()
        return Point(at, loss_value + l2 / 2 * float(change.square().sum()), gradient, held_out, curvature, logits)

    def _residual(self, logits: Tensor, part: slice, losses: Tensor | None = None) -> Tensor:
        """The training loss's derivative by the logits, which it overwrites. Adds that and the held-out loss up."""
        index, weight = self._index[:, None, part].expand(len(logits), -1, -1, -1), self.weight[:, None, part]
        top, true = logits.amax(2, keepdim=True), logits.gather(2, index)
        if self.fixed is not None:
            is_fixed = self.labels[:, None, part] < 0
            top, true = top.maximum(self.fixed[part]), torch.where(is_fixed, self.fixed[part], true)
        # The wrong classes are summed apart from the right one, so that a loss near zero keeps its digits.
        odds, margin = logits.sub_(top).clamp_(min=-50).exp_(), true.sub_(top)
        if self.fixed is None:
            lost = wrong = odds.scatter_(2, index, 0).sum(2, keepdim=True)
        else:
            wrong = odds.scatter_(2, index, odds.gather(2, index) * is_fixed).sum(2, keepdim=True)
            wrong += (self.fixed[part] - top).exp() * ~is_fixed
            lost = wrong * ~is_fixed
        train = weight if self.held is None else weight * ~self.held[:, :, None, part]
        if losses is not None:
            loss = (wrong + margin.expm1()).log1p() - margin
            losses += torch.stack([(loss * train).sum(), (loss * (weight - train)).sum()])
        return odds.scatter_add_(2, index, -lost).mul_(train / (wrong + margin.exp())).flatten(0, 2)


def _logits(at: Tensor, x: Tensor) -> Tensor:
    flat = at.flatten(0, 2)
    products = inner(flat[:, :-1], x) if flat[:, :-1].any() else flat.new_zeros(len(flat), len(x))  # as at the start
    return products.add_(flat[:, -1:]).view(*at.shape[:3], -1)
