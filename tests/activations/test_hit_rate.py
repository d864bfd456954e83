"""A cache keeps what comes back, and does not grow with what never does."""

import pytest
import torch

from lightning_extend.activations.cache import BatchCache, RowCache
from lightning_extend.activations.store import GIB, Store
from lightning_extend.batches import Inputs

ROWS = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))


class Doubling:
    rows = 0

    def __call__(self, inputs):
        self.rows += inputs.size
        return [2 * inputs.tensors[0]]


def run_epochs(cache, epochs):
    """The number of entries after each epoch."""
    sizes = []
    for rows in epochs:
        for batch in rows.split(50):
            inputs = Inputs((batch,), {})
            assert torch.equal(cache(inputs, inputs)[0], 2 * batch)
        cache.end_epoch()
        sizes.append(len(cache.entries))
    return sizes


def augmented(left_alone):
    return torch.where(left_alone[:, None], ROWS, ROWS + torch.randn_like(ROWS))


@pytest.mark.parametrize("left_alone", [lambda: torch.rand(400) < 0.1, lambda: torch.arange(400) % 10 == 0])
def test_augmentation_that_leaves_a_tenth_alone_switches_the_cache_off(left_alone, caplog):
    store = Store(1)
    sizes = run_epochs(RowCache(Doubling(), store), (augmented(left_alone()) for _ in range(6)))
    assert sizes[3:] == [0, 0, 0] and store.memory.free == GIB
    assert len(caplog.records) == 1 and "the cache of training rows" in caplog.text


def test_a_cache_that_hits_half_the_time_stops_growing(caplog):
    work = Doubling()
    sizes = run_epochs(RowCache(work, Store()), (augmented(torch.arange(400) < 200) for _ in range(25)))
    assert sizes[-1] == sizes[-4] < 11 * 400 and work.rows == 200 + 25 * 200
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("epoch", "distinct"),
    [(lambda: ROWS * torch.randint(1, 4, (400, 1)), 1200), (lambda: ROWS[torch.randperm(400)[:100]], 400)],
    ids=["three views", "a quarter of the rows"],
)
def test_a_cache_whose_hit_rate_rises_is_kept(epoch, distinct, caplog):
    work = Doubling()
    run_epochs(RowCache(work, Store()), (epoch() for _ in range(15)))
    assert work.rows <= distinct and not caplog.records


def test_batches_that_never_come_back_are_forgotten(caplog):
    store = Store(1)
    sizes = run_epochs(BatchCache(Doubling(), store), (ROWS[torch.randperm(400)] for _ in range(4)))
    assert sizes == [8, 8, 0, 0] and store.memory.free == GIB
    assert len(caplog.records) == 1 and "the cache of whole batches" in caplog.text


def test_batches_that_come_back_are_kept_among_those_that_do_not(caplog):
    work = Doubling()
    sizes = run_epochs(BatchCache(work, Store()), (augmented(torch.arange(400) < 50) for _ in range(5)))
    assert sizes == [8] * 5 and work.rows == 50 + 5 * 350 and not caplog.records


def test_a_sanity_check_on_other_batches_costs_no_hits():
    work = Doubling()
    run_epochs(BatchCache(work, Store()), [-ROWS[:100], ROWS, ROWS, ROWS])
    assert work.rows == 100 + 400


@pytest.mark.parametrize("kind", [RowCache, BatchCache])
def test_a_cache_that_is_off_keeps_nothing(kind):
    assert run_epochs(kind(Doubling(), Store(), on=False), [ROWS]) == [0]


@pytest.mark.parametrize("kind", [RowCache, BatchCache])
def test_the_key_covers_nesting_and_names(kind):
    x, y = ROWS[:4], ROWS[4:8]
    calls = [
        Inputs((x, y), {}),
        Inputs(([x, y],), {}),
        Inputs(([x], [y]), {}),
        Inputs((x,), {"a": y}),
        Inputs((x,), {"b": y}),
        Inputs(({"a": x, "b": y},), {}),
        Inputs(({"b": x, "a": y},), {}),
        Inputs((x, None, y), {}),
        Inputs((x, y, None), {}),
    ]
    work = Doubling()
    cache = kind(work, Store())
    for inputs in calls * 2:
        cache(inputs, inputs)
    assert work.rows == 4 * len(calls)


def test_an_input_that_cannot_be_compared_is_computed_and_reported(caplog):
    work, inputs = Doubling(), Inputs((ROWS, object()), {})
    cache = BatchCache(work, Store())
    cache(inputs, inputs)
    cache(inputs, inputs)
    assert work.rows == 800 and len(caplog.records) == 1
