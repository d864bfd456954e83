"""One run: the old task to its best epoch, then the new task until the combined error stops falling.

The loop is plain torch, since a Trainer's overhead would outweigh these small steps. It stops and selects as
``EarlyStopping`` and ``ModelCheckpoint`` do on ``forgetting/combined_error``; a test checks it.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .networks import Setting, build
from .tasks import Rows, Task

BATCH, PATIENCE, MAX_EPOCHS = 200, 10, 100


class Batches:
    """Shuffled batches, in a new order on each pass."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self.rows, self.generator = rows, torch.Generator().manual_seed(seed)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        x, y = self.rows
        for rows in torch.randperm(len(y), generator=self.generator).split(BATCH):
            yield x.index_select(0, rows), y.index_select(0, rows)


def optimizer_for(network: nn.Module, setting: Setting) -> torch.optim.Optimizer:
    return torch.optim.SGD(network.parameters(), setting.lr, setting.momentum, fused=True)


@torch.no_grad()
def error(network: Callable[[Tensor], Tensor], rows: Rows) -> float:
    x, y = rows
    return int((network(x).argmax(1) != y).sum()) / len(y)


def train(network: nn.Module, setting: Setting, rows: Rows, monitor: Callable[[], float]) -> int:
    """Trains until ``monitor`` has not fallen for PATIENCE epochs. Restores the best epoch and returns its index."""
    optimizer, batches = optimizer_for(network, setting), Batches(rows, setting.seed)
    lowest, best, weights = float("inf"), 0, {}
    for epoch in range(MAX_EPOCHS):
        network.train()
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(network(x), y).backward()
            optimizer.step()
        network.eval()
        value = round(monitor(), 9)  # equal counts must tie
        if value < lowest:
            lowest, best, weights = value, epoch, copy.deepcopy(network.state_dict())
        if epoch - best >= PATIENCE:
            break
    network.load_state_dict(weights)
    return best


def learn_old(setting: Setting, old: Task) -> tuple[nn.Sequential, int]:
    """The network of the old task and its best epoch. The seed fixes it, so it need not be stored."""
    torch.manual_seed(setting.seed)
    x, y = old.train
    network = build(setting, x.shape[1], int(y.max()) + 1)
    return network, train(network, setting, old.train, lambda: error(network, old.val))


def learn_new(network: nn.Module, setting: Setting, old: Task, new: Task) -> dict[str, Any]:
    """The (old, new) errors after each epoch, and the epoch that the validation errors choose."""
    val: list[list[float]] = []
    test: list[list[float]] = []

    def combined() -> float:
        val.append([error(network, old.val), error(network, new.val)])
        test.append([error(network, old.test), error(network, new.test)])
        return sum(val[-1])

    return {"best": train(network, setting, new.train, combined), "val": val, "test": test}


def run(setting: Setting, old: Task, new: Task) -> dict[str, Any]:
    network, epoch = learn_old(setting, old)
    before = {"epoch": epoch, "val": error(network, old.val), "test": error(network, old.test)}
    return {"setting": asdict(setting), "before": before, **learn_new(network, setting, old, new)}
