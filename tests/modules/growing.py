"""A task that needs one more layer, and a base that lacks it."""

from functools import partial

import torch
from torch import nn

from tests import tiny

ADAM = partial(torch.optim.Adam, lr=2e-2)


def quadrants(n, seed=0):
    """No linear model does better than three in four."""
    x = torch.randn(n, 2, generator=torch.Generator().manual_seed(seed))
    return x, (x.prod(1) > 0).long()


def shallow():
    return tiny.trained(nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 2)), *quadrants(256), steps=10)


def error(model, x, y):
    return float((tiny.run(model, x).argmax(1) != y).float().mean())


TRAIN, VAL = tiny.loader(*quadrants(256), shuffle=True), tiny.loader(*quadrants(200, 1), 100)
