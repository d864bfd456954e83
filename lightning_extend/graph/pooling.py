"""Vectors from maps and token sequences, without their padding."""

import math

from torch import Tensor

from ..batches import Inputs
from .classifier import class_rows


def token_mask(tokens: Tensor, mask: Tensor | None) -> Tensor | None:
    """The attention mask, as booleans (N, L), if ``tokens`` is the sequence that it masks."""
    if mask is None or tokens.ndim != 3 or mask.ndim != 2 or mask.shape[1] != tokens.shape[1]:
        return None
    return mask != 0


def real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """One row for each example, pixel or token that is no padding."""
    real = token_mask(x, mask)
    return class_rows(x) if real is None else x[real]


def pool(features: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over positions of maps (N, C, H, W) or tokens (N, L, D). Vectors pass through."""
    if features.ndim == 2:
        return features
    if features.ndim == 4:
        return features.mean((2, 3))
    real = token_mask(features, mask)
    if real is None:
        return features.mean(1)
    return features.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True).clamp(min=1)


def patch_grid(inputs: Inputs) -> bool:
    """Whether a model's tokens are the patches of one square image."""
    shape = inputs.tensors[0].shape
    return inputs.mask is None and len(shape) == 4 and shape[2] == shape[3]


def as_grid(features: Tensor) -> Tensor:
    """A square image's tokens as a map, without the class and register tokens before them. The rest pass through."""
    if features.ndim != 3:
        return features
    side = int(math.sqrt(features.shape[1]))  # On Python 3.15, torch cannot compile ``math.isqrt``.
    return features[:, -side * side :].unflatten(1, (side, side)).movedim(-1, 1)
