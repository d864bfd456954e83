"""A run's random numbers: kept apart from those of an extra pass, and kept in its checkpoints."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer


class RandomState(NamedTuple):
    """The state of the global generators."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: torch.Tensor
    device: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        on_device = None
        if device.type in ("cuda", "mps"):
            on_device = torch.get_device_module(device).get_rng_state(device)
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            # NumPy sets its state number by number, which is many times quicker from a list.
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        return cls(random.getstate(), numpy, torch.get_rng_state(), on_device)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.device is not None:
            torch.get_device_module(device).set_rng_state(self.device, device)


class OwnRandomNumbers:
    """Inside this context the global generators give numbers of its own, which go on each time that it is entered.

    Without a seed they start from the run's. The run's own numbers are as they were once the context is left.
    """

    def __init__(self, trainer: Trainer, seed: int | None = None) -> None:
        self._device = trainer.strategy.root_device
        self._seed = seed
        self._own: RandomState | None = None

    def __enter__(self) -> None:
        self._outside = RandomState.now(self._device)
        if self._own is not None:
            self._own.restore(self._device)
        elif self._seed is not None:
            reseed(self._seed)

    def __exit__(self, *error: object) -> None:
        self._own = RandomState.now(self._device)
        self._outside.restore(self._device)


def reseed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def save_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if trainer.world_size == 1:
        checkpoint["rng"] = torch.get_rng_state()


def restore_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if "rng" in checkpoint:
        torch.set_rng_state(checkpoint["rng"].cpu())
