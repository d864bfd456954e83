"""Solving without a large common offset in the features or the fixed logits.

The bias absorbs such an offset, so it does not change the optimum. But it takes the digits that the search needs.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from .objective import Objective
from .rows import Rows

# Smaller offsets cost float32 fewer than two of its seven digits, and removing them would slow every pass.
LARGE_FEATURE_OFFSET = 30  # in standard deviations
LARGE_LOGIT_OFFSET = 100


def without_offsets(objective: Objective) -> Objective:
    """An objective with the same loss whose features and fixed logits lie about zero; or itself, if they are near."""
    if not objective.bias:
        return objective
    origin = _large_feature_offset(objective.rows)
    logit_offset = _large_logit_offset(objective)
    if origin is None and logit_offset == 0:
        return objective

    rows = copy.copy(objective.rows)
    rows.origin = origin
    anchor = objective.anchor.clone()
    anchor[..., -1] = anchor[..., -1].double() + _logits_at(origin, anchor) - logit_offset
    fixed = None if objective.fixed is None else objective.fixed - logit_offset
    return replace(objective, rows=rows, anchor=anchor, fixed=fixed)


def with_offsets(found: Tensor, centred: Objective, objective: Objective) -> Tensor:
    """The parameters for ``objective`` that act as ``found`` does for ``centred``. A row that did not move is exact."""
    change = found.double() - centred.anchor.double()
    parameters = found.clone()
    parameters[..., -1] = objective.anchor[..., -1] + change[..., -1] - _logits_at(centred.rows.origin, change)
    return parameters


def _logits_at(origin: Tensor | None, parameters: Tensor) -> Tensor | float:
    """What the weights alone make of the origin, in float64."""
    return 0.0 if origin is None else parameters[..., :-1].double() @ origin.double()


def _large_feature_offset(rows: Rows) -> Tensor | None:
    sample = rows.sample()
    count = rows.sum(torch.tensor(len(sample))).item()
    mean = rows.sum(sample.sum(0)) / count
    variance = rows.sum((sample - mean).square_().sum()) / count
    return mean if mean.square().sum() > LARGE_FEATURE_OFFSET**2 * variance else None


def _large_logit_offset(objective: Objective) -> float:
    if objective.fixed is None:
        return 0.0
    mean = float(objective.rows.sum(objective.weight[0] @ objective.fixed))
    return mean if abs(mean) > LARGE_LOGIT_OFFSET else 0.0
