"""The parts that Branch and SideNetwork share.

Inside them everything is a sheet (N, width, H, W): a map as it is, tokens as one row, a vector as one cell.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ExtendError
from ..graph.pooling import as_grid, patch_grid, pool, real_rows, token_mask
from .extension import Site
from .head import channels

Kind = Literal["map", "tokens", "vector"]
KINDS: tuple[Kind, ...] = ("vector", "tokens", "map")


def check_layout(name: str, taps: object, width: object) -> None:
    if not (taps is None or (isinstance(taps, Sequence) and taps and all(isinstance(tap, str) for tap in taps))):
        raise ExtendError(f"{name}={taps!r} must be a layer's name or a list of names, such as {name}=['layer2'].")
    if not (width is None or (isinstance(width, int) and width > 0)):
        raise ExtendError(f"width={width!r} must be a positive number of channels.")


def plan_sheets(site: Site, name: str) -> dict[str, bool]:
    if site.dense:
        raise ExtendError(
            f"{name} gives one score per example, and this model gives one per token or pixel. "
            "Use Head(hidden=[...]), Adapter or LoRA."
        )
    return {"patches": patch_grid(site.survey.inputs)}


class Inlet(nn.Module):
    """One tap, standardised and projected to a sheet."""

    centre: Tensor
    scale: Tensor
    pooled_scale: Tensor

    def __init__(self, shape: tuple[int, ...], width: int, patches: bool) -> None:
        super().__init__()
        self.patches, self.channels = patches, channels(shape)
        self.kind, self.cells = self.layout(shape, patches)
        # Adam moves every weight equally fast, so a wide input is turned down to keep one rate right for all.
        self.gain = min(1.0, 4 / math.sqrt(self.channels))
        self.project = nn.Linear(self.channels, width)
        nn.init.normal_(self.project.weight, std=1 / (self.gain * math.sqrt(self.channels)))
        self.register_buffer("centre", torch.zeros(self.channels))
        self.register_buffer("scale", torch.ones(self.channels))
        self.register_buffer("pooled_scale", torch.ones(self.channels))

    @staticmethod
    def layout(shape: tuple[int, ...], patches: bool) -> tuple[Kind, int]:
        """The kind of a tap's sheet, and its number of cells."""
        x = torch.empty(1, *shape, device="meta")
        x = as_grid(x) if patches else x
        return KINDS[x.ndim - 2], x.numel() // channels(shape)

    def adapt(self, x: Tensor, mask: Tensor | None) -> None:
        rows, means = real_rows(x.float(), mask), pool(x.float(), mask)
        self.centre.copy_(means.mean(0))
        self.scale.copy_(spread(rows - self.centre))
        self.pooled_scale.copy_(spread(means - self.centre).maximum(self.scale / 100))

    def pooled(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return (pool(x, mask) - self.centre) * (self.gain / self.pooled_scale)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        real = token_mask(x, mask)
        x = as_grid(x) if self.patches else x
        cells = x.movedim(1, -1) if x.ndim == 4 else x[:, None] if x.ndim == 3 else x[:, None, None]
        if real is not None:
            cells = cells.masked_fill(~real[:, None, :, None], 0)
        # The scales go into the weights, so that the backward pass keeps no second copy of the tap.
        weight = self.project.weight * (self.gain / self.scale)
        return F.linear(cells.to(weight.dtype), weight, self.project.bias - weight @ self.centre).movedim(-1, 1)


def spread(deviations: Tensor) -> Tensor:
    """Each column's scale, with a floor: a unit that is quiet in the sample must not explode later."""
    scale = deviations.square().mean(0).sqrt()
    return scale.clamp(min=float(scale.mean()) / 2 or 1.0)


def real_cells(x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The cells of the tap's sheet that are no padding, (N, 1, 1, L)."""
    real = token_mask(x, mask)
    return None if real is None else real[:, None, None]


def fitted(sheet: Tensor, real: Tensor | None, onto: Tensor, alike: bool) -> Tensor:
    """A sheet that can be added to ``onto``: resized if the two are of one kind, else its mean."""
    if not alike:
        return (sheet * evenly(sheet, real)).sum((2, 3), keepdim=True)
    return sheet if sheet.shape[2:] == onto.shape[2:] else F.interpolate(sheet, onto.shape[2:], mode="bilinear")


def evenly(sheet: Tensor, real: Tensor | None) -> Tensor:
    """Equal weights on the real cells, summing to one."""
    weights = torch.ones_like(sheet[:, :1]) if real is None else real.to(sheet.dtype)
    return weights / weights.sum((2, 3), keepdim=True).clamp(min=1)


class Block(nn.Module):
    """A residual convolution that treats padding as the edge of the sheet."""

    def __init__(self, kind: Kind, width: int, dilation: int = 1) -> None:
        super().__init__()
        reach = (int(kind == "map"), int(kind != "vector"))
        kernel, padding = (2 * reach[0] + 1, 2 * reach[1] + 1), (dilation * reach[0], dilation * reach[1])
        self.conv = nn.Conv2d(width, width, kernel, padding=padding, dilation=dilation)
        self.gain = min(1.0, 16 / width)

    def forward(self, sheet: Tensor, real: Tensor | None) -> Tensor:
        active = F.gelu(sheet)
        return sheet.add(self.conv(active if real is None else active * real), alpha=self.gain)


class Readout(nn.Module):
    """A sheet as one vector: where things are, and what is there.

    Places are the expected coordinates of learned heat maps. They become exact as the maps sharpen, and one gate can
    shut all the content, so a target that is only a place is left with no noise from the other features.
    Call it outside autocast: half precision cannot hold a coordinate to a hundredth of a pixel.
    """

    def __init__(self, width: int, extra: int, outputs: int, length: int, hidden: int = 64) -> None:
        super().__init__()
        self.heads, self.length = min(max(outputs, 2), 8), length
        self.heat = nn.Linear(width, 3 * self.heads + 1, bias=False)
        self.sharpness = nn.Parameter(torch.zeros(self.heads, 1, 1))
        # For places that keep to a small part of the sheet, whose weights and bias would otherwise have to be large.
        self.centre, self.zoom = nn.Parameter(torch.zeros(2, 1)), nn.Parameter(torch.zeros(2, 1))
        self.gate = nn.Parameter(torch.ones(()))
        places, content = 4 * self.heads, 4 * width + extra
        self.mix = nn.Linear(places + content, hidden)
        self.width = places + content + hidden
        self.gain = min(1.0, 2 / math.sqrt(width))

    def forward(self, sheet: Tensor, real: Tensor | None, extra: Tensor) -> Tensor:
        cells = F.gelu(sheet.to(self.gate.dtype)).movedim(1, -1)
        heat = self.heat(cells).movedim(-1, 1).contiguous() * self.gain
        even = evenly(heat, real)
        across, down = self._coordinates(heat, real)
        spots, columns, rows, attention = heat.split([self.heads] * 3 + [1], 1)
        # Evidence that runs along a whole column or row is summed before it competes.
        spots = spots + 4 * (columns.mean(2, keepdim=True) + (rows * even).sum(3, keepdim=True) * heat.shape[2])
        spots = spots * (6.0 * self.sharpness).exp()  # torch 2.6 cannot write an integer factor to ONNX.
        # With both signs, no target has to be learnt as the place where something is absent.
        where = _softmax(torch.cat([spots, -spots], 1), real)
        places = torch.stack([(where * across).sum((2, 3)), (where * down).sum((2, 3))], 1)
        places = ((places - 4.0 * self.centre) * (4.0 * self.zoom).exp()).flatten(1)
        weights = torch.cat([even, even * across, even * down, _softmax(attention, real)], 1)
        content = (weights.flatten(2) @ cells.flatten(1, 2)).flatten(1) * self.gain
        content = torch.cat([content, extra.to(content.dtype)], 1)
        mixed = F.gelu(self.mix(torch.cat([places, content], 1))) / 2
        return torch.cat([4 * places, self.gate * torch.cat([content, mixed], 1)], 1)

    def _coordinates(self, sheet: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each cell's place, with about unit variance. Tokens count from the first real one."""
        down, across = ((torch.arange(n, device=sheet.device, dtype=sheet.dtype) + 0.5) / n for n in sheet.shape[2:])
        if real is not None:
            across = (real.long().cumsum(3).to(sheet.dtype) - 0.5) / self.length
        return 4 * across - 2, 4 * down[:, None] - 2


def _softmax(heat: Tensor, real: Tensor | None) -> Tensor:
    if real is not None:
        heat = heat.masked_fill(~real, torch.finfo(heat.dtype).min)
    where = heat.flatten(2).softmax(2).reshape(heat.shape)
    return where if real is None else where * real
