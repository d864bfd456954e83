"""CSV and TSV files, read as people save them and written so that a spreadsheet runs nothing."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ..errors import ExtendError, listing

MAX_TABLE_BYTES = 2 * 2**30
MAX_CELL_CHARACTERS = 10_000_000
HEADER_LINES = 20
SEPARATORS = "\t,;|"  # the tab is first, so that commas in a table of one column stay text


def plain(name: str) -> str:
    """A name without the differences of letter case and spacing that people do not mean."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def place(path: Path, line: int) -> str:
    return f"{str(path)!r}, line {line}"


@dataclass(frozen=True)
class TableReader:
    """Reads named columns. The header is the first line that holds them all, and it shows the separator."""

    encoding: str = "utf-8-sig"
    quoted: bool = True

    def read(self, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[tuple[int, list[str]]]:
        """The line number and the cells of each row that is not empty. An absent optional column is blank."""
        if not path.is_file():
            raise ExtendError(f"There is no table at {str(path)!r}. Give the path of a CSV or TSV file.")
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ExtendError(f"{str(path)!r} is over the limit of 2 GiB for a table. Use a sample of its rows.")
        limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
        try:
            with path.open(encoding=self.encoding, newline="") as file:
                rows = list(self._rows(path, file, columns, optional))
        except (UnicodeError, LookupError, OSError) as error:
            raise ExtendError(
                f"Cannot read {str(path)!r} as {self.encoding.removesuffix('-sig')} text ({error}). "
                "Save it as 'CSV UTF-8', or set encoding= to its encoding, such as 'cp1252' or 'utf-16'."
            ) from None
        finally:
            csv.field_size_limit(limit)
        if not rows:
            raise ExtendError(f"{str(path)!r} has a header and no rows. Fill it, or leave it out.")
        return rows

    def _rows(
        self, path: Path, file: IO[str], columns: Sequence[str], optional: Sequence[str]
    ) -> Iterator[tuple[int, list[str]]]:
        header_line, separator, header = _find_header(path, file, columns)
        wanted = [plain(name) for name in (*columns, *optional)]
        if repeated := [name for name in wanted if header.count(name) > 1]:
            raise ExtendError(f"{place(path, header_line)}: two columns are named {listing(repeated)}. Rename one.")
        positions = [header.index(name) if name in header else None for name in wanted]
        width = max(position for position, name in enumerate(header) if name) + 1
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(file, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = header_line + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * (width - len(row))
                if any(cells[width:]):
                    raise ExtendError(
                        f"{place(path, line)}: the row has more cells than the header's {width}. "
                        f"Put text that holds {separator!r} in double quotes, or name the extra column."
                    )
                # Joined files repeat their header. In a table of one column, such a row may be a text.
                is_header = width > 1 and _repeats(header, cells)
                if any(cells) and not is_header:
                    yield line, ["" if position is None else cells[position] for position in positions]
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ExtendError(
                f"{place(path, line)}: cannot read the row ({error}). Close its quote and double any quote inside it, "
                "or set quoted=False if quotes are plain text in this file."
            ) from None


def _repeats(header: Sequence[str], cells: Sequence[str]) -> bool:
    # Only a cell's start is compared, as it may hold a long text.
    return all(plain(cell[:200]) == name for cell, name in zip(cells, header, strict=False))


def _find_header(path: Path, file: IO[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its names. The file is left at the line after it."""
    wanted = {plain(name) for name in columns}
    seen = []
    lines = iter(lambda: file.readline(MAX_CELL_CHARACTERS - 1), "")
    for number, line in enumerate(islice(lines, HEADER_LINES), 1):
        for separator in SEPARATORS:
            header = [plain(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if wanted <= set(header):
                return number, separator, header
        seen.append(line.strip()[:80])
    raise ExtendError(
        f"{str(path)!r} has no header with the columns {listing(columns)} in its first {HEADER_LINES} lines, which "
        f"begin {listing([line for line in seen if line][:2]) or 'empty'}. Add the header, with commas, tabs, "
        "semicolons or bars between the names, or set the *_column options to the names that it has."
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
