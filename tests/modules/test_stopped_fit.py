"""A module still serves after a fit that was refused or interrupted."""

import lightning as L
import pytest
import torch

import lightning_extend as lx
from tests import tiny
from tests.classes import add_class


def test_a_refused_fit_changes_nothing_and_a_loaded_module_keeps_its_budget(base):
    train, val, x = tiny.loader(*tiny.blobs(400, 4)), tiny.loader(*tiny.blobs(400, 4, seed=1)), torch.randn(9, 8)
    module = add_class(base, train, val, max_cannibalisation=0.05)
    before = module(x)
    for loaders in ((tiny.loader(*tiny.blobs(40, 3)), val), (tiny.loader(*tiny.blobs(40, 4, seed=5)),) * 2):
        with pytest.raises(lx.ExtendError):
            tiny.trainer().fit(module, *loaders)
        assert torch.equal(module(x), before)
    module.save("saved")
    tiny.trainer().fit(loaded := lx.load("saved", base), train, val)
    assert torch.equal(loaded(x), before)


@pytest.mark.parametrize("options", [{"trainable": "all"}, {"extension": lx.Adapter()}])
def test_an_interrupted_fit_leaves_a_model_that_serves(base, options):
    class Interrupt(L.Callback):
        def on_train_batch_end(self, *args):
            raise RuntimeError("stop")

    module, x = lx.AddClasses(base, ["d"], **options), torch.randn(9, 8)
    with pytest.raises(RuntimeError, match="stop"):
        tiny.trainer(callbacks=[Interrupt()]).fit(module, tiny.loader(*tiny.blobs(80, 4)))
    assert torch.equal(module(x), module(x)) and all(p.requires_grad for p in module.network.parameters())
