"""What every finding has in common: a verdict, some scalars, a table and a figure."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from .table import Status, Table, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["MAX_CLASS_SCALARS", "Result", "Status", "Table"]

# Per-class scalars stop at this many classes. Tables hold them all.
MAX_CLASS_SCALARS = 100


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
