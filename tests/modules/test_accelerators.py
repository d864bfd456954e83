"""What a Trainer on an accelerator does differently, as far as a CPU can show it."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_extend as lx
from tests import tiny


class OtherDefaultDevice(SingleDeviceStrategy):
    """Like a GPU's strategy, it builds the model with a default device that is not the host."""

    def tensor_init_context(self, empty_init=None):
        return torch.device("meta")


@pytest.mark.parametrize(
    "make",
    [
        lambda base: lx.AddClasses(base, ["e"]),
        lambda base: lx.AddOutput(base, 5, "multiclass"),
        lambda base: lx.AddLayer(tiny.mlp(5), "2", force=True),
    ],
)
def test_a_loader_starts_whatever_the_default_device(make):
    def fitted(**options):
        torch.manual_seed(0)
        module = make(tiny.trained(tiny.mlp(4), *tiny.blobs(80, 4)))
        tiny.trainer(**options).fit(module, tiny.loader(*tiny.blobs(100, 5), shuffle=True))
        return [parameter.detach() for parameter in module.parameters()]

    torch.testing.assert_close(fitted(strategy=OtherDefaultDevice()), fitted())


@pytest.mark.parametrize("options", [{}, {"solver": "gradient"}, {"extension": lx.Prototypes()}])
def test_a_fit_runs_under_a_gradient_scaler(options):
    base, (x, y) = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3)), tiny.blobs(200, 4, seed=2)
    module, plugin = (
        lx.AddClasses(base, ["d"], **options),
        MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
    )
    trainer = tiny.trainer(max_epochs=10, plugins=[plugin], callbacks=[lx.Cannibalisation(), lx.LogitDrift()])
    trainer.fit(module, tiny.loader(*tiny.blobs(400, 4)), tiny.loader(*tiny.blobs(80, 4, seed=1)))
    assert trainer.callback_metrics["drift/max"] == 0
    assert (tiny.run(module, x).argmax(1) == y).float().mean() > 0.9
