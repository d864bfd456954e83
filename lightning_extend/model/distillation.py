"""Distillation, which holds movable outputs near their old values. It never waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..graph.classifier import class_rows
from ..graph.pooling import token_mask

TEMPERATURE = 2.0  # As in Learning without Forgetting.


def distillation(scores: Tensor, teacher: Tensor, softmax: bool, mask: Tensor | None) -> Tensor:
    """Learning without Forgetting: the divergence of softened class probabilities, or else the squared change."""
    scores, teacher = scores.float(), teacher.float()
    real = token_mask(scores, mask)
    if real is not None:  # Padding agrees with the teacher, and so costs nothing.
        scores = torch.where(real[..., None], scores, teacher)
    if not softmax:
        return F.mse_loss(scores, teacher)
    student, wanted = (F.log_softmax(class_rows(x) / TEMPERATURE, -1) for x in (scores, teacher))
    return F.kl_div(student, wanted, reduction="batchmean", log_target=True) * TEMPERATURE**2
