"""Finding a class whose rows are filed under others, from a few known examples of it.

Each class is a Gaussian in whitened features, and each old class hides its own share of new rows. EM learns those
shares and the new class's mean together. No row counts towards the means that it is compared with.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..activations.store import Store
from ..graph.products import inner
from ..solvers.rows import Rows

ROUNDS = 8
RIVAL = 0.7  # how far a row must beat the nearest old class, and not just the one that it is filed under


class Classes(NamedTuple):
    """Sums of features, and how many rows are in each. The new class is last."""

    sums: Tensor
    counts: Tensor


def log_odds(features: Tensor, labels: Tensor, known: Tensor, sent: Tensor, hint: Tensor, memory: float) -> Tensor:
    """For each row, the log-odds that it is of the class of ``known``.

    Args:
        features: (rows, width), perhaps memory-mapped.
        labels: The old class that each row is filed under.
        known: (examples, width).
        sent: The old model's mean probabilities for the known examples: where such rows would have been filed.
        hint: Log-odds to add to each row.
        memory: GiB for the whitened features.
    """
    rows, known = _whitened(Rows(features), labels, known, len(sent), memory)
    filed = _classes(rows, labels, len(sent))
    spread = _spread(rows, filed)
    likeness = torch.cat([x @ known.mean(0) for _, x in rows.chunks()])
    shortlist = likeness.topk(min(len(rows), max(1000, len(rows) // 10), 50_000)).indices
    x, y = rows.features[shortlist], labels[shortlist]

    belief = torch.zeros(len(rows))
    shares = 0.3 * (sent + 1 / len(sent))
    for step in range(ROUNDS):
        moved = Classes(
            torch.zeros_like(filed.sums).index_add_(0, y, x * belief[shortlist, None]),
            labels.bincount(belief, len(sent)),
        )
        # The rows found so far never outweigh the known ones, or the class would wander off into a neighbour.
        trust = min(1, max(len(known), 15) / max(float(moved.counts.sum()), 1))
        classes = Classes(
            torch.cat([filed.sums - moved.sums, (known.sum(0) + trust * moved.sums.sum(0))[None]]),
            torch.cat([filed.counts - moved.counts, (len(known) + trust * moved.counts.sum())[None]]),
        )
        if step:
            shares = (moved.counts + 2 * sent + 0.05 / len(sent)) / (filed.counts + 2)
        prior = shares.clamp(max=0.9).logit()[labels] + hint
        if step < ROUNDS - 1:
            evidence = _evidence(Rows(x), y, belief[shortlist], classes, trust, spread)
            belief[shortlist] = (prior[shortlist] + evidence).sigmoid()
    return prior + _evidence(rows, labels, belief, classes, trust, spread)


def _classes(rows: Rows, labels: Tensor, count: int) -> Classes:
    sums = torch.zeros(count, rows.width)
    for part, x in rows.chunks():
        sums.index_add_(0, labels[part], x)
    return Classes(sums, labels.bincount(minlength=count).float())


def _whitened(rows: Rows, labels: Tensor, known: Tensor, count: int, memory: float) -> tuple[Rows, Tensor]:
    """The features, whitened within classes and drawn towards a sphere, which tames outliers if they are wide."""
    sums, counts = _classes(rows, labels, count)
    means, centre = sums / counts.clamp(min=1)[:, None], sums.sum(0) / len(rows)
    covariance = torch.zeros(rows.width, rows.width, dtype=torch.float64)
    for part, x in rows.chunks():
        x = x - means[labels[part]]
        covariance += inner(x.T, x.T)
    shrinkage = (0.02 + rows.width / len(rows)) * float(covariance.diagonal().mean())
    covariance.diagonal().add_(shrinkage or 1)
    factor = torch.linalg.cholesky(covariance / len(rows))
    whiten = torch.linalg.solve_triangular(factor, torch.eye(rows.width).double(), upper=False).float()

    def embed(x: Tensor) -> Tensor:
        x = inner(x - centre, whiten)
        return x / x.norm(dim=1, keepdim=True).clamp(min=1e-6) ** (rows.width / (rows.width + 32))

    table = Store(memory).column()
    for _, x in rows.chunks():
        table.append(embed(x))
    return Rows(table.tensor()), embed(known)


def _spread(rows: Rows, classes: Classes) -> float:
    """The mean squared distance of a row from its class's centre."""
    total = sum(float(x.square().sum()) for _, x in rows.chunks())
    between = float((classes.sums.square().sum(1) / classes.counts.clamp(min=1)).sum())
    return max(total - between, 1e-4 * total, 1e-12) / max(1, len(rows) - int(classes.counts.count_nonzero()))


def _evidence(rows: Rows, labels: Tensor, belief: Tensor, classes: Classes, trust: float, spread: float) -> Tensor:
    """The log of how much likelier each row is in the new class than in an old one."""
    evidence, squares = torch.empty(len(rows)), classes.sums.square().sum(1)
    for part, x in rows.chunks(len(squares)):
        own, length, dots = labels[part, None], x.square().sum(1, keepdim=True), inner(x, classes.sums)
        inside = torch.zeros_like(dots).scatter_(1, own, 1 - belief[part, None])
        inside[:, -1] = trust * belief[part]
        others = classes.counts - inside
        mean_length = (squares - 2 * inside * dots + inside**2 * length) / others**2
        # A mean of few rows lies further from every row than the true mean does, by spread / rows.
        distance = length - 2 * (dots - inside * length) / others + mean_length - spread / others
        distance = distance.where(others > 0.5, torch.inf)
        nearest = distance[:, :-1].amin(1).nan_to_num(posinf=spread)
        filed = distance.gather(1, own)[:, 0]
        evidence[part] = nearest.lerp(filed.where(filed.isfinite(), nearest), 1 - RIVAL) - distance[:, -1]
    # Tempered, as real features are not Gaussian and their many dimensions are no independent witnesses.
    return evidence * (min(rows.width, math.sqrt(6 * rows.width)) / (2 * spread))
