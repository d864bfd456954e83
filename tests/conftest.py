import functools
import multiprocessing
import os

os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg"}

import pytest
import torch
from lightning.fabric.utilities import registry

from tests import tiny

torch.set_num_threads(1)
# Each Trainer would search every installed package for callbacks, which takes as long as a tiny fit.
registry.entry_points = functools.cache(registry.entry_points)
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["lightning.pytorch"])  # Otherwise each loader worker imports it anew.


def pytest_addoption(parser):
    choices = ["cuda", "mps", "simulated", "like-cuda", "like-mps"]
    parser.addoption("--device", choices=choices, help="run tests/devices on this device, in this process")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has a fixed seed, and writes only to its own folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-state"))
    torch.manual_seed(0)


@pytest.fixture
def base():
    return tiny.trained_mlp()
