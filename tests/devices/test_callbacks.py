"""Each callback finds on the device what it finds on the CPU, and leaves the device's random numbers alone."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

import lightning_extend as lx
from tests import offline_wandb, tiny

from .scenarios import (
    assert_same_figures,
    base_of,
    both,
    loader,
    loaders,
    moved,
    tolerance,
    trainer,
    unseen,
)


class TwoHeads(L.LightningModule):
    """A user's own module."""

    def __init__(self):
        super().__init__()
        base = base_of().train()
        self.body, self.old_head, self.new_head = base[:-1], base[-1], nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.body(x)
        return {"old": self.old_head(hidden), "new": self.new_head(hidden)}

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0])["new"], batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


ON_OWN_MODULE = {
    "GraphFreeze": lambda: lx.GraphFreeze("old_head"),
    "LogitDrift": lx.LogitDrift,
    "ICKRefit": lambda: lx.ICKRefit("new_head"),
    "LayerConvergence": lx.LayerConvergence,
    "DepthProbe": lx.DepthProbe,
    "Forgetting": lx.Forgetting,
}


def on_own_module(device, name):
    train, val = loaders()
    if name == "Forgetting":
        val = {"old": loader(count=24, classes=3), "new": val}
    earlier = ON_OWN_MODULE[name]()
    first = trainer(device, callbacks=[earlier])
    first.fit(TwoHeads(), train, val)
    first.save_checkpoint("first.ckpt")

    module, callback = TwoHeads(), ON_OWN_MODULE[name]()
    trainer(device, max_epochs=2, callbacks=[callback]).fit(module, train, val, ckpt_path="first.ckpt")
    figures = (callback.result or earlier.result).scalars()  # DepthProbe acts only in the first run.
    if name != "ICKRefit":
        trainer(device, callbacks=[callback]).validate(module, val, verbose=False)
    if name == "GraphFreeze":
        inputs = moved(unseen(), device)
        before, after = (tiny.run(each.to(device.torch).eval(), inputs)["old"] for each in (TwoHeads(), module))
        assert torch.equal(before, after)
    return figures


@pytest.mark.parametrize("name", ON_OWN_MODULE)
def test_on_a_users_module_across_a_checkpoint(device, name):
    assert_same_figures(*both(on_own_module, device, name), tolerance(device))


def on_add_classes(device):
    watching = [lx.Cannibalisation(), lx.LogitDrift(), lx.ICKRefit(), lx.LayerConvergence(), lx.DepthProbe()]
    module = lx.AddClasses(base_of(), ["d"], solver="gradient")
    trainer(device, max_epochs=2, callbacks=[*watching, lx.Report("report.html")]).fit(module, *loaders())
    assert watching[0].result.title in Path("report.html").read_text(encoding="utf-8")
    assert watching[1].result.scalars()["drift/max"] == 0
    return {name: value for callback in watching for name, value in callback.result.scalars().items()}


def on_add_layer(device):
    drift = lx.LogitDrift()
    trainer(device, callbacks=[drift]).fit(lx.AddLayer(base_of("mlp", 4), "4", force=True), *loaders())
    return drift.result.scalars()


@pytest.mark.parametrize("scenario", [on_add_classes, on_add_layer])
def test_on_the_packages_modules(device, scenario):
    assert_same_figures(*both(scenario, device), tolerance(device))


class Noisy(TwoHeads):
    """It draws from the device's generator in every pass, in eval mode too."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        torch.rand(1, device=self.device)
        return batch

    def forward(self, x):
        torch.rand(1, device=self.device)
        return super().forward(x)


def test_extra_passes_leave_the_devices_generator_alone(device):
    def state_after(callbacks):
        torch.manual_seed(0)
        trainer(device, callbacks=callbacks).fit(Noisy(), *loaders())
        return torch.get_device_module(device.torch).get_rng_state(device.torch)

    callbacks = [make() for name, make in ON_OWN_MODULE.items() if name != "Forgetting"]
    assert torch.equal(state_after(callbacks), state_after([]))


def test_the_artifact_of_a_fit_on_the_device_opens_on_the_host(device):
    pytest.importorskip("wandb")
    module, logger = lx.AddClasses(base_of(), ["d"]), offline_wandb.logger()
    trainer(device, logger=logger, callbacks=[lx.ExtensionArtifact(), lx.LogitDrift()]).fit(module, *loaders())
    run = offline_wandb.read(logger)
    (artifact,) = (artifact for artifact in run.artifacts if artifact["type"] == "model")
    for name, path in artifact["files"].items():
        shutil.copy(path, name)
    assert torch.equal(tiny.run(lx.load(".", base_of()), unseen()), tiny.run(module, unseen()))
    assert set(run.values("drift/max")) == {0}
