"""Data for workers that are spawned. They import this file, so it does without Lightning."""

import os
from pathlib import Path

import torch
from torch.utils.data import TensorDataset, get_worker_info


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
        return [int(line) for line in self.path.read_text().split()]


class Opened(TensorDataset):
    """Only a worker that has been through ``Starts`` can read it."""

    is_open = False
    noise = 0.0

    def __getitem__(self, index):
        assert self.is_open
        x, y = super().__getitem__(index)
        return x + self.noise * torch.randn_like(x), y
