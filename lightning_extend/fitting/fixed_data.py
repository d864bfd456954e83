"""``cache="dataset"``: the Trainer draws row indices, and a step finds each row's activations and target by them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader

from ..activations.store import sent_to
from ..batches import Inputs
from ..errors import ExtendError
from ..graph.digest import digest
from ..model.halves import Frozen
from ..runtime.fit_loop import has_transfer_hooks, load_rows, training_on
from ..runtime.loaders import reseed
from ..runtime.ranks import gather
from .data import Batch, TrainingData
from .forward import CachedForward

SPOT_CHECKS = 8  # So many batches are remembered, to be read again.
SPOT_CHECK_SEED = 7919  # Any that the run itself is unlikely to use.


class RowIndices:
    """Stands for a training batch."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices


class FixedData:
    def __init__(self, forward: CachedForward, data: TrainingData) -> None:
        self.forward, self.data, self.loader, self.trainer = forward, data, data.loader, data.trainer
        if not isinstance(self.loader, DataLoader) or data.is_stream or not self.loader.batch_size:
            raise ExtendError(
                "cache='dataset' needs a DataLoader with a batch_size on an indexed data set. Use 'auto'."
            )
        if has_transfer_hooks(self.trainer):
            raise ExtendError("cache='dataset' would skip your batch transfer hooks. Use cache='auto'.")
        self._known: dict[int, tuple[Any, Tensor]] = {}  # A row's key in the cache and its target, by its index.
        self._digests: list[tuple[list[int], str]] = []

    def scan(self) -> Iterator[Batch]:
        """The training data, of which it notes each row's key and target."""
        for batch in self.data.scan("Reading the data"):
            if batch.indices is not None:  # Rows that cannot be told apart here are loaded in each epoch.
                self._note(batch, batch.indices)
            yield batch
        self.spot_check()

    def _note(self, batch: Batch, indices: list[int]) -> None:
        rows = self.forward.row_cache
        keys = rows.keys(batch.host)
        # A step rebuilds the mask from the lengths, so only plain right padding will do.
        is_plain = batch.host.mask is None or rows.rowwise.drops_padding(batch.host)
        if keys is not None and len(keys) == len(indices) and is_plain:
            for index, key, target in zip(indices, keys, batch.labels.to("cpu", copy=True), strict=True):
                self._known[index] = key, target
        if len(self._digests) < SPOT_CHECKS:
            self._digests.append((indices, _digest(batch)))

    def share_between_ranks(self) -> None:
        for known in gather(self._known, self.trainer):
            self._known |= known

    def standing_in(self) -> AbstractContextManager[None]:
        """Meanwhile the Trainer gets row indices, in the order of the loader's own sampler."""
        loader = self.loader
        sampling = {name: getattr(loader, name) for name in ("batch_size", "sampler", "drop_last", "generator")}
        stand_in: Any = DataLoader(range(len(loader.dataset)), collate_fn=RowIndices, **sampling)  # type: ignore[arg-type]
        stand_in.original = loader
        return training_on(stand_in, self.trainer)

    def spot_check(self) -> None:
        """Reads a batch again, with other random numbers, before the first epoch and after 1, 2, 4, ... of them."""
        epoch = self.trainer.current_epoch
        if not self._digests or epoch.bit_count() > 1:
            return
        indices, before = self._digests[epoch.bit_length() % len(self._digests)]
        with isolate_rng():
            reseed(SPOT_CHECK_SEED + epoch)
            batch = self._load(indices)
        if batch is None or _digest(batch) != before:
            raise ExtendError(
                f"cache='dataset' says that the data are fixed, but rows {indices[:3]}... differ when read again. "
                "Use cache='auto', which is right under augmentation."
            )

    def recall(self, indices: list[int]) -> tuple[Batch, Frozen] | None:
        """Those rows with their frozen half: from the cache, or else from the loader. None if the loader skips them."""
        cached = self._cached(indices)
        if cached is not None:
            return cached
        batch = self._load(indices)
        return None if batch is None else (batch, self.forward.frozen(batch))

    def _cached(self, indices: list[int]) -> tuple[Batch, Frozen] | None:
        cache, device = self.forward.row_cache, self.trainer.strategy.root_device
        if any(index not in self._known for index in indices):
            return None
        keys, targets = zip(*(self._known[index] for index in indices), strict=True)
        if any(key not in cache.entries for key in keys):
            return None
        lengths = [length for _, length in keys]
        width = max(lengths)
        flat = cache.rowwise.join([cache.entries[key] for key in keys], lengths, device, width)
        if not flat:
            return None
        real = torch.arange(width) < torch.tensor(lengths)[:, None]
        inputs = Inputs((), {"attention_mask": sent_to(real, device)} if width else {})
        target = sent_to(torch.stack(targets), device)
        return Batch(inputs, inputs, target), self.forward.train_halves.unpack(flat)

    def _load(self, indices: list[int]) -> Batch | None:
        raw = load_rows(self.loader, indices, self.trainer)
        return None if raw is None else self.data.reader.read(raw)


def _digest(batch: Batch) -> str:
    return digest([*batch.host.tensors, batch.labels])
