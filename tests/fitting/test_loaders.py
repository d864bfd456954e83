"""A fit follows a loader's own iterator and sampler, and copes with sorted data."""

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

from tests import tiny
from tests.classes import add_class
from tests.tiny import accuracy


@pytest.mark.parametrize("options", [{}, {"solver": "gradient", "cache": "dataset"}])
def test_a_loaders_own_iterator_applies(base, options):
    class Restoring(DataLoader):
        def __iter__(self):
            return ((x - 100, y) for x, y in super().__iter__())

    x, y = tiny.blobs(160, 4)
    assert (
        accuracy(add_class(base, Restoring(TensorDataset(x + 100, y), 16), trainer={"max_epochs": 5}, **options), x, y)
        > 0.9
    )


def test_a_solved_fit_reads_the_rows_that_the_sampler_can_draw(base):
    data, x = TensorDataset(*tiny.blobs(200, 4)), torch.randn(9, 8)
    expected = add_class(base, DataLoader(Subset(data, range(120)), 32))(x)
    for sampler in (WeightedRandomSampler(torch.arange(200) < 120, 50), RandomSampler(range(120))):
        assert torch.equal(add_class(base, DataLoader(data, 32, sampler=sampler))(x), expected)


def test_fast_dev_run_on_sorted_data(base):
    x, y = tiny.blobs(2000, 4)
    assert (
        accuracy(add_class(base, tiny.loader(x[y.argsort()], y.sort().values), trainer={"fast_dev_run": True}), x, y)
        > 0.9
    )
