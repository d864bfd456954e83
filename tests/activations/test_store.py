"""One budget serves a store's tensors and columns, and a column holds exactly what it was given."""

import tempfile

import pytest
import torch

import lightning_extend as lx
from lightning_extend.activations.store import GIB, Store

KIB = 1024 / GIB


@pytest.fixture
def files(monkeypatch):
    """The temporary files that have been opened."""
    opened = []
    real = tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: opened.append(real(**options)) or opened[-1])
    return opened


def test_tensors_and_columns_share_the_budget(files):
    store = Store(3 * KIB)
    first, second = store.column(), store.column()
    rows = torch.randn(4, 16, 16)  # Each is one KiB.
    kept = store.keep(rows[0])
    first.append(rows[1])
    second.append(rows[2])
    assert not files
    second.append(rows[3])
    assert len(files) == 1
    again = store.keep(rows[3])  # The column that moved to the disk has left room.
    assert len(files) == 1
    spilled = store.keep(rows[2])
    assert len(files) == 2
    assert torch.equal(torch.cat([kept, first.tensor(), second.tensor()]), rows.flatten(0, 1))
    assert torch.equal(again, rows[3]) and torch.equal(spilled, rows[2])


def test_room_comes_back_with_the_last_reference(files):
    store = Store(KIB)
    for _ in range(3):
        store.keep(torch.randn(256))
        store.column().append(torch.randn(256))
    assert not files

    column = store.column()
    column.append(torch.ones(256))
    rows = column.tensor()
    del column
    store.keep(torch.randn(256))
    assert len(files) == 1 and rows.sum() == 256


def test_rows_on_the_disk_outlive_their_store(files):
    store = Store(0)
    column = store.column()
    column.append(torch.arange(5))
    column.reserve(2)
    rows, kept = column.tensor(), store.keep(torch.arange(3))
    del store, column
    assert all(file.closed for file in files)
    assert rows.tolist() == [0, 1, 2, 3, 4, 0, 0] and kept.tolist() == [0, 1, 2]


def test_no_room_is_reported_once(caplog):
    store = Store(0)
    store.disk.free = 1500
    kept = [store.keep(torch.randn(256)) for _ in range(3)]
    assert [tensor is None for tensor in kept] == [False, True, True]
    assert caplog.text.count("Gave up caching more activations") == 1


MIXED = [
    ([torch.tensor([0.1, 9.5], dtype=torch.float64), torch.tensor([10]), torch.tensor([0.3])], torch.float64),
    ([torch.tensor([10]), torch.tensor([0.5]), torch.tensor([3])], torch.float32),
    ([torch.tensor([2**24 + 1]), torch.tensor([0.5])], torch.float64),
    ([torch.tensor([0.5]), torch.tensor([2**24 + 1])], torch.float64),
    ([torch.tensor([True]), torch.tensor([200], dtype=torch.uint8), torch.tensor([-7]).char()], torch.int16),
    ([torch.tensor([1e30]).bfloat16(), torch.tensor([1.001]).half()], torch.float32),
    ([torch.empty(0), torch.tensor([2**60 + 1]), torch.empty(0)], torch.int64),
]


@pytest.mark.parametrize("memory", [0, 10 / GIB, 1])
@pytest.mark.parametrize(("batches", "dtype"), MIXED)
def test_a_column_holds_every_value_of_mixed_dtypes(batches, dtype, memory):
    column = Store(memory).column()
    for batch in batches:
        column.append(batch)
    assert column.tensor().dtype == dtype
    assert column.tensor().tolist() == [value for batch in batches for value in batch.tolist()]


@pytest.mark.parametrize(
    ("later", "message"), [(torch.ones(2, 3), r"shape \(3,\).*\(2,\)"), (torch.full((1, 2), 2**60 + 1), "one dtype")]
)
def test_what_a_column_cannot_hold_is_refused(later, message):
    column = Store().column()
    column.append(torch.full((1, 2), 0.5))
    with pytest.raises(lx.ExtendError, match=message):
        column.append(later)
    assert column.tensor().tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_an_empty_column_keeps_its_shape(shape):
    column = Store(0).column()
    column.append(torch.zeros(shape, dtype=torch.long))
    assert column.tensor().shape == shape and column.tensor().dtype == torch.long
