"""Batches with their frozen work done, at most once."""

import math
from collections.abc import Iterator, Sized
from operator import length_hint
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..activations.cache import BatchCache, RowCache
from ..activations.rowwise import Rowwise
from ..activations.store import Store
from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.digest import digest
from ..model.split import Split
from ..reporting.terminal import progress
from ..runtime.loaders import Pass, as_step_gets, edits_batches, is_limited, reseed, train_loader, variant
from ..runtime.ranks import gather
from .base import ExtendModule

CacheMode = Literal["auto", "dataset", False]
TRIAL_BATCHES = 16  # read under fast_dev_run, as one batch seldom holds every class


class Batch(NamedTuple):
    inputs: Inputs
    host: Inputs  # the same before it moved to the device, where hashing it costs no wait
    raw: Any

    def only(self, kept: Tensor) -> Iterator["Batch"]:
        """The batch with those examples alone, and no target. Nothing if there are none."""
        if rows := kept.nonzero()[:, 0].tolist():
            inputs = self.inputs.rows(rows)
            yield Batch(inputs, inputs if self.host is self.inputs else self.host.rows(rows), inputs)


class Rows:
    """Stands for a training batch under ``cache="dataset"``: the indices of its rows."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices


class Feed:
    """The caches of one fit. Outside ``fit`` it caches nothing."""

    def __init__(self, module: ExtendModule, io: ModelIO, training: Split, judging: Split, memory: float) -> None:
        self.module, self.io, self.training, self.judging = module, io, training, judging
        self.store = store = Store(memory)
        self.rows, self.batches = RowCache(training.frozen, store), BatchCache(judging.frozen, store)
        self.rows.on = self.batches.on = False
        self.once = Rowwise(training.frozen)  # for a solver's single pass
        self._fixed: dict[int, tuple[Any, Tensor]] = {}  # a row's cache key and target, by index in the data set
        self._witnesses: list[tuple[list[int], str]] = []
        self._source: tuple[Any, str] | None = None

    def read(self, raw: Any) -> Batch:
        inputs = self.io.get_inputs(raw, self.module)
        host = self.module.on_host(raw)
        return Batch(inputs, inputs if host is raw else self.io.get_inputs(host, self.module), raw)

    def move(self, raw: Any) -> Batch:
        """Reads a batch that is not on the device yet."""
        return self.read(as_step_gets(raw, self.module))

    def scan(self, loader: Any, description: str, **options: Any) -> Iterator[Batch]:
        """One more pass over a loader."""
        for raw in progress(Pass(loader, self.module.trainer, **options), description):
            yield self.read(raw)

    def training_options(self) -> dict[str, Any]:
        """What keeps a pass to the data that the Trainer would train on."""
        trainer = self.module.trainer
        limit, endless = trainer.limit_train_batches, self.endless(train_loader(trainer))
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return {"limit": max(limit, TRIAL_BATCHES), "shuffle": True}
        return {"limit": trainer.max_steps * trainer.accumulate_grad_batches if endless else limit}

    def endless(self, loader: Any) -> bool:
        """Whether, for all that is known, only ``max_steps`` ends the first epoch."""
        trainer, dataset = self.module.trainer, getattr(loader, "dataset", loader)
        return not isinstance(dataset, Sized) and trainer.max_steps > 0 and not is_limited(trainer.limit_train_batches)

    def repeats(self, loader: Any) -> bool:
        """Whether a batch is the same when read with other random numbers."""
        passes = (Pass(loader, self.module.trainer, shard=False, limit=1, seed=seed) for seed in (1, 2))
        first, second = ([digest(self.read(raw).host.tensors) for raw in batches] for batches in passes)
        return first == second

    def covers(self, loader: Any) -> bool:
        """Whether the run is long enough to meet every row."""
        trainer = self.module.trainer
        steps = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
        epochs = length_hint(loader) * (trainer.max_epochs or 0)
        batches = min(count if count > 0 else math.inf for count in (steps, epochs))
        whole = length_hint(Pass(loader, self.module.trainer, shard=False))
        return 0 < whole <= batches + 1 and not is_limited(trainer.limit_train_batches)

    def extracted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Fills the cache on the way. In a scan's fixed order a row has the same bits after a resume."""
        for batch in batches:
            if self.rows.on and not self.rows.full:
                self.rows(batch.inputs, batch.host)
            yield batch

    def share(self) -> None:
        """Gives each rank what the others extracted, because the next shuffle deals the rows out anew."""
        if (trainer := self.module.trainer).world_size > 1:
            blocks = self.rows.blocks() if self.rows.on else iter(())
            while any(received := gather(next(blocks, None), trainer)):
                for rank, block in enumerate(received):
                    if block is not None and rank != self.module.global_rank:
                        self.rows.add(block[0], [x.to(self.module.device) for x in block[1]])
            self._fixed = {index: row for fixed in gather(self._fixed, trainer) for index, row in fixed.items()}

    # cache="dataset"

    def fix(self, loader: Any) -> Iterator[Batch]:
        """A scan that notes each row's key and target. The Trainer then gets row indices in place of the loader."""
        trainer = self.module.trainer
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
            raise ExtendError(
                "cache='dataset' needs a DataLoader with a batch_size on an indexed data set. Use 'auto'."
            )
        if edits_batches(self.module, "on_before_batch_transfer"):
            raise ExtendError("cache='dataset' would skip your batch transfer hooks. Use cache='auto'.")
        options = self.training_options()
        order: Any = Pass(loader, self.module.trainer, **options).batches
        for indices, batch in zip(order.batch_sampler, self.scan(loader, "Reading the data", **options), strict=True):
            keys, target = self.rows.keys(batch.host), self.io.get_target(batch.raw)
            # A step rebuilds the mask from the lengths, so only plain right padding will do.
            plain = batch.host.mask is None or self.rows.rowwise.drops_padding(batch.host)
            if keys is not None and len(keys) == len(indices) and plain:
                self._fixed.update(zip(indices, zip(keys, target.cpu(), strict=True), strict=True))
            if len(self._witnesses) < 8:
                self._witnesses.append((indices, digest([*batch.host.tensors, target])))
            yield batch
        self.loader, source = loader, trainer.fit_loop._data_source
        self.spot_check()
        kept = {name: getattr(loader, name) for name in ("sampler", "drop_last", "generator")}
        stand_in: Any = DataLoader(range(len(loader.dataset)), loader.batch_size, collate_fn=Rows, **kept)  # type: ignore[arg-type]
        stand_in.original = loader
        self._source, source.instance = (source.instance, source.name), stand_in

    def spot_check(self) -> None:
        """Reads a batch again, with other random numbers, before the first epoch and after 1, 2, 4, ... of them."""
        epoch = self.module.current_epoch
        if self._witnesses and epoch & (epoch - 1) == 0:
            indices, before = self._witnesses[epoch.bit_length() % len(self._witnesses)]
            with isolate_rng():
                reseed(7919 + epoch)
                batch = self.load(indices)
            if digest([*batch.host.tensors, self.io.get_target(batch.raw)]) != before:
                raise ExtendError(
                    f"cache='dataset' says that the data are fixed, but rows {indices[:3]}... differ when read again. "
                    "Use cache='auto', which is right under augmentation."
                )

    def load(self, indices: list[int]) -> Batch:
        loader = variant(self.loader, batch_sampler=[indices], num_workers=0, prefetch_factor=None, timeout=0)
        return self.move(next(iter(loader)))

    def step(self, raw: Any, frozen: bool = True) -> tuple[Inputs, Tensor, list[Tensor]]:
        """A training batch's inputs, target and frozen work."""
        if isinstance(raw, Rows):
            known = [self._fixed.get(index, (None, None)) for index in raw.indices]
            keys, targets = map(list, zip(*known, strict=True))
            rows: list[Any] = [self.rows.entries.get(key) for key in keys]
            if None not in rows:
                device, lengths = self.module.device, [length for _, length in keys]
                real = torch.arange(width := max(lengths)) < torch.tensor(lengths)[:, None]
                inputs = Inputs((), {"attention_mask": real.to(device, non_blocking=True)} if width else {})
                if joined := self.rows.rowwise.join(rows, lengths, device, width):
                    return inputs, torch.stack(targets).to(device, non_blocking=True), joined
        batch = self.load(raw.indices) if isinstance(raw, Rows) else self.read(raw)
        return batch.inputs, self.io.get_target(batch.raw), self.rows(batch.inputs, batch.host) if frozen else []

    def close(self) -> None:
        if self._source is not None:
            source = self.module.trainer.fit_loop._data_source
            source.instance, source.name = self._source
