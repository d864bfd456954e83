"""Frozen work, kept by the content of its input. A cache serves one function at one precision, for one fit."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..batches import Inputs
from .digest import digest, raw_bytes
from .spool import Spool

Work = Callable[[Inputs], list[Tensor]]
TRIAL = 256  # lookups after the first epoch that decide whether the cache is worth keeping
KEY_BYTES = 200  # an index entry, counted against the budget


def _others(inputs: Inputs) -> list[Any]:
    return [leaf for leaf in tree_leaves((inputs.args, inputs.kwargs)) if not isinstance(leaf, Tensor)]


class Cache:
    """Switches itself off, and frees its room, if the epochs after the first bring nothing that it has seen."""

    def __init__(self, work: Work, spool: Spool) -> None:
        self.work, self.spool = work, spool
        self.on = True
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
        kept = [self.spool.keep(tensor) for tensor in tensors]
        return None if any(x is None for x in kept) else kept  # type: ignore[return-value]


class BatchCache(Cache):
    """By whole batch, so a hit has the very bits that the work would give. For validation."""

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        if not self.on or not all(isinstance(leaf, int | float | str | None) for leaf in _others(host)):
            return self.work(inputs)
        key = (digest(host.tensors), *host.kwargs, repr(_others(host)))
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

    def __init__(self, work: Work, spool: Spool) -> None:
        super().__init__(work, spool)
        self.trims = False
        self.along: list[bool] = []  # which inputs have a token axis
        self.tokens: list[bool] = []  # and which results

    def verify(self, example: Inputs, work: Work, masks_padding: bool) -> None:
        """``work`` gives the cached results first, then any others that padding or the batch must not change."""
        mask = example.mask
        if any(x.ndim == 0 or len(x) != example.size for x in example.tensors):
            self.on = False
            return
        if mask is not None and mask.ndim == 2 and mask.shape[1] > 1:
            length = mask.shape[1]
            # Half of the tokens become padding, so that a base which counts them shows it beyond rounding.
            real = torch.arange(length, device=mask.device) < (length + 1) // 2
            padded = example.map(lambda x: x * real if x is mask else x)
            first = padded.rows(slice(1)).map(lambda x: x[:, real] if x.ndim > 1 and x.shape[1] == length else x)
            tokens = _same_alone(work, padded, first)
            if tokens is not None and (masks_padding or not any(tokens)):
                self.on, self.trims, self.tokens = True, True, tokens
                self.along = [x.ndim > 1 and x.shape[1] == length for x in example.tensors]
                return
        self.on = _same_alone(work, example, example.rows(slice(1))) is not None

    def keys(self, host: Inputs) -> list[tuple[int, int]] | None:
        """A hash and a length for each row, or None if the input does not split into rows."""
        size, tensors, mask = host.size, host.tensors, host.mask
        others = _others(host)
        if any(x.ndim == 0 or len(x) != size for x in tensors) or (self.trims and len(tensors) != len(self.along)):
            return None
        if not all(isinstance(leaf, int | float | None) for leaf in others):
            return None
        width, lengths, along = 0, [0] * size, [False] * len(tensors)
        if self.trims and mask is not None:
            width, along = mask.shape[1], self.along
            lengths = ((mask != 0) * torch.arange(1, width + 1, device=mask.device)).amax(1).clamp(min=1).tolist()
        shapes = [(x.dtype, x.shape[1 + cut :]) for x, cut in zip(tensors, along, strict=True)]
        seed = xxhash.xxh3_64_intdigest(repr((shapes, along, list(host.kwargs), others)).encode())
        arrays = [raw_bytes(x).reshape(size, width if cut else 1, -1) for x, cut in zip(tensors, along, strict=True)]
        keys = []
        for row, length in enumerate(lengths):
            state = xxhash.xxh3_128(seed=seed)
            for array in arrays:
                state.update(array[row, : length or 1].data)
            keys.append((state.intdigest(), length))
        return keys

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        keys = self.keys(host) if self.on else None
        if keys is None:
            return self.work(inputs)
        rows = [self.entries.get(key) for key in keys]
        missing = [i for i, row in enumerate(rows) if row is None]
        self._count(len(keys), len(keys) - len(missing))
        if missing:
            result = self.work(inputs if len(missing) == len(keys) else inputs.rows(missing))
            self.add([keys[i] for i in missing], result)
            if len(missing) == len(keys):
                return result
            for position, i in enumerate(missing):
                rows[i] = (result, position)
        mask = inputs.mask
        return self.gather(keys, rows, inputs.tensors[0].device, 0 if mask is None else mask.shape[-1])

    def add(self, keys: list[tuple[int, int]], result: list[Tensor]) -> None:
        if self.on and (kept := self._keep(result)) is not None:
            self.spool.memory -= KEY_BYTES * len(keys)
            self.entries.update((key, (kept, position)) for position, key in enumerate(keys))

    def gather(self, keys: list[tuple[int, int]], rows: list[Any], device: torch.device, width: int) -> list[Tensor]:
        """The rows as a batch. Token axes are padded with zeros to ``width``."""
        batch = []
        for index, like in enumerate(rows[0][0]):
            parts = [block[index][position] for block, position in rows]
            if self.trims and self.tokens[index]:
                padded = like.new_zeros((len(rows), width, *like.shape[2:]), device=device)
                for row, part, (_, length) in zip(padded, parts, keys, strict=True):
                    row[:length] = part[:length]
                batch.append(padded)
            else:
                batch.append(torch.stack([part.to(device) for part in parts]))
        return batch

    def blocks(self) -> Iterator[tuple[list[tuple[int, int]], list[Tensor]]]:
        """What is kept, as arguments for another cache's ``add``."""
        grouped: dict[int, tuple[list[Tensor], dict[int, Any]]] = {}
        for key, (block, position) in self.entries.items():
            grouped.setdefault(id(block), (block, {}))[1][position] = key
        for block, keys in grouped.values():
            yield list(keys.values()), [tensor[list(keys)].cpu() for tensor in block]


def _same_alone(work: Work, batch: Inputs, first: Inputs) -> list[bool] | None:
    """Whether each result's length follows the input's, or None if the first row's results differ outside its batch."""
    together = [x[:1].double() for x in work(batch.map(torch.clone))]
    try:
        alone = [x.double() for x in work(first.map(torch.clone))]
    except Exception:  # the base's own code, which may need one length, or more than one row
        return None
    # Half precision rounds differently for each shape of batch.
    half = torch.is_autocast_enabled(batch.tensors[0].device.type) or any(
        x.itemsize < 4 for x in batch.tensors if x.is_floating_point()
    )
    tokens = []
    for a, b in zip(together, alone, strict=True):
        tokens.append(a.shape != b.shape and a.ndim > 1 and b.ndim > 1)
        a = a[:, : b.shape[1]] if tokens[-1] else a
        if a.shape != b.shape or not (a - b).norm() <= (5e-2 if half else 1e-3) * a.norm():
            return None
    return tokens
