"""The data that a callback reads outside the Trainer's own loops, and the setting in which it runs a step on them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from ..errors import ExtendError
from ..runtime.internals import is_a
from ..runtime.loaders import precision, train_loader
from ..runtime.stages import in_stage


def training_data(trainer: Trainer, given: Any, argument: str) -> Any:
    """The loader that was given, else the Trainer's. ``argument`` is how the user would give one."""
    loader = train_loader(trainer) if given is None else given
    listed = isinstance(loader, list | tuple) and any(isinstance(item, DataLoader) for item in loader)
    if loader is None or listed or isinstance(loader, Mapping) or is_a(loader, "CombinedLoader"):
        raise ExtendError(f"There must be one training loader to read, not none or several. Set {argument}.")
    return loader


@contextmanager
def as_in_validation(trainer: Trainer) -> Iterator[None]:
    """The stage and the autocast that a validation step finds. Hooks run outside both."""
    with in_stage(trainer, "val"), precision(trainer):
        yield
