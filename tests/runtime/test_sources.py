"""The loaders that a Trainer reloads between epochs."""

import random

import pytest
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.runtime.loaders import Pass, train_loaders
from tests.runtime.rows import ByEpoch, Reloading, Rows, Stream, numbers, recorded


def read_each(trainer):
    found = [sorted(numbers(Pass(loader, trainer))) for loader in train_loaders(trainer)]
    assert trainer.current_epoch == 0
    return found


def run(make, every=1, before=read_each, **options):
    return recorded(before, Reloading(make), reload_dataloaders_every_n_epochs=every, **options)


SHARED = Rows(40)


def pointed_at_a_shard(trainer, data=Rows(4)):  # noqa: B008
    data.numbers = Rows(4, 4 * trainer.current_epoch).numbers
    return DataLoader(data, 2)


RELOADS = {
    "data set": lambda trainer: DataLoader(Rows(4, 4 * trainer.current_epoch), 2, shuffle=True),
    "sampler": lambda trainer: DataLoader(SHARED, 2, sampler=range(trainer.current_epoch, trainer.current_epoch + 4)),
    "set_epoch": lambda trainer: DataLoader(SHARED, 2, sampler=ByEpoch(lambda epoch: range(4 * epoch, 4 * epoch + 4))),
    "edited data set": pointed_at_a_shard,
    "while read": lambda trainer: DataLoader(Rows(4), 2, collate_fn=lambda x: x[0] + 10 * trainer.current_epoch),
}


@pytest.mark.parametrize("kind", RELOADS)
@pytest.mark.parametrize("end", [{"max_epochs": 5}, {"max_epochs": -1, "max_steps": 6}])
def test_every_row_of_every_reload_is_read(kind, end):
    for every in [1] if kind == "while read" else [1, 2]:
        module = run(RELOADS[kind], every, **end)
        assert {row for rows in module.found for row in rows} == set(numbers(module.seen["train"]))


def test_streams_are_reloaded():
    module = run(lambda trainer: DataLoader(Stream([trainer.current_epoch % 2])), max_epochs=5)
    assert module.found == [[0], [1]]


def test_each_reload_has_other_random_numbers():
    module = run(lambda trainer: DataLoader(Rows(1, random.randrange(10**9))), max_epochs=3)
    assert len(module.found) == 3


def test_the_same_data_set_is_not_read_again():
    read = []
    module = run(lambda trainer: DataLoader(SHARED, 4, True, collate_fn=lambda x: read.append(1) or x[0]), max_epochs=3)
    assert len(module.found) == 1
    # Training reads three epochs, and the first loader is compared and read. A later one costs one batch.
    assert len(read) == 3 * 10 + 2 * 10 + 2


@pytest.mark.parametrize("max_epochs", [-1, 1000])
def test_a_run_without_an_end_may_come_round_to_its_shards(max_epochs):
    def read_and_stop(trainer):
        trainer.should_stop = True
        return read_each(trainer)

    module = run(lambda t: DataLoader(Rows(1, t.current_epoch % 3)), before=read_and_stop, max_epochs=max_epochs)
    assert module.found == [[0], [1], [2]]


def test_a_run_without_an_end_whose_data_keep_changing_is_refused():
    with pytest.raises(lx.ExtendError, match="reload_dataloaders_every_n_epochs still brings new"):
        run(RELOADS["data set"], max_epochs=-1)


def test_without_reloading_there_is_one_loader():
    assert run(RELOADS["data set"], every=0, max_epochs=3).found == [[0, 1, 2, 3]]
