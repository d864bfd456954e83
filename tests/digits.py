"""scikit-learn's digits, bases that know the first few of them, and inputs that are no digit."""

import copy
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

import lightning_extend as lx
from tests import tiny

_x, _y = (torch.tensor(part) for part in load_digits(return_X_y=True))
_order = torch.randperm(len(_y), generator=torch.Generator().manual_seed(0))
_x, _y = _x[_order].float() / 16, _y[_order]
TRAIN, TEST = (_x[:1000], _y[:1000]), (_x[1000:], _y[1000:])


def only(data, classes, each=None):
    x, y = data
    kept = torch.cat([(y == label).nonzero()[:each, 0] for label in classes]).sort().values
    return x[kept], y[kept]


@cache
def _base(classes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, classes))
        return tiny.trained(model, *only(TRAIN, range(classes)), steps=100)


def base(classes=9):
    return copy.deepcopy(_base(classes))


def strangers(n=1000, seed=0):
    """Digits whose pixels are shuffled: as much ink, and no shape."""
    generator = torch.Generator().manual_seed(seed)
    x = TEST[0][torch.randint(len(TEST[0]), (n,), generator=generator)]
    return x.gather(1, torch.rand(n, 64, generator=generator).argsort(1))


def add(model, names, data, val=None, epochs=1, **options):
    """A fitted ``AddClasses``."""
    module = lx.AddClasses(model, list(names), **options)
    tiny.trainer(max_epochs=epochs).fit(module, tiny.loader(*data, shuffle=True), val and tiny.loader(*val, 256))
    return module


def predicted(model, x):
    return tiny.run(model, x).argmax(1)


def mean(hits):
    assert hits.numel()
    return hits.double().mean().item()


def taken(model, x, old=9):
    """The share of the inputs that go to a new class."""
    return mean(predicted(model, x) >= old)


def recall(model, classes):
    x, y = only(TEST, classes)
    return mean(predicted(model, x) == y)
