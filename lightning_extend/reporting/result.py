"""What every finding has in common: a verdict, some scalars, a table and a figure."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["info", "ok", "warn", "fail"]

# Per-class scalars stop at this many classes. Tables hold them all.
MAX_CLASS_SCALARS = 100

# Control characters, lone surrogates and the marks that reverse the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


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


class Result(ABC):
    """A finding. It prints as a table, shows in a notebook, and has ``plot()`` and ``to_dict()``.

    A subclass sets ``title`` and ``key``, and writes ``verdict``, ``table`` and, if it has them, ``scalars``, ``draw``
    and ``status``. It need not escape any text. Make it a ``@dataclass(repr=False)``, so that it keeps this ``repr``.
    """

    title: str
    key: str  # W&B gets the table as tables/<key> and the figure as charts/<key>

    @abstractmethod
    def verdict(self) -> str:
        """The finding in a sentence or two."""

    @abstractmethod
    def table(self) -> Table: ...

    def status(self) -> Status:
        """How a report flags the verdict."""
        return "info"

    def scalars(self) -> dict[str, float]:
        """What to log, by full key. NaN is left out."""
        return {}

    def draw(self, figure: "Figure") -> None:  # noqa: B027
        """Adds axes to an empty figure, 7 by 4 inches with a constrained layout."""

    def plot(self) -> "Figure":
        """A new matplotlib figure, unknown to pyplot. It has no axes if there is nothing to draw."""
        from .figures import drawn

        return drawn(self.draw)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that ``json.dumps`` takes, with None for what was not measured."""
        table = self.table()
        rows = [dict(zip(table.columns, row, strict=True)) for row in table.values()]
        found = {"title": self.title, "status": self.status(), "verdict": self.verdict()}
        return found | {"scalars": plain(self.scalars()), "table": rows}

    def __repr__(self) -> str:
        from .terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from .page import fragment

        return fragment(self)


def plain(value: Any) -> Any:
    """Tensors, arrays and containers as JSON's types. NaN and infinities become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot steer a terminal or break a line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, width: int = 28) -> str:
    """A name that fits beside an axis or in a sentence."""
    text = printable(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def class_labels(names: Sequence[str] | None, count: int) -> list[str]:
    """``count`` distinct names. A class without one goes by its id; a name that repeats gets the id appended."""
    labels = [str(name) for name in (names or ())][:count]
    labels += [str(index) for index in range(len(labels), count)]
    seen = Counter(labels)
    return [f"{label} ({index})" if seen[label] > 1 else label for index, label in enumerate(labels)]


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
