"""Somebody's own LightningModules, and independent counts, for the monitors' tests."""

import copy
from collections import defaultdict

import lightning as L
import torch
from torch import nn

from tests import tiny


class Plain(L.LightningModule):
    """Has no forward: its steps call its one child."""

    def __init__(self, net, lr=0.05):
        super().__init__()
        self.net, self.lr = net, lr

    def loss(self, batch):
        if isinstance(batch, dict):
            return self.net(**batch).loss
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr)


class Bypassing(Plain):
    """Has a forward, which its steps do not use."""

    def forward(self, x):
        return self.net(x)


class AddedHead(Plain):
    """Returns the new head's scores and then the old head's. Only the new head is in the loss."""

    def __init__(self, width=16, frozen=False):
        super().__init__(nn.Sequential(nn.Linear(8, width), nn.ReLU()).requires_grad_(not frozen))
        self.old_head, self.new_head = nn.Linear(width, 3).requires_grad_(not frozen), nn.Linear(width, 4)

    def forward(self, x):
        features = self.net(x)
        return self.new_head(features), self.old_head(features)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0])[0], batch[1])


def widened(base):
    """A copy of ``tiny.mlp`` with one more row."""
    net = copy.deepcopy(base).train()
    net[-1] = nn.Linear(16, base[-1].out_features + 1)
    with torch.no_grad():
        net[-1].weight[:-1], net[-1].bias[:-1] = base[-1].weight, base[-1].bias
    return net


def overlapping(n, seed=0):
    """Four classes that overlap, so that the fourth takes from the others."""
    x, y = tiny.blobs(n, 4, seed=seed)
    return x + 2.5 * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed + 50)), y


def counted(old, new, y):
    """What the monitors must log, from the definitions."""
    k = old.shape[1]
    old, new, is_old = old.double(), new.double(), y < k
    lost, change = new.argmax(1) >= k, (new[:, :k] - old).abs()
    values = {
        "drift/max": change.max(),
        "drift/mean": change.mean(),
        "drift/kl": (old.softmax(1) * (old.softmax(1) / new[:, :k].softmax(1)).log()).sum(1).mean(),
        "drift/flip_rate": (old.argmax(1) != new[:, :k].argmax(1)).double().mean(),
        "cannibalisation/rate": lost[is_old].double().mean(),
        "cannibalisation/worst": max(lost[y == c].double().mean() for c in range(k) if (y == c).any()),
        "cannibalisation/mass": new.softmax(1)[is_old, k:].sum(1).mean(),
        "cannibalisation/negative_flip_rate": ((old.argmax(1) == y) & (new.argmax(1) != y))[is_old].double().mean(),
    }
    return {key: float(value) for key, value in values.items()}


def logged(trainer, keys):
    return {key: float(trainer.callback_metrics[key]) for key in keys}


def collecting(namespace=L):
    """A module of that Lightning namespace, whose validation step collects its losses."""

    class Collecting(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.seen = nn.Linear(8, 8), nn.Linear(8, 4), defaultdict(list)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

        def validation_step(self, batch):
            self.seen["losses"].append(self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Collecting()
