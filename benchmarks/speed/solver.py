"""CPU time to come within 0.1% of the optimum: fit_softmax against scikit-learn's solvers."""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from lightning_extend.solvers.softmax import fit_softmax

from ..common import features
from .clock import timed

GAP = 1e-3


def ours(x: Tensor, y: Tensor, l2: float, tol: float) -> tuple[Any, Any]:
    return tuple(fit_softmax(x, y, l2, tol=tol).parameters())


def theirs(x: Tensor, y: Tensor, l2: float, solver: str, steps: int) -> tuple[Any, Any]:
    model = LogisticRegression(alpha=l2 * len(y), solver=solver, tol=0, max_iter=steps, random_state=0)
    model.fit(x.numpy(), y.numpy())
    return model.coef_, model.intercept_


@torch.no_grad()
def solver(data: Path, name: str, rows: int) -> dict[str, Any]:
    """With 2,000 rows there are 21 classes, and otherwise all."""
    x, y, _ = features(data, name, "train")
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(1))
    chosen = (order[y[order] < 21] if rows == 2000 else order)[:rows]
    x, y = x[chosen], y[chosen].unique(return_inverse=True)[1]
    l2 = fit_softmax(x, y, tol=1).l2

    def objective(found: tuple[Any, Any]) -> float:
        weight, bias = (torch.as_tensor(value).double() for value in found)
        return float(F.cross_entropy(F.linear(x.double(), weight, bias), y) + l2 / 2 * weight.square().sum())

    goal = objective(ours(x, y, l2, 1e-9)) * (1 + GAP)
    # Each side is stopped as early as still reaches the goal: ours by its tolerance, theirs by their steps.
    tolerances = (8 * GAP * 0.8**step for step in itertools.count())
    fits = {"ours": partial(ours, x, y, l2, next(t for t in tolerances if objective(ours(x, y, l2, t)) <= goal))}
    budget, peer = math.inf, ""
    for solver, steps in [("lbfgs", 64), ("newton-cg", 10), ("sag", 1), ("saga", 1)]:
        low, high = 0, math.inf
        while high - low > max(1, 0.05 * low):
            seconds, found = timed(partial(theirs, x, y, l2, solver, steps))
            if objective(found) <= goal:
                high = steps
                if seconds < budget:
                    budget, peer, fits["theirs"] = seconds, solver, partial(theirs, x, y, l2, solver, steps)
            elif seconds > budget:
                break
            else:
                low = steps
            steps = int(min(1.5 * steps + 1, (low + high) / 2))
    fits["tight"] = partial(ours, x, y, l2, 1e-9)
    seconds, other, tight = torch.tensor([[timed(fit).seconds for fit in fits.values()] for _ in range(5)]).amin(0)
    figures = {"classes": int(y.max()) + 1, "l2": l2, "seconds": float(seconds), "peer": peer}
    return figures | {"times faster": float(other / seconds), "at the default tolerance": float(other / tight)}
