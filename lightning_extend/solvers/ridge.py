"""Least squares with a penalty, in closed form from one pass over the features."""

import torch
from torch import Tensor, nn

from .folds import FOLDS, deal, keys_of, typical_variance
from .rows import Columns, Rows, as_linear, solving


def fit_ridge(
    features: Tensor,
    targets: Tensor,
    l2: float | None = None,
    *,
    folds: Tensor | None = None,
    distributed: bool = False,
) -> nn.Linear:
    """The layer that minimises, for each target, half the mean squared error + ``l2``/2 x squared weights.

    Args:
        features: (examples, width). Read in chunks, so it may be memory-mapped.
        targets: (examples,) or (examples, targets). NaN marks a missing one.
        l2: The penalty; the bias has none. ``None`` cross-validates it. The result has it as ``.l2``.
        folds: An integer key for each example. Equal keys share a fold. Default: a hash of the features.
        distributed: Each rank passes its own examples, perhaps none, and all get the same layer.
    """
    with solving(features, l2):
        rows = Rows(features, distributed)
        rows.require_finite()
        columns = Columns.of(rows, targets)
        mean, variance = rows.moments()
        centre = (rows.sum(columns.values.double().sum(0)) / rows.sum(columns.known.sum(0))).to(rows.dtype)
        fold = torch.zeros(len(rows), device=rows.device)
        if l2 is None:
            fold = deal(rows, keys_of(rows, folds))[0].clamp(min=0)
        # The weights lie in the span of the examples, which is the smaller space if they are few.
        basis = None
        if rows.total < rows.width:
            basis = torch.linalg.qr((rows.gather(rows.features.to(rows.dtype))[0] - mean).T).Q

        systems = []
        for group in _groups(rows, columns.known):
            y, part = columns.values[:, group] - centre[group], fold.where(columns.known[:, group[0]], -1)
            systems.append((group, *_products(rows, mean, basis, y, part, FOLDS if l2 is None else 1)))
        if l2 is None:
            grid = typical_variance(variance) * torch.logspace(4, -6, 31, dtype=torch.float64, device=rows.device)
            l2 = float(grid[torch.stack([_held_out(*system[1:], grid) for system in systems]).sum(0).argmin()])

        weight, bias = mean.new_zeros(len(centre), rows.width), centre.clone()
        for group, xx, xy, _ in systems:
            values, vectors, moments, x_mean, y_mean = _spectrum(xx.sum(0), xy.sum(0))
            solution = vectors @ (moments / (values[:, None] + l2 * xx[:, -1, -1].sum()))
            weight[group] = solution.T.to(rows.dtype) if basis is None else solution.T.to(rows.dtype) @ basis.T
            bias[group] += (y_mean - x_mean @ solution - weight[group].double() @ mean.double()).to(rows.dtype)
        return as_linear(weight, bias, l2)


def _groups(rows: Rows, known: Tensor) -> list[Tensor]:
    """Targets that are known in the same examples, and so share their normal equations."""
    left, groups = torch.arange(known.shape[1], device=rows.device), []
    while len(left):
        same = rows.sum((known[:, left] != known[:, left[:1]]).sum(0)) == 0
        groups.append(left[same])
        left = left[~same]
    return groups


def _products(
    rows: Rows, mean: Tensor, basis: Tensor | None, y: Tensor, fold: Tensor, folds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """X'X, X'y and y'y of each fold, where X ends in a column of ones."""
    width = 1 + (rows.width if basis is None else basis.shape[1])
    shapes = [(width, width), (width, y.shape[1]), (y.shape[1],)]
    xx, xy, yy = (mean.new_zeros(folds, *shape, dtype=torch.float64) for shape in shapes)
    for part, x in rows.chunks():
        x = nn.functional.pad(x - mean if basis is None else (x - mean) @ basis, (0, 1), value=1)
        for index in range(folds):
            inside = fold[part] == index
            # Double precision, as X'X squares the features' condition number.
            a, b = x[inside].double(), y[part][inside].double()
            xx[index].addmm_(a.T, a)
            xy[index].addmm_(a.T, b)
            yy[index] += b.square().sum(0)
    return rows.sum(xx), rows.sum(xy), rows.sum(yy)


def _spectrum(xx: Tensor, xy: Tensor) -> tuple[Tensor, ...]:
    """Eigenvalues and eigenvectors of the centred X'X, X'y in that basis, and the means of X and y."""
    count = xx[-1, -1].clamp(min=1)
    x_mean, y_mean = xx[-1, :-1] / count, xy[-1] / count
    values, vectors = torch.linalg.eigh(xx[:-1, :-1] - count * x_mean.outer(x_mean))
    moments = vectors.T @ (xy[:-1] - count * x_mean.outer(y_mean))
    # Directions in which nothing varies get no weight, even with no penalty.
    return values.where(values > 1e-13 * values[-1], torch.inf), vectors, moments, x_mean, y_mean


def _held_out(xx: Tensor, xy: Tensor, yy: Tensor, grid: Tensor) -> Tensor:
    """For each penalty, the held-out squared error as a share of each target's variance, summed over targets."""
    errors = xx.new_zeros(len(grid), xy.shape[-1])
    for a, b, c in zip(xx, xy, yy, strict=True):
        values, vectors, moments, x_mean, y_mean = _spectrum(xx.sum(0) - a, xy.sum(0) - b)
        # From the eigenbasis to weights and a bias.
        back = torch.block_diag(vectors, a.new_ones(1, 1))
        back[-1, :-1] = -x_mean @ vectors
        a, b = back.T @ a @ back, back.T @ b
        for index, l2 in enumerate(grid):
            solution = torch.cat([moments / (values[:, None] + l2 * xx[:, -1, -1].sum()), y_mean[None]])
            errors[index] += c + (solution * (a @ solution - 2 * b)).sum(0)
    return (errors / yy.sum(0).clamp(min=1e-300)).sum(1)
