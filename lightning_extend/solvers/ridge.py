"""Least squares with a penalty, in closed form from one pass over the features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..graph.float64 import require_float64
from .folds import FOLDS, deal, keys_of, typical_variance
from .rows import Columns, Rows, as_linear, shares, solving

# Cross-validation tries three penalties a decade, from 1e4 down to 1e-6 times a typical feature's variance.
STRONGEST_EXPONENT, WEAKEST_EXPONENT, PENALTIES = 4, -6, 31
# An eigenvalue below this share of the largest is float64's rounding, which is 2e-16 in each of many terms.
NULL_EIGENVALUE = 1e-13
# A float32 layer will do if it rounds the targets by less than this share of their standard deviation.
BIAS_ROUNDING = 1e-3
CONSTANT_TARGET = 1e-13
TINY = 1e-300  # It stands for zero in a divisor.


class Float64BiasLinear(nn.Linear):
    """A layer whose bias and outputs are float64, for targets with an offset that float32 would round too coarsely."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight) + self.bias


class _Products(NamedTuple):
    """The weighted X'X, X'y and y'y, where X ends in a column of ones. A first axis may count folds."""

    xx: Tensor
    xy: Tensor
    yy: Tensor

    def over_folds(self) -> "_Products":
        return _Products(self.xx.sum(0), self.xy.sum(0), self.yy.sum(0))


def fit_ridge(
    features: Tensor,
    targets: Tensor,
    l2: float | None = None,
    *,
    weight: Tensor | None = None,
    folds: Tensor | None = None,
    distributed: bool = False,
) -> nn.Linear:
    """The layer that minimises, for each target, half the mean squared error + ``l2``/2 x squared weights.

    Args:
        features: (examples, width). Read in chunks, so it may be memory-mapped.
        targets: (examples,) or (examples, targets). NaN marks a missing one.
        l2: The penalty; the bias has none. ``None`` cross-validates it. The result has it as ``.l2``.
        weight: One for each example. The mean is weighted by it, and so is the held-out error.
        folds: An integer key for each example. Equal keys share a fold. Default: a hash of the features.
        distributed: Each rank passes its own examples, perhaps none, and all get the same layer.

    Returns:
        A layer of the features' precision. If that could not tell float64 targets apart, as with timestamps, its bias
        and its outputs are float64.
    """
    with solving(features, l2):
        rows = Rows(features, distributed)
        rows.require_finite()
        # In float32 a large offset, such as a timestamp's, would take the digits that tell the targets apart.
        columns = Columns.of(rows, targets, torch.float64)
        if weight is not None:
            weight = rows.aligned("weight", weight)
            rows.require(weight.shape[1:] in ((), (1,)), "weight must have one number for each example.")
        share = shares(rows, weight, columns.known).T.double()
        target_mean = rows.sum((share * columns.values).sum(0)) / rows.sum(share.sum(0))
        feature_mean, variance = rows.moments()
        basis = _span_of_examples(rows, feature_mean) if rows.total < rows.width else None
        fold = deal(rows, keys_of(rows, folds))[0].clamp(min=0) if l2 is None else None

        groups = _groups(rows, columns.known)
        products = []
        for group in groups:
            centred = columns.values[:, group] - target_mean[group]
            products.append(_products(rows, feature_mean, basis, centred, share[:, group[0]], fold))
        if l2 is None:
            l2 = _cross_validate(products, typical_variance(variance))

        slopes = feature_mean.new_zeros(len(target_mean), rows.width)
        bias = target_mean.clone()
        for group, by_fold in zip(groups, products, strict=True):
            equations = _NormalEquations(by_fold.over_folds())
            solution = equations.eigenvectors @ equations.solve_in_eigenbasis(l2)
            found = solution.T.to(rows.dtype)
            slopes[group] = found if basis is None else found @ basis.T
            bias[group] += equations.y_mean - equations.x_mean @ solution
        bias -= slopes.double() @ feature_mean.double()
        if _needs_float64(rows, columns, share, target_mean):
            require_float64(features.device)
            return as_linear(slopes, bias, l2, Float64BiasLinear)
        return as_linear(slopes, bias.to(rows.dtype), l2).to(features.device)


def _needs_float64(rows: Rows, columns: Columns, share: Tensor, mean: Tensor) -> bool:
    """Whether the features' dtype would round some target by more than is small beside its spread."""
    rounding = columns.values - columns.values.to(rows.dtype)
    squared_rounding = rows.sum((share * rounding.square()).sum(0))
    variance = rows.sum((share * (columns.values - mean).square()).sum(0))
    # A constant target has no spread to lose. Its variance is only the rounding of its mean.
    varies = variance.sqrt() > CONSTANT_TARGET * mean.abs()
    return bool((varies & (squared_rounding > BIAS_ROUNDING**2 * variance)).any())


def _span_of_examples(rows: Rows, mean: Tensor) -> Tensor:
    """An orthonormal basis of the centred examples. The weights lie in it, and it is small if they are few."""
    examples, _ = rows.gather(rows.features.to(rows.dtype))
    return torch.linalg.qr((examples - mean).T).Q


def _groups(rows: Rows, known: Tensor) -> list[Tensor]:
    """Targets that are known in the same examples, and so share their normal equations."""
    groups = []
    left = torch.arange(known.shape[1], device=rows.device)
    while len(left):
        like_first = rows.sum((known[:, left] != known[:, left[:1]]).sum(0)) == 0
        groups.append(left[like_first])
        left = left[~like_first]
    return groups


def _products(
    rows: Rows, mean: Tensor, basis: Tensor | None, y: Tensor, share: Tensor, fold: Tensor | None
) -> _Products:
    """The products of each fold; without ``fold``, of one that holds every example.

    They are in float64, as X'X squares the features' condition number.
    """
    folds = 1 if fold is None else FOLDS
    width = 1 + (rows.width if basis is None else basis.shape[1])
    xx = y.new_zeros(folds, width, width)
    xy = y.new_zeros(folds, width, y.shape[1])
    yy = y.new_zeros(folds, y.shape[1])
    for part, x in rows.chunks():
        x = x - mean if basis is None else (x - mean) @ basis
        x = nn.functional.pad(x, (0, 1), value=1)
        for index in range(folds):
            inside = share[part] > 0
            if fold is not None:
                inside &= fold[part] == index
            root = share[part][inside, None].sqrt()
            weighted_x = x[inside].double().mul_(root)
            weighted_y = y[part][inside].mul_(root)
            xx[index].addmm_(weighted_x.T, weighted_x)
            xy[index].addmm_(weighted_x.T, weighted_y)
            yy[index] += weighted_y.square().sum(0)
    return _Products(rows.sum(xx), rows.sum(xy), rows.sum(yy))


class _NormalEquations:
    """The centred equations in the eigenbasis of X'X, where each penalty costs only a division."""

    def __init__(self, products: _Products) -> None:
        xx, xy, _ = products
        mass = xx[-1, -1].clamp(min=TINY)
        self.x_mean = xx[-1, :-1] / mass
        self.y_mean = xy[-1] / mass
        eigenvalues, self.eigenvectors = torch.linalg.eigh(xx[:-1, :-1] - mass * self.x_mean.outer(self.x_mean))
        # Directions in which nothing varies get no weight, even with no penalty.
        self.eigenvalues = eigenvalues.where(eigenvalues > NULL_EIGENVALUE * eigenvalues[-1], torch.inf)
        self.right_side = self.eigenvectors.T @ (xy[:-1] - mass * self.x_mean.outer(self.y_mean))

    def solve_in_eigenbasis(self, l2: float | Tensor) -> Tensor:
        return self.right_side / (self.eigenvalues[:, None] + l2)


def _cross_validate(products: list[_Products], scale: float) -> float:
    device = products[0].xx.device
    grid = scale * torch.logspace(STRONGEST_EXPONENT, WEAKEST_EXPONENT, PENALTIES, dtype=torch.float64, device=device)
    errors = torch.stack([_held_out_errors(by_fold, grid) for by_fold in products]).sum(0)
    return float(grid[errors.argmin()])


def _held_out_errors(by_fold: _Products, grid: Tensor) -> Tensor:
    """For each penalty, the held-out squared error as a share of each target's variance, summed over targets."""
    whole = by_fold.over_folds()
    errors = grid.new_zeros(len(grid), len(whole.yy))
    for xx, xy, yy in zip(*by_fold, strict=True):
        training = _NormalEquations(_Products(whole.xx - xx, whole.xy - xy, whole.yy - yy))
        # This takes a solution in the eigenbasis, with the targets' mean last, to weights and a bias.
        to_layer = torch.block_diag(training.eigenvectors, xx.new_ones(1, 1))
        to_layer[-1, :-1] = -training.x_mean @ training.eigenvectors
        held_xx = to_layer.T @ xx @ to_layer
        held_xy = to_layer.T @ xy
        for index, l2 in enumerate(grid):
            solution = torch.cat([training.solve_in_eigenbasis(l2), training.y_mean[None]])
            errors[index] += yy + (solution * (held_xx @ solution - 2 * held_xy)).sum(0)
    return (errors / whole.yy.clamp(min=TINY)).sum(1)
