"""The features of the whole training data, for a solver."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..activations.store import Column
from ..errors import ExtendError
from ..graph.modes import device_of, full_precision
from ..logs import give_up
from ..model.halves import Frozen
from ..runtime.ranks import gather
from .data import Batch
from .forward import CachedForward


class Features:
    """Named columns of tensors with a row for each label, appended batch by batch within the memory budget."""

    def __init__(self, forward: CachedForward, trainer: Trainer) -> None:
        self.forward, self.trainer = forward, trainer
        self._columns: dict[str, Column] = {}
        self._examples = 0

    def extract(self, batch: Batch) -> Frozen:
        """A batch's frozen half, checked."""
        frozen = self.forward.frozen(batch)
        self.check([*frozen.features, frozen.classifier_input, frozen.old], batch)
        return frozen

    def check(self, tensors: list[Tensor | None], batch: Batch) -> None:
        check_finite([x for x in tensors if x is not None], self._examples, batch.ids)
        self._examples += batch.inputs.size

    def append(self, **columns: Tensor) -> None:
        for name, rows in columns.items():
            if name not in self._columns:
                self._columns[name] = self.forward.store.column()
            self._columns[name].append(rows)

    def columns(self, spare: int = 0) -> dict[str, Tensor]:
        """This rank's rows. A rank that read no batch gets empty columns of the right kind.

        The column ``x`` has room for ``spare`` more rows, which ``extended`` can then add without a copy of the rest.
        """
        if "x" in self._columns:
            self._columns["x"].reserve(spare)
        columns = {name: column.tensor() for name, column in self._columns.items()}
        if "x" in columns:
            self._room = columns["x"]
            columns["x"] = self._room[: len(self._room) - spare]
        empty = gather({name: rows[:0].clone() for name, rows in columns.items()}, self.trainer)
        return max(empty, key=len) | columns

    def extended(self, x: Tensor, more: Tensor) -> Tensor:
        """The column ``x`` with these rows after it."""
        if not len(more):
            return x
        joined = self._room[: len(x) + len(more)]
        joined[len(x) :] = more
        return joined


def solve_alone(extension: Any, rows: dict[str, Tensor], earlier: list[Any], trainer: Trainer) -> None:
    """For an extension with a ``solve`` of its own, which sees all ranks' rows."""
    shares, device = gather(rows, trainer), device_of(extension)
    if any((share["weight"] != 1).any() for share in shares):
        give_up("the sampler's weights", f"{type(extension).__name__} counts each example once")
    x, y, old = (torch.cat([share[name] for share in shares]).to(device) for name in ("x", "y", "old"))
    with full_precision(x):
        extension.solve(x, y, old, earlier)


def check_finite(features: list[Tensor], start: int, ids: list[Any] | None = None) -> None:
    """``start`` is how many examples came before this batch."""
    for x in features:
        if x.sum().isfinite():  # That costs far less than a test of each number, but a sum may overflow.
            continue
        finite = x.isfinite().flatten(1).all(1)
        if not finite.all():
            row = int(finite.int().argmin())
            which = f"the example {ids[row]!r}" if ids else f"example {start + row} of a pass over the data"
            raise ExtendError(
                f"The base's features are NaN or infinite for {which}. Look for NaN in the inputs, "
                "for inputs that were not normalised, or for overflow in half precision."
            )
