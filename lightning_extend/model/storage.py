"""The saved form: a JSON description and one safetensors file. Neither can hold code."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from ..errors import ExtendError

FORMAT = 2  # The newest. It adds optional keys to format 1, so one reader serves both.
DESCRIPTION = "extension.json"


def format_for(description: Mapping[str, Any]) -> int:
    """Only a save with containment or a share needs format 2."""
    contained = "containment" in (description.get("addition") or ())
    return 2 if contained or "share" in description.get("options", ()) else 1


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
    """The weights get a name of their own, so replacing the description is the one step that switches saves."""
    folder.mkdir(parents=True, exist_ok=True)
    # Cloned, because safetensors refuses tied weights.
    weights = safetensors.torch.save({key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()})
    checksum = _checksum(description, weights)
    _replace(_weights_path(folder, checksum), weights)
    text = json.dumps(description | {"checksum": checksum}, indent=2, ensure_ascii=False)
    _replace(folder / DESCRIPTION, text.encode() + b"\n")
    for stale in set(folder.glob(_weights_path(folder, "[0-9a-f]" * 16).name)) - {_weights_path(folder, checksum)}:
        stale.unlink()


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (folder / DESCRIPTION).is_file():
        raise ExtendError(f"There is no {DESCRIPTION} in {folder}. Give the folder that save() wrote, or a checkpoint.")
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


def _weights_path(folder: Path, checksum: str) -> Path:
    return folder / f"weights-{checksum}.safetensors"


def _checksum(description: Mapping[str, Any], weights: bytes) -> str:
    state = xxhash.xxh3_64(json.dumps(description, sort_keys=True).encode())
    state.update(weights)
    return state.hexdigest()


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
