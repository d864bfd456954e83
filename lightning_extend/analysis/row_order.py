"""Keeping each row of a layer's output with its own example, in a step that may reorder its batch."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.modes import device_of
from ..graph.random_state import RandomState, drawing_apart
from ..graph.taps import INPUT
from ..logs import give_up
from .route import Route
from .route.trace import taps_on

ROUNDING = 0.03  # Rows are the same if they differ by less than this share of their spread, which half precision meets.
COMPARED = 4096  # At most so many values of a row are compared.

# Gives some tensors for a batch, each of which should have a row for each example.
Observer = Callable[[Any], list[Tensor]]


def name_of(route: Route) -> str:
    return f"{type(route.module).__name__}.{route.entry.name}"


def flat_rows(x: Tensor) -> Tensor:
    """Some of the values of each row, to compare it with others."""
    x = x.reshape(len(x), -1)
    return x[:, :: 1 + x.shape[1] // COMPARED].cpu().double().nan_to_num(0, 0, 0)


class RowOrder:
    """Cuts batches into pieces whose rows a route keeps in their order: whole batches, or else single rows.

    Args:
        observe: Gives all that the caller reads from a piece.
    """

    def __init__(self, route: Route, observe: Observer) -> None:
        self._route = route
        self._observe = observe
        self._is_verified = False
        self._reorders = False

    def pieces(self, batch: Any) -> list[Any]:
        """Call it inside the route's ``aside``."""
        if not self._route.is_step:
            return [batch]
        size = self._route.size_of(batch)
        if size < 2:
            return [batch]
        # A sort may leave one batch as it is, so on the later ones at least the model's inputs are looked at.
        if not self._reorders and not (self._is_verified and self._keeps_order(self._fed, batch, size)):
            self._is_verified = self._keeps_order(self._observe, batch, size)
            self._reorders = not self._is_verified
            if self._reorders:
                reason = f"{name_of(self._route)} does not keep a batch's rows together and in their order"
                give_up("reading whole batches, and reads one row at a time, which is slower", reason)
        return [rows_of(batch, [row], size) for row in range(size)] if self._reorders else [batch]

    def _fed(self, batch: Any) -> list[Tensor]:
        """The first layer's input. The run ends before that layer."""
        route, layer = self._route, self._route.plan.first.of
        with taps_on(route.module, [layer]) as taps:
            return list(taps.record(route.network, route.inputs(batch), [layer + INPUT], stop=True)[1].values())

    def _keeps_order(self, observe: Observer, batch: Any, size: int) -> bool:
        """Whether the rows that come out move as those that go in are moved."""
        device = device_of(self._route.module)
        start = RandomState.now(device)

        def observed(rows: list[int]) -> list[Tensor]:
            with drawing_apart(device, start):
                return observe(rows_of(batch, rows, size))

        rows = list(range(size))
        before = observe(batch)
        draws = not start.is_current(device)
        start.restore(device)
        if any(len(x) != size for x in before):
            return False
        shuffled = torch.randperm(size, generator=torch.Generator().manual_seed(0)).tolist()
        shuffled = rows[::-1] if shuffled == rows else shuffled
        if _agree([x[shuffled] for x in before], observed(shuffled)):
            return True
        if not draws:
            return False
        # Noise stays with a position. So one half of the rows is replaced, which must leave the other as it was.
        half = size // 2
        after = observed([size - 1] * half + rows[half:])
        return _agree([x[half:] for x in before], [x[half:] for x in after])


def _agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    if [x.shape for x in expected] != [x.shape for x in found]:
        return False
    pairs = zip(map(flat_rows, expected), map(flat_rows, found), strict=True)
    return all((x - y).norm() <= ROUNDING * (x - x.mean(0)).norm() + 1e-4 * x.norm() for x, y in pairs)


def rows_of(batch: Any, rows: list[int], size: int) -> Any:
    """Some rows of a batch of that size, in the batch's own classes."""

    def cut(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return value[rows] if value.ndim and len(value) == size else value
        if type(value) in (list, tuple) and len(value) == size and not _are_columns(value, size):
            return type(value)(value[row] for row in rows)
        return within(value)

    def within(value: Any) -> Any:
        if isinstance(value, Mapping):
            items = {key: cut(item) for key, item in value.items()}
            if not isinstance(value, MutableMapping):
                return items
            value = copy.copy(value)
            for key, item in items.items():
                value[key] = item
        elif isinstance(value, tuple | list):
            fields = [cut(item) for item in value]
            return type(value)(*fields) if hasattr(value, "_fields") else type(value)(fields)
        elif value is batch and hasattr(value, "__dict__"):
            value = copy.copy(value)
            vars(value).update({name: cut(item) for name, item in vars(value).items()})
        return value

    return cut(batch) if isinstance(batch, Tensor) else within(batch)


def _are_columns(items: Any, size: int) -> bool:
    """Whether a list holds tensors with a row for each example, and not one item for each."""
    return all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in items)


def require_rows(tensors: list[Tensor], size: int, route: Route) -> None:
    if any(len(x) != size for x in tensors):
        raise ExtendError(
            f"On a batch of {size}, {name_of(route)} does not give its layers one row for each example, though it did "
            "on the first batch. Give batches that are no larger than the first, with a label in every row."
        )
