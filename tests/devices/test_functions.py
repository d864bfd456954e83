"""Each public function and metric gives on the device what it gives on the CPU."""

import functools

import pytest
import torch

import lightning_extend as lx
from lightning_extend.analysis.budget import calibrate_budget
from lightning_extend.solvers.ridge import fit_ridge
from lightning_extend.solvers.softmax import fit_logistic
from tests import tiny

from .scenarios import (
    CLOSE,
    assert_close,
    assert_old_scores_kept,
    assert_same_figures,
    base_of,
    both,
    examples,
    loader,
    loaders,
    moved,
    scores,
    tolerance,
    unseen,
)
from .test_callbacks import TwoHeads


@pytest.fixture(autouse=True)
def _as_a_trainer_would(device):
    """No Trainer runs here, so this sets what one would."""
    torch.use_deterministic_algorithms(device.name.endswith("cuda") and not device.autocasts)


def under_autocast(device):
    dtype = torch.float16 if device.precision == "16-mixed" else torch.bfloat16
    return torch.autocast(device.torch.type, dtype, enabled=device.autocasts)


@functools.cache
def _extended():
    module = lx.AddClasses(base_of(), ["d"])
    tiny.trainer().fit(module, loader())
    return module


def old_and_new(device):
    return base_of().to(device.torch), _extended().export().to(device.torch)


def uneven_maps(device):
    """Maps of 5 x 5 cells and less, which three does not divide."""
    return lx.probe_depths(base_of("cnn").to(device.torch), tiny.loader(*tiny.images(48, 4, size=20)))


def there(device, family="mlp"):
    return base_of(family).to(device.torch)


class TwoBlocks(torch.nn.Module):
    """Its classes' scores come from two layers, which read different features."""

    def __init__(self):
        super().__init__()
        self.base, self.more = base_of(), torch.nn.Linear(8, 1)

    def forward(self, x):
        return torch.cat([self.base(x), self.more(x)], 1)


ANALYSES = {
    "compare": lambda device: lx.compare(*old_and_new(device), loader(seed=1), traffic=unseen()),
    "carry_thresholds": lambda device: lx.carry_thresholds(*old_and_new(device), loader(seed=1), 0.5),
    "audit_labels": lambda device: lx.audit_labels(there(device), loader(classes=3), unseen()[3::4]),
    "refit_classifier": lambda device: lx.refit_classifier(there(device), loader(classes=3), loader(classes=3, seed=1)),
    "refit_classifier on two layers": lambda device: lx.refit_classifier(
        TwoBlocks().eval().to(device.torch), *loaders(), l2=0.1
    ),
    "layer_similarity": lambda device: lx.layer_similarity(tiny.mlp().eval().to(device.torch), there(device), loader()),
    "probe_depths": lambda device: lx.probe_depths(there(device), loader()),
    "probe_depths on maps": uneven_maps,
    "probe_depths on tokens": lambda device: lx.probe_depths(there(device, "bert"), loader("bert")),
    "freeze_graph": lambda device: lx.freeze_graph(TwoHeads().to(device.torch), "old_head", loader()),
}


def analyse(device, name):
    _extended()
    torch.manual_seed(0)
    with under_autocast(device):
        result = ANALYSES[name](device)
    assert str(result)
    return result.scalars()


@pytest.mark.parametrize("name", ANALYSES)
def test_analysis(device, name):
    assert_same_figures(*both(analyse, device, name), tolerance(device))


def test_insert_layer_changes_no_output(device):
    base = there(device)
    deeper = lx.insert_layer(base, "4", unseen())
    assert len(list(deeper.parameters())) > len(list(base.parameters()))
    assert_old_scores_kept(scores(deeper, moved(unseen(), device)), base, unseen(), device)


def test_widen_adds_a_row(device):
    wider = scores(lx.widen(there(device), 1, moved(unseen(), device)), moved(unseen(), device))
    assert wider.shape == (40, 4)
    assert_close(wider[:, :3], scores(base_of(), unseen()), 1e-4)


SOLVERS = {
    "softmax": lambda x, labels: lx.fit_softmax(x[:40], labels[:40]),
    "softmax on many rows": lambda x, labels: lx.fit_softmax(x, labels, 0.1, weight=labels + 1.0),
    "softmax far from zero": lambda x, labels: lx.fit_softmax(x + 1000, labels, 0.1),
    "logistic": lambda x, labels: fit_logistic(x, labels > 1, 0.1),
    "ridge": lambda x, labels: fit_ridge(x, labels.double()),
    "ridge on few rows": lambda x, labels: fit_ridge(x[:6], labels[:6], 0.1),
}


def solve(device, name):
    x, labels = examples(count=900)
    with under_autocast(device):
        layer = SOLVERS[name](x.to(device.torch), labels)
    assert layer.weight.device == layer.bias.device == device.torch
    return layer.weight


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_keeps_its_precision(device, name):
    assert_close(*both(solve, device, name), 0.02 if device.is_real else CLOSE)


def measure(device):
    x, labels = examples(count=200, seed=1)
    old, new = scores(base_of(), x), scores(_extended(), x)
    new = (new + 3 * torch.randn(new.shape, generator=torch.Generator().manual_seed(0))).to(device.torch)
    old, labels = old.to(device.torch), labels.to(device.torch)
    with under_autocast(device):
        figures = calibrate_budget(new, labels, 3, 0.1).scalars()
        figures["errors"] = lx.metrics.ErrorRate().to(device.torch)(new, labels)
        figures |= lx.metrics.Cannibalisation(3).to(device.torch)(new, labels, old)
        figures |= lx.metrics.LogitDrift(3).to(device.torch)(new, old)
    return {name: float(torch.as_tensor(value).sum()) for name, value in figures.items()}


def test_the_metrics_and_the_budget(device):
    assert_same_figures(*both(measure, device), CLOSE)
