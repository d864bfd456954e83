"""Choosing the penalty by cross-validation. The constants are tuned, as those of ``lbfgs`` are."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .folds import FOLDS, deal, keys_of, typical_variance
from .lbfgs import minimise
from .objective import Objective
from .rows import Rows

ROWS = 20_000  # More examples than this are thinned, the largest classes first.
HELD_OUT = 2000  # No further folds are run once this many examples are held out.
STEP = 4  # Each penalty is this many times weaker than the one before.
STEPS = 14
BLIND_STEPS = 5  # So many are taken if nothing can be held out.
TOLERANCE = 1e-3  # of each fit, and the least gain in held-out loss that counts
TURNED = 1.02  # A held-out loss this many times the best shows that the best is past.
SEPARATED = 1e-3  # A held-out loss below this share of the first leaves nothing to gain.


def cross_validate(objective: Objective, keys: Tensor | None, strata: Tensor) -> tuple[float, Tensor]:
    """The penalty with the least weighted held-out loss, and parameters from which to start the full fit."""
    sample, fold = _common_sample(objective, keys, strata)
    examples = _effective_examples(sample)
    folds = min(FOLDS, math.ceil(FOLDS * HELD_OUT / examples))
    sample.held = fold == torch.arange(folds, device=fold.device)[:, None, None]
    l2, by_fold = _descend(sample, sample.held)
    # The penalty is a prior on the weights, so against a mean loss it falls as the examples grow.
    l2 *= examples / _effective_examples(objective)
    start = objective.anchor + (by_fold - objective.anchor).mean(0, keepdim=True)

    # Every rank takes the first one's answer, as a GPU need not round alike twice.
    penalties, _ = objective.rows.gather(torch.tensor([l2], dtype=torch.float64))
    starts, _ = objective.rows.gather(start)
    return float(penalties[0]), starts[:1]


def _common_sample(objective: Objective, keys: Tensor | None, strata: Tensor) -> tuple[Objective, Tensor]:
    """The objective on a sample of the examples, and the fold of each.

    Every rank gets the same sample in the same order, so the choice does not depend on how the rows were shared out.
    """
    rows = objective.rows
    keys = keys_of(rows, keys)
    fold, stands_for = deal(rows, keys, strata, ROWS)
    kept = (stands_for > 0).nonzero().flatten()
    kept_keys, _ = rows.gather(keys[kept])
    order = kept_keys.argsort(stable=True)

    def in_common(kept_values: Tensor) -> Tensor:
        joined, _ = rows.gather(kept_values)
        return joined[order]

    sample = replace(
        objective,
        rows=Rows(in_common(rows.select(kept))),
        labels=in_common(objective.labels.T[kept]).T.contiguous(),
        weight=in_common((objective.weight * stands_for).T[kept]).T.contiguous(),
        fixed=None if objective.fixed is None else in_common(objective.fixed[kept]),
    )
    return sample, in_common(fold[kept])


def _descend(objective: Objective, held: Tensor) -> tuple[float, Tensor]:
    """Solves all folds together, from a strong penalty to weaker ones, until the held-out loss has clearly turned."""
    _, variance = objective.rows.moments()
    l2 = typical_variance(variance) * objective.rows.width
    start = objective.anchor.expand(len(held), -1, -1, -1)
    if not held.any():  # Each class has one example.
        return l2 / STEP**BLIND_STEPS, start

    point = minimise(objective, start, l2, TOLERANCE)
    # Very large fixed logits call for weights as large, and so for a penalty that is as many times weaker.
    steps = STEPS + math.ceil(math.log(point.saturation, STEP))
    first_loss = point.held_out
    best_loss, best_l2, best_parameters = point.held_out, l2, point.parameters
    for _ in range(steps - 1):
        if point.held_out > TURNED * best_loss or point.held_out < SEPARATED * first_loss:
            break
        l2 /= STEP
        point = minimise(objective, point.parameters, l2, TOLERANCE)
        if point.held_out < best_loss * (1 - TOLERANCE):
            best_loss, best_l2, best_parameters = point.held_out, l2, point.parameters
    return best_l2, best_parameters


def _effective_examples(objective: Objective) -> float:
    """How many equally weighted examples would say as much as these do."""
    return 1 / float(objective.rows.sum(objective.weight.double().square().sum(1)).max())
