"""The state of the global random generators, to keep an extra pass from moving them or to repeat their draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


def has_generator(device: torch.device) -> bool:
    """Whether its random numbers come from a generator other than the host's."""
    return hasattr(getattr(torch, device.type, None), "get_rng_state")


class RandomState(NamedTuple):
    """The state of the global generators."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    on_host: torch.Tensor
    on_device: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        on_device = None
        if has_generator(device):
            on_device = torch.get_device_module(device).get_rng_state(device)
        numpy = _with_lists(np.random.get_state(legacy=False))
        return cls(random.getstate(), numpy, torch.get_rng_state(), on_device)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.on_host.cpu())
        if self.on_device is not None:
            torch.get_device_module(device).set_rng_state(self.on_device.cpu(), device)

    def is_current(self, device: torch.device) -> bool:
        """Whether nothing has been drawn since."""
        now = RandomState.now(device)
        if self.on_device is not None and now.on_device is not None and not torch.equal(self.on_device, now.on_device):
            return False
        return self.python == now.python and self.numpy == now.numpy and torch.equal(self.on_host, now.on_host)


@contextmanager
def drawing_apart(device: torch.device, start: RandomState | None = None) -> Iterator[None]:
    """Afterwards the generators are as they were. Meanwhile they go on from ``start``, if that is given."""
    before = RandomState.now(device)
    if start is not None:
        start.restore(device)
    try:
        yield
    finally:
        before.restore(device)


def _with_lists(state: Any) -> Any:
    """NumPy sets a state many times quicker from lists than from arrays, which ``weights_only`` would also refuse."""
    if isinstance(state, dict):
        return {name: _with_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
