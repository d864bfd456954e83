"""L-BFGS whose first guess at the inverse Hessian whitens the examples near each class's boundary."""

import math
import warnings
from collections import deque

import torch
from torch import Tensor

from .objective import Curvature, Objective, Point

MEMORY = 10
ITERATIONS = 2000
DAMP, DRAWS, RATIO, FIRST = 0.3, 2.0, 2.0, 1.0


class Whitener:
    """Inverts a model of the Hessian: for each row, its own mass and centre, and a covariance that all share."""

    def __init__(self, curvature: Curvature, l2: float) -> None:
        self.mass, self.centre, sample = curvature
        draws, width = sample.shape
        variance, mass = sample.square().sum(0), self.mass.mean()
        # The fewer the draws, the less of their correlations is real.
        doubt = min(DAMP, max(1e-4, DAMP * (width / draws) ** 2))
        noise = 1e-10 * self.centre.square().mean(0)  # the rounding of a constant feature is no variance
        diagonal = doubt * variance + noise + l2 / mass
        self.unit = diagonal.where(diagonal > 0, 1).rsqrt()
        self.scale = (mass * variance.mean() + l2 + 1e-30) / (self.mass * variance.mean() + l2 + 1e-30) / mass
        sample = sample * self.unit
        self.wide = sample if draws < width else None  # then Woodbury's identity gives the smaller system
        gram = sample @ sample.T if draws < width else sample.T @ sample
        gram.diagonal().mul_(1 + 1e-4).add_(1)
        self.factor = torch.linalg.cholesky(gram)

    def __call__(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(0, 2)
        weights = torch.addcmul(flat[:, :-1], flat[:, -1:], self.centre, value=-1).mul_(self.unit)
        if self.wide is None:
            weights = self._solve(weights)
        else:
            weights -= self._solve(weights @ self.wide.T) @ self.wide
        weights = weights * self.unit * self.scale[:, None]
        bias = flat[:, -1] / self.mass - (weights * self.centre).sum(1)
        return torch.cat([weights, bias[:, None]], 1).view_as(gradient)

    def _solve(self, rows: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, rows.T, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, half, upper=True).T


def minimise(objective: Objective, start: Tensor, l2: float, tol: float) -> Point:
    """Descends until the objective is within about ``tol`` of its minimum, relatively."""
    rows = objective.rows
    # As many draws as make the whitener cost about one pass.
    draws = int(min(max(DRAWS * math.sqrt(rows.total * start[..., 0].numel()), 256), 8 * rows.width + 256, 4096))
    point = objective(start, l2, draws)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)
    for iteration in range(1, ITERATIONS):
        if point.curvature is not None:
            whiten = Whitener(point.curvature, l2)
        direction = objective.project(_direction(point.gradient, history, whiten))
        slope = _dot(direction, point.gradient)
        if -slope <= tol * point.value + 1e-14:
            return point
        found = _search(objective, point, direction, slope, l2, draws if iteration & (iteration - 1) == 0 else 0)
        if found is None:  # rounding hides any further gain
            return point
        step, change = found.at - point.at, found.gradient - point.gradient
        if (bend := _dot(step, change)) > 0:
            history.append((step, change, bend))
        point = found
    warnings.warn(f"The solver stopped short of the optimum after {ITERATIONS} steps. Raise l2.", stacklevel=3)
    return point


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


def _direction(gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], whiten: Whitener) -> Tensor:
    direction, shares = -gradient, []
    for step, change, bend in reversed(history):
        shares.append(_dot(step, direction) / bend)
        direction.sub_(change, alpha=shares[-1])
    direction = whiten(direction)
    if history:
        _, change, bend = history[-1]
        direction *= bend / _dot(change, whiten(change))
    for (step, change, bend), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / bend)
    return direction


def _search(objective: Objective, point: Point, direction: Tensor, slope: float, l2: float, draws: int) -> Point | None:
    """A lower point along the direction. Slopes decide where the values differ by no more than their rounding."""
    size = 1.0
    for _ in range(20):
        trial = objective(point.at.add(direction, alpha=size), l2, draws)
        gain, after = point.value - trial.value, _dot(direction, trial.gradient)
        if gain > -1e-4 * size * slope or (gain > -1e-6 * point.value and after < -0.8 * slope):
            return None if torch.equal(trial.at, point.at) else trial
        size *= min(0.5, max(0.1, slope / (slope - after))) if after > 0 else 0.1
    return None
