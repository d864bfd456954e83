"""L-BFGS whose first guess at the inverse Hessian whitens the examples near each class's boundary.

A constant that is called tuned was chosen for speed on features of Banking77 and CIFAR-100 and on MNIST's pixels; see
docs/benchmarks/solver.md. Those decide how soon the optimum is reached, not where it is.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .curvature import Curvature, suited_curvature
from .objective import Objective, Point

ITERATIONS = 2000
# These two are the defaults of SciPy's L-BFGS-B, ``maxcor`` and ``maxls``.
MEMORY = 10
BACKTRACKS = 20
# The share of the slope's promise that a step must gain, as ``c1`` in ``torch.optim.LBFGS``.
ARMIJO = 1e-4
# The approximate Wolfe test of Hager and Zhang (SIAM J. Optim. 16(1)), with the epsilon and delta that TensorFlow
# Probability's ``hager_zhang`` has by default.
WOLFE_EPSILON = 1e-6
WOLFE_DELTA = 0.1

# The rest are tuned.
REWHITEN_AFTER = (2, 6, 18, 40, 80, 160, 320, 640, 1280)  # the steps after which the curvature is measured again
HARD_AFTER = 18  # A problem that takes more steps gets ever finer models of its curvature.
# The loss flattens as it falls, so the penalty will count for more than the first models of the curvature say.
DAMPINGS = (50, 7, 2)
FIRST_SCALE, LEAST_SCALE = 0.3, 0.01  # of the curvature model's inverse
PATIENCE = 20  # After so many steps with no gain, rounding hides any that is left.
NEGLIGIBLE_GAIN = 1e-14
LEAST_SHRINK, MOST_SHRINK = 0.5, 0.1  # what a step that failed is multiplied by
SECANTS = 10
# The secants end once the slope is within these multiples of the first one's size, downhill and uphill.
FLAT_DOWNHILL, FLAT_UPHILL = 0.8, 1.5


class _Correction(NamedTuple):
    """One step, and what it showed of the Hessian. The usual names are s, y and s'y."""

    step: Tensor
    gradient_change: Tensor
    curvature: float


def minimise(objective: Objective, start: Tensor, l2: float, tol: float) -> Point:
    """Descends until the objective is within about ``tol`` of its minimum, relatively."""
    point = objective(start, l2, suited_curvature(objective.rows, start, effort=1), objective.logits(start))
    # Far on the wrong side the loss is straight. The model of its curvature then understates the gain to come.
    tol /= point.saturation
    is_cold_start = torch.equal(start[0], objective.anchor)
    dampings = iter(DAMPINGS if is_cold_start else DAMPINGS[-1:])
    history: deque[_Correction] = deque(maxlen=MEMORY)
    scale = FIRST_SCALE
    values = [point.value]
    for iteration in range(1, ITERATIONS):
        if point.curvature is not None:
            inverse_hessian = point.curvature
            damping = next(dampings, 1)
            inverse_hessian.close(l2 * damping)
            history.clear()  # It describes a curvature that is gone, and would double the steps.
        direction = objective.project(_direction(point.gradient, history, inverse_hessian, scale))
        slope = _dot(direction, point.gradient)
        expected_gain = -slope * damping
        if expected_gain <= tol * point.value + NEGLIGIBLE_GAIN:
            return point

        effort = max(1, iteration / HARD_AFTER) ** 2 if iteration in REWHITEN_AFTER else None
        found, size = _line_search(objective, point, direction, slope, l2, effort)
        step = found.parameters - point.parameters
        gradient_change = found.gradient - point.gradient
        curvature = _dot(step, gradient_change)
        if curvature > 0:
            history.append(_Correction(step, gradient_change, curvature))
            ideal_size = size**2 * -slope / curvature  # the step that a parabola would have taken
            scale = min(1, max(LEAST_SCALE, scale * math.sqrt(ideal_size)))
        point = found

        values.append(point.value)
        has_stalled = iteration > PATIENCE and min(values[-PATIENCE:]) >= min(values[:-PATIENCE])
        if size == 0 or has_stalled:
            return point
    warnings.warn(f"The solver stopped short of the optimum after {ITERATIONS} steps. Raise l2.", stacklevel=3)
    return point


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


def _direction(gradient: Tensor, history: deque[_Correction], inverse_hessian: Curvature, scale: float) -> Tensor:
    """The two-loop recursion of L-BFGS."""
    direction = -gradient
    alphas = []
    for step, gradient_change, curvature in reversed(history):
        alpha = _dot(step, direction) / curvature
        direction.sub_(gradient_change, alpha=alpha)
        alphas.append(alpha)
    direction = inverse_hessian(direction).mul_(scale)
    for (step, gradient_change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        beta = _dot(gradient_change, direction) / curvature
        direction.add_(step, alpha=alpha - beta)
    return direction


def _line_search(
    objective: Objective, point: Point, direction: Tensor, slope: float, l2: float, effort: float | None
) -> tuple[Point, float]:
    """A lower point along the direction, and the size of the step; zero if there is none.

    With an ``effort``, the point comes with a new model of the curvature.
    """
    logit_changes = objective.logits(direction)
    size = 1.0
    if point.logits is not None and logit_changes is not None:
        size = _rough_zero(_slope_along(objective, point, direction, logit_changes, l2), slope)
    for _ in range(BACKTRACKS):
        logits = None
        if point.logits is not None and logit_changes is not None:
            logits = [z.add(dz, alpha=size) for z, dz in zip(point.logits, logit_changes, strict=True)]
        curvature = None if effort is None else suited_curvature(objective.rows, direction, effort)
        trial = objective(point.parameters.add(direction, alpha=size), l2, curvature, logits)

        gain = point.value - trial.value
        slope_after = _dot(direction, trial.gradient)
        armijo = gain > -ARMIJO * size * slope
        # Where the values differ by no more than their rounding, the slopes decide.
        approximate_wolfe = gain > -WOLFE_EPSILON * point.value and slope_after < (2 * WOLFE_DELTA - 1) * slope
        if armijo or approximate_wolfe:
            return trial, size

        if slope_after > 0:
            secant = slope / (slope - slope_after)
            size *= min(LEAST_SHRINK, max(MOST_SHRINK, secant))
        else:
            size *= MOST_SHRINK
    return point, 0.0


def _slope_along(
    objective: Objective, point: Point, direction: Tensor, logit_changes: list[Tensor], l2: float
) -> Callable[[float], float]:
    """The objective's slope for each size of step. It comes from the kept logits, without reading the features."""
    logits = point.logits
    assert logits is not None
    weights = direction[..., :-1].contiguous()
    penalty_slope = l2 * _dot(weights, (point.parameters - objective.anchor)[..., :-1])
    penalty_curvature = l2 * _dot(weights, weights)
    return lambda size: objective.slope(logits, logit_changes, size) + penalty_slope + size * penalty_curvature


def _rough_zero(slope_at: Callable[[float], float], first_slope: float) -> float:
    """Roughly where a rising function is zero, by secants. At zero it has the negative value ``first_slope``."""
    downhill = (0.0, first_slope)
    uphill = None
    size = 1.0
    for _ in range(SECANTS):
        slope = slope_at(size)
        if slope < 0:
            earlier = downhill
            downhill = (size, slope)
        else:
            uphill = (size, slope)
        (left, left_slope), (right, right_slope) = (earlier, downhill) if uphill is None else (downhill, uphill)
        guess = math.inf
        if right_slope > left_slope:
            guess = left + (right - left) * left_slope / (left_slope - right_slope)
        if FLAT_DOWNHILL * first_slope < slope < -FLAT_UPHILL * first_slope:
            return guess
        if uphill is None:  # The zero lies further on: go two to four times as far.
            size = min(max(guess, 2 * right), 4 * right)
        else:  # The zero is bracketed: go a tenth to half of the way across.
            size = min(max(guess, left + 0.1 * (right - left)), (left + right) / 2)
    return size
