"""A module's tensors and description, in a ``state_dict``, a folder or a checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..model import storage
from ..torch_internals import EXTRA_STATE_KEY


class Saved(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def in_state_dict(cls, state_dict: dict[str, Tensor]) -> "Saved":
        tensors = {name: x for name, x in state_dict.items() if name != EXTRA_STATE_KEY}
        description = storage.decode(state_dict[EXTRA_STATE_KEY])
        storage.check_format(description)
        return cls(description, tensors)

    @classmethod
    def read(cls, path: Path) -> "Saved":
        """A folder that ``save`` wrote, or a Lightning checkpoint."""
        if not path.is_file():
            return cls(*storage.read(path))
        with storage.reading(path):
            return cls.in_state_dict(torch.load(path, map_location="cpu", weights_only=True)["state_dict"])

    def state_dict(self) -> dict[str, Tensor]:
        return {EXTRA_STATE_KEY: storage.encode(self.description)} | self.tensors

    def io(self, given: ModelIO | None) -> ModelIO:
        if given is None and self.description["io_functions"]:
            raise ExtendError(
                f"This module's ModelIO had functions for {listing(self.description['io_functions'])}, and code is "
                "never saved. Give the same io= to lx.load."
            )
        return given or ModelIO(**self.description["io"])


def describe_io(io: ModelIO) -> dict[str, Any]:
    functions = [name for name, value in vars(io).items() if callable(value)]
    values = {name: value for name, value in vars(io).items() if value is not None and name not in functions}
    return {"io": values, "io_functions": functions}


def check_weights(description: dict[str, Any], fingerprint: str) -> None:
    if description["base"] == fingerprint:
        return
    earlier = [step["name"] for step in description.get("lineage", [])]
    ending = f", with its earlier additions loaded: {listing(earlier)}." if earlier else "."
    raise ExtendError(
        "This was trained on another base: the weights differ. Give the very model that it was trained on, in the "
        f"same dtype{ending}"
    )
