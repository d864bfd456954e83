"""Choosing the penalty by cross-validation."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .folds import FOLDS, deal, keys_of, typical_variance
from .lbfgs import minimise
from .objective import Objective
from .rows import Rows

STEP, STEPS = 4, 14
ROWS = 20_000  # more examples than this are thinned, the largest classes first
HELD_OUT = 2000  # no further folds are run once this many examples are held out


def cross_validate(objective: Objective, keys: Tensor | None, strata: Tensor) -> tuple[float, Tensor]:
    """The penalty with the least weighted held-out loss, and parameters from which to start the full fit.

    Every rank gets the same sample in the same order, so the choice does not depend on how the rows were shared out.
    """
    rows = objective.rows
    keys = keys_of(rows, keys)
    fold, stands_for = deal(rows, keys, strata, ROWS)
    keep = stands_for > 0
    order = rows.gather(keys[keep])[0].argsort(stable=True)

    def sampled(values: Tensor) -> Tensor:
        return rows.gather(values[keep])[0][order]

    sample = replace(
        objective,
        rows=Rows(sampled(rows.features).to(rows.dtype)),
        labels=sampled(objective.labels.T).T.contiguous(),
        weight=sampled((objective.weight * stands_for).T).T.contiguous(),
        fixed=None if objective.fixed is None else sampled(objective.fixed),
    )
    examples = _effective_examples(sample)
    folds = min(FOLDS, math.ceil(FOLDS * HELD_OUT / examples))
    sample.held = sampled(fold) == torch.arange(folds, device=fold.device)[:, None, None]
    l2, at = _descend(sample, sample.held)
    # The penalty is a prior on the weights, so against a mean loss it falls as the examples grow.
    l2 *= examples / _effective_examples(objective)
    start = objective.anchor + (at - objective.anchor).mean(0, keepdim=True)
    # The first rank's answer, as a GPU need not round alike twice.
    return float(rows.gather(torch.tensor([l2], dtype=torch.float64))[0][0]), rows.gather(start)[0][:1]


def _descend(objective: Objective, held: Tensor) -> tuple[float, Tensor]:
    """Solves all folds together, from a strong penalty to weaker ones, until the held-out loss has clearly turned."""
    l2 = typical_variance(objective.rows.moments()[1]) * objective.rows.width
    at = objective.anchor.expand(len(held), -1, -1, -1)
    if not held.any():  # one example per class
        return l2 / STEP**5, at
    best, losses = (math.inf, l2, at), []
    for _ in range(STEPS):
        point = minimise(objective, at, l2, tol=1e-3)
        at = point.at
        losses.append(point.held_out)
        if point.held_out < best[0] * (1 - 1e-3):
            best = (point.held_out, l2, at)
        if point.held_out > 1.02 * best[0] or point.held_out < 1e-3 * losses[0]:
            break
        l2 /= STEP
    return best[1:]


def _effective_examples(objective: Objective) -> float:
    """How many equally weighted examples would say as much as these do."""
    return 1 / float(objective.rows.sum(objective.weight.double().square().sum(1)).max())
