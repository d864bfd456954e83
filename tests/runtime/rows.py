"""Data whose rows say which they are, and a module that records what a real Trainer gives it."""

import random

import lightning as L
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from tests import tiny


class Rows(Dataset):
    """Each row is its own number. It notes the rows that are read."""

    def __init__(self, count=23, first=0):
        self.numbers = torch.arange(first, first + count)
        self.read = set()

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        self.read.update(self.numbers[index].reshape(-1).tolist())
        return self.numbers[index]


class Noisy(Rows):
    def __getitem__(self, index):
        return self.numbers[index] + torch.rand(()) + random.random() + np.random.randn()


class Stream(IterableDataset):
    def __init__(self, numbers=range(23)):
        self.numbers = numbers

    def __iter__(self):
        worker = get_worker_info()
        numbers = self.numbers if worker is None else self.numbers[worker.id :: worker.num_workers]
        return iter(torch.tensor(list(numbers)))


class ByEpoch(Sampler):
    """Draws what a function of the epoch gives."""

    def __init__(self, rows):
        self.rows = rows
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.rows(self.epoch))

    def __iter__(self):
        return iter(self.rows(self.epoch))


class Recorder(L.LightningModule):
    """Calls ``before(trainer)`` when a fit starts, and keeps its result and every step's batch."""

    def __init__(self, before=lambda trainer: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.before = before
        self.seen = {"train": [], "val": [], "test": []}

    def on_fit_start(self):
        self.found = self.before(self.trainer)

    def training_step(self, batch, batch_idx):
        self.seen["train"].append(batch)
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["val"].append(batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["test"].append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def recorded(before, *data, **options):
    module = Recorder(before)
    tiny.trainer(num_sanity_val_steps=0, **options).fit(module, *data)
    return module


def numbers(batches):
    return [number for batch in batches for number in batch.reshape(-1).tolist()]


def weights_by_row(loaded):
    weights = {}
    for batch, _, batch_weights in loaded:
        values = [1.0] * len(batch) if batch_weights is None else batch_weights.tolist()
        weights.update(zip(batch.tolist(), values, strict=True))
    return weights


class Reloading(L.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.trainer)
