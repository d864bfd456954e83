"""A layer that starts as the identity.

It adds a branch that gives exactly zero. An identity matrix in place of that would keep the function only under an
activation that can be applied twice, such as ReLU.
"""

from typing import TypedDict

import torch
from torch import Tensor, nn

from ..errors import ExtendError
from .modes import evaluating, private_copy
from .survey import Survey
from .taps import INPUT, layer_of

NARROWEST = 16  # hidden units, so that a layer on a grey image or a single score can still bend it


class Shape(TypedDict):
    width: int
    axis: int | None  # of the channels; None for one number per example
    spatial: bool  # a map of a convolutional network, whose neighbouring pixels are mixed
    dtype: str
    block: str | None  # the class of the user's own block, as a hint for loading
    gate: float  # the first value of that block's gate


class Residual(nn.Module):
    """``x + gate * branch(x)``. The built-in branch ends in zero weights; a user's block gets a gate of zero."""

    scale: Tensor

    def __init__(self, shape: Shape, block: nn.Module | None = None) -> None:
        super().__init__()
        self.own = block is not None
        self.axis = None if shape["spatial"] else shape["axis"]
        self.scalar = shape["axis"] is None
        if block is not None:
            self.branch = private_copy(block)
            self.gate = nn.Parameter(torch.tensor(shape["gate"]))
        else:
            self.branch = _zero_branch(shape["width"], shape["spatial"])
            self.register_buffer("scale", torch.ones(()))
        self.to(getattr(torch, shape["dtype"]))

    def adapt(self, value: Tensor) -> None:
        """Makes the built-in branch work in units of ``value``'s size, so that one learning rate suits every place."""
        if not self.own:
            size = float(value.cpu().double().square().mean().sqrt())
            self.scale.fill_(size or 1.0)

    def forward(self, x: Tensor) -> Tensor:
        if self.own:
            return x + self.gate * self.branch(x.clone()).to(x.dtype)  # the block may work in place
        y = x / self.scale
        if self.scalar:
            y = self.branch(y[:, None])[:, 0]
        elif self.axis == 1:
            y = self.branch(y.movedim(1, -1)).movedim(-1, 1)
        else:
            y = self.branch(y)
        return x + self.scale * y.to(x.dtype)


def _zero_branch(width: int, spatial: bool) -> nn.Module:
    hidden = max(width, NARROWEST)
    first = nn.Conv2d(width, hidden, 3, padding=1) if spatial else nn.Linear(width, hidden)
    last = nn.Conv2d(hidden, width, 1) if spatial else nn.Linear(hidden, width)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(first, nn.GELU(), last)


def plan_residual(survey: Survey, place: str, value: Tensor, block: nn.Module | None) -> Shape:
    axis = _channel_axis(survey, place, value)
    spatial = value.ndim == 4 and axis == 1 and any(isinstance(m, nn.Conv2d) for m in survey.model.modules())
    return Shape(
        width=1 if axis is None else value.shape[axis],
        axis=axis,
        spatial=spatial,
        dtype=str(value.dtype).removeprefix("torch."),
        block=None if block is None else type(block).__name__,
        gate=0.0 if block is None else _first_gate(block, place, value),
    )


def _channel_axis(survey: Survey, place: str, value: Tensor) -> int | None:
    if value.ndim <= 2:
        return -1 if value.ndim == 2 else None
    flipped = survey.points[place].flipped
    if value.ndim > 3:
        return -1 if flipped else 1
    # A signal that no convolution has seen yet shows its layout by the one that reads it.
    taps = list(survey.points)
    later_inputs = [tap for tap in taps[taps.index(place) :] if tap.endswith(INPUT)]
    later_layers = (survey.model.get_submodule(layer_of(tap)) for tap in later_inputs)
    reader = next((layer for layer in later_layers if isinstance(layer, nn.Linear | nn.Conv1d)), None)
    _, first, second = value.shape
    is_read_by_channel = isinstance(reader, nn.Conv1d) and reader.in_channels == first and first != second
    return 1 if flipped or is_read_by_channel else -1


def _first_gate(block: nn.Module, place: str, value: Tensor) -> float:
    """Zero, unless the block itself starts at zero: the two would then block each other's gradient for ever."""
    trial = private_copy(block).to(value.device, value.dtype)
    wanted = f"The block must take the tensor at {place!r}, of the shape {tuple(value.shape)}, and return that shape"
    try:
        with evaluating(trial):
            output = trial(value.clone())
    except (RuntimeError, TypeError, ValueError) as error:
        raise ExtendError(f"{wanted}, but it raised: {error}") from error
    if not isinstance(output, Tensor) or output.shape != value.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ExtendError(f"{wanted}, but it returned {found}.")
    starts_at_zero = not output.any() and bool(value.any())
    return 1.0 if starts_at_zero else 0.0
