"""A pass gives what a real Trainer's loop gives."""

import itertools
import random
from collections import Counter

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

import lightning_extend as lx
from lightning_extend.runtime import sampling
from lightning_extend.runtime.loaders import Pass, precision, reseed, train_loader, val_loaders
from tests import tiny
from tests.runtime.rows import ByEpoch, Noisy, Recorder, Rows, Stream, numbers, recorded, weights_by_row

pytestmark = pytest.mark.filterwarnings("ignore:train_dataloader yielded None", "ignore:Your `IterableDataset` has")


def read(**options):
    return lambda trainer: list(Pass(train_loader(trainer), trainer, **options).loaded())


def without_row_5(rows):
    return None if 5 in rows else default_collate(rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.numbers)


class Evens(SequentialSampler):
    def __iter__(self):
        return iter(range(0, 23, 2))

    def __len__(self):
        return 12


FIXED_ORDER = {
    "sequential": lambda **options: DataLoader(Rows(), 4, **options),
    "listed rows": lambda **options: DataLoader(Rows(), 4, sampler=[9, 3, 5, 20, 1, 7, 2, 11, 13], **options),
    "tensor of rows": lambda **options: DataLoader(Rows(), 4, sampler=torch.arange(20, 2, -1), **options),
    "subclass": lambda **options: DataLoader(Rows(), 4, sampler=Evens(Rows()), **options),
    "one replica": lambda **options: DataLoader(Rows(), 4, sampler=DistributedSampler(Rows(), 2, 1, False), **options),
    "batch sampler": lambda drop_last, **options: DataLoader(
        Rows(), batch_sampler=BatchSampler(SequentialSampler(Rows()), 4, drop_last), **options
    ),
    "listed batches": lambda drop_last, **options: DataLoader(
        Rows(), batch_sampler=[[3], [5, 4], [9, 8, 7], [0, 1]], **options
    ),
    "batches as keys": lambda drop_last, **options: DataLoader(
        Rows(), None, sampler=BatchSampler(range(23), 4, drop_last)
    ),
    "stream": lambda **options: DataLoader(SizedStream(), 4, **options),
}


@pytest.mark.parametrize("limit", [1.0, 2, 0.5])
@pytest.mark.parametrize("kind", FIXED_ORDER)
def test_the_batches_are_the_loops(kind, limit, caplog):
    for drop_last, collate in [(False, None), (True, without_row_5)]:
        loader = FIXED_ORDER[kind](drop_last=drop_last, collate_fn=collate)
        module = recorded(read(limit=limit), loader, limit_train_batches=limit)
        assert [found.batch.tolist() for found in module.found] == [batch.tolist() for batch in module.seen["train"]]
        for batch, indices, weights in module.found:
            assert indices == (None if kind == "stream" else batch.tolist())
            assert weights is None
    assert "Gave up" not in caplog.text


@pytest.mark.parametrize("data", [Rows(), Stream()], ids=["indexed", "stream"])
def test_workers_give_the_same_batches(data):
    loader = DataLoader(data, 4, num_workers=2, persistent_workers=True, collate_fn=without_row_5)
    module = recorded(read(), loader)
    assert numbers(found.batch for found in module.found) == numbers(module.seen["train"])


def test_items_that_are_batches_have_no_indices():
    module = recorded(read(), DataLoader(list(torch.arange(12).split(5)), None))
    assert numbers(found.batch for found in module.found) == numbers(module.seen["train"])
    assert [found.indices for found in module.found] == [None] * 3


def test_a_list_is_its_batches():
    batches = [torch.tensor([1]), None, torch.tensor([2, 3]), torch.tensor([4])]
    module = recorded(lambda trainer: list(Pass(batches, trainer, limit=3)), DataLoader(Rows()), max_steps=1)
    assert numbers(module.found) == [1, 2, 3]


@pytest.mark.parametrize("combine", [dict, lambda loaders: CombinedLoader(loaders, "min_size")])
def test_several_training_loaders_come_together(combine):
    module = recorded(read(), combine({"a": DataLoader(Rows(), 4), "b": DataLoader(Rows(7, 100), 3)}))
    for name in "ab":
        assert numbers(found.batch[name] for found in module.found) == numbers(x[name] for x in module.seen["train"])


def test_overfitting_reads_the_first_batches():
    with pytest.warns(UserWarning, match="overfit"):
        module = recorded(read(limit=2), DataLoader(Rows(), 4, shuffle=True), overfit_batches=2)
    assert numbers(found.batch for found in module.found) == numbers(module.seen["train"])


class Counting(Sampler):
    """Moves on at each ``iter``, and is told of no epoch."""

    start = 0

    def __iter__(self):
        yield from range(self.start, self.start + 6)
        self.start += 4


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle([1, 2, 2, 3, 8, 9])


CHANGING = {
    "shuffled": ({"shuffle": True}, {}),
    "subset with repeats": ({"sampler": SubsetRandomSampler([4, 4, 4, 7, 9, 9])}, {}),
    "set_epoch": ({"sampler": ByEpoch(lambda epoch: [0, 1, 5 + epoch, 10 + epoch // 2])}, {}),
    "late change": ({"sampler": ByEpoch(lambda epoch: [0, 1, 2, 3 if epoch < 3 else 4])}, {}),
    "max_steps": ({"sampler": ByEpoch(lambda epoch: range(epoch, epoch + 8))}, {"max_steps": 4}),
    "counting": ({"sampler": Counting()}, {}),
    "endless": ({"sampler": Endless()}, {"max_steps": 5}),
    "repeats in batches": ({"batch_size": 1, "batch_sampler": [[1, 1, 2], [2, 3], [1]]}, {}),
}


@pytest.mark.parametrize("kind", CHANGING)
def test_each_row_of_the_run_is_read_once_with_its_share_of_the_draws(kind, caplog):
    loader_options, trainer_options = CHANGING[kind]
    loader = DataLoader(Rows(), **{"batch_size": 4} | loader_options)
    module = recorded(read(), loader, max_epochs=4, **trainer_options)
    drawn = Counter(numbers(module.seen["train"]))
    mean = drawn.total() / len(drawn)
    assert sorted(numbers(found.batch for found in module.found)) == sorted(drawn)
    assert weights_by_row(module.found) == pytest.approx({row: count / mean for row, count in drawn.items()})
    assert (module.found[0].weights is None) == (kind == "shuffled")
    assert "Gave up" not in caplog.text


def test_shuffling_brings_the_dropped_batch_back():
    module = recorded(read(), DataLoader(Rows(), 4, shuffle=True, drop_last=True), max_epochs=4)
    assert numbers(found.batch for found in module.found) == sorted(set(numbers(module.seen["train"])))


def test_random_under_sampling_is_followed_and_no_other_row_is_read():
    data = Rows()
    sampler = ByEpoch(lambda epoch: [0, 1, *random.sample(range(2, 12), 2)])

    def read_and_stop(trainer):
        trainer.should_stop = True
        return read()(trainer)

    module = recorded(read_and_stop, DataLoader(data, 4, sampler=sampler), max_epochs=500)
    assert weights_by_row(module.found) == pytest.approx({row: 3 if row < 2 else 0.6 for row in range(12)}, abs=0.15)
    assert data.read == set(range(12))


def test_a_sampler_that_is_not_followed_to_the_end_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(sampling, "MOST_EPOCHS", 3)
    module = recorded(read(), DataLoader(Rows(), sampler=ByEpoch(lambda epoch: [epoch])), max_epochs=5)
    assert numbers(found.batch for found in module.found) == [0, 1, 2]
    assert caplog.text.count("following the sampler beyond epoch 2") == 1


@pytest.mark.parametrize(("replacement", "count"), [(True, 30), (False, 12), (False, 36)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_weights_say_how_often_a_weighted_sampler_draws(replacement, count, wrapped):
    weights = torch.tensor([0.0] * 4 + [1.0] * 30 + [12.0] * 6)
    sampler = WeightedRandomSampler(weights, count, replacement)
    drawn = torch.tensor([row for _ in range(3000) for row in sampler]).bincount()[4:].float()
    data = Rows(40)
    given = DistributedSamplerWrapper(sampler, num_replicas=1, rank=0) if wrapped else sampler
    module = recorded(read(), DataLoader(data, 8, sampler=given))
    assert numbers(found.batch for found in module.found) == list(range(4, 40))
    assert data.read == set(range(4, 40))
    assert list(weights_by_row(module.found).values()) == pytest.approx((drawn / drawn.mean()).tolist(), rel=0.15)
    assert (module.found[0].weights is None) == (count == 36)


def test_rows_that_collating_drops_leave_no_wrong_indices_or_weights(caplog):
    sampler = WeightedRandomSampler([1, 1, 1, 1, 1, 1, 5, 5], 8)
    loader = DataLoader(Rows(8), 4, sampler=sampler, collate_fn=lambda rows: torch.tensor([x for x in rows if x != 5]))
    whole, short = recorded(read(), loader).found
    assert whole.indices == [0, 1, 2, 3]
    assert short.indices is None
    assert short.weights.tolist() == [1.5] * 3
    assert caplog.text.count("the sampler's weights within a batch") == 1


@pytest.mark.parametrize(("order", "batches"), [(list, 2), (lambda rows: sorted(rows, reverse=True), 4)])
def test_weights_stay_with_rows_that_collating_sorts(order, batches):
    sampler = WeightedRandomSampler([1, 1, 1, 5] * 2, 8)
    loader = DataLoader(Rows(8), 4, sampler=sampler, collate_fn=lambda rows: torch.stack(order(rows)))
    found = recorded(read(), loader).found
    assert weights_by_row(found) == {row: 2.5 if row % 4 == 3 else 0.5 for row in range(8)}
    assert len(found) == batches


class Staged(L.LightningDataModule):
    """Each batch says what its loader, its data set and the three hooks saw."""

    def flags(self):
        trainer = self.trainer
        return [trainer.training, trainer.validating, trainer.testing, trainer.lightning_module.training]

    def loader(self):
        return DataLoader([0], collate_fn=lambda rows: [self.flags()])

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return [self.loader(), self.loader()]

    def test_dataloader(self):
        return [self.loader(), self.loader()]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [*batch, self.flags(), dataloader_idx, torch.is_autocast_enabled("cpu")]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [*batch, dataloader_idx]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [*batch, self.flags(), dataloader_idx, self.trainer.lightning_module.dropout.training]


def test_the_data_and_the_hooks_see_the_stage_and_the_index_of_the_loader():
    data = Staged()

    def read_all(trainer):
        found = {"train": list(Pass(train_loader(trainer), trainer)), "val": [], "test": []}
        for stage, loaders in [("val", val_loaders(trainer).values()), ("test", data.test_dataloader())]:
            for index, loader in enumerate(loaders):
                with precision(trainer):
                    for batch in Pass(loader, trainer, stage, index):
                        assert data.flags() == [True, False, False, True]
                        found[stage].append(batch)
        return found

    module = Recorder(read_all)
    module.dropout = torch.nn.Dropout()
    trainer = tiny.trainer(num_sanity_val_steps=0, precision="bf16-mixed")
    trainer.fit(module, data)
    trainer.test(module, data, verbose=False)
    assert module.found == module.seen


@pytest.mark.parametrize("sampler", [RandomSampler, lambda data, generator: Counting()])
def test_a_pass_leaves_the_run_as_it_would_have_been(sampler):
    def run(before):
        reseed(0)
        np.random.randn()  # NumPy now holds a second normal number back.
        generator = torch.Generator().manual_seed(1)
        loader = DataLoader(Noisy(), 4, sampler=sampler(Noisy(), generator=generator), generator=generator)
        return numbers(recorded(before, loader, max_epochs=2).seen["train"])

    def read_and_stop_early(trainer):
        read(seed=3)(trainer)
        return next(iter(Pass(train_loader(trainer), trainer)))

    assert run(read_and_stop_early) == run(lambda trainer: None)


def test_a_seed_decides_the_augmentation_whatever_the_reader_draws():
    def views(trainer):
        found = []
        for seed, draws in [(1, 0), (1, 5), (2, 0)]:
            found.append([])
            for batch in Pass(train_loader(trainer), trainer, seed=seed):
                found[-1] += batch.tolist()
                torch.rand(draws), np.random.rand(draws), random.sample(range(9), draws)
        return found

    first, again, other = recorded(views, DataLoader(Noisy(), 4)).found
    assert first == again != other


def test_an_error_in_the_data_leaves_the_stage_as_it_was():
    def fail(trainer):
        with pytest.raises(IndexError):
            list(Pass(DataLoader(Rows(), sampler=[99]), trainer, "val"))
        return trainer.training and trainer.lightning_module.training

    assert recorded(fail, DataLoader(Rows(), 23)).found


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([1]), "one-shot iterator"),
        (DataLoader(Rows(), sampler=(row for row in range(3))), "cannot be copied"),
        (DataLoader(Rows(), sampler=[{"row": 1}]), "gives a dict as the key"),
    ],
)
def test_what_cannot_be_read_twice_is_refused(data, message):
    with pytest.raises(lx.ExtendError, match=message):
        recorded(lambda trainer: Pass(data, trainer), DataLoader(Rows()))
