"""A table's file as a stream of bytes, unpacked if its name says that it is compressed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import ExtendError, listing
from .sources import COMPRESSED_SUFFIXES, is_file

MAX_TABLE_BYTES = 2 * 2**30
# zipfile raises RuntimeError for an encrypted file, and for a method that it does not know.
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


def library(name: str, path: Path) -> Any:
    """A module of the 'tables' extra, which that file needs."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ExtendError(
            f"Reading {str(path)!r} needs {name.partition('.')[0]}. Install this package with its 'tables' extra."
        ) from error


def check_size(name: object, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise ExtendError(f"{str(name)!r} is over the limit of 2 GiB for a table. Use a sample of its rows.")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED_SUFFIXES


def checked_suffix(path: Path) -> str:
    """The suffix of the table in a file, once that is known to be there, whole and within the size limit."""
    if not is_file(path):
        raise ExtendError(
            f"There is no table at {str(path)[:200]!r}. Give the path of a CSV, TSV, JSONL, Parquet or xlsx file. "
            "If these are texts and not paths, give them as {'data': [...]}."
        )
    check_size(path, path.stat().st_size)
    if not is_compressed(path):
        return path.suffix.lower()
    try:
        with unpacked(path) as file:
            # An archive's own record of its size may be wrong, so the bytes are counted, and none is kept.
            size = 0
            while block := file.read(2**20):
                size += len(block)
                check_size(path, size)
            inner = file.name if path.suffix.lower() == ".zip" else path.stem
    except DAMAGED as error:
        raise ExtendError(f"Cannot unpack {str(path)!r} ({error}). Fetch it again, or unpack it yourself.") from None
    return Path(inner).suffix.lower()


@contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        match path.suffix.lower():
            case ".gz":
                file = stack.enter_context(gzip.open(file))
            case ".bz2":
                file = stack.enter_context(bz2.open(file))
            case ".xz":
                file = stack.enter_context(lzma.open(file))
            case ".zst":
                file = stack.enter_context(library("pyarrow", path).CompressedInputStream(file, "zstd"))
            case ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(_only_member(path, archive)))
        yield file


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    # macOS adds a hidden file beside each real one.
    names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ExtendError(
            f"{str(path)!r} holds {listing(names, 3) or 'nothing'}, and not one table. Unpack it, and give the paths."
        )
    return names[0]
