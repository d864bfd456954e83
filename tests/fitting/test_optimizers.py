"""The default schedule, on the Trainer's own count of the run."""

import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder
from torch.utils.data import DataLoader, IterableDataset

import lightning_extend as lx
from tests import tiny, users

X, Y = users.overlapping(640)
PEAK = 0.01


class Rates(L.Callback):
    def on_train_start(self, trainer, module):
        self.used = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.used.append(optimizer.param_groups[0]["lr"])


class Data(L.LightningDataModule):
    batch_size = 32

    def train_dataloader(self):
        return tiny.loader(X, Y, self.batch_size)


class Growing(L.LightningDataModule):
    def train_dataloader(self):
        rows = 64 * (1 + 2 * self.trainer.current_epoch)
        return tiny.loader(X[:rows], Y[:rows])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def rates_of(base, data, *callbacks, lr=PEAK, **options):
    rates, module = Rates(), lx.AddClasses(base, ["d"], solver="gradient", lr=lr)
    tiny.trainer(callbacks=[*callbacks, rates], **{"max_epochs": 5} | options).fit(module, data)
    return rates.used, module


def warm_cosine(steps, peak=PEAK):
    return [
        peak * min(0.1 + 20 * step / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)
    ]


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 100), ({"max_steps": 30}, 30), ({"accumulate_grad_batches": 3}, 35)]
)
def test_the_rate_warms_up_and_follows_a_cosine_to_the_last_step(base, options, steps):
    assert rates_of(base, Data(), **options)[0] == pytest.approx(warm_cosine(steps))


@pytest.mark.parametrize("how", ["reloaded", "accumulated", "stream"])
def test_epochs_of_other_or_unknown_lengths_all_learn_and_end_low(base, how):
    runs = {
        "reloaded": lambda: rates_of(base, Growing(), reload_dataloaders_every_n_epochs=1),
        "accumulated": lambda: rates_of(base, Data(), GradientAccumulationScheduler({0: 8, 1: 1})),
        "stream": lambda: rates_of(base, DataLoader(Stream(), 32)),
    }
    used = torch.tensor(runs[how]()[0])
    assert used.min() > 0 and used[:20].max() > 0.9 * PEAK and used[-1] < 0.1 * PEAK


def test_the_schedule_is_that_of_the_batch_size_that_was_found(base):
    data = Data()
    used, _ = rates_of(base, data, BatchSizeFinder(max_trials=2, init_val=16))
    assert used == pytest.approx(warm_cosine(5 * math.ceil(640 / data.batch_size)))


def test_the_schedule_peaks_at_the_rate_that_was_found(base):
    finder = LearningRateFinder(num_training_steps=30, early_stop_threshold=None)
    used, module = rates_of(base, Data(), finder, lr=None)
    assert module.lr == finder.optimal_lr.suggestion() and used == pytest.approx(warm_cosine(100, module.lr))


def test_a_solved_fit_validates_after_a_search_for_the_batch_size(base):
    class Validated(Data):
        val_dataloader = Data.train_dataloader

    module, trainer = lx.AddClasses(base, ["d"]), tiny.trainer(callbacks=[BatchSizeFinder(max_trials=2, init_val=16)])
    trainer.fit(module, Validated())
    assert trainer.global_step == 1
    assert trainer.callback_metrics["val/accuracy"] == pytest.approx((module(X).argmax(1) == Y).float().mean().item())
