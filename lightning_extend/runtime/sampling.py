"""Which rows a loader's sampler draws over a run, and how often."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..errors import ExtendError
from ..logs import give_up
from .copies import length_of, variant, with_copied_samplers
from .epochs import epochs_of_run, epochs_served
from .internals import overfits, wrapped_sampler
from .randomness import OwnRandomNumbers
from .stages import Stage, in_stage

Row = Any  # A key of the data set, which is nearly always an integer.

# A sampler of the user's is run epoch by epoch until one of these is reached, which takes a fraction of a second.
MOST_DRAWS = 1_000_000
MOST_EPOCHS = 1000
LEAST_SWEEPS = 4  # A large data set gets this many draws for each row instead.


@dataclass(frozen=True)
class Draws:
    """The rows that a sampler reaches, each once.

    Attributes:
        batches: The rows, in the sampler's order where it has one.
        batch_size: The size to which the rows may be regrouped. None if the user's batch sampler groups them.
        frequency: How often each row is drawn, in any unit. None if all are drawn alike.
        unordered: Whether the order is the data set's, while the sampler's own is random.
        observed: Whether the sampler had to be run, so that another process may have seen other draws.
    """

    batches: list[list[Row]]
    batch_size: int | None
    frequency: dict[Row, float] | None = None
    unordered: bool = False
    observed: bool = False

    @property
    def rows(self) -> list[Row]:
        return list(chain.from_iterable(self.batches))

    def shuffled(self) -> "Draws":
        if self.batch_size is None:
            return replace(self, batches=shuffled(self.batches))
        return replace(self, batches=_in_batches(shuffled(self.rows), self.batch_size))

    def weights(self) -> dict[Row, float] | None:
        """The frequencies, with a mean of 1."""
        if not self.frequency or math.isclose(min(self.frequency.values()), max(self.frequency.values())):
            return None
        mean = math.fsum(self.frequency.values()) / len(self.frequency)
        return {row: frequency / mean for row, frequency in self.frequency.items()}


def draws_of(loader: DataLoader[Any], trainer: Trainer, stage: Stage) -> Draws:
    """Torch's own samplers are read from their arguments. Any other is copied and run."""
    sampler, batch_size, drop_last = _parts(loader)
    if batch_size is None:
        return _observed(loader, trainer, stage, None)

    ordered = _rows_in_fixed_order(sampler, trainer, stage)
    if ordered is not None:
        # Only an order that never changes keeps the same rows in the dropped batch.
        kept = len(ordered) - len(ordered) % batch_size if drop_last else len(ordered)
        return Draws(_in_batches(ordered[:kept], batch_size), batch_size)

    frequency: dict[Row, float] | None = None
    rows: Sequence[Row]
    if _draws_as(sampler, RandomSampler):
        rows = range(len(sampler.data_source))
    elif _covers_the_ranks(sampler, trainer):
        rows = range(len(sampler.dataset))
    elif _draws_as(sampler, SubsetRandomSampler):
        frequency = dict(Counter(map(_as_row, sampler.indices)))
        rows = list(frequency)
    elif _draws_as(sampler, WeightedRandomSampler):
        frequency = _weighted_frequency(sampler)
        rows = list(frequency)
    else:
        return _observed(loader, trainer, stage, batch_size)
    return Draws(_in_batches(rows, batch_size), batch_size, frequency, unordered=True)


def merged(ranks: list[Draws]) -> Draws:
    """What the ranks' samplers draw together from one data set."""
    if all(draws == ranks[0] for draws in ranks):
        return ranks[0]
    frequency: dict[Row, float] = {}
    batches = []
    for draws in ranks:
        batches += _unseen(draws.batches, frequency)
        for row in draws.rows:
            frequency[row] = frequency.get(row, 0) + (1 if draws.frequency is None else draws.frequency[row])
    return _regrouped(replace(ranks[0], batches=batches, frequency=frequency))


def loader_of(loader: DataLoader[Any], batches: list[list[Row]]) -> Any:
    """A copy of the loader that gives exactly these batches."""
    if loader.batch_sampler is not None:
        return variant(loader, batch_sampler=batches)
    if samples_batches(loader):
        return variant(loader, sampler=batches)
    return variant(loader, sampler=[_as_key(row) for (row,) in batches])


def samples_batches(loader: DataLoader[Any]) -> bool:
    """Whether a batch sampler is given as the sampler, so that the data set is asked for a list of rows at once."""
    return loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler)


def shuffled(items: Sequence[Any]) -> list[Any]:
    """In a random order that is the same in every call and on every rank."""
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0), device="cpu")
    return [items[place] for place in order.tolist()]


def _parts(loader: DataLoader[Any]) -> tuple[Any, int | None, bool]:
    """The sampler of rows, the batch size and ``drop_last``. The size is None under the user's own batch sampler."""
    batching: Any = loader.sampler if samples_batches(loader) else loader.batch_sampler
    if batching is None:  # Each item of the data set is a whole batch.
        return wrapped_sampler(loader.sampler), 1, False
    if _draws_as(batching, BatchSampler):
        return wrapped_sampler(batching.sampler), batching.batch_size, batching.drop_last
    return None, None, False


def _draws_as(sampler: Any, kind: Any) -> bool:
    """A subclass with an ``__iter__`` of its own may draw anything."""
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _covers_the_ranks(sampler: Any, trainer: Trainer) -> bool:
    return _draws_as(sampler, DistributedSampler) and sampler.num_replicas == trainer.world_size


def _rows_in_fixed_order(sampler: Any, trainer: Trainer, stage: Stage) -> range | None:
    if _draws_as(sampler, SequentialSampler):
        return range(len(sampler.data_source))
    if _draws_as(sampler, RandomSampler) and stage == "train" and overfits(trainer):
        return range(len(sampler.data_source))
    if _covers_the_ranks(sampler, trainer) and not sampler.shuffle:
        return range(min(len(sampler.dataset), sampler.total_size))
    return None


def _weighted_frequency(sampler: WeightedRandomSampler) -> dict[Row, float]:
    rows = sampler.weights.nonzero()[:, 0]
    weights = sampler.weights[rows]
    if sampler.replacement:
        frequency = weights
    elif sampler.num_samples >= len(rows):
        frequency = torch.ones_like(weights)
    else:
        frequency = _inclusion_probability(weights, sampler.num_samples)
    return dict(zip(rows.tolist(), frequency.tolist(), strict=True))


def _inclusion_probability(weights: Tensor, drawn: int) -> Tensor:
    """Each row's chance to be among those drawn without replacement.

    Such a draw is a race in which each row arrives after an exponential time, at the rate of its weight. A row is
    drawn if it has arrived by the time at which ``drawn`` arrivals are expected.
    """
    early = drawn / weights.sum()
    late = -math.log1p(-drawn / len(weights)) / weights.min()
    for _ in range(50):
        time = early.sqrt() * late.sqrt()
        arrived = -torch.expm1(-weights * time)
        if arrived.sum() < drawn:
            early = time
        else:
            late = time
    return arrived


def _observed(loader: DataLoader[Any], trainer: Trainer, stage: Stage, batch_size: int | None) -> Draws:
    """Runs a copy of the sampler through the epochs of the run, with the same random numbers on every rank."""
    copied = with_copied_samplers(loader, trainer)
    epochs = _epochs_to_draw(loader, trainer, stage)
    most_draws = max(MOST_DRAWS, LEAST_SWEEPS * (length_of(loader.dataset) or 0))
    frequency: Counter[Row] = Counter()
    batches: list[list[Row]] = []
    drawn = 0
    with OwnRandomNumbers(trainer, seed=0):
        for epoch in epochs[:MOST_EPOCHS]:
            known = len(frequency)
            with in_stage(trainer, stage, epoch):
                for batch in _one_epoch(copied, trainer, stage, epoch, most_draws):
                    batches += _unseen([batch], frequency)
                    frequency.update(batch)
                    drawn += len(batch)
            if drawn >= most_draws:
                break
    finds_more = known < len(frequency) < (length_of(loader.dataset) or math.inf)
    if finds_more and epoch != epochs[-1] and epoch != epochs[0]:
        reason = f"it still finds new rows after {drawn} draws, and only the {len(frequency)} found so far are read"
        give_up(f"following the sampler beyond epoch {epoch}", reason)
    return _regrouped(Draws(batches, batch_size, dict(frequency), observed=True))


def _epochs_to_draw(loader: DataLoader[Any], trainer: Trainer, stage: Stage) -> range:
    if stage != "train":
        return range(trainer.current_epoch, trainer.current_epoch + 1)
    return epochs_served(loader) or range(epochs_of_run(loader, trainer) or MOST_EPOCHS + 1)


def _one_epoch(loader: DataLoader[Any], trainer: Trainer, stage: Stage, epoch: int, most: int) -> Iterator[list[Row]]:
    """The batches of rows. An epoch without a length may be endless, so it stops after ``most`` rows."""
    # These are the two samplers that Lightning tells of a new epoch.
    told = {id(sampler): sampler for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None))}
    for sampler in told.values():
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]

    batches: Iterable[Any]
    if loader.batch_sampler is not None:
        batches = loader.batch_sampler
    elif samples_batches(loader):
        batches = loader.sampler
    else:
        batches = ([key] for key in loader.sampler)

    batches = islice(batches, length_of(loader))  # A sampler may go on past the loader's length.
    may_be_endless = length_of(loader) is None
    if may_be_endless and stage == "train" and trainer.max_steps > 0:
        batches = islice(batches, trainer.max_steps * trainer.accumulate_grad_batches)
    for batch in batches:
        yield [key if type(key) is int else _as_row(key) for key in batch]
        most -= len(batch)
        if may_be_endless and most <= 0:
            return


class _KeyList(tuple[Any, ...]):
    """A list of keys that a sampler gave as one key, in a form that can be counted."""


def _as_row(key: Any) -> Row:
    if isinstance(key, Tensor | np.ndarray | np.generic):
        key = key.tolist()
    if isinstance(key, list):
        key = _KeyList(map(_as_row, key))
    try:
        hash(key)
    except TypeError:
        raise ExtendError(
            f"The loader's sampler gives a {type(key).__name__} as the key of a row, so its draws cannot be counted. "
            "Give a sampler of integers, strings, or tuples or lists of those."
        ) from None
    return key


def _as_key(row: Row) -> Any:
    return list(row) if isinstance(row, _KeyList) else row


def _unseen(batches: list[list[Row]], seen: Any) -> list[list[Row]]:
    """The batches without the rows that are in ``seen``, and without a row twice in a batch."""
    rest = ([row for row in dict.fromkeys(batch) if row not in seen] for batch in batches)
    return [batch for batch in rest if batch]


def _regrouped(draws: Draws) -> Draws:
    if draws.batch_size is None:
        return draws
    return replace(draws, batches=_in_batches(draws.rows, draws.batch_size))


def _in_batches(rows: Sequence[Row], size: int) -> list[list[Row]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]
