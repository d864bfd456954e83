"""``sync_batchnorm=True`` needs several GPUs, so a strategy here makes its two swaps as DDP does."""

import pytest
import timm.layers
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import lightning_extend as lx
from tests import tiny
from tests.owners import SharedTrunk

X, Y = tiny.blobs(96, 3)


class Swapping(SingleDeviceStrategy):
    _layer_sync = None  # The Trainer sets it.

    def setup(self, trainer):
        if trainer.state.fn == "fit" and self._layer_sync:
            self._layer_sync.apply(self.model)
        super().setup(trainer)

    def teardown(self):
        if self.model.trainer.state.fn == "fit" and self._layer_sync:
            self._layer_sync.revert(self.model)
        super().teardown()


def fit(module, *callbacks, sync=True, data=(X, Y)):
    torch.manual_seed(0)
    trainer = tiny.trainer(strategy=Swapping("cpu"), sync_batchnorm=sync, callbacks=list(callbacks), max_epochs=2)
    trainer.fit(module, tiny.loader(*data), tiny.loader(*data))
    return module


def block():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))


@pytest.mark.parametrize(
    "make",
    [
        lambda base: lx.AddOutput(base, 3, "multiclass", extension=lx.Head("1")),
        lambda base: lx.AddOutput(base, 3, "multiclass", extension=lx.Branch("0")),
        lambda base: lx.AddOutput(base, 3, "multiclass", trainable="all"),
        lambda base: lx.AddOutput(base, 3, "multiclass", trainable="all", extension=lx.Adapter("0")),
        lambda base: lx.AddLayer(base, "1", force=True),
        lambda base: lx.AddLayer(base, "4", block=block(), trainable="all", force=True),
    ],
    ids=["frozen tap", "branch", "all", "adapter", "layer", "block"],
)
def test_on_one_process_it_changes_nothing(base, make):
    synced, plain = (
        fit(make(base), lx.LogitDrift(), lx.LayerConvergence(), sync=sync).export() for sync in (True, False)
    )
    assert [type(layer) for layer in synced.modules()] == [type(layer) for layer in plain.modules()]
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())
    torch.testing.assert_close(synced(X), plain(X))


def test_a_tap_on_a_batch_norm_that_trains_is_refused(base):
    with pytest.raises(lx.ExtendError, match=r"sync_batchnorm replaces 'base\.1'"):
        fit(lx.AddOutput(base, 3, "multiclass", extension=lx.Head("1"), trainable="all"))


def test_a_batch_norm_with_an_activation_is_refused_where_it_would_be_swapped():
    trunk = nn.Sequential(nn.Conv2d(3, 8, 3), timm.layers.BatchNormAct2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    base, data = nn.Sequential(trunk, nn.Linear(8, 3)).eval(), tiny.images(32, 3)
    fit(lx.AddOutput(base, 3, "multiclass"), data=data)
    with pytest.raises(lx.ExtendError, match=r"'base\.0\.1'.*BatchNormAct2d"):
        fit(lx.AddOutput(base, 3, "multiclass", trainable="all"), data=data)
    with pytest.raises(lx.ExtendError, match=r"'trunk\.1'.*BatchNormAct2d"):
        fit(Validated(*base, nn.Linear(8, 3)), lx.GraphFreeze("old_head"), data=data)


class Validated(SharedTrunk):
    def validation_step(self, batch):
        return self.training_step(batch)


def test_the_callbacks_follow_a_users_module_through_both_swaps(base):
    module, drift = Validated(base[:-1], base[-1], nn.Linear(16, 3)), lx.LogitDrift()
    before = base(X)
    fit(module, lx.GraphFreeze(["old_head", "trunk.1"]), drift, lx.LayerConvergence(["trunk.1"]))
    assert drift.result.max == 0 and torch.equal(module.train()(X)["old"], before)
    tiny.trainer(callbacks=[lx.GraphFreeze("old_head"), drift]).validate(module, tiny.loader(X, Y), verbose=False)
    assert drift.result.max == 0
