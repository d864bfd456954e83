"""Models for the depth probe."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from tests import tiny


class Bottleneck(nn.Module):
    """Its middle layer drops all but the first two inputs."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.head = nn.Linear(8, 12), nn.Linear(12, 2, bias=False), nn.Linear(2, 3)
        self.wide.weight.data, self.narrow.weight.data = torch.eye(12, 8), torch.eye(2, 12)

    def forward(self, x):
        return self.head(2 * self.narrow(self.wide(x)))


class Own(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tiny.mlp(4)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
