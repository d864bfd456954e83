"""Opening a saved extension or a checkpoint."""

from pathlib import Path

import torch
from torch import nn

from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..graph.digest import fingerprint
from ..model import storage
from .add_classes import AddClasses
from .add_layer import AddLayer
from .add_output import AddOutput
from .base import STATE, ExtendModule, check_base, plain_model


def load(path: str | Path, base: nn.Module, io: ModelIO | None = None, block: nn.Module | None = None) -> ExtendModule:
    """Opens a folder that ``save`` wrote, or a Lightning checkpoint, on the base that it was trained on.

    ``io`` is needed only if the module's own held functions, and ``block`` only if an AddLayer had your own: code is
    never saved.
    """

    path = Path(path)
    if path.is_file():
        with storage.reading(path):
            tensors = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
            description = storage.decode(tensors[STATE])
            storage.check_format(description)
    else:
        description, tensors = storage.read(path)
        tensors[STATE] = storage.encode(description)
    kinds: dict[str, type[ExtendModule]] = {kind.__name__: kind for kind in (AddClasses, AddLayer, AddOutput)}
    with storage.reading(path):
        if io is None and description["io_functions"]:
            raise ExtendError(
                f"This module's ModelIO had functions for {listing(description['io_functions'])}, and code is never "
                "saved. Give the same io= to lx.load."
            )
        io = io or ModelIO(**description["io"])
        check_base(description, fingerprint(plain_model(base, io).state_dict()))
        module = kinds[description["module"]].blank(
            base, description, io, **({} if block is None else {"block": block})
        )
        module.load_state_dict(tensors)
    return module
