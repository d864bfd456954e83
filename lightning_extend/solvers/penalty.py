"""Choosing the penalty by cross-validation."""

import math

import torch
from torch import Tensor

from .folds import FOLDS, deal, typical_variance
from .lbfgs import minimise
from .objective import Objective

STEP, STEPS = 4, 14
ROWS = 20_000  # more examples than this are thinned, the largest classes first
HELD_OUT = 2000  # no further folds are run once this many examples are held out


def cross_validate(objective: Objective, keys: Tensor | None, strata: Tensor) -> tuple[float, Tensor]:
    """The penalty with the least weighted held-out loss, and parameters from which to start the full fit.

    All folds descend together, from a strong penalty to weaker ones, until the held-out loss has clearly turned.
    """
    fold, stands_for = deal(objective.rows, keys, strata, ROWS)
    keep = stands_for > 0
    thinned = objective.subset(keep)
    thinned.weight = thinned.weight * stands_for[keep]
    examples = _effective_examples(thinned)
    folds = min(FOLDS, math.ceil(FOLDS * HELD_OUT / examples))
    thinned.held = fold[keep] == torch.arange(folds, device=fold.device)[:, None, None]

    l2 = typical_variance(thinned.rows.moments()[1]) * thinned.rows.width
    at = objective.anchor.expand(folds, -1, -1, -1)
    if not thinned.rows.sum(thinned.held.sum()):  # one example per class: nothing can be held out
        return l2 / STEP**5, at[:1]
    best, losses = (math.inf, l2, at), []
    for _ in range(STEPS):
        point = minimise(thinned, at, l2, tol=1e-3)
        at = point.at
        losses.append(point.held_out)
        if point.held_out < best[0] * (1 - 1e-3):
            best = (point.held_out, l2, at)
        if point.held_out > 1.02 * best[0] or point.held_out < 1e-3 * losses[0]:
            break
        l2 /= STEP
    # The penalty is a prior on the weights, so against a mean loss it falls as the examples grow.
    return best[1] * examples / _effective_examples(objective), best[2].mean(0, keepdim=True)


def _effective_examples(objective: Objective) -> float:
    """How many equally weighted examples would say as much as these do."""
    return 1 / float(objective.rows.sum(objective.weight.double().square().sum(1)).max())
