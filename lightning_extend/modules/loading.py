"""Opening a saved extension or a checkpoint."""

from pathlib import Path

from torch import nn

from ..batches import ModelIO
from ..model.storage import reading
from .add_classes import AddClasses
from .add_layer import AddLayer
from .add_output import AddOutput
from .base import ExtendModule
from .saving import Saved

KINDS: dict[str, type[ExtendModule]] = {kind.saved_as: kind for kind in (AddClasses, AddLayer, AddOutput)}


def load(path: str | Path, base: nn.Module, io: ModelIO | None = None, block: nn.Module | None = None) -> ExtendModule:
    """Opens a folder that ``save`` wrote, or a Lightning checkpoint, on the base that it was trained on.

    ``io`` is needed only if the module's own held functions, and ``block`` only if an AddLayer had your own: code is
    never saved.
    """
    path = Path(path)
    saved = Saved.read(path)
    with reading(path):
        kind = KINDS[saved.description["module"]]
    return kind.open(path, saved, base, io, block)
