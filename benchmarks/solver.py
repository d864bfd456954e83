"""CPU time to come within 0.1% of the optimum: fit_softmax against scikit-learn's solvers."""

import itertools
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from lightning_extend.solvers.softmax import fit_softmax

from .common import features
from .draws import arguments, markdown

GAP = 1e-3
Fit = Callable[[], tuple[Any, Any]]


def ours(x: Tensor, y: Tensor, l2: float, tol: float) -> tuple[Any, Any]:
    return tuple(fit_softmax(x, y, l2, tol=tol).parameters())


def theirs(x: Tensor, y: Tensor, l2: float, solver: str, steps: int) -> tuple[Any, Any]:
    model = LogisticRegression(C=1 / (l2 * len(y)), solver=solver, tol=0, max_iter=steps, random_state=0)
    model.fit(x.numpy(), y.numpy())
    return model.coef_, model.intercept_


def timed(fit: Fit) -> tuple[float, tuple[Any, Any]]:
    start = time.process_time()
    found = fit()
    return time.process_time() - start, found


def case(x: Tensor, y: Tensor) -> list[str]:
    l2 = fit_softmax(x, y, tol=1).l2

    def objective(found: tuple[Any, Any]) -> float:
        weight, bias = (torch.as_tensor(value).double() for value in found)
        return float(F.cross_entropy(F.linear(x.double(), weight, bias), y) + l2 / 2 * weight.square().sum())

    tight, optimum = timed(partial(ours, x, y, l2, 1e-9))
    goal = objective(optimum) * (1 + GAP)
    # Each side is stopped as early as still reaches the goal: ours by its tolerance, theirs by their steps.
    tolerances = (4 * GAP / 2**halvings for halvings in itertools.count())
    fits = {"ours": partial(ours, x, y, l2, next(t for t in tolerances if objective(ours(x, y, l2, t)) <= goal))}
    budget, peer = math.inf, ""
    for solver, steps in [("lbfgs", 64), ("newton-cg", 10), ("sag", 1), ("saga", 1)]:
        low, high = 0, math.inf
        while high - low > max(1, 0.1 * low):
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
    seconds, other = torch.tensor([[timed(fit)[0] for fit in fits.values()] for _ in range(3)]).amin(0).tolist()
    return [f"{l2:.1e}", f"{other:.3f} ({peer})", f"{seconds:.3f}", f"{other / seconds:.1f}x", f"{tight:.3f}"]


@torch.no_grad()
def main() -> None:
    options, rows = arguments(__doc__, draws=1), []
    warnings.filterwarnings("ignore", module="sklearn")
    for name in options.sets:
        x, y, _ = features(options.data, name, "train")
        torch.manual_seed(options.seed)
        order = torch.randperm(len(y))
        for chosen in (order[y[order] < 21], order[:1000], order[:10_000]):
            labels = y[chosen].unique(return_inverse=True)[1]
            rows.append([name, f"{len(chosen):,} x {x.shape[1]}", int(labels.max()) + 1, *case(x[chosen], labels)])
    columns = ["data", "features", "classes", "l2", "scikit-learn, s", "fit_softmax, s", "speed-up", "to 1e-9, s"]
    markdown(columns, rows)


if __name__ == "__main__":
    main()
