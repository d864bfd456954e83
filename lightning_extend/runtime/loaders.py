"""The one pass over a loader: it gives what the Trainer's own loop would, and leaves the run as it would have been."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from ..batches import tensors_in
from ..graph.modes import evaluating
from ..logs import Fallbacks
from .collating import keeps_row_order, split_by_weight
from .copies import is_indexed, length_of, refuse_running_iterator, stream_copy, variant
from .epochs import first_epoch_served, is_limited, within_limit
from .randomness import OwnRandomNumbers, reseed
from .ranks import gather
from .sampling import Row, draws_of, loader_of, merged, samples_batches, shuffled
from .shards import data_sets_differ, has_distributed_sampler, ranks_have_own_rows, streams_differ
from .sources import train_loader, train_loaders, val_loaders
from .stages import Stage, as_step_gets, edits_batches, in_stage, precision
from .workers import from_shared_workers

__all__ = [
    "Loaded",
    "Pass",
    "Stage",
    "as_step_gets",
    "edits_batches",
    "is_limited",
    "precision",
    "ranks_have_own_rows",
    "reseed",
    "train_loader",
    "train_loaders",
    "val_loaders",
    "variant",
]


class Loaded(NamedTuple):
    """One batch of a pass."""

    batch: Any  # As a step gets it.
    indices: list[int] | None  # Its rows in the data set. None for a stream, or if collating changed their number.
    weights: Tensor | None  # How often the sampler draws each row, 1 on average. None if all are drawn alike.


class Pass:
    """A loader's batches as a step would get them, without touching its workers, generator or the global RNG.

    Each row that the sampler would draw in the run is read once. A batch that is None is skipped.

    Make a sharded pass on every rank at the same point, because the ranks may compare their loaders then. Reading it
    exchanges nothing, so each rank may stop early or read it again. A pass with ``shard=False`` never exchanges.

    Args:
        stage: The loop whose place it takes, as the data set and the transfer hooks see it.
        index: The ``dataloader_idx`` for those hooks.
        shard: Each row is read on one rank only, and a rank may get none. Otherwise each rank reads all that it has.
        shuffle: A fixed random order, so that the first batches of sorted data are a fair sample.
        limit: As the Trainer's ``limit_train_batches``.
        seed: For the random numbers of augmentation. By default they go on from the run's own.

    Attributes:
        batches: What is read, before the transfer hooks.
        shuffled: Whether the first rows are a fair sample of all.
    """

    def __init__(
        self,
        loader: Any,
        trainer: Trainer,
        stage: Stage = "train",
        index: int = 0,
        *,
        shard: bool = True,
        shuffle: bool = False,
        limit: float = 1.0,
        seed: int | None = None,
    ) -> None:
        refuse_running_iterator(loader)
        self._trainer = trainer
        self._stage = stage
        self._index = index
        self._seed = seed
        self._epoch = first_epoch_served(loader)
        self._fallbacks = Fallbacks()
        self._hooks_need_eval = stage != "train" and edits_batches(trainer.lightning_module, "on_before_batch_transfer")

        self.batches: Iterable[Any]
        self.shuffled = False
        self._places = slice(None)  # Which of those batches are this rank's.
        self._rows: list[list[Row]] | None = None
        self._weights: dict[Row, float] | None = None
        self._items_are_batches = False

        shard = shard and trainer.world_size > 1
        if is_indexed(loader):
            self._plan_rows(loader, shard, shuffle, limit)
        else:
            self._plan_stream(loader, shard, shuffle, limit)

    def __length_hint__(self) -> int:
        return len(range(length_of(self.batches) or 0)[self._places])

    def __iter__(self) -> Iterator[Any]:
        for _, batch in self._read():
            yield batch

    def loaded(self) -> Iterator[Loaded]:
        """The batches with their rows' indices and weights."""
        for place, batch in self._read():
            if self._rows is None:
                yield Loaded(batch, None, None)
            else:
                yield self._with_rows(batch, self._rows[place])

    def _plan_rows(self, loader: DataLoader[Any], shard: bool, shuffle: bool, limit: float) -> None:
        trainer = self._trainer
        draws = draws_of(loader, trainer, self._stage)
        shared = has_distributed_sampler(loader, trainer)
        others_weigh = False
        if shard and (draws.observed or not shared):
            ranks = gather(draws, trainer)
            shared = shared or not data_sets_differ(loader, ranks, trainer, self._stage)
            if shared:
                draws = merged(ranks)
            else:
                others_weigh = any(other.weights() for other in ranks)

        self._weights = draws.weights()
        if self._weights is None and others_weigh:  # The ranks must agree on whether there are weights.
            self._weights = dict.fromkeys(draws.rows, 1.0)

        if shuffle or (draws.unordered and is_limited(limit)):
            draws = draws.shuffled()
        rows = draws.batches
        if shard and shared:
            # A number of batches holds for each rank, and a fraction for them all.
            total = limit * trainer.world_size if isinstance(limit, int) else limit
            rows = rows[trainer.global_rank : within_limit(len(rows), total) : trainer.world_size]
        else:
            rows = rows[: within_limit(len(rows), limit)]

        if self._weights is not None and not keeps_row_order(loader, rows, trainer, self._stage):
            rows = split_by_weight(rows, self._weights)
        self._rows = rows
        self._items_are_batches = loader.batch_sampler is None and not samples_batches(loader)
        self.batches = loader_of(loader, rows)
        self.shuffled = shuffle and draws.batch_size is not None and not self._items_are_batches

    def _plan_stream(self, loader: Any, shard: bool, shuffle: bool, limit: float) -> None:
        trainer = self._trainer
        self.batches = stream_copy(loader, trainer, self._seed)
        if shuffle and isinstance(self.batches, list | tuple):
            loader = self.batches = shuffled(self.batches)

        length = length_of(self.batches)
        end = limit if isinstance(limit, int) else None
        if length is not None and limit < 1:
            end = within_limit(length, limit)
        self._places = slice(end)

        if shard and not streams_differ(loader, end, trainer, self._stage):
            self._places = slice(trainer.global_rank, end, trainer.world_size)
            self._seed = self._seed or 0  # A stream that shuffles itself must do so alike on every rank.

    def _read(self) -> Iterator[tuple[int, Any]]:
        """The reader may stop or raise at any batch, so the run has its own state back before each is given."""
        random_numbers = OwnRandomNumbers(self._trainer, self._seed)
        batches = self._transferred()
        while True:
            with random_numbers, self._as_in_the_loop():
                found = next(batches, None)
            if found is None:
                return
            yield found

    def _transferred(self) -> Iterator[tuple[int, Any]]:
        if self._seed is not None and isinstance(self.batches, DataLoader):
            self.batches.generator = torch.Generator().manual_seed(self._seed)  # It seeds the workers.
        places = self._places
        batches = from_shared_workers(self.batches, self._trainer)
        for place, batch in islice(enumerate(batches), places.start, places.stop, places.step):
            if batch is not None:
                batch = as_step_gets(batch, self._trainer.lightning_module, self._index)
            if batch is not None:
                yield place, batch

    @contextmanager
    def _as_in_the_loop(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._hooks_need_eval:
                stack.enter_context(evaluating(self._trainer.lightning_module))
            stack.enter_context(in_stage(self._trainer, self._stage, self._epoch))
            device = self._trainer.strategy.root_device.type
            if torch.is_autocast_enabled(device):  # The reader may be under autocast, which the loop's hooks are not.
                stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def _with_rows(self, batch: Any, rows: list[Row]) -> Loaded:
        sizes = [len(tensor) for tensor in tensors_in(batch).values() if tensor.ndim]
        aligned = not self._items_are_batches and (len(rows) in sizes or not sizes)
        if self._weights is None:
            return Loaded(batch, rows if aligned else None, None)

        weights = torch.tensor([self._weights[row] for row in rows], device="cpu")
        if aligned:
            return Loaded(batch, rows, weights)
        if weights.min() != weights.max():
            reason = "collating changed the number of its rows, so each gets the batch's mean weight"
            self._fallbacks.give_up("the sampler's weights within a batch", reason)
        return Loaded(batch, None, weights.mean().repeat(sizes[0] if sizes else 1))
