"""Plain rows that stay within the new classes' regions as well as a linear layer can, for a native export.

A half-space cannot enclose a region, so a row gives up the class's outlying examples to leave other inputs alone.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..solvers.rows import as_linear
from ..solvers.softmax import fit_softmax
from .regions import Regions, embed

PROBES = 512  # Of each of two kinds.
OLD_ROWS = 1024
# How much more a row varies than the top old logit, for each e-fold of old classes. Among many of them a low top
# logit is common, and must not hand an input to the new class.
STEEPNESS = 0.6
NEGATIVE_WEIGHT = 3.0
PULL = 0.1  # Towards the class's own direction. It grows with the old classes, of which each then has fewer probes.
GIVEN_UP, PROBES_TAKEN, OLD_TAKEN = 0.33, 0.02, 0.05


def contained_row(
    regions: Regions, column: int, members: Tensor, old_rows: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One class's weights and bias. ``weight`` and ``bias`` are the classifier's, and the rows are its input."""

    def top(rows: Tensor) -> Tensor:
        return F.linear(rows, weight, bias).amax(1)

    old_rows = old_rows[:: len(old_rows) // OLD_ROWS + 1]
    probes = _probes(members, weight)
    probes = probes[regions(probes, weight, bias)[:, column] < 0]

    # The row starts along the class's own direction, and is turned as far as the negatives call for.
    row = embed(members)[:, :-1].mean(0)
    along = members @ row
    row = (
        row * max(1, STEEPNESS * math.log(len(weight))) * top(members).std(correction=0).clamp(min=0.5) / _spread(along)
    )
    groups = [(rows, total) for rows, total in ((probes, NEGATIVE_WEIGHT), (old_rows, NEGATIVE_WEIGHT)) if len(rows)]
    if groups:
        rows = torch.cat([members, *(rows for rows, _ in groups)])
        shares = [rows.new_full((len(rows),), total / len(rows)) for rows, total in [(members, 1.0), *groups]]
        row = fit_softmax(
            rows,
            (torch.arange(len(rows)) < len(members)).long(),
            PULL * len(weight) ** 0.5 / (float(row.square().sum()) + 1e-12),
            fixed_logits=F.linear(rows, weight, bias).logsumexp(1, keepdim=True),
            weight=torch.cat(shares),
            anchor=as_linear(row[None], (top(members) - members @ row).median()[None], 0.0),
            tol=1e-2,
        ).weight.detach()[0]

    # Its bias is the highest that meets three limits. The slack lets a lone example win its own features.
    limits = ((members, GIVEN_UP, -0.1), (probes, 1 - PROBES_TAKEN, 0.0), (old_rows, 1 - OLD_TAKEN, 0.0))
    bars = [(rows @ row - top(rows)).quantile(share) + slack for rows, share, slack in limits if len(rows)]
    return row, -torch.stack(bars).max()


def _spread(along: Tensor) -> Tensor:
    """With one example there is no spread, and a small share of the level stands for it."""
    return along.std(correction=0).clamp(min=0.02 * float(along.mean().abs()) + 1e-12)


def _probes(members: Tensor, weight: Tensor) -> Tensor:
    """Made-up features between a member and an old class, which is taken to lie along its own weights.

    Points far from every real example are easy to refuse and teach nothing, so each keeps part of a member.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(rows: Tensor, count: int = PROBES) -> Tensor:
        return rows[torch.randint(len(rows), (count,), generator=generator)]

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(2 * PROBES, 1, generator=generator).to(members)

    centre, old_classes = members.mean(0), drawn(weight) - weight.mean(0)
    if members.min() >= 0:
        old_classes = old_classes.relu()
    old_classes = F.normalize(old_classes) * centre.norm()
    starts, ends = drawn(members, 2 * PROBES), torch.cat([old_classes, old_classes + drawn(members) - centre])
    direction = F.normalize(F.normalize(starts).lerp(F.normalize(ends), uniform(0.5, 1)))
    return direction * starts.norm(dim=1, keepdim=True) * uniform(0.7, 1.3)
