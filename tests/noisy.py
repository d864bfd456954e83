"""Layers that do on any device what some kernels do on a GPU, and layers that really change."""

import itertools
import random

import torch
from torch import nn

_CALLS = itertools.count()
_NOISE = random.Random(0)  # Of its own, as a kernel draws from none of the global generators.


class Rounding(nn.Module):
    """Moves values by up to ``size`` of themselves in every ``period``-th call. By default by a rounding or two."""

    def __init__(self, period=1, size=None):
        super().__init__()
        self.period, self.size = period, size

    def forward(self, x):
        if next(_CALLS) % self.period:
            return x
        generator = torch.Generator().manual_seed(_NOISE.getrandbits(32))
        signs = torch.randint(-1, 2, x.shape, generator=generator, device="cpu").to(x)
        return x + x * signs * (self.size or torch.finfo(x.dtype).eps)


class Gain(nn.Module):
    """State outside the parameters and buffers."""

    gain = 1.0

    def forward(self, x):
        return x * self.gain


class FaintlyRandom(nn.Module):
    """Its randomness is as small as rounding, but comes from torch's generator."""

    def forward(self, x):
        return x * (1 + 1e-6 * torch.randn_like(x))


def flip_last_bit(tensor):
    tensor.data.view(-1).view(torch.int32)[0] ^= 1
