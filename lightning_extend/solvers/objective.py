"""The penalised cross-entropy of a linear layer, for several folds at once, in one pass over the features."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.products import inner
from .rows import Rows

KEPT = 2**24  # logits that are kept between steps; more than that are computed anew


class Curvature(NamedTuple):
    """Where the loss bends. Each example counts for each row of the layer by the size of its residual."""

    mass: Tensor  # (rows,)
    centre: Tensor  # (rows, width): the mean of the examples, so weighted
    sample: Tensor  # (draws, width): its Gram matrix estimates their covariance about those centres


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

    def project(self, change: Tensor) -> Tensor:
        """The nearest change that is allowed."""
        tied = self.tied.to(change.dtype)
        mean = (tied / tied.sum().clamp(min=1)) @ change
        change = torch.addcmul(change, tied[:, None], mean[..., None, :], value=-1).mul_(self.free[:, None])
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
            total += self._residual(z.add(dz, alpha=size), part)[1].flatten() @ dz.flatten()
        return float(self.rows.sum(total))

    def __call__(self, at: Tensor, l2: float, draws: int = 0, logits: list[Tensor] | None = None) -> Point:
        """With ``draws``, the point has a curvature, from a sample of about that many examples."""
        rows, flat = self.rows, at.flatten(0, 2)
        gradient, moments = torch.zeros_like(flat), torch.zeros_like(flat)
        losses = flat.new_zeros(2, dtype=torch.float64)
        samples = [(flat[:0, :-1], flat[:0, 0].long(), flat[:0, 0])]
        for index, (part, x) in enumerate(rows.chunks(len(flat))):
            loss, residual = self._residual(_logits(at, x) if logits is None else logits[index].clone(), part)
            losses += loss
            _accumulate(gradient, residual, x)
            if draws:
                _accumulate(moments, residual.abs_(), x)
                samples.append(_draw(residual, x, -(-draws * len(x) // rows.total)))
        change = at - self.anchor
        change[..., -1] = 0
        gradient = self.project(rows.sum(gradient).view_as(at).add_(change, alpha=l2))
        loss_value, held_out = rows.sum(losses).tolist()
        curvature = None
        if draws:
            moments = rows.sum(moments)
            mass = moments[:, -1].clamp(min=1e-20)
            centre = moments[:, :-1] / mass[:, None]
            x, row, share = (torch.cat(parts) for parts in zip(*samples, strict=True))
            sample = x.sub_(centre[row]).mul_((share / mass.sum()).sqrt()[:, None])
            curvature = Curvature(mass, centre, rows.gather(sample)[0])
        return Point(at, loss_value + l2 / 2 * float(change.square().sum()), gradient, held_out, curvature, logits)

    def _residual(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """The training and held-out loss, and the derivative of the former by the logits, which it overwrites."""
        labels, weight = self.labels[:, None, part], self.weight[:, None, part]
        index, is_fixed = labels.clamp(min=0).expand(len(logits), -1, -1, -1), labels < 0
        top, true = logits.amax(2, keepdim=True), logits.gather(2, index)
        if self.fixed is not None:
            top, true = top.maximum(self.fixed[part]), torch.where(is_fixed, self.fixed[part], true)
        # The wrong classes are summed apart from the right one, so that a loss near zero keeps its digits.
        odds = logits.sub_(top).clamp_(min=-50).exp_()
        odds.scatter_(2, index, odds.gather(2, index) * is_fixed)
        wrong = odds.sum(2, keepdim=True)
        if self.fixed is not None:
            wrong += (self.fixed[part] - top).exp() * ~is_fixed
        margin = true - top
        loss = (wrong + margin.expm1()).log1p() - margin
        train = weight if self.held is None else weight * ~self.held[:, :, None, part]
        scale = train / (wrong + margin.exp())
        odds.scatter_add_(2, index, -wrong * ~is_fixed).mul_(scale)
        return torch.stack([(loss * train).sum(), (loss * (weight - train)).sum()]), odds.flatten(0, 2)


def _logits(at: Tensor, x: Tensor) -> Tensor:
    flat = at.flatten(0, 2)
    return inner(flat[:, :-1], x).add_(flat[:, -1:]).view(*at.shape[:3], -1)


def _accumulate(total: Tensor, factors: Tensor, x: Tensor) -> None:
    total[:, :-1] += inner(factors, x.T)
    total[:, -1] += factors.sum(1)


def _draw(size: Tensor, x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spaced draws of (row of the layer, example) in proportion to ``size``, and the mass behind each."""
    running = size.flatten().cumsum(0)
    share = running[-1] / count
    steps = torch.arange(count, device=x.device) + 0.5
    drawn = torch.searchsorted(running, steps * share).clamp(max=len(running) - 1)
    return x[drawn % len(x)], drawn // len(x), share.expand(count)
