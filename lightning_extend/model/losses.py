"""Targets and losses of the four tasks, and distillation. No loss here waits for the device."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import ExtendError, listing
from ..graph.classifier import class_rows
from ..graph.pooling import token_mask
from ..tasks import MISSING

Task = Literal["regression", "binary", "multiclass", "multilabel"]
TEMPERATURE = 2.0


def as_target(target: Tensor, task: Task, shape: tuple[int, ...]) -> Tensor:
    """A batch's target for scores of this shape: class ids with -100 for missing, or floats with NaN."""
    wanted = shape
    if task == "multiclass":
        wanted = (shape[0], *shape[2:]) if len(shape) == 4 else shape[:-1]
    if [size for size in target.shape if size != 1] != [size for size in wanted if size != 1]:
        kind = "class id" if task == "multiclass" else "value per output"
        raise ExtendError(
            f"The target has the shape {tuple(target.shape)}, but task={task!r} with scores of the shape {shape} needs "
            f"{wanted}: one {kind}. Correct the target, the task or the number of outputs."
        )
    target = target.reshape(wanted)
    if task == "multiclass":
        if target.is_floating_point() and (target := target.nan_to_num(MISSING)).frac().any():
            raise ExtendError("A label is out of range: task='multiclass' takes whole class ids. Try 'regression'.")
        return target.long()
    target = target if target.dtype == torch.float64 else target.float()
    return target if task == "regression" else target.masked_fill(target == MISSING, torch.nan)


def check_labels(target: Tensor, task: Task, classes: int) -> None:
    """Refuses a target from ``as_target`` with a value that the task cannot have."""
    if task == "multiclass":
        wrong = (target != MISSING) & ((target < 0) | (target >= classes))
        allowed = f"there are {classes} classes, with the ids 0 to {classes - 1}, and {MISSING} marks a missing label"
    elif task == "regression":
        wrong, allowed = target.isinf(), "a number must be finite, and NaN marks a missing one"
    else:
        wrong, allowed = (target < 0) | (target > 1), f"task={task!r} takes 0 to 1, and NaN marks a missing label"
    if wrong.any():
        raise ExtendError(f"The label {listing(target[wrong].unique().tolist(), 5)} is out of range: {allowed}.")


def task_loss(scores: Tensor, target: Tensor, task: Task, weight: Tensor | None = None) -> Tensor:
    """The mean loss over the labels that are present. ``weight`` is per class, and should average 1 on the data."""
    scores = scores.float()
    if task == "multiclass":
        total = F.cross_entropy(class_rows(scores), target.flatten(), weight, ignore_index=MISSING, reduction="sum")
        return total / (target != MISSING).sum().clamp(min=1)
    present, filled = ~target.isnan(), target.nan_to_num().float()
    if task == "regression":
        # Unlike a square, this keeps its pull as the error nears zero, and an outlier cannot dominate it.
        losses = F.l1_loss(scores, filled, reduction="none")
    else:
        losses = F.binary_cross_entropy_with_logits(scores, filled, reduction="none")
    return (losses * present).sum() / present.sum().clamp(min=1)


def distillation(scores: Tensor, teacher: Tensor, softmax: bool, mask: Tensor | None) -> Tensor:
    """Learning without Forgetting: the divergence of softened class probabilities, or else the squared change."""
    scores, teacher = scores.float(), teacher.float()
    if (real := token_mask(scores, mask)) is not None:  # padding agrees with the teacher, and so costs nothing
        scores = torch.where(real[..., None], scores, teacher)
    if not softmax:
        return F.mse_loss(scores, teacher)
    student, wanted = (F.log_softmax(class_rows(x) / TEMPERATURE, -1) for x in (scores, teacher))
    return F.kl_div(student, wanted, reduction="batchmean", log_target=True) * TEMPERATURE**2
