"""What the scenarios share. A scenario is a function of the device, and its results are compared with the CPU's."""

import copy
import functools

import pytest
import torch
from torch import nn

import lightning_extend as lx
from tests import tiny

from .device import CPU

CLOSE = 0.002  # The simulated device has the CPU's kernels.
ROUNDED = 0.1  # A real device sums in another order, and convolves in TF32.
ROUGH = 0.3  # Autocast keeps as few as eight bits.


def trainer(device, **options):
    """Of CUDA's precisions, the full one runs under ``deterministic=True``, which refuses some operators."""
    deterministic = device.name.endswith("cuda") and not device.autocasts
    made = device.trainer(**{"deterministic": deterministic, "num_sanity_val_steps": 0} | options)
    if device.precision == "16-mixed":
        # The default scale overflows at first, and these runs have no steps to spare.
        made.precision_plugin.scaler = torch.amp.GradScaler(device.torch.type, init_scale=128)
    return made


def _shallow(family, classes):
    """Each operator is slow on the simulated device, so the models lose the blocks that only repeat others."""
    model = tiny.FAMILIES[family][0](classes)
    if family == "cnn":
        model.layer1, model.layer2, model.layer4 = nn.Identity(), nn.Identity(), nn.Identity()
        model.conv1, model.bn1 = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8)
    if family == "vit":
        del model.blocks[2]
    if family == "bert":
        del model.bert.encoder.layer[2]
        model.config.num_hidden_layers = 2
    return model


@functools.cache
def _trained(family, classes):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return tiny.trained(_shallow(family, classes), *examples(family, 36, classes), steps=25)


def base_of(family="mlp", classes=3, dropout=0.0):
    """Dropout is off unless asked for, because another device draws other masks."""
    base = copy.deepcopy(_trained(family, classes))
    for layer in base.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = dropout
    return base


def examples(family="mlp", count=48, classes=4, seed=0):
    return tiny.FAMILIES[family][1](count, classes, seed=seed)


def loader(family="mlp", count=48, classes=4, seed=0):
    return tiny.loader(*examples(family, count, classes, seed), 24)


def loaders(family="mlp"):
    """For training and for validation."""
    return loader(family), loader(family, 24, seed=1)


def unseen(family="mlp"):
    return examples(family, 40, seed=2)[0]


def moved(inputs, device):
    if isinstance(inputs, dict):
        return {name: value.to(device.torch) for name, value in inputs.items()}
    return inputs.to(device.torch)


def scores(model, inputs):
    return tiny.logits(tiny.run(model, inputs))


def served(module, base, inputs, device):
    """What the module gives on the device. It must give the same there once it is saved and loaded, or exported."""
    inputs = moved(inputs, device)
    module.save("saved")
    loaded = lx.load("saved", base.to(device.torch))
    output = tiny.run(module.to(device.torch), inputs)
    for other in (loaded, module.export()):
        torch.testing.assert_close(plain(tiny.run(other, inputs)), plain(output), rtol=0, atol=0)
    return output


def plain(output):
    return tiny.logits(output) if hasattr(output, "logits") else output


def assert_old_scores_kept(new, base, inputs, device):
    old = scores(base.to(device.torch), moved(inputs, device))
    assert new.device == device.torch
    assert torch.equal(new[:, : old.shape[1]], old)


@functools.cache
def _on_the_cpu(scenario, *arguments):
    torch.manual_seed(0)
    return scenario(CPU, *arguments)


def both(scenario, device, *arguments):
    """The scenario's results on the device and on the CPU, from the same seed."""
    expected = _on_the_cpu(scenario, *arguments)
    torch.manual_seed(0)
    return scenario(device, *arguments), expected


def tolerance(device):
    if device.autocasts:
        return ROUGH
    return ROUNDED if device.is_real else CLOSE


def assert_close(found, expected, share):
    """The typical error is within that share of the expected values' spread."""
    found, expected = found.detach().cpu().double(), expected.detach().double()
    assert found.shape == expected.shape
    error = float((found - expected).square().mean().sqrt() / expected.std())
    assert error <= share


def assert_same_decisions(found, expected, share):
    """The scores are close, and only a near tie may go another way: none does at the finest tolerance."""
    assert_close(found, expected, share)
    changed = found.argmax(1).cpu() != expected.argmax(1)
    assert float(changed.float().mean()) <= share / 2


def assert_same_classes(found, expected, share):
    """Where classes are separable, rounding can sway the choice of the penalty, and so the size of sure logits."""
    assert_same_decisions(found.softmax(1), expected.softmax(1), share)


def assert_same_figures(found, expected, share):
    """Each is within that share of its expected size, or of one if it is smaller."""
    assert expected
    assert found == pytest.approx(expected, rel=share, abs=share, nan_ok=True)
