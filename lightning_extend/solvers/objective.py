"""The penalised cross-entropy of a linear layer, for several folds at once, in one pass over the features.

Parameters have the shape (folds, groups, classes, width + 1), with the bias last. Logits have the shape
(folds, groups, classes, examples), and come in one tensor for each chunk of the features.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.products import inner
from .curvature import Curvature, accumulate
from .rows import Rows

KEPT = 2**24  # So many logits, 64 MiB, are kept between steps. More than that are computed anew.
LOWEST_LOGIT = -50  # Below the top logit by more, a class's odds would lead to subnormal numbers, which are slow.
ORDINARY_LOSS = 10  # A blind guess among 22,000 classes loses this much.


class Point(NamedTuple):
    """The objective at one set of parameters. ``value`` and ``held_out`` are sums over the folds and groups."""

    parameters: Tensor
    value: float
    gradient: Tensor
    held_out: float
    curvature: Curvature | None
    logits: list[Tensor] | None

    @property
    def saturation(self) -> float:
        """One for an ordinary loss. A loss beyond that is in proportion to very large logits, and is given as it is."""
        folds, groups = self.parameters.shape[:2]
        mean_loss = self.value / (folds * groups)
        return mean_loss if mean_loss > ORDINARY_LOSS else 1.0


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
        self._free = self.free.to(self.anchor.dtype)[:, None]
        self._tied = self.tied.to(self.anchor.dtype)
        self._mean_of_tied = self._tied / self._tied.sum().clamp(min=1)
        self._index = self.labels.clamp(min=0)

    def project(self, change: Tensor) -> Tensor:
        """Makes a change the nearest one that is allowed, in place."""
        common_change = (self._mean_of_tied @ change)[..., None, :]
        change.addcmul_(self._tied[:, None], common_change, value=-1)
        change.mul_(self._free)
        if not self.bias:
            change[..., -1] = 0
        return change

    def logits(self, parameters: Tensor) -> list[Tensor] | None:
        """The logits of each chunk, if they are few enough to keep."""
        outputs = parameters[..., 0].numel()
        if self.rows.total * outputs > KEPT:
            return None
        return [_logits(parameters, x) for _, x in self.rows.chunks(outputs)]

    def slope(self, logits: list[Tensor], change: list[Tensor], size: float) -> float:
        """The derivative of the loss at ``logits + size * change`` by ``size``, without reading the features."""
        total = self.weight.new_zeros(())
        start = 0
        for z, dz in zip(logits, change, strict=True):
            part = slice(start, start + z.shape[-1])
            total += self._residual(z.add(dz, alpha=size), part).flatten() @ dz.flatten()
            start = part.stop
        return float(self.rows.sum(total))

    def __call__(
        self, parameters: Tensor, l2: float, curvature: Curvature | None = None, logits: list[Tensor] | None = None
    ) -> Point:
        """``curvature`` is shown every residual on the way. ``logits`` spares computing those of ``parameters``."""
        gradient = torch.zeros_like(parameters.flatten(0, 2))
        losses = gradient.new_zeros(2, dtype=torch.float64)
        for index, (part, x) in enumerate(self.rows.chunks(len(gradient))):
            chunk_logits = _logits(parameters, x) if logits is None else logits[index].clone()
            residual = self._residual(chunk_logits, part, losses)
            accumulate(gradient, residual, x)
            if curvature is not None:
                curvature.see(residual.abs_(), x, part)
        gradient = self.rows.sum(gradient).view_as(parameters)
        training_loss, held_out_loss = self.rows.sum(losses).tolist()

        penalised = parameters - self.anchor
        penalised[..., -1] = 0
        value = training_loss + l2 / 2 * float(penalised.square().sum())
        gradient = self.project(gradient.add_(penalised, alpha=l2))
        return Point(parameters, value, gradient, held_out_loss, curvature, logits)

    def _residual(self, logits: Tensor, part: slice, losses: Tensor | None = None) -> Tensor:
        """The training loss's derivative by the logits, which it overwrites.

        It adds the training loss and the held-out loss to ``losses``. The wrong classes are summed apart from the right
        one throughout, so that a loss near zero keeps its digits.
        """
        index = self._index[:, None, part].expand(len(logits), -1, -1, -1)
        top = logits.amax(2, keepdim=True)
        right = logits.gather(2, index)
        if self.fixed is not None:
            fixed_is_right = self.labels[:, None, part] < 0
            top = top.maximum(self.fixed[part])
            right = torch.where(fixed_is_right, self.fixed[part], right)
        margin = right.sub_(top)

        # The odds are relative to the top class's. The right class's place ends up with minus the odds against it.
        odds = logits.sub_(top).clamp_(min=LOWEST_LOGIT).exp_()
        if self.fixed is None:
            against = odds.scatter_(2, index, 0).sum(2, keepdim=True)
            odds.scatter_add_(2, index, -against)
        else:
            # Where the fixed class is right, ``index`` points at a wrong class, which keeps its odds.
            odds.scatter_(2, index, odds.gather(2, index) * fixed_is_right)
            against = odds.sum(2, keepdim=True)
            against += (self.fixed[part] - top).exp() * ~fixed_is_right
            odds.scatter_add_(2, index, -against * ~fixed_is_right)

        weight = self.weight[:, None, part]
        training_weight = weight if self.held is None else weight * ~self.held[:, :, None, part]
        if losses is not None:
            loss = (against + margin.expm1()).log1p() - margin
            losses += torch.stack([(loss * training_weight).sum(), (loss * (weight - training_weight)).sum()])
        all_odds = against + margin.exp()
        return odds.mul_(training_weight / all_odds).flatten(0, 2)


def _logits(parameters: Tensor, x: Tensor) -> Tensor:
    flat = parameters.flatten(0, 2)
    weights, bias = flat[:, :-1], flat[:, -1:]
    # At the start the weights are usually zero, which saves a product.
    products = inner(weights, x) if weights.any() else flat.new_zeros(len(flat), len(x))
    return products.add_(bias).view(*parameters.shape[:3], -1)
