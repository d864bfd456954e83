"""Networks with two hidden layers, and the random search over their settings."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor, nn

NARROWEST, WIDEST = 24, 128


class Maxout(nn.Module):
    """The larger unit of each pair, so the output is half as wide. Unit i is paired with unit i + width / 2."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(*x.chunk(2, dim=-1))


class WinnerTakeAll(nn.Module):
    """Hard local winner-take-all: the larger unit of each pair passes, and the other is zero. The first wins a tie."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        wins = first >= second
        return x * torch.cat([wins, ~wins], dim=-1)


ACTIVATIONS = {"sigmoid": nn.Sigmoid, "relu": nn.ReLU, "winner-take-all": WinnerTakeAll, "maxout": Maxout}


@dataclass(frozen=True)
class Setting:
    activation: str
    seed: int
    width: int
    dropout: float
    lr: float
    momentum: float
    gain: float


def draw(activation: str, dropout: bool, seed: int) -> Setting:
    """One random setting. A seed gives the same draws to every method, so that methods are compared in pairs."""
    rng = random.Random(seed)
    width = 2 * round(NARROWEST * (WIDEST / NARROWEST) ** rng.random() / 2)
    rate, step = rng.uniform(0.1, 0.5), 10 ** rng.uniform(-1.3, 0)
    momentum, gain = rng.uniform(0.5, 0.9), rng.uniform(0.5, 1.5)
    # A sigmoid's slope is at most 1/4, so it needs larger weights and steps to learn at the others' pace.
    boost = 4 if activation == "sigmoid" else 1
    return Setting(activation, seed, width, rate * dropout, boost * step * (1 - momentum), momentum, boost * gain)


def build(setting: Setting, inputs: int, classes: int) -> nn.Sequential:
    width, activation = setting.width, ACTIVATIONS[setting.activation]
    units = 2 * width if activation is Maxout else width
    first, second = nn.Linear(inputs, units), nn.Linear(width, units)
    for layer in (first, second):
        nn.init.xavier_uniform_(layer.weight, setting.gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(
        *(nn.Dropout(0.4 * setting.dropout), first, activation()),
        *(nn.Dropout(setting.dropout), second, activation()),
        *(nn.Dropout(setting.dropout), nn.Linear(width, classes)),
    )
