"""The rows of an xlsx workbook's table. No formula or macro is run."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError

from ..errors import ExtendError, listing
from .compression import DAMAGED, check_size, library
from .sources import Source
from .tables import HEADER_LINES, Columns, plain, repeats_header

Records = Iterator[tuple[int, list[Any]]]


def workbook_records(source: Source, columns: Columns, has_header: bool) -> Records:
    path = source.data
    library("defusedxml", path)
    openpyxl = library("openpyxl", path)
    try:
        with zipfile.ZipFile(path) as archive:  # zipfile reads no more of a member than its stated size.
            check_size(path, sum(member.file_size for member in archive.infolist()))
        # openpyxl shows either the formulas or their saved results, and a formula with no result looks like a blank.
        with (
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as results,
            closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as formulas,
        ):
            for sheet in (*results.worksheets, *formulas.worksheets):
                sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
            sheet, header_row, header = _find_table(source, results, columns, has_header)
            yield from _records(source, sheet, formulas[sheet.title], header_row, header, columns)
    except ExtendError:
        raise
    except (*DAMAGED, ParseError, LookupError, TypeError, ValueError) as error:
        raise ExtendError(
            f"Cannot read {str(path)!r} as a workbook ({error}). Save it again as xlsx, with no password."
        ) from None


def _find_table(source: Source, workbook: Any, columns: Columns, has_header: bool) -> tuple[Any, int, list[str]]:
    """The one sheet that holds the columns, with its header's row and names."""
    if source.sheet is None:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    else:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title == source.sheet]
        if not sheets:
            raise ExtendError(f"There is no sheet {source.name!r}. Set sheet to one of {listing(workbook.sheetnames)}.")
    tables = [(sheet, *header) for sheet in sheets if (header := _find_header(sheet, columns, has_header))]
    if not tables:
        raise ExtendError(
            f"{source.name!r} has no sheet with the columns {listing(columns.required)} in its first {HEADER_LINES} "
            "rows. Add the header, set the *_column options to the names that it has, or set header=False."
        )
    if len(tables) > 1:
        titles = [sheet.title for sheet, _, _ in tables]
        raise ExtendError(
            f"{source.name!r} has a table on each of the sheets {listing(titles)}. "
            f"List those that you mean, each as {{'path': {source.name!r}, 'sheet': {titles[0]!r}}}."
        )
    return tables[0]


def _find_header(sheet: Any, columns: Columns, has_header: bool) -> tuple[int, list[str]] | None:
    rows = [
        ["" if value is None else plain(str(value)) for value in row]
        for row in islice(sheet.iter_rows(values_only=True), HEADER_LINES)
    ]
    if not has_header:
        return (0, [str(index) for index in range(max(map(len, rows)))]) if any(map(any, rows)) else None
    return next(((number, row) for number, row in enumerate(rows, 1) if columns.are_in(row)), None)


def _records(
    source: Source, sheet: Any, formulas: Any, header_row: int, header: list[str], columns: Columns
) -> Records:
    positions = columns.positions(repr(source.name), header)
    has_header_to_repeat = header_row > 0 and sum(map(bool, header)) > 1
    rows = enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1)
    for number, (row, written) in islice(rows, header_row, None):
        values = [_value(f"{source.name!r}, row {number}", row, written, position) for position in positions]
        texts = ["" if cell.value is None else str(cell.value).strip() for cell in row]
        if any(texts) and not (has_header_to_repeat and repeats_header(header, texts + [""] * len(header))):
            yield number, values


def _value(where: str, row: Sequence[Any], written: Sequence[Any], position: int | None) -> Any:
    if position is None or position >= len(row):
        return None
    cell = row[position]
    if cell.data_type == "e":
        raise ExtendError(f"{where}: the cell {cell.coordinate} shows the error {cell.value}. Correct it.")
    # The type "str" marks a formula whose result is an empty text.
    if written[position].data_type == "f" and cell.value is None and cell.data_type != "str":
        raise ExtendError(
            f"{where}: the cell {cell.coordinate} is a formula with no saved result. "
            "Open and save the file in a spreadsheet, or store the cell as text if it is meant as text."
        )
    if not isinstance(cell.value, str):
        return cell.value
    # Excel escapes control characters, such as a carriage return. Any other such code is the user's own text.
    return re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), cell.value)
