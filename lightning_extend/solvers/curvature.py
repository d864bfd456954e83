"""Models of the Hessian that are quick to invert, made from the examples near each class's boundary.

Each example counts for each output of the layer by the size of its residual. A model is only L-BFGS's first guess, so
its constants change the speed and not the optimum. They are tuned, as those of ``lbfgs`` are.
"""

import math

import torch
from torch import Tensor

from ..graph.products import inner
from .rows import Rows

KEPT = 2**24  # numbers in the outputs' own samples, 64 MiB
FEWEST_OWN_DRAWS = 32
MOST_OWN_EFFORT = 2
EXAMPLES_PER_OWN_DRAW = 6  # With more examples in a class than this for each draw, the shared model is better.
FEWEST_SHARED_DRAWS, MOST_SHARED_DRAWS = 128, 4096
SHARED_SHRINKAGE = 4  # the weight of the diagonal, when the draws are no more than the features
OWN_SHRINKAGE = 3  # the weight of the diagonal that stands for the examples not drawn
OWN_REST_DIVISOR = 50  # Those examples count for at least an output's mass divided by this.

# These keep rounding and zeros from breaking an inverse.
CONSTANT_FEATURE_NOISE = 1e-10  # Variance below this share of a feature's squared mean is rounding.
CHOLESKY_MARGIN = 1e-4
LEAST_MASS = 1e-20
TINY = 1e-30


class Curvature:
    """Gives each output of the layer its own mass and centre. ``see`` every chunk, ``close``, then call."""

    def __init__(self, rows: Rows, parameters: Tensor, draws: int) -> None:
        self.rows = rows
        self.draws = draws
        self.moments = torch.zeros_like(parameters.flatten(0, 2))
        self.seen: list[tuple[Tensor, ...]] = []

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        """``size`` is that of the residuals, (outputs, examples)."""
        accumulate(self.moments, size, x)

    def close(self, l2: float) -> None:
        moments = self.rows.sum(self.moments)
        self.mass = moments[:, -1].clamp(min=LEAST_MASS)
        self.centre = moments[:, :-1] / self.mass[:, None]
        self.noise = CONSTANT_FEATURE_NOISE * self.centre.square().mean(0)

    def solve(self, weights: Tensor) -> Tensor:
        """The inverse for centred features, times the weights' gradient, which it may overwrite."""
        raise NotImplementedError

    def __call__(self, gradient: Tensor) -> Tensor:
        """The inverse, times a gradient. About each output's centre, its weights and its bias are independent."""
        flat = gradient.flatten(0, 2)
        centred_gradient = torch.addcmul(flat[:, :-1], flat[:, -1:], self.centre, value=-1)
        weights = self.solve(centred_gradient)
        bias = flat[:, -1] / self.mass - (weights * self.centre).sum(1)
        return torch.cat([weights, bias[:, None]], 1).view_as(gradient)


class SharedCurvature(Curvature):
    """One covariance for all outputs, from a sample. For classes with many examples."""

    def __init__(self, rows: Rows, parameters: Tensor, draws: int) -> None:
        super().__init__(rows, parameters, draws)
        nothing = self.moments[:0]
        self.seen.append((nothing[:, :-1], nothing[:, 0].long(), nothing[:, 0]))  # A rank may have no examples.

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        """Draws evenly spaced pairs of an output and an example, in proportion to ``size``."""
        super().see(size, x, part)
        running_mass = _running_sum(size.flatten())
        draws = math.ceil(self.draws * len(x) / self.rows.total)
        mass_of_draw = running_mass[-1] / draws
        marks = (torch.arange(draws, device=x.device) + 0.5) * mass_of_draw
        drawn = torch.searchsorted(running_mass, marks).clamp(max=len(running_mass) - 1)
        output, example = drawn // len(x), drawn % len(x)
        self.seen.append((x[example], output, mass_of_draw.expand(draws)))

    def close(self, l2: float) -> None:
        super().close(l2)
        x, output, mass_of_draw = (torch.cat(parts) for parts in zip(*self.seen, strict=True))
        share = mass_of_draw / self.mass.sum()
        sample, _ = self.rows.gather(x.sub_(self.centre[output]).mul_(share.sqrt()[:, None]))
        draws, width = sample.shape
        variance = sample.square().sum(0)
        mean_mass = self.mass.mean()

        # The fewer the draws, the less of their correlations is real.
        shrinkage = SHARED_SHRINKAGE * min(1, width / draws) ** 2
        self.unit = _inverse_sqrt(shrinkage * variance + self.noise + l2 / mean_mass)
        # The inverse is that of an output with the mean mass, which each output rescales for its own.
        mean_curvature = mean_mass * variance.mean() + l2 + TINY
        own_curvature = self.mass * variance.mean() + l2 + TINY
        self.scale = mean_curvature / own_curvature / mean_mass

        sample = sample * self.unit
        self.uses_woodbury = draws < width  # That identity then gives the smaller system.
        if self.uses_woodbury:
            self.root = _inverse_root(inner(sample, sample), sample)
        else:
            self.root = _inverse_root(inner(sample.T, sample.T))

    def solve(self, weights: Tensor) -> Tensor:
        weights.mul_(self.unit)
        solved = inner(inner(weights, self.root), self.root.T)
        if self.uses_woodbury:
            solved = weights - solved
        return solved.mul_(self.unit).mul_(self.scale[:, None])


class OwnCurvature(Curvature):
    """For each output, the few examples that hold most of its mass, and a diagonal for the rest."""

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        super().see(size, x, part)
        largest, example = size.topk(min(self.draws, len(x)), sorted=False)
        self.seen.append((largest, example + part.start))

    def close(self, l2: float) -> None:
        super().close(l2)
        size, example = (torch.cat(parts, 1) for parts in zip(*self.seen, strict=True))
        size, chosen = size.topk(self.draws, sorted=False)
        rest_of_mass = (self.mass - size.sum(1)).maximum(self.mass / OWN_REST_DIVISOR)
        diagonal = torch.outer(rest_of_mass, OWN_SHRINKAGE * self.rows.rough_variance + self.noise).add_(l2)
        self.unit = _inverse_sqrt(diagonal)
        x = self.rows.select(example.gather(1, chosen).flatten()).unflatten(0, size.shape)
        self.sample = x.sub_(self.centre[:, None]).mul_(size.sqrt()[..., None]).mul_(self.unit[:, None])
        self.root = _inverse_root(self.sample @ self.sample.mT)

    def solve(self, weights: Tensor) -> Tensor:
        """By Woodbury's identity, for each output."""
        weights.mul_(self.unit)
        coefficients = weights[:, None] @ self.sample.mT @ self.root.mT @ self.root
        return weights.sub_((coefficients @ self.sample)[:, 0]).mul_(self.unit)


def suited_curvature(rows: Rows, parameters: Tensor, effort: float) -> Curvature:
    """The model that fits the problem. At an ``effort`` of one it costs about a pass over the features."""
    classes = parameters.shape[2]
    own_draws = int(max(FEWEST_OWN_DRAWS, math.sqrt(rows.total) / 2) * min(effort, MOST_OWN_EFFORT))
    classes_are_small = rows.total <= EXAMPLES_PER_OWN_DRAW * own_draws * classes
    if classes_are_small and own_draws * parameters.numel() <= KEPT and not rows.distributed:
        return OwnCurvature(rows, parameters, min(own_draws, rows.total))
    outputs = parameters[..., 0].numel()
    shared_draws = max(FEWEST_SHARED_DRAWS, math.sqrt(rows.total * outputs) / 2) * effort
    return SharedCurvature(rows, parameters, int(min(shared_draws, MOST_SHARED_DRAWS)))


def accumulate(total: Tensor, factors: Tensor, x: Tensor) -> None:
    """Adds ``factors @ x``, with the bias's feature of one last."""
    total[:, :-1] += inner(factors, x.T)
    total[:, -1] += factors.sum(1)


def _running_sum(values: Tensor) -> Tensor:
    if torch.are_deterministic_algorithms_enabled():  # CUDA may then refuse to sum floats in this way.
        return values.cpu().cumsum(0).to(values.device)
    return values.cumsum(0)


def _inverse_sqrt(diagonal: Tensor) -> Tensor:
    return diagonal.where(diagonal > 0, 1).rsqrt()


def _inverse_root(gram: Tensor, right: Tensor | None = None) -> Tensor:
    """The inverse of the Cholesky factor of ``gram`` plus the identity, times ``right``."""
    gram.diagonal(0, -2, -1).mul_(1 + CHOLESKY_MARGIN).add_(1)
    if right is None:
        right = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), right, upper=False)
