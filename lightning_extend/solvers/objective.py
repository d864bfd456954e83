"""The penalised cross-entropy of a linear layer, for several folds at once, in one pass over the features."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .rows import Rows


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
    """

    rows: Rows
    labels: Tensor
    weight: Tensor
    fixed: Tensor | None
    anchor: Tensor
    free: Tensor
    tied: Tensor
    held: Tensor | None = None

    def subset(self, keep: Tensor) -> "Objective":
        fixed = None if self.fixed is None else self.fixed[keep]
        labels, weight = self.labels[:, keep], self.weight[:, keep]
        return replace(self, rows=self.rows.subset(keep), labels=labels, weight=weight, fixed=fixed)

    def project(self, change: Tensor) -> Tensor:
        """The nearest change that is allowed."""
        tied = self.tied.to(change.dtype)
        mean = (tied / tied.sum().clamp(min=1)) @ change
        return torch.addcmul(change, tied[:, None], mean[..., None, :], value=-1).mul_(self.free[:, None])

    def __call__(self, at: Tensor, l2: float, draws: int = 0) -> Point:
        """With ``draws``, the point has a curvature, from a sample of about that many examples."""
        rows, flat = self.rows, at.flatten(0, 2)
        weights, bias = flat[:, :-1], flat[:, -1:]
        gradient, moments = torch.zeros_like(flat), torch.zeros_like(flat)
        losses = flat.new_zeros(2, dtype=torch.float64)
        samples = [(flat[:0, :-1], flat[:0, 0].long(), flat[:0, 0])]
        for part, x in rows.chunks(len(flat)):
            loss, residual = self._residual(torch.addmm(bias, weights, x.T).view(*at.shape[:3], -1), part)
            losses += loss
            gradient[:, :-1].addmm_(residual, x)
            gradient[:, -1] += residual.sum(1)
            if draws:
                size = residual.abs_()
                moments[:, :-1].addmm_(size, x)
                moments[:, -1] += size.sum(1)
                samples.append(_draw(size, x, -(-draws * len(x) // rows.total)))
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
        return Point(at, loss_value + l2 / 2 * float(change.square().sum()), gradient, held_out, curvature)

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


def _draw(size: Tensor, x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spaced draws of (row of the layer, example) in proportion to ``size``, and the mass behind each."""
    running = size.flatten().cumsum(0)
    share = running[-1] / count
    steps = torch.arange(count, device=x.device) + 0.5
    drawn = torch.searchsorted(running, steps * share).clamp(max=len(running) - 1)
    return x[drawn % len(x)], drawn // len(x), share.expand(count)
