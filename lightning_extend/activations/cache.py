"""Frozen work, kept by the content of its input. A cache serves one function at one precision, for one fit."""

from collections.abc import Hashable, Iterator
from typing import Any

import xxhash
from torch import Tensor, nn

from ..batches import Inputs
from ..graph.digest import digest, raw_bytes
from .rowwise import Rowwise, Work
from .store import Store

TRIAL = 256  # lookups after the first epoch that decide whether the cache is worth keeping
KEY_BYTES = 200  # an index entry, counted against the budget


class Cache:
    """Switches itself off, and frees its room, if the epochs after the first bring nothing that it has seen."""

    def __init__(self, work: Work, store: Store) -> None:
        self.work, self.store = work, store
        self.on, self.full = True, False
        self.entries: dict[Hashable, Any] = {}
        self._repeating, self._lookups, self._hits = False, 0, 0

    def end_epoch(self) -> None:
        self._judge(1)
        self._repeating = bool(self.entries)

    def _count(self, lookups: int, hits: int) -> None:
        if self._repeating:
            self._lookups, self._hits = self._lookups + lookups, self._hits + hits
            self._judge(TRIAL)

    def _judge(self, enough: int) -> None:
        if self._lookups >= enough and not self._hits:
            self.on, self.entries = False, {}

    def _keep(self, tensors: list[Tensor]) -> list[Tensor] | None:
        kept = [self.store.keep(tensor) for tensor in tensors]
        self.full = any(x is None for x in kept)
        return None if self.full else kept  # type: ignore[return-value]


class BatchCache(Cache):
    """By whole batch, so a hit has the very bits that the work would give. For validation."""

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        if not self.on or not all(isinstance(leaf, int | float | str | None) for leaf in host.others):
            return self.work(inputs)
        key = (digest(host.tensors), *host.kwargs, repr(host.others))
        kept = self.entries.get(key)
        self._count(host.size, kept is not None)
        if kept is not None:
            return [tensor.to(inputs.tensors[0].device) for tensor in kept]
        result = self.work(inputs)
        if self.on and (kept := self._keep(result)) is not None:
            self.entries[key] = kept
        return result


class RowCache(Cache):
    """By example, so it hits in any order and at any right padding. For training.

    A row's value depends on its batch by rounding. ``verify`` turns the cache off where it depends on it by more.
    """

    def __init__(self, work: Work, store: Store) -> None:
        super().__init__(work, store)
        self.rowwise = Rowwise(work)

    def verify(self, model: nn.Module, example: Inputs, work: Work, masks_padding: bool) -> None:
        self.rowwise.verify(model, example, work, masks_padding)
        self.on = self.rowwise.apart

    def keys(self, host: Inputs) -> list[tuple[int, int]] | None:
        """A hash and a length for each row, or None if the input does not split into rows."""
        lengths, tensors = self.rowwise.lengths(host), host.tensors
        if lengths is None:
            return None
        along = self.rowwise.along or [False] * len(tensors)
        shapes = [(x.dtype, x.shape[1 + cut :]) for x, cut in zip(tensors, along, strict=True)]
        seed = xxhash.xxh3_64_intdigest(repr((shapes, along, list(host.kwargs), host.others)).encode())
        arrays = [raw_bytes(x).reshape(*x.shape[: 1 + cut], -1) for x, cut in zip(tensors, along, strict=True)]
        keys = []
        for row, length in enumerate(lengths):
            state = xxhash.xxh3_128(seed=seed)
            for array, cut in zip(arrays, along, strict=True):
                state.update((array[row, :length] if cut else array[row]).data)
            keys.append((state.intdigest(), length))
        return keys

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        keys = self.keys(host) if self.on else None
        if keys is None:
            return self.rowwise(inputs, host)
        rows: list[Any] = [self.entries.get(key) for key in keys]
        missing, lengths = [i for i, row in enumerate(rows) if row is None], [length for _, length in keys]
        self._count(len(keys), len(keys) - len(missing))
        for piece, result in self.rowwise.pieces(inputs, lengths, missing) if missing else ():
            self.add([keys[i] for i in piece], result)
            for position, i in enumerate(piece):
                rows[i] = (result, position)
        batch = self.rowwise.join(rows, lengths, inputs.tensors[0].device, inputs.width)
        if batch is None:
            self.on, self.entries = False, {}
        return batch or self.work(inputs)

    def add(self, keys: list[tuple[int, int]], result: list[Tensor]) -> None:
        if self.on and (kept := self._keep([x.contiguous() for x in result])) is not None:
            self.store.memory -= KEY_BYTES * len(keys)
            self.entries.update((key, (kept, position)) for position, key in enumerate(keys))

    def blocks(self) -> Iterator[tuple[list[tuple[int, int]], list[Tensor]]]:
        """What is kept, as arguments for another cache's ``add``."""
        grouped: dict[int, tuple[list[Tensor], dict[int, Any]]] = {}
        for key, (block, position) in self.entries.items():
            grouped.setdefault(id(block), (block, {}))[1][position] = key
        for block, keys in grouped.values():
            yield list(keys.values()), [tensor[list(keys)].cpu() for tensor in block]
