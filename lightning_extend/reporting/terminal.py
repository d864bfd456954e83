"""Results and progress in the terminal."""

import io
import operator
from collections.abc import Iterable, Iterator
from typing import TypeVar

from lightning.fabric.utilities.rank_zero import rank_zero_only
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text
from tqdm import tqdm

from .table import Showable, Table
from .text import printable

T = TypeVar("T")

_STYLES = {"info": "", "ok": "green", "warn": "yellow", "fail": "bold red"}


@rank_zero_only
def show(result: Showable) -> None:
    """Prints the verdict and the first rows of the table, on rank zero."""
    console = Console()
    if not console.is_terminal:  # a log file has no width to keep to
        console.width = max(console.width, 120)
    console.print()
    console.print(_layout(result, console.encoding))


def as_text(result: Showable) -> str:
    file = io.StringIO()
    Console(file=file, width=120, force_jupyter=False, color_system=None).print(_layout(result))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def progress(iterable: Iterable[T], description: str) -> Iterator[T]:
    """The items, with a bar in rank zero's terminal once the pass has taken two seconds."""
    total = operator.length_hint(iterable) or None
    is_rank_zero = rank_zero_only.rank == 0  # type: ignore[attr-defined]
    disable = None if is_rank_zero else True  # With None, tqdm draws only in a terminal.
    yield from tqdm(iterable, printable(description), total, leave=False, delay=2, disable=disable)


def _text(text: str, encoding: str, style: str = "") -> Text:
    """Rich does not read a Text as markup. Characters that the encoding lacks are spelled out."""
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def _layout(result: Showable, encoding: str = "utf-8") -> Group:
    whole = result.table()
    brief = whole.first(whole.brief)
    parts: list[RenderableType] = [
        _text(result.title, encoding, "bold"),
        _text(result.verdict(), encoding, _STYLES[result.status()]),
    ]
    if brief.rows:
        parts.append(_rich_table(brief, encoding))
        if hidden := len(whole.rows) - len(brief.rows):
            parts.append(_text(f"… and {hidden:,} more {'row' if hidden == 1 else 'rows'}", encoding, "dim"))
    return Group(*parts)


def _rich_table(source: Table, encoding: str) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    rows = source.texts()
    numeric = source.numeric()
    shown = [index for index, column in enumerate(source.columns) if column not in source.detail]
    for index in shown:
        header = printable(source.columns[index])
        if numeric[index]:  # It is as narrow as its header can wrap, so that the names get the room.
            width = max(map(len, [*header.split(), *(row[index] for row in rows)]))
            table.add_column(_text(header, encoding), justify="right", width=min(width, 16), overflow="fold")
        else:
            table.add_column(_text(header, encoding), overflow="fold")
    for row in rows:
        table.add_row(*(_text(row[index], encoding) for index in shown))
    return table
