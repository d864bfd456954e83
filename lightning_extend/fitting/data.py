"""A Trainer's data as inputs and targets."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from operator import length_hint
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.digest import digest, example_keys
from ..reporting.terminal import progress
from ..runtime.copies import is_indexed
from ..runtime.epochs import epochs_of_run
from ..runtime.internals import reload_interval
from ..runtime.loaders import Loaded, Pass, Stage, is_limited, train_loader, train_loaders
from ..runtime.ranks import gather
from ..runtime.sampling import draws_of
from ..runtime.sources import UNSTATED_EPOCHS
from ..runtime.transfer import HostCopies

STUDIED_LOADERS = 16  # Before gradient steps, which meet every reloaded loader anyway, so many are read.
TRIAL_BATCHES = 16  # So many are read under fast_dev_run, as one batch seldom holds every class.


@dataclass
class Batch:
    inputs: Inputs
    host: Inputs  # The same before it moved to the device, where hashing it costs no wait.
    target: Tensor | None
    ids: list[Any] | None = None  # The user's names for the examples.
    indices: list[int] | None = None  # Their rows in the data set.
    weights: Tensor | None = None  # How often the sampler draws each, if not all alike.

    @cached_property
    def keys(self) -> Tensor:
        """A number for each example's content, on the host."""
        return example_keys(self.host)

    @property
    def labels(self) -> Tensor:
        """The target of a batch that was read as labelled."""
        assert self.target is not None
        return self.target

    def example_weights(self) -> Tensor:
        return torch.ones(self.inputs.size, dtype=torch.float32) if self.weights is None else self.weights.float()

    def only(self, kept: Tensor) -> Iterator["Batch"]:
        """The batch with those examples alone. Nothing if there are none."""
        rows = kept.nonzero()[:, 0].tolist()
        if len(rows) == self.inputs.size:
            yield self
        elif rows:
            inputs = self.inputs.rows(rows)
            host = inputs if self.host is self.inputs else self.host.rows(rows)
            target, weights = (None if x is None else x[rows] for x in (self.target, self.weights))
            ids = None if self.ids is None else [self.ids[row] for row in rows]
            yield Batch(inputs, host, target, ids, weights=weights)


class _LoadedBatches:
    """Tells a progress bar how many batches are to come."""

    def __init__(self, batches: Pass) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Loaded]:
        return self.batches.loaded()

    def __length_hint__(self) -> int:
        return length_hint(self.batches)


class BatchReader:
    """Reads the batches of one run of a Trainer, as ``model`` takes them."""

    def __init__(self, trainer: Trainer, io: ModelIO, model: nn.Module) -> None:
        self.trainer, self.io, self.model = trainer, io, model
        self.host_copies = HostCopies()

    def read(self, raw: Any, labelled: bool | None = True) -> Batch:
        """``labelled`` says whether there is a target. With None, one is taken if it is there."""
        inputs = self.io.get_inputs(raw, self.model)
        on_host = self.host_copies.on_host(raw)
        host = inputs if on_host is raw else self.io.get_inputs(on_host, self.model)
        if labelled is None:
            labelled = self.io.has_target(raw)
        return Batch(inputs, host, self.io.get_target(raw) if labelled else None)

    def scan(
        self,
        loader: Any,
        description: str,
        stage: Stage = "train",
        index: int = 0,
        labelled: bool | None = True,
        **options: Any,
    ) -> Iterator[Batch]:
        """One more pass over a loader. The options are those of ``Pass``."""
        batches = Pass(loader, self.trainer, stage, index, **options)
        for loaded in progress(_LoadedBatches(batches), description):
            yield self._with_origin(self.read(loaded.batch, labelled), loaded)

    def _with_origin(self, batch: Batch, loaded: Loaded) -> Batch:
        if loaded.weights is not None and len(loaded.weights) != batch.inputs.size:
            raise ExtendError(
                f"The sampler draws some rows more often than others, and collate_fn made {batch.inputs.size} examples "
                f"of {len(loaded.weights)} rows, so their weights are unknown. Filter the rows in the data set."
            )
        return replace(batch, ids=self.io.get_ids(loaded.batch), indices=loaded.indices, weights=loaded.weights)

    def first_input(self, loaders: Iterable[Any]) -> Inputs:
        """Of held-out data, from which a module that has seen no input takes its size."""
        for index, loader in enumerate(loaders):
            for batch in self.scan(loader, "Reading a batch", "val", index, labelled=False, shard=False):
                return batch.inputs
        raise ExtendError("There is no batch to size the new part from. Give example=, or data to fit on.")

    def repeats(self, loader: Any, stage: Stage = "train") -> bool:
        """Whether a batch is the same when read with other random numbers."""

        def first_batch(seed: int) -> list[str]:
            batches = self.scan(loader, "Reading a batch", stage, labelled=False, shard=False, seed=seed)
            return [digest(batch.host.tensors) for batch in islice(batches, 1)]

        return first_batch(1) == first_batch(2)


class TrainingData:
    """The data that the Trainer would train on: within its limits, and from every loader that it would reload."""

    def __init__(self, reader: BatchReader) -> None:
        self.reader, self.trainer = reader, reader.trainer
        self.loader = train_loader(self.trainer)
        if isinstance(self.loader, Mapping | list | tuple):
            raise ExtendError(
                f"Lightning reads a {type(self.loader).__name__} as several training loaders, and this module takes "
                "one. Join data sets with ConcatDataset, or wrap ready batches as DataLoader(batches, batch_size=None)."
            )
        self.is_limited = is_limited(self.trainer.limit_train_batches)
        self.is_stream = isinstance(getattr(self.loader, "dataset", None), IterableDataset)
        self.reloads = bool(reload_interval(self.trainer))

    @cached_property
    def first(self) -> Batch:
        """The first batch, the same on every rank."""
        return self.first_of(limit=self.trainer.limit_train_batches)

    def first_of(self, **options: Any) -> Batch:
        batches = self.reader.scan(self.loader, "Reading a batch", shard=False, **options)
        batch = next(batches, None)
        if batch is None:
            raise ExtendError("The training data is empty. Check the loader and limit_train_batches.")
        return batch

    def scan(self, description: str, most_loaders: int | None = None, **options: Any) -> Iterator[Batch]:
        """Each example once, however many epochs would show it. The options are those of ``Pass``."""
        options = self._limits() | options
        if not self.reloads:
            yield from self.reader.scan(self.loader, description, **options)
            return
        # With the same random numbers each time, a loader that comes back gives the same rows.
        options.setdefault("seed", 0)
        seen = torch.empty(0, dtype=torch.long)
        for loader in islice(train_loaders(self.trainer), most_loaders):
            keys = [seen[:0]]
            for batch in self.reader.scan(loader, description, **options):
                keys.append(batch.keys)
                yield from batch.only(~torch.isin(batch.keys, seen))
            shares = gather(torch.cat(keys), self.trainer) if options.get("shard", True) else keys
            seen = torch.cat([seen, *shares]).unique()

    def _limits(self) -> dict[str, Any]:
        trainer = self.trainer
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return {"limit": max(trainer.limit_train_batches, TRIAL_BATCHES), "shuffle": True}
        if self.is_endless:
            return {"limit": trainer.max_steps * trainer.accumulate_grad_batches}
        limit = trainer.limit_train_batches * self._epochs_with_other_rows()
        return {"limit": limit if isinstance(limit, int) else min(1.0, limit)}

    def _epochs_with_other_rows(self) -> int:
        """Under a limit, each epoch of a shuffled loader shows other rows."""
        if not self.is_limited or self.reloads or not is_indexed(self.loader):
            return 1
        if not draws_of(self.loader, self.trainer, "train").unordered:
            return 1
        epochs = epochs_of_run(self.loader, self.trainer)
        return 1 if epochs is None or epochs == UNSTATED_EPOCHS else epochs

    @property
    def is_endless(self) -> bool:
        """Whether, for all that is known, only ``max_steps`` ends the first epoch."""
        has_length = isinstance(getattr(self.loader, "dataset", self.loader), Sized)
        return not has_length and self.trainer.max_steps > 0 and not self.is_limited

    @cached_property
    def repeats(self) -> bool:
        """Whether the loader does without random augmentation."""
        return self.reader.repeats(self.loader)

    def is_covered(self) -> bool:
        """Whether the run is long enough to meet every row."""
        trainer = self.trainer
        by_steps = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
        by_epochs = length_hint(self.loader) * (trainer.max_epochs or 0)
        batches = min(count if count > 0 else math.inf for count in (by_steps, by_epochs))
        whole = length_hint(Pass(self.loader, trainer, shard=False))
        return 0 < whole <= batches + 1 and not self.is_limited

    def check_rereadable(self) -> None:
        """Call it after a whole pass."""
        if self.is_stream and next(iter(Pass(self.loader, self.trainer, shard=False)), None) is None:
            raise ExtendError(
                "The training data can be read only once, and a fit reads it several times. "
                "Give a data set whose __iter__ starts again from its first example."
            )

    @contextmanager
    def blaming_limits(self) -> Iterator[None]:
        """Adds to a complaint about the data that not all of it was read."""
        try:
            yield
        except ExtendError as error:
            if type(error) is not ExtendError or not self.is_limited:
                raise
            note = "Only the batches within limit_train_batches or fast_dev_run were read."
            raise ExtendError(f"{error} {note}") from None


@contextmanager
def blaming_inputs() -> Iterator[None]:
    """For the base's first run, whose own error would not say that it may have got the wrong thing."""
    try:
        yield
    except (TypeError, LookupError, RuntimeError, AttributeError) as error:
        raise ExtendError(
            f"The base failed on the first inputs, with {error!r}. If it was given the wrong part of the batch, "
            "set io=ModelIO(inputs=...); a function that returns (batch,) passes the batch whole."
        ) from error
