"""Data for workers that are spawned. They import this file, so it does without Lightning."""

import os
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, get_worker_info


class Starts:
    """A ``worker_init_fn`` that writes each worker's process id to a file."""

    def __init__(self, name="starts"):
        self.path = Path(name).absolute()
        self.path.write_text("")

    def __call__(self, worker_id):
        get_worker_info().dataset.is_open = True
        with self.path.open("a") as file:
            print(os.getpid(), file=file)

    @property
    def processes(self):
        return list(dict.fromkeys(int(line) for line in self.path.read_text().split()))


class Remembering(Dataset):
    """Its rows depend on all that a new worker starts afresh: its own generator, its seed, and a file."""

    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.path = Path("offset").absolute()

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + self.offset + self.generator.random() + torch.rand(()).item()


def seed_and_read_offset(worker_id):
    torch.manual_seed(42 + worker_id)
    data = get_worker_info().dataset
    data.offset = int(data.path.read_text())


class Opened(TensorDataset):
    """Only a worker that has been through ``Starts`` can read it."""

    is_open = False
    noise = 0.0

    def __getitem__(self, index):
        assert self.is_open
        x, y = super().__getitem__(index)
        return x + self.noise * torch.randn_like(x), y
