"""What a split may be given as: files, or tables and texts in memory."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ExtendError, listing

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".xlsx", ".xlsm")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_KEYS = {"path": ("label", "sheet"), "data": ("label",)}  # Each kind of source, with its options.


class Source(NamedTuple):
    """``data`` is a path, a DataFrame, a Dataset or a list of texts, and ``name`` starts the ids of its rows."""

    data: Any
    name: str
    label: str | None = None
    sheet: str | None = None


def is_a(value: object, library: str, class_name: str) -> bool:
    """``isinstance`` that imports nothing, since a library that is not loaded has made no objects."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def is_file(path: str | Path) -> bool:
    # Before Python 3.14, Path.is_file raises for a text that is too long to be a name.
    return os.path.isfile(path)  # noqa: PTH113


def has_table_suffix(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES + COMPRESSED_SUFFIXES)


def sources_of(split: str, given: Any, takes_texts: bool) -> list[Source]:
    if given is None:
        return []
    several = isinstance(given, list | tuple) and not (takes_texts and _are_texts(given))
    if several and any(isinstance(each, list | tuple) for each in given):
        raise ExtendError(
            f"{split}= holds lists or tuples, which may be rows or may be lists of texts. Give rows as a DataFrame, "
            "and each list of texts as {'data': [...]}."
        )
    return [_source(f"{split}[{index}]", each) for index, each in enumerate(given if several else [given])]


def _are_texts(items: Any) -> bool:
    """A mistyped path must not pass for a text, so a list in any doubt is one of paths."""
    strings = [item for item in items if isinstance(item, str)]
    if not any(" " in string for string in strings):
        return False
    if any(isinstance(item, os.PathLike | dict | list) or _is_table(item) for item in items):
        return False
    return not any(has_table_suffix(string) or is_file(string) for string in strings)


def _is_table(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "datasets", "Dataset")


def _source(name: str, given: Any) -> Source:
    options = given if isinstance(given, dict) else {"path" if isinstance(given, str | os.PathLike) else "data": given}
    if not any(key in options and set(options) <= {key, *others} for key, others in _KEYS.items()):
        raise ExtendError(
            f"{name} has the keys {listing(options)}. Give one table, or a mapping with its 'path' (or its 'data', "
            "if it is in memory) and its 'label' or 'sheet'."
        )
    label = None if options.get("label") is None else str(options["label"])
    if "data" in options:
        return Source(_in_memory(name, options["data"]), name, label)
    if not isinstance(options["path"], str | os.PathLike):
        raise ExtendError(f"The path of {name} is a {type(options['path']).__name__}. Give it under the key 'data'.")
    # Path.expanduser would raise for a text that begins with a tilde.
    path, sheet = Path(os.path.expanduser(options["path"])), options.get("sheet")  # noqa: PTH111
    if sheet is None:
        return Source(path, path.as_posix(), label)
    return Source(path, f"{path.as_posix()}[{sheet}]", label, str(sheet))


def _in_memory(name: str, data: Any) -> Any:
    if _is_table(data):
        return data
    is_column = is_a(data, "pandas", "Series") or is_a(data, "datasets", "Column")
    if isinstance(data, list | tuple) or is_column or (is_a(data, "numpy", "ndarray") and data.ndim):
        return list(data)
    raise ExtendError(
        f"{name} is a {type(data).__name__}. Give a path, a pandas DataFrame, a datasets.Dataset or a list of texts."
    )
