"""Figures that need no pyplot, and in which a name is never read as a formula."""

import io
import warnings
from collections.abc import Callable

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from .text import printable


class Chart(Figure):
    """A figure that a notebook shows even when pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def drawn(draw: Callable[[Figure], None]) -> Figure:
    figure = Chart(figsize=(7, 4), layout="constrained")
    draw(figure)
    # The ticks of a logarithmic axis are formulas.
    scaled = [axis for axis in figure.findobj(Axis) if axis.get_scale() != "linear"]
    formulas = {text for axis in scaled for text in axis.get_ticklabels(which="both")}
    for text in set(figure.findobj(Text)) - formulas:
        text.set_parse_math(False)
    for axes in figure.axes:
        if axes.get_label() != "<colorbar>":
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def render(figure: Figure, kind: str) -> bytes:
    """The figure as "png" or "svg". An SVG keeps its text, so a browser shows scripts that matplotlib's font lacks."""
    file = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi=120)
    if kind == "svg":  # XML forbids control characters
        return "\n".join(map(printable, file.getvalue().decode().split("\n"))).encode()
    return file.getvalue()
