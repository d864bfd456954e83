"""Linear classifiers on fixed features, solved to their optimum."""

import torch
from torch import Tensor, nn

from ..errors import ExtendError
from .lbfgs import minimise
from .objective import Objective
from .penalty import cross_validate
from .rows import Columns, Rows, as_linear, shares, solving

NEVER = 1e-13  # the prior of a class with no examples, whose best bias is minus infinity


def fit_softmax(
    features: Tensor,
    labels: Tensor,
    l2: float | None = None,
    *,
    fixed_logits: Tensor | None = None,
    weight: Tensor | None = None,
    classes: int | None = None,
    anchor: Tensor | nn.Linear | None = None,
    folds: Tensor | None = None,
    distributed: bool = False,
    bias: bool = True,
    tol: float = 1e-9,
) -> nn.Linear:
    """The ``nn.Linear`` that minimises mean cross-entropy + ``l2``/2 x squared weights.

    Args:
        features: (examples, width). Read in chunks, so it may be memory-mapped.
        labels: Class ids. The fixed classes come first.
        l2: The penalty; the bias has none. ``None`` cross-validates it. The result has it as ``.l2``.
        fixed_logits: (examples, fixed classes). They take part in the softmax; only the other rows are returned.
        weight: One for each example, or else for each class. The mean is weighted by it.
        classes: The number of classes, fixed ones included. Default: up to the largest label.
        anchor: A layer, or its weights, that the penalty pulls towards; new classes' rows are zero, or the mean
            row. An old class with no examples keeps its row and bias, and the other old rows keep their mean.
        folds: An integer key for each example. Equal keys share a fold. Default: a hash of the features.
        distributed: Each rank passes its own examples, perhaps none, and all get the same layer.
        bias: False holds the bias at zero.
        tol: Stop when the objective is within about this share of its minimum.
    """
    with solving(features, l2):
        rows = Rows(features, distributed)
        rows.require_finite()
        labels = rows.aligned("labels", labels)
        whole = labels.ndim == 1 and (not labels.is_floating_point() or (labels == labels.round()).all())
        rows.require(whole, "The labels must be class ids, one for each example. For several targets use fit_logistic.")
        labels = labels.long()
        fixed, first = (None, 0) if fixed_logits is None else _pooled(rows, fixed_logits)
        start = None if anchor is None else _parameters(rows, anchor)
        if classes is None:
            top = rows.gather(labels.topk(min(1, len(labels))).values)[0].max()
            classes = max(int(top), first) + 1 if start is None else first + len(start)
        rows.require(
            ((labels >= 0) & (labels < classes)).all(),
            f"A label is outside 0 to {classes - 1}. Correct it, or set classes= to the number of classes.",
        )
        if classes <= first or (start is not None and len(start) != classes - first):
            raise ExtendError(
                f"{classes} classes, {first} of them fixed, leave {classes - first} rows to fit. "
                "There must be at least one, and an anchor must have that many."
            )
        if weight is not None:
            weight = torch.as_tensor(weight, device=rows.device)
            # The ranks decide together: one of them may hold as many examples as there are classes.
            if rows.sum(torch.tensor(int(weight.shape != labels.shape))) and weight.shape == (classes,):
                weight = weight[labels]
        share = shares(rows, weight, torch.ones_like(labels, dtype=torch.bool)[:, None])
        labels = (labels - first).clamp(min=-1)
        prior = rows.sum((labels + 1).bincount(share[0].double(), classes - first + 1).double()).to(rows.dtype)

        start = prior.new_zeros(classes - first, rows.width + 1) if start is None else start
        anchored, free = start.any(1), prior[1:] > 0
        old = anchored & ((start - start.mean(0)).norm(dim=1) > 1e-4 * start.norm(dim=1).max())
        guess = prior[1:].clamp(min=NEVER).log()
        if fixed is not None:
            guess += rows.sum(share[0] @ fixed) - (prior[0].log() if prior[0] else 0)
        start[:, -1] = start[:, -1].where(anchored, guess) * bias
        # A softmax ignores what all rows share, unless some stay put: then the others must not leave them behind.
        tied = free & old if (old & ~free).any() else free & (fixed is None)
        objective = Objective(rows, labels[None], share, fixed, start[None], free, tied, bias=bias)
        return _solve(objective, l2, folds, labels + 1, tol)


def fit_logistic(
    features: Tensor,
    targets: Tensor,
    l2: float | None = None,
    *,
    weight: Tensor | None = None,
    folds: Tensor | None = None,
    distributed: bool = False,
    bias: bool = True,
    tol: float = 1e-9,
) -> nn.Linear:
    """The layer that minimises, for each target, mean binary cross-entropy + ``l2``/2 x squared weights.

    ``targets`` is (examples,) or (examples, targets) of 0, 1, or NaN where missing. ``weight`` has one number for each
    example, or for each example and target. The other arguments are those of ``fit_softmax``.
    """
    with solving(features, l2):
        rows = Rows(features, distributed)
        rows.require_finite()
        columns = Columns.of(rows, targets, rows.dtype)
        y = columns.values.T
        rows.require(((y == 0) | (y == 1)).all(), "The targets must be 0, 1, or NaN where missing.")
        share = shares(rows, weight, columns.known)
        positive, negative = (rows.sum((share * side).sum(1)).clamp(min=NEVER) for side in (y, 1 - y))
        start = y.new_zeros(len(y), 1, rows.width + 1)
        start[:, 0, -1] = (positive / negative).log() * bias
        # A sigmoid is a softmax against a fixed logit of zero.
        free = torch.ones(1, dtype=torch.bool, device=rows.device)
        labels, zero = y.long().contiguous() - 1, y.new_zeros(len(rows))
        objective = Objective(rows, labels, share, zero, start, free, ~free, bias=bias)
        rarest = (y / positive[:, None]).max(0)
        return _solve(objective, l2, folds, (rarest.indices + 1) * (rarest.values > 0), tol)


def _solve(objective: Objective, l2: float | None, folds: Tensor | None, strata: Tensor, tol: float) -> nn.Linear:
    start = objective.anchor[None]
    if l2 is None:
        l2, start = cross_validate(objective, folds, strata)
    found = minimise(objective, start, l2, tol).at.flatten(0, 2)
    return as_linear(found[:, :-1], found[:, -1], float(l2))


def _pooled(rows: Rows, logits: Tensor) -> tuple[Tensor, int]:
    """The fixed logits' log-sum-exp, which is all that the other rows' gradient sees of them, and their number."""
    logits = rows.aligned("fixed_logits", logits)
    rows.require(logits.ndim == 2, "fixed_logits must be (examples, fixed classes).")
    pooled = torch.cat([part.to(rows.dtype).logsumexp(1) for part in logits.split(4096)])
    rows.require(pooled.isfinite().all(), "fixed_logits holds NaN or infinite values. Check the model's inputs.")
    return pooled, logits.shape[1]


def _parameters(rows: Rows, anchor: Tensor | nn.Linear) -> Tensor:
    """The anchor's weights, with its bias as a last column."""
    weights, bias = (anchor, None) if isinstance(anchor, Tensor) else (anchor.weight, anchor.bias)
    if weights.ndim != 2 or weights.shape[1] != rows.width or not weights.isfinite().all():
        raise ExtendError(f"The anchor must be finite and (classes, {rows.width}); it is {tuple(weights.shape)}.")
    last = weights.new_zeros(len(weights)) if bias is None else bias
    return torch.cat([weights, last[:, None]], 1).to(rows.device, rows.dtype)
