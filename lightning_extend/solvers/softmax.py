"""Linear classifiers on fixed features, solved to their optimum."""

import torch
from torch import Tensor, nn

from ..errors import ExtendError
from .lbfgs import minimise
from .objective import Objective
from .offsets import with_offsets, without_offsets
from .penalty import cross_validate
from .rows import Columns, Rows, as_linear, shares, solving

NEVER = 1e-13  # the prior of a class with no examples, whose best bias is minus infinity
SAME_ROW = 1e-4  # Rows of an anchor that differ by less than this share of the longest are equal but for rounding.
POOLED_ROWS = 4096  # Fixed logits are read so many rows at a time.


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
        labels = _class_ids(rows, labels)
        fixed, fixed_classes = None, 0
        if fixed_logits is not None:
            fixed, fixed_classes = _pooled(rows, fixed_logits)
        start = None if anchor is None else _parameters(rows, anchor)
        classes = _count_classes(rows, labels, classes, fixed_classes, start)
        if start is None:
            start = torch.zeros(classes - fixed_classes, rows.width + 1, dtype=rows.dtype, device=rows.device)
        if weight is not None:
            weight = _weight_by_example(rows, weight, labels, classes)
        share = shares(rows, weight, torch.ones_like(labels, dtype=torch.bool)[:, None])

        # From here on the fixed classes are one, with the label -1.
        labels = (labels - fixed_classes).clamp(min=-1)
        priors = _priors(rows, labels + 1, share[0], len(start) + 1)
        fixed_prior, prior = priors[0], priors[1:]
        free = prior > 0
        tied = _tied_rows(start, free, has_fixed=fixed is not None)

        # A row that the anchor does not give starts with the bias that makes its class as likely as its prior.
        first_bias = prior.clamp(min=NEVER).log()
        if fixed is not None:
            mean_fixed = rows.sum(share[0] @ fixed)
            first_bias += mean_fixed - fixed_prior.log() if fixed_prior > 0 else mean_fixed
        start[:, -1] = torch.where(start.any(1), start[:, -1], first_bias) if bias else 0
        objective = Objective(rows, labels[None], share, fixed, start[None], free, tied, bias=bias)
        return _solve(objective, l2, folds, labels + 1, tol).to(features.device)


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
        positive = rows.sum((share * y).sum(1)).clamp(min=NEVER)
        negative = rows.sum((share * (1 - y)).sum(1)).clamp(min=NEVER)
        start = y.new_zeros(len(y), 1, rows.width + 1)
        if bias:
            start[:, 0, -1] = (positive / negative).log()

        # A sigmoid is a softmax of one free class against a fixed logit of zero, which has the label -1.
        labels = y.long().contiguous() - 1
        free = torch.ones(1, dtype=torch.bool, device=rows.device)
        objective = Objective(rows, labels, share, y.new_zeros(len(rows)), start, free, tied=~free, bias=bias)
        # An example's stratum is its rarest positive target, counted from one, or zero if it has none.
        rarity, rarest = (y / positive[:, None]).max(0)
        return _solve(objective, l2, folds, torch.where(rarity > 0, rarest + 1, 0), tol).to(features.device)


def _solve(objective: Objective, l2: float | None, folds: Tensor | None, strata: Tensor, tol: float) -> nn.Linear:
    centred = without_offsets(objective)
    start = centred.anchor[None]
    if l2 is None:
        l2, start = cross_validate(centred, folds, strata)
    found = minimise(centred, start, l2, tol).parameters[0]
    if centred is not objective:
        found = with_offsets(found, centred, objective)
    found = found.flatten(0, 1)
    return as_linear(found[:, :-1], found[:, -1], float(l2))


def _class_ids(rows: Rows, labels: Tensor) -> Tensor:
    labels = rows.aligned("labels", labels)
    are_whole = not labels.is_floating_point() or bool((labels == labels.round()).all())
    rows.require(
        labels.ndim == 1 and are_whole,
        "The labels must be class ids, one for each example. For several targets use fit_logistic.",
    )
    return labels.long()


def _count_classes(rows: Rows, labels: Tensor, classes: int | None, fixed: int, anchor: Tensor | None) -> int:
    """The number of classes, the ``fixed`` ones included, once the labels and the anchor are known to agree with it."""
    if classes is None and anchor is not None:
        classes = fixed + len(anchor)
    if classes is None:
        largest_by_rank, _ = rows.gather(labels.topk(min(1, len(labels))).values)
        classes = max(int(largest_by_rank.max()), fixed) + 1
    rows.require(
        ((labels >= 0) & (labels < classes)).all(),
        f"A label is outside 0 to {classes - 1}. Correct it, or set classes= to the number of classes.",
    )
    if classes <= fixed or (anchor is not None and len(anchor) != classes - fixed):
        raise ExtendError(
            f"{classes} classes, {fixed} of them fixed, leave {classes - fixed} rows to fit. "
            "There must be at least one, and an anchor must have that many."
        )
    return classes


def _priors(rows: Rows, labels: Tensor, share: Tensor, classes: int) -> Tensor:
    # The host counts, as CUDA refuses a weighted count under deterministic=True.
    own = labels.cpu().bincount(share.cpu().double(), classes).double()
    return rows.sum(own).to(rows.device, rows.dtype)


def _weight_by_example(rows: Rows, weight: Tensor, labels: Tensor, classes: int) -> Tensor:
    weight = torch.as_tensor(weight, device=rows.device)
    # The ranks decide together: one of them may hold as many examples as there are classes.
    ranks_that_differ = rows.sum(torch.tensor(int(weight.shape != labels.shape)))
    is_by_class = ranks_that_differ > 0 and weight.shape == (classes,)
    return weight[labels] if is_by_class else weight


def _tied_rows(anchor: Tensor, free: Tensor, has_fixed: bool) -> Tensor:
    """The rows whose changes must sum to zero, because a softmax ignores what all its rows share."""
    is_mean_row = (anchor - anchor.mean(0)).norm(dim=1) <= SAME_ROW * anchor.norm(dim=1).max()
    old = anchor.any(1) & ~is_mean_row
    if (old & ~free).any():  # Some old rows stay put, and the others must not leave them behind.
        return old & free
    return torch.zeros_like(free) if has_fixed else free


def _pooled(rows: Rows, logits: Tensor) -> tuple[Tensor, int]:
    """The fixed logits' log-sum-exp, which is all that the other rows' gradient sees of them, and their number."""
    logits = rows.aligned("fixed_logits", logits)
    rows.require(logits.ndim == 2, "fixed_logits must be (examples, fixed classes).")
    pooled = torch.cat([part.to(rows.dtype).logsumexp(1) for part in logits.split(POOLED_ROWS)])
    rows.require(pooled.isfinite().all(), "fixed_logits holds NaN or infinite values. Check the model's inputs.")
    return pooled, logits.shape[1]


def _parameters(rows: Rows, anchor: Tensor | nn.Linear) -> Tensor:
    """The anchor's weights, with its bias as a last column."""
    weights, bias = (anchor, None) if isinstance(anchor, Tensor) else (anchor.weight, anchor.bias)
    if weights.ndim != 2 or weights.shape[1] != rows.width or not weights.isfinite().all():
        raise ExtendError(f"The anchor must be finite and (classes, {rows.width}); it is {tuple(weights.shape)}.")
    last_column = weights.new_zeros(len(weights)) if bias is None else bias
    return torch.cat([weights, last_column[:, None]], 1).to(rows.device, rows.dtype)
