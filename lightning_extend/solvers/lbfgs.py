"""L-BFGS whose first guess at the inverse Hessian whitens the examples near each class's boundary."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .curvature import Curvature
from .objective import Objective, Point

MEMORY = 10
ITERATIONS = 2000
REWHITEN = (2, 6, 18, 40, 80, 160, 320, 640, 1280)  # the steps after which the curvature is measured again
# The loss flattens as it falls, so the penalty will count for more than the first models of the curvature say.
DAMPING = (50, 7, 2)


def minimise(objective: Objective, start: Tensor, l2: float, tol: float) -> Point:
    """Descends until the objective is within about ``tol`` of its minimum, relatively."""
    point = objective(start, l2, Curvature.suited(objective.rows, start, 1), objective.logits(start))
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)
    dampings = iter(DAMPING if torch.equal(start[0], objective.anchor) else DAMPING[-1:])
    scale, values = 0.3, [point.value]
    for iteration in range(1, ITERATIONS):
        if point.curvature is not None:
            whiten, damping = point.curvature, next(dampings, 1)
            whiten.close(l2 * damping)
            history.clear()  # it describes a curvature that is gone, and would double the steps
        direction = objective.project(_direction(point.gradient, history, whiten, scale))
        slope = _dot(direction, point.gradient)
        if -slope * damping <= tol * point.value + 1e-14:
            return point
        effort = max(1, iteration / 18) ** 2 * (iteration in REWHITEN)  # more once the problem has proved hard
        found, size = _search(objective, point, direction, slope, l2, effort)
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


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


def _direction(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], whiten: Curvature, scale: float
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
    objective: Objective, point: Point, direction: Tensor, slope: float, l2: float, effort: float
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
        curvature = Curvature.suited(objective.rows, direction, effort) if effort else None
        trial = objective(point.at.add(direction, alpha=size), l2, curvature, logits)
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
