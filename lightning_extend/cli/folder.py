"""A job's folder belongs to one job, and its outputs to one extension."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import ExtendError
from ..model import storage
from .gate import COMPARISON
from .outputs import MANIFEST, read_json
from .record import FIT_RECORD, Record

EXTENSION, NATIVE, THRESHOLDS = "extension", "native", "thresholds.json"
EXPORTS = (NATIVE, "program", "onnx")


def resolved(given: list[Any] | None) -> list[Path]:
    """The files among the parser's configs."""
    return [Path(file.absolute).resolve() for file in given or () if file]


def source_of(output: Path, files: list[Path]) -> Path | None:
    """The config file that stands for the job. A saved config stands for the file that it came from."""
    if not files:
        return None
    if files[0] == (output / FIT_RECORD).resolve():
        return Record.read(files[0]).source
    return files[0]


def check_not_moved(output: Path, files: list[Path]) -> None:
    """A saved config names the folder that it was written to, and a copy of that folder is another."""
    for file in files:
        if file.name != FIT_RECORD or not (file.parent / EXTENSION).is_dir() or output.resolve() == file.parent:
            continue
        if Path(yaml.safe_load(file.read_bytes()).get("output") or "") == output:
            raise ExtendError(
                f"{file} lies beside one extension, and names another folder as its output, {output}. "
                f"Give --output {file.parent} to use the one beside it."
            )


def check_not_taken(output: Path, files: list[Path], config: dict[str, Any], is_chosen: bool) -> None:
    """Refuses a folder with the extension of another config file's job. An edited or moved file is still the same job.

    Args:
        output: The job's folder.
        files: The config files of this command.
        config: What they amount to.
        is_chosen: Whether the user named the folder. Files that share one on purpose may differ in their settings.
    """
    if not (output / EXTENSION / storage.DESCRIPTION).is_file():
        return
    record = Record.read(output / FIT_RECORD)
    owner = record.source
    if owner is None or not owner.is_file() or owner in (*files, source_of(output, files)):
        return
    if _identity(record.config, is_chosen) != _identity(config, is_chosen):
        raise ExtendError(
            f"{output} holds the extension of another job, {owner}. Set another output for this one, or move "
            f"{output / EXTENSION} away."
        )


def _identity(config: dict[str, Any], is_chosen: bool) -> list[Any]:
    model = config.get("model") or {}
    if not is_chosen:
        return [model, config.get("data")]
    arguments = model.get("init_args", {})
    return [model.get("class_path"), *map(arguments.get, ("base", "new_classes", "name", "outputs"))]


def outdated(output: Path, extension: str) -> list[str]:
    """The names of the outputs that did not come from this extension."""
    stamps = {output / name: output / name for name in (COMPARISON, THRESHOLDS)}
    stamps |= {output / name: output / name / MANIFEST for name in EXPORTS}
    for path in sorted(output.glob("predictions*")):
        if path.suffix in ("", ".csv") and ".kept-" not in path.name:
            stamps[path] = path / MANIFEST if path.is_dir() else manifest_of_table(path)
    made_by = {path.name: read_json(stamp).get("extension") for path, stamp in stamps.items() if path.exists()}
    return [name for name, checksum in made_by.items() if checksum != extension]


def manifest_of_table(table: Path) -> Path:
    """A CSV file has no room for a remark, so its manifest lies beside it."""
    return table.with_suffix(f".{MANIFEST}")
