"""A small network on one depth, or on several at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.modes import full_precision
from ..graph.survey import Survey
from ..graph.taps import INPUT
from .extension import Extension, Site
from .spatial import Block, Inlet, Readout, check_layout, fitted, plan_sheets, real_cells


def finest(survey: Survey) -> str:
    """The tap with the most detail: the input if it is a channels-first image, else the first map or sequence."""
    shapes = {tap: survey.points[tap].shape or () for tap in (INPUT, *survey.layers()) if not survey.problem(tap)}
    image = shapes.pop(INPUT, ())
    if len(image) == 4 and image[1] <= image[3]:
        return INPUT
    return next((tap for tap, shape in shapes.items() if len(shape) > 2), INPUT)


class Branch(Extension):
    """Two convolutions on feature maps, tokens or vectors, with a readout that keeps position as well as content.

    Several taps are projected and summed at the finest of their resolutions, so deep context can steer fine detail.

    Args:
        tap: The layer or layers to read. By default the depth that a probe picks and the last features; with no
            data to probe, the first, middle and last depths.
        width: The channels of the branch. By default 16 on large maps, and up to 64 on small ones.
    """

    masks_padding = True
    inlets: Any  # a ModuleList of Inlet
    decays = True

    def __init__(self, tap: str | Sequence[str] | None = None, width: int | None = None) -> None:
        super().__init__()
        check_layout("tap", tap, width)
        self.tap, self.width = tap if tap is None or isinstance(tap, str) else list(tap), width

    @property
    def wants_probe(self) -> bool:
        return self.tap is None

    def choose_taps(self, site: Site) -> list[str]:
        self.plan |= plan_sheets(site, "Branch")
        if self.tap is not None:
            taps = [self.tap] if isinstance(self.tap, str) else self.tap
        elif site.best is not None:
            taps = [site.best, site.features]
        else:
            layers = site.survey.layers()
            taps = [layers[0], layers[len(layers) // 2], site.features]
        return list(dict.fromkeys(taps))

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        cells = [Inlet.layout(shape, self.plan["patches"])[1] for shape in shapes]
        self.canvas = cells.index(max(cells))
        width = self.width or (16 if max(cells) > 512 else 32 if max(cells) > 128 else 64)
        inlets = [Inlet(shape, width, self.plan["patches"]) for shape in shapes]
        self.inlets = nn.ModuleList(inlets)
        for inlet in inlets:
            if inlet.cells < max(cells):  # or a heat map may lock on to the coarse grid, a pixel off in every other row
                nn.init.zeros_(inlet.project.weight)
        kind = inlets[self.canvas].kind
        self.blocks = nn.ModuleList([Block(kind, width), Block(kind, width, dilation=2)])
        self.readout = Readout(width, sum(inlet.channels for inlet in inlets), outputs, max(cells))
        self.out = nn.Linear(self.readout.width, outputs)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def adapt(self, features: list[Tensor], mask: Tensor | None) -> None:
        for inlet, x in zip(self.inlets, features, strict=True):
            inlet.adapt(x, mask)

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        canvas, real = self.inlets[self.canvas], real_cells(features[self.canvas], mask)
        sheet = canvas(features[self.canvas], mask)
        for index, (inlet, x) in enumerate(zip(self.inlets, features, strict=True)):
            if index != self.canvas:
                sheet = sheet + fitted(inlet(x, mask), real_cells(x, mask), sheet, inlet.kind == canvas.kind)
        for block in self.blocks:
            sheet = block(sheet, real)
        means = torch.cat([inlet.pooled(x, mask) for inlet, x in zip(self.inlets, features, strict=True)], 1)
        with full_precision(sheet):
            return self.out(self.readout(sheet, real, means))
