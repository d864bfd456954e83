"""Models of the Hessian that are quick to invert, made from the examples near each class's boundary.

Each example counts for each row of the layer by the size of its residual.
"""

import math

import torch
from torch import Tensor

from ..graph.products import inner
from .rows import Rows

KEPT = 2**24  # numbers in the rows' own samples


class Curvature:
    """Gives each row of the layer its own mass and centre. ``see`` every chunk, ``close``, then call."""

    def __init__(self, rows: Rows, at: Tensor, draws: int) -> None:
        self.rows, self.draws, self.moments = rows, draws, torch.zeros_like(at.flatten(0, 2))
        self.seen: list[tuple[Tensor, ...]] = []

    @staticmethod
    def suited(rows: Rows, at: Tensor, effort: float) -> "Curvature":
        """The model that fits the problem. At an ``effort`` of one it costs about a pass over the features."""
        outputs, own = at[..., 0].numel(), int(max(32, math.sqrt(rows.total) / 2) * min(effort, 2))
        if rows.total <= 6 * own * at.shape[2] and own * at.numel() <= KEPT and not rows.distributed:
            return Own(rows, at, min(own, rows.total))
        return Shared(rows, at, int(min(max(128, math.sqrt(rows.total * outputs) / 2) * effort, 4096)))

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        """``size`` is (rows of the layer, examples)."""
        accumulate(self.moments, size, x)

    def close(self, l2: float) -> None:
        moments = self.rows.sum(self.moments)
        self.mass = moments[:, -1].clamp(min=1e-20)
        self.centre = moments[:, :-1] / self.mass[:, None]
        self.noise = 1e-10 * self.centre.square().mean(0)  # the rounding of a constant feature is no variance

    def solve(self, weights: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, gradient: Tensor) -> Tensor:
        """The inverse, times a gradient."""
        flat = gradient.flatten(0, 2)
        weights = self.solve(torch.addcmul(flat[:, :-1], flat[:, -1:], self.centre, value=-1))
        bias = flat[:, -1] / self.mass - (weights * self.centre).sum(1)
        return torch.cat([weights, bias[:, None]], 1).view_as(gradient)


class Shared(Curvature):
    """One covariance for all rows, from a sample. For classes with many examples."""

    def __init__(self, rows: Rows, at: Tensor, draws: int) -> None:
        super().__init__(rows, at, draws)
        self.seen.append((self.moments[:0, :-1], self.moments[:0, 0].long(), self.moments[:0, 0]))  # for an empty rank

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        """Draws evenly spaced (row of the layer, example) in proportion to ``size``."""
        super().see(size, x, part)
        running, count = size.flatten().cumsum(0), -(-self.draws * len(x) // self.rows.total)
        share, steps = running[-1] / count, torch.arange(count, device=x.device) + 0.5
        drawn = torch.searchsorted(running, steps * share).clamp(max=len(running) - 1)
        self.seen.append((x[drawn % len(x)], drawn // len(x), share.expand(count)))

    def close(self, l2: float) -> None:
        super().close(l2)
        x, row, share = (torch.cat(parts) for parts in zip(*self.seen, strict=True))
        sample = self.rows.gather(x.sub_(self.centre[row]).mul_((share / self.mass.sum()).sqrt()[:, None]))[0]
        draws, width = sample.shape
        variance, mass = sample.square().sum(0), self.mass.mean()
        # The fewer the draws, the less of their correlations is real.
        doubt = 4 * min(1, width / draws) ** 2
        self.unit = _unit(doubt * variance + self.noise + l2 / mass)
        self.scale = (mass * variance.mean() + l2 + 1e-30) / (self.mass * variance.mean() + l2 + 1e-30) / mass
        sample = sample * self.unit
        self.wide = draws < width  # then Woodbury's identity gives the smaller system
        gram = inner(sample, sample) if self.wide else inner(sample.T, sample.T)
        self.root = _inverse_root(gram, sample if self.wide else None)

    def solve(self, weights: Tensor) -> Tensor:
        solved = inner(inner(weights.mul_(self.unit), self.root), self.root.T)
        return (weights - solved if self.wide else solved).mul_(self.unit).mul_(self.scale[:, None])


class Own(Curvature):
    """For each row, the few examples that hold most of its mass, and a diagonal for the rest."""

    def see(self, size: Tensor, x: Tensor, part: slice) -> None:
        super().see(size, x, part)
        largest, example = size.topk(min(self.draws, len(x)), sorted=False)
        self.seen.append((largest, example + part.start))

    def close(self, l2: float) -> None:
        super().close(l2)
        size, example = (torch.cat(parts, 1) for parts in zip(*self.seen, strict=True))
        size, chosen = size.topk(self.draws, sorted=False)
        rest = (self.mass - size.sum(1)).maximum(self.mass / 50)
        self.unit = _unit(torch.outer(rest, 3 * self.rows.rough_variance + self.noise).add_(l2))
        x = self.rows.features.index_select(0, example.gather(1, chosen).flatten())
        x = x.to(size.dtype).unflatten(0, size.shape)
        self.sample = x.sub_(self.centre[:, None]).mul_(size.sqrt()[..., None]).mul_(self.unit[:, None])
        self.root = _inverse_root(self.sample @ self.sample.mT, None)

    def solve(self, weights: Tensor) -> Tensor:
        along = weights.mul_(self.unit)[:, None] @ self.sample.mT @ self.root.mT @ self.root
        return weights.sub_((along @ self.sample)[:, 0]).mul_(self.unit)


def accumulate(total: Tensor, factors: Tensor, x: Tensor) -> None:
    """Adds ``factors @ x``, with the bias's feature of one last."""
    total[:, :-1] += inner(factors, x.T)
    total[:, -1] += factors.sum(1)


def _unit(diagonal: Tensor) -> Tensor:
    return diagonal.where(diagonal > 0, 1).rsqrt()


def _inverse_root(gram: Tensor, right: Tensor | None) -> Tensor:
    """The inverse of the Cholesky factor of ``gram`` + 1, times ``right``."""
    gram.diagonal(0, -2, -1).mul_(1 + 1e-4).add_(1)
    right = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device) if right is None else right
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), right, upper=False)
