"""Kernels that do not repeat themselves raise no alarm, and real changes still do."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_extend as lx
from lightning_extend.graph.noise import relative_change, repeatable_kernels
from tests import tiny
from tests.noisy import FaintlyRandom, Gain, Rounding, flip_last_bit
from tests.owners import SharedTrunk

X, Y = tiny.blobs(96, 4)
KINDS = {
    "solved": lambda base: (lx.AddClasses(base, ["d"]), []),
    "adapter": lambda base: (lx.AddOutput(base, 4, "multiclass", extension=lx.Adapter("2")), []),
    "freeze": lambda base: (SharedTrunk(base[:-1], base[-1], nn.Linear(16, 4)), [lx.GraphFreeze("old_head")]),
}


def network(middle):
    return nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)).eval()


def fit(kind, middle, edit=None, **options):
    """``edit`` gets the live layers after each step."""
    module, callbacks = KINDS[kind](network(middle))
    if edit is not None:
        layers = (lambda m: m.trunk) if kind == "freeze" else (lambda m: m.network)
        callbacks.append(LambdaCallback(on_train_epoch_start=lambda _, m: edit(layers(m))))
    tiny.trainer(callbacks=callbacks, **options).fit(module, tiny.loader(X, Y))
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("period", "precision"), [(1, "32-true"), (2, "32-true"), (3, "32-true"), (1, "bf16-mixed")])
def test_noise_raises_no_alarm(kind, period, precision, caplog):
    fit(kind, Rounding(period), max_epochs=3, precision=precision)
    assert caplog.text.count("bit for bit") in ((1,) if period == 1 else (0, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_another_algorithm_raises_no_alarm(kind, caplog):
    fit(kind, Gain(), lambda layers: setattr(layers[1], "gain", 1 + 5e-7))
    assert "bit for bit" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_one_bit_of_a_weight_is_caught_under_noise(kind):
    with pytest.raises(lx.OutputMovedError, match=r"0\.weight"):
        fit(kind, Rounding(), lambda layers: flip_last_bit(layers[0].weight), precision="bf16-mixed")


@pytest.mark.parametrize("kind", KINDS)
def test_hidden_state_is_caught_under_noise(kind):
    with pytest.raises(lx.OutputMovedError, match="state outside"):
        fit(kind, nn.Sequential(Rounding(), Gain()), lambda layers: setattr(layers[1][1], "gain", 1.001))


@pytest.mark.parametrize("kind", KINDS)
def test_a_lasting_change_is_no_noise_at_half_precision(kind):
    with pytest.raises(lx.OutputMovedError, match="state outside"):
        fit(kind, Gain(), lambda layers: setattr(layers[1], "gain", 1.01), precision="bf16-mixed")


@pytest.mark.parametrize("kind", KINDS)
def test_randomness_as_small_as_noise_is_caught(kind):
    with pytest.raises(lx.OutputMovedError, match="randomness"):
        fit(kind, FaintlyRandom(), lambda layers: torch.rand(1))


def test_a_layer_goes_into_a_noisy_network_but_not_into_a_random_one():
    base = network(Rounding())
    torch.testing.assert_close(lx.insert_layer(base, "0", X)(X), base(X))
    with pytest.raises(lx.ExtendError, match="randomness"):
        lx.insert_layer(network(FaintlyRandom()), "0", X)


@pytest.mark.parametrize(
    "make",
    [
        lambda base: lx.AddClasses(base, ["d"], extension=lx.LoRA("2")),
        lambda base: lx.AddClasses(base, ["d"], trainable="classifier"),
        lambda base: lx.AddLayer(base, "2", force=True),
    ],
    ids=["lora", "classifier", "layer"],
)
def test_a_noisy_base_is_saved_loaded_and_compared(make):
    base = network(Rounding())
    module, rows = make(base), tiny.loader(X, Y % 3)
    tiny.trainer(callbacks=[lx.LogitDrift()]).fit(
        module, *[rows if type(module) is lx.AddLayer else tiny.loader(X, Y)] * 2
    )
    module.save("saved")
    torch.testing.assert_close(lx.load("saved", base)(X), module(X), rtol=1e-3, atol=1e-3)
    assert lx.compare(module.export(), module.export(), rows).scalars()["drift/max"] < 1e-3


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        ([2.0, math.nan, -math.inf], [2.0, math.nan, -math.inf], 0),
        ([2.0, 4.0, -1e9], [2.0, 5.0, -1e9], 0.25),
        ([0.0, 0.0, 0.0, 2.0], [0.0, 0.0, 0.5, 2.0], 0.25),
        ([1.0, 2.0], [1.0, math.nan], math.inf),
        ([0.0], [1e-9], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.25),
    ],
)
def test_the_size_of_a_change(before, now, change):
    assert relative_change(torch.tensor(before), torch.tensor(now)) == change


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_the_kernel_settings_come_back(mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_deterministic_debug_mode(mode)
    try:
        with repeatable_kernels():
            assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert torch.get_deterministic_debug_mode() == mode and torch.backends.cudnn.benchmark
    finally:
        torch.set_deterministic_debug_mode(0)
