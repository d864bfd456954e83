"""CSV and TSV files, read as people save them and written so that a spreadsheet runs nothing."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import IO, Any

from ..errors import ExtendError, listing
from .compression import unpacked

MAX_CELL_CHARACTERS = 10_000_000
HEADER_LINES = 20
SEPARATORS = "\t,;|"  # the tab is first, so that commas in a table of one column stay text


def plain(name: str) -> str:
    """A name without the differences of letter case and spacing that people do not mean."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def place(path: Path, line: int) -> str:
    return f"{str(path)!r}, line {line}"


@dataclass(frozen=True)
class Columns:
    """The columns to read. The first is the content, an absent optional one is blank, and labels may be lists."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    labels: Sequence[str] = ()
    is_one_text: bool = False

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    def are_in(self, header: Sequence[str]) -> bool:
        return all(plain(name) in header for name in self.required)

    def positions(self, where: str, header: Sequence[str]) -> list[int | None]:
        """Each column's place among a header's plain names."""
        if not self.are_in(header):
            missing = [name for name in self.required if plain(name) not in header]
            raise ExtendError(
                f"{where}: there is no column {listing(missing)}, only {listing(header) or 'none'}. "
                "Set the *_column options to columns that it has."
            )
        wanted = [plain(name) for name in self.names]
        if repeated := [name for name in wanted if header.count(name) > 1]:
            raise ExtendError(f"{where}: two columns are named {listing(repeated)}. Rename one.")
        return [header.index(name) if name in header else None for name in wanted]


@dataclass(frozen=True)
class TableReader:
    """Reads named columns. The header is the first line that holds them all, and it shows the separator.

    Without a header, the columns are named 0, 1 and so on.
    """

    encoding: str = "utf-8-sig"
    quoted: bool = True
    header: bool = True

    @contextmanager
    def opened(self, path: Path) -> Iterator[IO[str]]:
        limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
        try:
            with unpacked(path) as packed, io.TextIOWrapper(packed, self.encoding, newline="") as file:
                yield file
        except (UnicodeError, LookupError, OSError) as error:
            raise ExtendError(
                f"Cannot read {str(path)!r} as {self.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8 "
                "('CSV UTF-8' in Excel), or set encoding= to its encoding, such as 'cp1252' or 'utf-16'."
            ) from None
        finally:
            csv.field_size_limit(limit)

    def read(self, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[tuple[int, list[str]]]:
        """The line number and the cells of each row that is not empty. An absent optional column is blank."""
        with self.opened(path) as file:
            rows = list(self._rows(path, file, Columns(columns, optional)))
        if not rows:
            raise ExtendError(f"{str(path)!r} has a header and no rows. Fill it, or leave it out.")
        return rows

    def read_texts(self, path: Path, column: str) -> list[tuple[int, list[str]]]:
        """A text file's column if it is a table, and otherwise its lines."""
        with self.opened(path) as file:
            lines = [(number, [line.strip()]) for number, line in enumerate(file, 1) if line.strip()]
        if not lines:
            raise ExtendError(f"{str(path)!r} has no rows. Fill it, or leave it out.")
        first = [(number, text) for number, (text,) in lines[:HEADER_LINES]]
        if all("\t" in text for _, text in first):
            return self.read(path, [column])
        if self.header:
            is_table = _starts_with_header(path, first, column)
        else:  # Commas in a text must not cut it short, so only a later column shows that there are several.
            is_table = column != "0" and len(self._find_layout(path)[2]) > 1
        return self.read(path, [column]) if is_table else lines

    def _split(self, lines: Iterable[str], separator: str, strict: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)

    def _find_layout(self, path: Path) -> tuple[int, str, list[str]]:
        """In place of a header: the separator that divides the most of the first rows, and their columns' numbers."""
        with self.opened(path) as file:
            lines = list(islice((line for line in file if line.strip()), HEADER_LINES))
        widths = {each: [len(row) for row in self._split(lines, each, strict=False)] for each in SEPARATORS}
        if not lines:
            raise ExtendError(f"{str(path)!r} has no rows. Fill it, or leave it out.")
        shares = {each: sum(width > 1 for width in found) / len(found) for each, found in widths.items()}
        # A mark that only some rows hold is part of their texts, and the tab then leaves each row in one cell.
        dividing = [each for each in SEPARATORS if shares[each] == max(shares.values()) > 0.5] or ["\t"]
        even = [each for each in dividing if len(set(widths[each])) == 1] or dividing
        if len(even) > 1 and even[0] != "\t":
            raise ExtendError(
                f"The columns of {str(path)!r} could be separated by any of {listing(even)}. "
                "Put its texts in double quotes, or add a header."
            )
        return 0, even[0], [str(position) for position in range(mode(widths[even[0]]))]

    def _rows(self, path: Path, file: IO[str], columns: Columns) -> Iterator[tuple[int, list[str]]]:
        header_line, separator, header = _find_header(path, file, columns) if self.header else self._find_layout(path)
        positions = columns.positions(place(path, header_line or 1), header)
        width = max(position for position, name in enumerate(header) if name) + 1
        reader = self._split(file, separator, strict=True)
        line = header_line + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * (width - len(row))
                if any(cells[width:]):
                    raise ExtendError(
                        f"{place(path, line)}: the row has more cells than the table's {width}. "
                        f"Put text that holds {separator!r} in double quotes, or name the extra column."
                    )
                if not self.header and any(cells) and len(row) < width:
                    raise ExtendError(
                        f"{place(path, line)}: the row has fewer cells than the table's {width}. "
                        "Fill it in, or delete it if it is a title."
                    )
                # Joined files repeat their header. In a table of one column, such a row may be a text.
                is_header = self.header and width > 1 and repeats_header(header, cells)
                if any(cells) and not is_header:
                    yield line, ["" if position is None else cells[position] for position in positions]
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ExtendError(
                f"{place(path, line)}: cannot read the row ({error}). Close its quote and double any quote inside it, "
                "or set quoted=False if quotes are plain text in this file."
            ) from None


def repeats_header(header: Sequence[str], cells: Sequence[str]) -> bool:
    # Only a cell's start is compared, as it may hold a long text.
    return all(plain(cell[:200]) == name for cell, name in zip(cells, header, strict=False))


def _starts_with_header(path: Path, lines: Sequence[tuple[int, str]], column: str) -> bool:
    """Refuses a line that may be either a header or a text that happens to hold the column's name."""
    for number, line in lines:
        for separator, names in _as_header(line):
            if plain(column) not in names:
                continue
            fits_the_rows = len(names) == 1 or all(separator in text for _, text in lines)
            if number == lines[0][0] and fits_the_rows:
                return True
            raise ExtendError(
                f"{str(path)!r}, line {number}: {line[:80]!r} may be a header or a text. If the file is a table, name "
                f"it .csv. If each line is a text, add a first line that says {column!r}."
            )
    return False


def _as_header(line: str) -> Iterator[tuple[str, list[str]]]:
    """The names that a line holds under each separator."""
    for separator in SEPARATORS:
        cells = next(csv.reader([line[: csv.field_size_limit() - 1]], delimiter=separator, skipinitialspace=True))
        yield separator, [plain(cell) for cell in cells]


def _find_header(path: Path, file: IO[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its names. The file is left at the line after it."""
    seen = []
    lines = iter(lambda: file.readline(MAX_CELL_CHARACTERS - 1), "")
    for number, line in enumerate(islice(lines, HEADER_LINES), 1):
        for separator, header in _as_header(line):
            if columns.are_in(header):
                return number, separator, header
        seen.append(line.strip()[:80])
    raise ExtendError(
        f"{str(path)!r} has no header with the columns {listing(columns.required)} in its first {HEADER_LINES} lines, "
        f"which begin {listing([line for line in seen if line][:2]) or 'empty'}. Add the header, with commas, tabs, "
        "semicolons or bars between the names, or set the *_column options to the names that it has. "
        "For columns by position, set header=False."
    )


def inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula, behind the apostrophe that keeps it text."""
    if not isinstance(cell, str):
        return cell
    # Also after a separator or a line break, where a spreadsheet set to another separator starts a cell.
    return re.sub(r"""(^|[;,\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])""", r"\1'", cell)


def write_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows(map(inert, row) for row in rows)


def create_table(path: Path, header: Iterable[str]) -> IO[str]:
    """An open CSV file, with the byte-order mark by which Excel knows UTF-8."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("w", encoding="utf-8-sig", newline="")
    write_rows(file, [header])
    return file
