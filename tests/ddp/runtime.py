"""Every row is read once over the ranks, however the loaders are sharded."""

import random

import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_extend.runtime.loaders import Pass, ranks_have_own_rows, train_loaders
from lightning_extend.runtime.shards import counting_once
from tests import tiny
from tests.ddp import gather
from tests.runtime.resuming import unbroken_and_resumed
from tests.runtime.rows import ByEpoch, Noisy, Recorder, Reloading, Rows, Stream, numbers, recorded, weights_by_row

DDP = {"strategy": "ddp", "devices": 2}


class ShufflingStream(Stream):
    def __iter__(self):
        return iter(torch.tensor(random.sample(self.numbers, len(self.numbers))))


def _in_a_fit(before, **options):
    return recorded(before, DataLoader(Rows(4), 2), **DDP | options).found


def _over_the_ranks(batches):
    return sorted(row for rows in gather(numbers(batches)) for row in rows)


def _one_row_differs(rank):
    data = Rows(23)
    data.numbers[11] = 23 if rank else 11
    return data


def _loaders(rank):
    """Each loader with whether the ranks have their own rows. Together they give the rows 0 to 22."""
    own = range(23)[rank::2]
    reshuffled = ByEpoch(lambda epoch: random.Random(epoch).sample(range(23), 23)[rank::2])
    return {
        "the same loader": (DataLoader(Rows(), 4, shuffle=True), False),
        "own data set": (DataLoader(Rows(11 + rank, 11 * rank), 4), True),
        "own rows": (DataLoader(Rows(), 4, sampler=list(own)), True),
        "own DistributedSampler": (DataLoader(Rows(), 4, sampler=DistributedSampler(Rows(), 2, rank)), False),
        "own reshuffling sampler": (DataLoader(Rows(), 4, sampler=reshuffled), False),
        "sharded stream": (DataLoader(Stream(own), 4), True),
        "unsharded stream": (DataLoader(Stream(), 4), False),
        "unsharded stream that shuffles": (DataLoader(ShufflingStream(), 4), False),
        "the same list": (list(torch.arange(23).split(4)), False),
        "own list": (list(torch.tensor(own).split(4)), True),
    }


def case_every_row_is_read_once(folder):
    def check(trainer):
        random.seed(trainer.global_rank)
        for name, (loader, has_own_rows) in _loaders(trainer.global_rank).items():
            assert ranks_have_own_rows(loader, trainer) == has_own_rows, name
            loaded = list(Pass(loader, trainer).loaded())
            assert _over_the_ranks(found.batch for found in loaded) == list(range(23)), name
            assert loaded and all(found.weights is None for found in loaded), name

    _in_a_fit(check, use_distributed_sampler=False, max_epochs=3)


def case_loaders_that_differ_late_lose_no_row(folder):
    def check(trainer):
        data = _one_row_differs(trainer.global_rank)
        for loader in (DataLoader(data, 2), DataLoader(Stream(data.numbers.tolist()), 2)):
            assert set(_over_the_ranks(Pass(loader, trainer))) == set(range(24))

    _in_a_fit(check, use_distributed_sampler=False)


def case_a_limit_gives_the_rows_of_the_real_loop(folder):
    for loader in (DataLoader(Rows(), 4), DataLoader(Stream(), 4)):
        module = recorded(
            lambda trainer, loader=loader: list(Pass(loader, trainer, "val", limit=2)),
            DataLoader(Rows(4), 2),
            loader,
            limit_val_batches=2,
            **DDP,
        )
        assert _over_the_ranks(module.found) == sorted(set(_over_the_ranks(module.seen["val"])))


def case_weights_have_a_mean_of_one_over_the_ranks(folder):
    loader = DataLoader(Rows(8), 4, sampler=WeightedRandomSampler([1] * 4 + [3] * 4, 8))
    weights = _in_a_fit(lambda trainer: weights_by_row(Pass(loader, trainer).loaded()))
    assert gather(weights) == [dict.fromkeys(range(4), 0.5), dict.fromkeys(range(4, 8), 1.5)]


def case_an_unsharded_pass_waits_for_no_other_rank(folder):
    def read_on_rank_zero(trainer):
        if trainer.global_rank == 0:
            for name in ("the same loader", "own DistributedSampler", "unsharded stream"):
                assert sorted(numbers(Pass(_loaders(0)[name][0], trainer, shard=False))) == list(range(23))
        assert gather(trainer.global_rank) == [0, 1]

    _in_a_fit(read_on_rank_zero, use_distributed_sampler=False)


def case_ranks_agree_on_the_reloads(folder):
    def make(trainer):
        return DataLoader(Rows(2, 10 + 2 * trainer.current_epoch if trainer.global_rank else 0), 2)

    module = recorded(
        lambda trainer: [numbers(Pass(loader, trainer)) for loader in train_loaders(trainer)],
        Reloading(make),
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        max_epochs=3,
        **DDP,
    )
    assert module.found == [batch.tolist() for batch in module.seen["train"]]


class Counting(Recorder):
    def on_validation_start(self):
        self.unpadded = counting_once(self.trainer)

    def validation_step(self, batch, batch_idx):
        self.seen["val"].append(batch[: self.unpadded(0, self.trainer.val_dataloaders, len(batch))])


def case_a_validation_row_counts_once(folder):
    rank = tiny.trainer(**DDP).global_rank
    loaders = [(name, loader, False) for name, (loader, _) in _loaders(rank).items() if "list" not in name]
    loaders.append(("Lightning's sampler", DataLoader(Rows(), 4), True))
    loaders.append(("whole batches", DataLoader(list(torch.arange(23).split(5)), None), True))
    for name, loader, adds_sampler in loaders:
        module = Counting()
        tiny.trainer(use_distributed_sampler=adds_sampler, **DDP).validate(module, loader, verbose=False)
        assert _over_the_ranks(module.seen["val"]) == list(range(23)), name


def case_each_rank_resumes_with_its_own_random_numbers(folder):
    rank = tiny.trainer(**DDP).global_rank
    unbroken, resumed = unbroken_and_resumed(lambda: DataLoader(Noisy(), 4), seed=rank, **DDP)
    assert unbroken == resumed
