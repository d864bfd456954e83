"""L-BFGS whose first guess at the inverse Hessian whitens the examples near each class's boundary."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..graph.products import inner
from .objective import Curvature, Objective, Point

MEMORY = 10
ITERATIONS = 2000
REWHITEN = (2, 6, 18, 40, 80, 160, 320, 640, 1280)  # the steps after which the curvature is measured again


class Whitener:
    """Inverts a model of the Hessian: for each row, its own mass and centre, and a covariance that all share."""

    def __init__(self, curvature: Curvature, l2: float) -> None:
        self.mass, self.centre, sample = curvature
        draws, width = sample.shape
        variance, mass = sample.square().sum(0), self.mass.mean()
        # The fewer the draws, the less of their correlations is real.
        doubt = 4 * min(1, width / draws) ** 2
        noise = 1e-10 * self.centre.square().mean(0)  # the rounding of a constant feature is no variance
        diagonal = doubt * variance + noise + l2 / mass
        self.unit = diagonal.where(diagonal > 0, 1).rsqrt()
        self.scale = (mass * variance.mean() + l2 + 1e-30) / (self.mass * variance.mean() + l2 + 1e-30) / mass
        sample = sample * self.unit
        self.wide = draws < width  # then Woodbury's identity gives the smaller system
        gram = inner(sample, sample) if self.wide else inner(sample.T, sample.T)
        gram.diagonal().mul_(1 + 1e-4).add_(1)
        right = sample if self.wide else torch.eye(width, dtype=gram.dtype, device=gram.device)
        self.root = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), right, upper=False)

    def __call__(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(0, 2)
        weights = torch.addcmul(flat[:, :-1], flat[:, -1:], self.centre, value=-1).mul_(self.unit)
        solved = inner(inner(weights, self.root), self.root.T)
        weights = (weights - solved if self.wide else solved).mul_(self.unit).mul_(self.scale[:, None])
        bias = flat[:, -1] / self.mass - (weights * self.centre).sum(1)
        return torch.cat([weights, bias[:, None]], 1).view_as(gradient)


def minimise(objective: Objective, start: Tensor, l2: float, tol: float) -> Point:
    """Descends until the objective is within about ``tol`` of its minimum, relatively."""
    point = objective(start, l2, _draws(objective, start, 0), objective.logits(start))
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)
    scale, values = 0.3, [point.value]
    for iteration in range(1, ITERATIONS):
        if point.curvature is not None:
            whiten = Whitener(point.curvature, l2)
        direction = objective.project(_direction(point.gradient, history, whiten, scale))
        slope = _dot(direction, point.gradient)
        if -slope <= tol * point.value + 1e-14:
            return point
        draws = _draws(objective, start, iteration) if iteration in REWHITEN else 0
        found, size = _search(objective, point, direction, slope, l2, draws)
        step, change = found.at - point.at, found.gradient - point.gradient
        if (bend := _dot(step, change)) > 0:
            history.append((step, change, bend))
            ideal = size**2 * -slope / bend  # the step that a parabola would have taken
            scale = min(1, max(0.01, scale * math.sqrt(ideal)))
        point = found
        values.append(point.value)
        if not size or (iteration > 20 and min(values[-20:]) >= min(values[:-20])):  # rounding hides any further gain
            return point
    warnings.warn(f"The solver stopped short of the optimum after {ITERATIONS} steps. Raise l2.", stacklevel=3)
    return point


def _draws(objective: Objective, at: Tensor, iteration: int) -> int:
    """Enough that a whitener costs about half a pass; more once the problem has proved hard."""
    affordable = max(128, math.sqrt(objective.rows.total * at[..., 0].numel()) / 2)
    return int(min(affordable * max(1, iteration / 18) ** 2, 4096))


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


def _direction(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], whiten: Whitener, scale: float
) -> Tensor:
    direction, shares = -gradient, []
    for step, change, bend in reversed(history):
        shares.append(_dot(step, direction) / bend)
        direction.sub_(change, alpha=shares[-1])
    direction = whiten(direction).mul_(scale)
    for (step, change, bend), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / bend)
    return direction


def _search(
    objective: Objective, point: Point, direction: Tensor, slope: float, l2: float, draws: int
) -> tuple[Point, float]:
    """A lower point along the direction, and the size of the step; zero if there is none."""
    size, logits, change = 1.0, None, objective.logits(direction)
    if point.logits is not None and change is not None:
        weights = direction[..., :-1].contiguous()
        pull, bend = l2 * _dot(weights, (point.at - objective.anchor)[..., :-1]), l2 * _dot(weights, weights)
        along = partial(objective.slope, point.logits, change)
        size = _root(lambda size: along(size) + pull + size * bend, slope)
    for _ in range(20):
        if point.logits is not None and change is not None:
            logits = [z.add(dz, alpha=size) for z, dz in zip(point.logits, change, strict=True)]
        trial = objective(point.at.add(direction, alpha=size), l2, draws, logits)
        gain, after = point.value - trial.value, _dot(direction, trial.gradient)
        # Slopes decide where the values differ by no more than their rounding.
        if gain > -1e-4 * size * slope or (gain > -1e-6 * point.value and after < -0.8 * slope):
            return trial, size
        size *= min(0.5, max(0.1, slope / (slope - after))) if after > 0 else 0.1
    return point, 0.0


def _root(slope_at: Callable[[float], float], initial: float) -> float:
    """Roughly where a rising function is zero, by secants. At zero it has the negative value ``initial``."""
    low, high, size = (0.0, initial), None, 1.0
    for _ in range(10):
        slope = slope_at(size)
        if slope < 0:
            before, low = low, (size, slope)
        else:
            high = (size, slope)
        (a, at_a), (b, at_b) = (low, high) if high else (before, low)
        guess = a + (b - a) * at_a / (at_a - at_b) if at_b > at_a else math.inf
        if 0.8 * initial < slope < -1.5 * initial:
            return guess
        size = min(max(guess, a + 0.1 * (b - a)), (a + b) / 2) if high else min(max(guess, 2 * b), 4 * b)
    return size
