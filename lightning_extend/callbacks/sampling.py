"""The data that a callback reads outside the Trainer's own loops."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from ..errors import ExtendError
from ..runtime.internals import is_a
from ..runtime.loaders import Pass, train_loader


def training_data(trainer: Trainer, given: Any, argument: str) -> Any:
    """The loader that was given, else the Trainer's. ``argument`` is how the user would give one."""
    loader = train_loader(trainer) if given is None else given
    listed = isinstance(loader, list | tuple) and any(isinstance(item, DataLoader) for item in loader)
    if loader is None or listed or isinstance(loader, Mapping) or is_a(loader, "CombinedLoader"):
        raise ExtendError(f"There must be one training loader to read, not none or several. Set {argument}.")
    return loader


def first_batches(loader: Any, module: LightningModule, count: int) -> list[Any]:
    """A fair sample of batches, the same on every rank."""
    return list(Pass(loader, module.trainer, shard=False, shuffle=True, limit=max(count, 0)))
