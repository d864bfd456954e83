"""The saved form: a JSON description and one safetensors file. Neither can hold code.

The weights are named after the save's checksum, so replacing the description is the one step that switches saves. Of
saves that meet in a folder, the last to take that step survives. They use no lock, which a network folder may not offer
and which would leave a file behind: each stages its description first, and thereby claims its weights.
"""

import errno
import io
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from ..errors import ExtendError

FORMAT = 3  # Each format only adds optional keys to the one before, so one reader serves them all.
DESCRIPTION = "extension.json"
PAUSES = [0.001 * 2**attempt for attempt in range(9)]  # in seconds, between attempts; half a second in all
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How safetensors and tokenizers report a write that the system cut short.
NO_ROOM_WORDS = "No space left|not enough space|quota exceeded|File too large"


def check_format(description: Mapping[str, Any]) -> None:
    if description["format"] not in range(1, FORMAT + 1):
        raise ExtendError(
            f"This was saved in format {description['format']!r}, and this release reads formats 1 to {FORMAT}. "
            "Upgrade lightning-extend."
        )


def encode(description: dict[str, Any]) -> Tensor:
    """A description as a tensor, so that a ``state_dict`` can carry it."""
    return torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8).clone()


def decode(state: Tensor) -> dict[str, Any]:
    return json.loads(state.cpu().numpy().tobytes())


def write(folder: Path, description: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = _serialised(tensors)
    checksum = _checksum(description, weights)
    text = json.dumps(description | {"checksum": checksum}, indent=2, ensure_ascii=False)
    with writing(folder), _staged(folder, checksum, text.encode() + b"\n") as new_description:
        with _staged(folder, checksum, weights) as new_weights:
            _patiently(new_weights.replace, _weights_path(folder, checksum))
        _patiently(new_description.replace, folder / DESCRIPTION)
    _remove_unwanted_weights(folder)


def _serialised(tensors: Mapping[str, Tensor]) -> bytes:
    # The tensors are cloned, because safetensors refuses tied weights.
    return safetensors.torch.save({key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()})


def checksum_of(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """The checksum that a save of these would have."""
    return _checksum(description, _serialised(tensors))


def checksum_in(folder: Path) -> str:
    with reading(folder / DESCRIPTION):
        return json.loads(_patiently((folder / DESCRIPTION).read_bytes))["checksum"]


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (folder / DESCRIPTION).is_file():
        raise ExtendError(f"There is no {DESCRIPTION} in {folder}. Give the folder that save() wrote, or a checkpoint.")
    for pause in PAUSES:
        try:
            return _read_once(folder)
        except ExtendError as error:
            if not isinstance(error.__cause__, FileNotFoundError | PermissionError):
                raise
        time.sleep(pause)  # A save may have removed the weights since their description was read.
    return _read_once(folder)


def _read_once(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with reading(folder / DESCRIPTION):
        description = json.loads((folder / DESCRIPTION).read_bytes())
        check_format(description)
        checksum = description.pop("checksum")
        path = _weights_path(folder, f"{int(checksum, 16):016x}")
    with reading(path):
        weights = path.read_bytes()
        if _checksum(description, weights) != checksum:
            raise ValueError(f"it and {DESCRIPTION} do not match their checksum")
        return description, safetensors.torch.load(weights)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ExtendError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise ExtendError(
            f"{path} is missing or damaged ({type(error).__name__}: {cause}). Copy it again, whole, or save it again."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a full disk an ``OSError`` that names the path, whichever library met it."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and (error.filename is None or ".partial" in str(error.filename)):
            error.filename = str(path)
        raise
    except Exception as error:
        if isinstance(error, ExtendError) or not re.search(NO_ROOM_WORDS, str(error)):
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        raise OSError(errno.ENOSPC, f"The write was cut short ({cause})", str(path)) from error


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path to write to. That file takes the place of ``path`` in one step, and only if the block ends well."""
    target = path.resolve()  # A link stays, and its target is replaced.
    with writing(path), _draft(target.parent, target.name[:40]) as draft:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        flush(draft)
        if target.is_file():
            shutil.copymode(target, draft)
        _patiently(draft.replace, target)


def write_archive(save: Callable[[Any, io.BytesIO], None], content: Any, path: Path) -> None:
    """Runs one of torch's ``save`` functions in memory, as on a full disk they raise errors that name no cause."""
    archive = io.BytesIO()
    save(content, archive)
    path.write_bytes(archive.getbuffer())


def flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _draft(folder: Path, name: str) -> Iterator[Path]:
    path = folder / f".{name}.{uuid.uuid4().hex}.partial"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _weights_path(folder: Path, checksum: str) -> Path:
    return folder / f"weights-{checksum}.safetensors"


def _checksum(description: Mapping[str, Any], weights: bytes) -> str:
    state = xxhash.xxh3_64(json.dumps(description, sort_keys=True).encode())
    state.update(weights)
    return state.hexdigest()


@contextmanager
def _staged(folder: Path, checksum: str, content: bytes) -> Iterator[Path]:
    """A hidden file with the content on disk. While it is there, no save removes the weights with that checksum."""
    with _draft(folder, checksum) as path:
        path.write_bytes(content)
        flush(path)
        yield path


def _remove_unwanted_weights(folder: Path) -> None:
    for path in list(folder.glob(_weights_path(folder, "[0-9a-f]" * 16).name)):
        checksum = path.stem.removeprefix("weights-")
        if _is_wanted(folder, checksum):
            continue
        # A save of these very weights may begin at any moment. So they are set aside, and the question is asked again.
        aside = folder / f".{uuid.uuid4().hex}.removed"
        try:
            path.replace(aside)
        except (FileNotFoundError, PermissionError):
            continue  # Another save has removed them; or a load has them open on Windows, and the next save will.
        try:
            if _is_wanted(folder, checksum):
                _patiently(aside.replace, path)
        finally:
            aside.unlink(missing_ok=True)


def _is_wanted(folder: Path, checksum: str) -> bool:
    """Whether a save in progress or the present one has these weights. A save goes from the first to the second."""
    if any(folder.glob(f".{checksum}.*.partial")):
        return True
    return json.loads(_patiently((folder / DESCRIPTION).read_bytes))["checksum"] == checksum


def _patiently(action: Callable[..., Any], *args: Any) -> Any:
    """Windows refuses to replace a file that is being read, and to read one that is being replaced."""
    for pause in PAUSES:
        try:
            return action(*args)
        except PermissionError:
            time.sleep(pause)
    return action(*args)
