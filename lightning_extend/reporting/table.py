"""A table of a finding, and what the terminal and the pages need of whatever they show."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from .text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["info", "ok", "warn", "fail"]


@dataclass(frozen=True)
class Table:
    """Rows of text, numbers and None. A column holds text or numbers, never both; None and NaN mean "not measured".

    Args:
        percent: The columns whose fractions are shown as percentages.
        brief: How many rows the terminal shows. Put the rows that matter most first.
        detail: The columns that the terminal leaves out.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    percent: Collection[str] = ()
    brief: int = 24
    detail: Collection[str] = ()

    def first(self, rows: int | None) -> "Table":
        return replace(self, rows=self.rows[:rows])

    def values(self) -> list[list[Any]]:
        return plain(self.rows)

    def texts(self) -> list[list[str]]:
        percent = [column in self.percent for column in self.columns]
        return [[_text(*cell) for cell in zip(row, percent, strict=True)] for row in self.values()]

    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        rows = self.values()
        return [not any(isinstance(row[i], str | bool) for row in rows) for i in range(len(self.columns))]


class Showable(Protocol):
    """Every ``Result`` is one."""

    title: str

    def status(self) -> Status: ...

    def verdict(self) -> str: ...

    def table(self) -> Table: ...

    def plot(self) -> "Figure": ...


def plain(value: Any) -> Any:
    """Tensors, arrays and containers as JSON's types. NaN and infinities become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any, percent: bool) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and percent:
        return "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.3g}"
    return printable(str(value))  # an integer may be an id, so it gets no separators
