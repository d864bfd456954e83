"""Side-tuning with ladder connections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..graph.modes import full_precision
from .extension import Extension, Site
from .spatial import Block, Inlet, Readout, check_layout, fitted, plan_sheets, real_cells

RUNGS = 6
MAX_SIDE = 16


class SideNetwork(Extension):
    """A narrow network that runs beside the base and takes in its features at each of several depths.

    No gradient passes through the base, and large maps are averaged down before they are stored.

    Args:
        taps: The layers to read, shallowest first. By default up to six, evenly spaced, the last features included.
        width: The channels of the side network.
    """

    lr = 5e-3

    masks_padding = True
    inlets: Any  # a ModuleList of Inlet
    decays = True

    def __init__(self, taps: Sequence[str] | None = None, width: int = 48) -> None:
        super().__init__()
        check_layout("taps", taps, width)
        self.taps, self.width = [taps] if isinstance(taps, str) else taps and list(taps), width

    def choose_taps(self, site: Site) -> list[str]:
        self.plan |= plan_sheets(site, "SideNetwork")
        if self.taps is not None:
            return list(self.taps)
        order = list(site.survey.points)
        layers = [tap for tap in site.survey.layers() if order.index(tap) < order.index(site.features)]
        # Vectors after the pooling repeat the last features.
        layers = [tap for tap in layers if math.prod((site.survey.points[tap].shape or ())[2:]) > 1] or layers
        # The end of each stretch, which leaves out the stem's maps: they are the largest by far.
        ends = [layers[math.ceil(part * len(layers) / (RUNGS - 1)) - 1] for part in range(1, RUNGS) if layers]
        return list(dict.fromkeys([*ends, site.features]))

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        shapes = [_reduced(torch.empty(1, *shape, device="meta")).shape[1:] for shape in shapes]
        inlets = [Inlet(shape, self.width, self.plan["patches"]) for shape in shapes]
        self.inlets = nn.ModuleList(inlets)
        # The side network takes the size of each rung that has positions; a vector is added to every cell.
        self.leaders = [0]
        for index, inlet in enumerate(inlets[1:], 1):
            self.leaders.append(index if inlet.cells > 1 or inlet.kind == "tokens" else self.leaders[-1])
        self.blocks = nn.ModuleList(Block(inlets[leader].kind, self.width) for leader in self.leaders)
        self.gates = nn.Parameter(torch.zeros(len(shapes) - 1))
        self.readout = Readout(self.width, inlets[-1].channels, outputs, inlets[self.leaders[-1]].cells)
        self.out = nn.Linear(self.readout.width, outputs)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def prepare(self, features: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        return [_reduced(x) for x in features]

    def adapt(self, features: list[Tensor], mask: Tensor | None) -> None:
        for inlet, x in zip(self.inlets, features, strict=True):
            inlet.adapt(x, mask)

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        real = real_cells(features[0], mask)
        sheet = self.blocks[0](self.inlets[0](features[0], mask), real)
        for index in range(1, len(features)):
            rung = self.inlets[index](features[index], mask)
            if self.leaders[index] == index:
                sheet = fitted(sheet, real, rung, self.inlets[index].kind == self.inlets[self.leaders[index - 1]].kind)
                real = real_cells(features[index], mask)
            gate = self.gates[index - 1].sigmoid()
            sheet = self.blocks[index](gate * sheet + (1 - gate) * rung, real)
        with full_precision(sheet):
            return self.out(self.readout(sheet, real, self.inlets[-1].pooled(features[-1], mask)))


def _reduced(x: Tensor) -> Tensor:
    if x.ndim != 4 or max(x.shape[2:]) <= MAX_SIDE:
        return x
    return F.avg_pool2d(x, [-(-side // MAX_SIDE) for side in x.shape[2:]], ceil_mode=True)
