"""Any source's table, as the cells of text that a CSV file of the same rows would give."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ExtendError, listing
from .cells import are_flags, cell_text, native
from .compression import check_size, checked_suffix, is_compressed, library
from .sources import Source, is_a
from .tables import Columns, TableReader, plain
from .workbooks import Records, workbook_records

JSON_LINES, PARQUET, WORKBOOK = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq"), (".xlsx", ".xlsm")
NOT_READ = (".pkl", ".pickle", ".pt", ".npy", ".xls", ".xlsb", ".ods", ".numbers", ".feather", ".arrow", ".tar")
MAX_ROWS = 20_000_000  # A few bytes of Parquet can stand for any number of equal rows.
BATCH_ROWS = 256


class Table(NamedTuple):
    """Each row's number and cells. ``unit`` says what the numbers count: a file's lines, or rows."""

    name: str
    unit: str
    rows: list[tuple[int, list[str]]]

    def place(self, number: int) -> str:
        return f"{self.name!r}, {self.unit} {number}"


def read_table(source: Source, columns: Columns, reader: TableReader) -> Table:
    if not isinstance(source.data, Path):
        return _as_text(source, "row", _memory_records(source, columns, reader.header), columns)
    path = source.data
    suffix = checked_suffix(path)
    if suffix in NOT_READ:
        raise ExtendError(
            f"{str(path)!r} is a {suffix} file, which is not read. Save it as CSV, JSONL, Parquet or xlsx."
        )
    if suffix in PARQUET + WORKBOOK and is_compressed(path):
        raise ExtendError(f"{str(path)!r} packs a {suffix} file, which is compressed already. Unpack it.")
    if source.sheet is not None and suffix not in WORKBOOK:
        raise ExtendError(f"{str(path)!r} is no xlsx workbook, so it has no sheets. Leave sheet out.")
    if suffix in WORKBOOK:
        return _as_text(source, "row", workbook_records(source, columns, reader.header), columns)
    if suffix in PARQUET:
        return _as_text(source, "row", _parquet_records(path, columns, reader.header), columns)
    if suffix in JSON_LINES:
        return _as_text(source, "line", _json_records(path, columns, reader), columns)
    if suffix == ".txt" and columns.is_one_text:
        return Table(source.name, "line", reader.read_texts(path, columns.required[0]))
    return Table(source.name, "line", reader.read(path, columns.required, columns.optional))


def _as_text(source: Source, unit: str, records: Records, columns: Columns) -> Table:
    table, size, listed = Table(source.name, unit, []), 0, set()
    for number, values in records:
        cells = []
        for position, (column, value) in enumerate(zip(columns.names, map(native, values), strict=True)):
            try:
                cells.append(cell_text(value, takes_list=column in columns.labels))
            except ExtendError as error:
                raise ExtendError(f"{table.place(number)}: {column!r} {error}") from None
            if isinstance(value, list):
                listed.add(position)
        size += sum(map(len, cells))
        check_size(source.name, size)
        table.rows.append((number, cells))
    if not table.rows:
        raise ExtendError(f"{source.name!r} has no rows. Fill it, or leave it out.")
    for position in listed:
        if are_flags([cells[position] for _, cells in table.rows]):
            raise ExtendError(
                f"In {source.name!r}, {columns.names[position]!r} holds a 0 or 1 for each class. "
                "List the names of a row's classes instead, or give each class a column."
            )
    return table


def _json_records(path: Path, columns: Columns, reader: TableReader) -> Records:
    # Each line is parsed alone. A reader that gives a column one type would round long ids that have a gap among them.
    if not reader.header:
        raise ExtendError(f"{str(path)!r} is JSONL, whose fields have no positions. Name them, and set header=True.")
    layouts: dict[tuple[str, ...], list[int | None]] = {}
    with reader.opened(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            where = f"{str(path)!r}, line {number}"
            record = _json_object(where, line)
            if (keys := tuple(record)) not in layouts:
                # Writers leave out a field that is missing, so only the text must be in every line.
                layouts[keys] = Columns(columns.names[:1], columns.names[1:]).positions(where, _header(keys, True))
            yield number, _picked(list(record.values()), layouts[keys])
    seen = {plain(key) for keys in layouts for key in keys}
    if layouts and (missing := [name for name in columns.required if plain(name) not in seen]):
        raise ExtendError(f"No line of {str(path)!r} has {listing(missing)}. Set the *_column options to its fields.")


def _json_object(where: str, line: str) -> dict[str, Any]:
    remedy = "Write one JSON object on each line, as to_json(orient='records', lines=True) does."
    try:
        record = json.loads(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ExtendError(f"{where}: cannot read the JSON ({getattr(error, 'msg', error)}). {remedy}") from None
    if not isinstance(record, dict):
        raise ExtendError(f"{where}: the line holds a {type(record).__name__}. {remedy}")
    return record


def _parquet_records(path: Path, columns: Columns, has_header: bool) -> Records:
    arrow, parquet = library("pyarrow", path), library("pyarrow.parquet", path)
    try:
        with path.open("rb") as stream, parquet.ParquetFile(stream) as file:
            schema, layout = file.schema_arrow, file.metadata
            names = _picked(schema.names, columns.positions(repr(str(path)), _header(schema.names, has_header)))
            chosen = [name for name in dict.fromkeys(names) if name is not None]
            if layout.num_rows > MAX_ROWS:
                raise ExtendError(f"{str(path)!r} is over the limit of {MAX_ROWS:,} rows. Use a sample of them.")
            check_size(path, sum(layout.row_group(index).total_byte_size for index in range(layout.num_row_groups)))
            # A file that the datasets library wrote keeps its ClassLabels' names here.
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            yield from _arrow_records(str(path), file.iter_batches(BATCH_ROWS, columns=chosen), names, features)
    except ExtendError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise ExtendError(f"Cannot read {str(path)!r} as Parquet ({error}). Fetch it or write it again.") from None


def _arrow_records(
    name: str, batches: Iterable[Any], chosen: Sequence[str | None], features: dict[str, Any]
) -> Records:
    class_names = {column: _class_names(feature) for column, feature in features.items()}
    for number, record in enumerate(record for batch in batches for record in batch.to_pylist()):
        where = f"{name!r}, row {number}"
        yield number, [_named(where, record.get(column), class_names.get(column or "")) for column in chosen]


def _class_names(feature: Any) -> list[str] | None:
    """The names of a ClassLabel, or of a list of them, from the JSON that describes a Dataset's column."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return feature["names"]
    return _class_names(feature["feature"]) if "feature" in feature else None


def _named(where: str, value: Any, names: list[str] | None) -> Any:
    """A ClassLabel's ids are its data set's own, so only the names can be joined to the base's classes."""
    if names is None or value is None:
        return value
    if isinstance(value, list):
        return [_named(where, item, names) for item in value]
    if not isinstance(value, int) or not -1 <= value < len(names):
        raise ExtendError(f"{where}: {value!r} is no id of the ClassLabel {listing(names, 5)}. Correct the column.")
    return None if value == -1 else names[value]


def _memory_records(source: Source, columns: Columns, has_header: bool) -> Records:
    data, where = source.data, repr(source.name)
    if isinstance(data, list):
        if len(columns.required) > 1:
            raise ExtendError(
                f"{where} is a list of texts, so it has no {listing(columns.required[1:])}. Give a table, "
                "or give all the texts one label with {'data': texts, 'label': ...}."
            )
        return ((number, [text] + [None] * len(columns.optional)) for number, text in enumerate(data))
    if is_a(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":
            raise ExtendError(f"{where} has a transform, which would not be applied. Apply it with map() instead.")
        names = _picked(data.column_names, columns.positions(where, _header(data.column_names, has_header)))
        chosen = data.with_format("arrow", columns=[name for name in dict.fromkeys(names) if name is not None])
        return _arrow_records(source.name, chosen.iter(BATCH_ROWS), names, data.features.to_dict())
    positions = columns.positions(where, _header(data.columns, has_header))
    values = [[None] * len(data) if position is None else data.iloc[:, position].tolist() for position in positions]
    return enumerate(map(list, zip(*values, strict=True)))


def _header(names: Iterable[object], has_header: bool) -> list[str]:
    return [plain(str(name if has_header else position)) for position, name in enumerate(names)]


def _picked(values: Sequence[Any], positions: Sequence[int | None]) -> list[Any]:
    return [None if position is None else values[position] for position in positions]
