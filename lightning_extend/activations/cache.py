"""Frozen work, kept by the content of its input. A cache serves one function at one precision, for one fit."""

from collections.abc import Hashable, Iterator
from typing import Any

import xxhash
from torch import Tensor, nn

from ..batches import Inputs
from ..graph.digest import digest, raw_bytes
from ..logs import Fallbacks
from .row_check import Work
from .rowwise import Rowwise
from .store import Store

RowKey = tuple[int, int]  # A row's hash and its length.
KEY_BYTES = 200  # An entry of the index, counted against the budget.

TRIAL = 256  # So many rows of a later epoch without one hit show that every row is augmented.
# Where an epoch is a sample of fixed rows, the hit rate rises with each one. Under augmentation it levels off.
HIT_RATE_PER_EPOCH = 0.05
ENOUGH_HIT_RATE = 0.4
MOST_EPOCHS_KEPT = 10  # A cache that holds this many epochs' rows is being fed new views without end.
BARREN_EPOCHS = 2  # One epoch without a hit may just have read another loader.


class Cache:
    """Results in a store, by key. A cache that does not pay switches itself off, frees its room and says why.

    Attributes:
        full: Whether the last result found no room.
    """

    name = "the cache"

    def __init__(self, work: Work, store: Store, *, on: bool = True) -> None:
        self.work = work
        self.store = store
        self.on = on
        self.full = False
        self.entries: dict[Hashable, Any] = {}
        self._fallbacks = Fallbacks()

    def _switch_off(self, reason: str) -> None:
        self.on = False
        self.entries = {}
        self._fallbacks.give_up(self.name, reason)

    def _keep(self, tensors: list[Tensor], keys: int) -> list[Tensor] | None:
        kept = []
        for tensor in tensors:
            copy = self.store.keep(tensor, overhead=KEY_BYTES * keys // len(tensors))
            self.full = copy is None
            if copy is None:
                return None
            kept.append(copy)
        return kept


class BatchCache(Cache):
    """By whole batch, so a hit has the very bits that the work would give. For validation.

    A hit gives the kept tensors themselves, which the caller must not edit.
    """

    name = "the cache of whole batches"

    def __init__(self, work: Work, store: Store, *, on: bool = True) -> None:
        super().__init__(work, store, on=on)
        self._asked: set[Hashable] = set()
        self._held: set[Hashable] = set()  # The keys at the end of the last epoch.
        self._barren_epochs = 0

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        key = self._key(host) if self.on else None
        if key is None:
            return self.work(inputs)
        self._asked.add(key)
        if key in self.entries:
            kept, devices = self.entries[key]
            return [tensor.to(device) for tensor, device in zip(kept, devices, strict=True)]
        results = self.work(inputs)
        kept = self._keep(results, keys=1)
        if kept is not None:
            self.entries[key] = (kept, [result.device for result in results])
        return results

    def end_epoch(self) -> None:
        """Forgets what this epoch did not ask for, since shuffled or augmented batches never come back."""
        if not self._asked:
            return
        if self._held:
            self._barren_epochs = 0 if self._held & self._asked else self._barren_epochs + 1
        self.entries = {key: entry for key, entry in self.entries.items() if key in self._asked}
        self._held = set(self.entries)
        self._asked = set()
        if self._barren_epochs >= BARREN_EPOCHS:
            self._switch_off(f"no batch came back in {BARREN_EPOCHS} epochs, as under shuffling or augmentation")

    def _key(self, host: Inputs) -> Hashable | None:
        for leaf in host.others:
            if not isinstance(leaf, int | float | str | bytes | None):
                reason = f"an input is a {type(leaf).__name__}, whose content cannot be compared"
                self._fallbacks.give_up(f"{self.name} for some of them", reason)
                return None
        return digest(host.tensors), _nesting(host)


class RowCache(Cache):
    """By example, so it hits in any order and at any right padding. For training.

    A row's value depends on its batch by rounding. ``verify`` turns the cache off where it depends on it by more.
    """

    name = "the cache of training rows"

    def __init__(self, work: Work, store: Store, *, on: bool = True) -> None:
        super().__init__(work, store, on=on)
        self.rowwise = Rowwise(work)
        self._epochs_kept = 0
        self._lookups = 0  # In this epoch.
        self._hits = 0
        self._grows = True

    def verify(self, model: nn.Module, example: Inputs, work: Work, masks_padding: bool) -> None:
        self.rowwise.verify(model, example, work, masks_padding)
        self.on = self.rowwise.apart

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        keys = self.keys(host) if self.on else None
        if keys is None:
            return self.rowwise(inputs, host)
        rows: list[Any] = [self.entries.get(key) for key in keys]
        missing = [place for place, row in enumerate(rows) if row is None]
        lengths = [length for _, length in keys]
        self._count(len(keys), len(keys) - len(missing))

        if missing:
            for places, results in self.rowwise.pieces(inputs, lengths, missing):
                self.add([keys[place] for place in places], results)
                for position, place in enumerate(places):
                    rows[place] = (results, position)
        batch = self.rowwise.join(rows, lengths, inputs.tensors[0].device, inputs.width)
        if batch is None:  # The join has said why.
            self.on = False
            self.entries = {}
            return self.work(inputs)
        return batch

    def keys(self, host: Inputs) -> list[RowKey] | None:
        """A key for each row, or None if the input does not split into rows."""
        lengths = self.rowwise.lengths(host)
        if lengths is None:
            return None
        tensors = host.tensors
        along = self.rowwise.plan.along or (False,) * len(tensors)
        kinds = []
        arrays = []
        for tensor, has_tokens in zip(tensors, along, strict=True):
            leading = 2 if has_tokens else 1
            kinds.append((tensor.dtype, tensor.shape[leading:], has_tokens))
            arrays.append(raw_bytes(tensor).reshape(*tensor.shape[:leading], -1))
        seed = xxhash.xxh3_64_intdigest(f"{kinds}{_nesting(host)}".encode())

        keys = []
        for row, length in enumerate(lengths):
            state = xxhash.xxh3_128(seed=seed)
            for array, has_tokens in zip(arrays, along, strict=True):
                state.update((array[row, :length] if has_tokens else array[row]).data)
            keys.append((state.intdigest(), length))
        return keys

    def add(self, keys: list[RowKey], results: list[Tensor]) -> None:
        if not (self.on and self._grows):
            return
        kept = self._keep([result.contiguous() for result in results], len(keys))
        if kept is not None:
            self.entries.update((key, (kept, position)) for position, key in enumerate(keys))

    def blocks(self) -> Iterator[tuple[list[RowKey], list[Tensor]]]:
        """What is kept, as arguments for another cache's ``add``."""
        blocks: dict[int, list[Tensor]] = {}
        keys_by_position: dict[int, dict[int, Any]] = {}
        for key, (block, position) in self.entries.items():
            blocks[id(block)] = block
            keys_by_position.setdefault(id(block), {})[position] = key
        for name, block in blocks.items():
            keys = keys_by_position[name]
            yield list(keys.values()), [tensor[list(keys)].cpu() for tensor in block]

    def end_epoch(self) -> None:
        if self.on and self._epochs_kept and self._lookups:
            self._judge_epoch()
        if self.entries:
            self._epochs_kept += 1
        self._lookups = 0
        self._hits = 0

    def _count(self, lookups: int, hits: int) -> None:
        self._lookups += lookups
        self._hits += hits
        if self._epochs_kept and self._lookups >= TRIAL and not self._hits:
            self._switch_off(f"none of {self._lookups} rows had been seen before, as under random augmentation")

    def _judge_epoch(self) -> None:
        hit_rate = self._hits / self._lookups
        wanted = min(HIT_RATE_PER_EPOCH * self._epochs_kept, ENOUGH_HIT_RATE)
        # A full cache misses for want of room, and costs no more than it has taken.
        if not self._hits or (hit_rate < wanted and not self.full):
            self._switch_off(f"only {hit_rate:.0%} of an epoch's rows had been seen before, as under augmentation")
        elif hit_rate < 1 and len(self.entries) > MOST_EPOCHS_KEPT * self._lookups:
            self._grows = False
            reason = f"it holds the rows of {MOST_EPOCHS_KEPT} epochs, and {1 - hit_rate:.0%} of the last were new"
            self._fallbacks.give_up(f"adding to {self.name}", reason)


def _nesting(value: Any) -> str:
    """All about a model's inputs but their tensors: containers, names, order and plain values."""
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, dict):
        parts = [f"{name!r}: {_nesting(item)}" for name, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [_nesting(item) for item in value]
    else:
        return repr(value)
    return f"{type(value).__name__}({', '.join(parts)})"
