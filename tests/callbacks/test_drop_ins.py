"""What the drop-in callbacks have in common on somebody's own module."""

import pytest
import pytorch_lightning as pl

import lightning_extend as lx
from tests import tiny
from tests.users import collecting

VAL = tiny.loader(*tiny.blobs(200, 4, seed=1))


@pytest.mark.parametrize("make", [lx.LayerConvergence, lambda: lx.ICKRefit("head", apply=False)])
def test_an_observer_leaves_what_a_step_collects(make):
    module = collecting()
    tiny.trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=[make()]).fit(module, VAL, VAL)
    assert len(module.seen["losses"]) == 2 * len(VAL)


@pytest.mark.parametrize("make", [lambda: lx.ICKRefit("head"), lambda: lx.GraphFreeze("body")])
def test_the_other_namespaces_settings_are_refused_too(make):
    trainer = pl.Trainer(max_epochs=1, logger=False, callbacks=[make(), pl.callbacks.EMAWeightAveraging()])
    with pytest.raises(lx.ExtendError, match="EMAWeightAveraging"):
        trainer.fit(collecting(pl), VAL, VAL)
