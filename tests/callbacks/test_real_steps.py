"""Steps as people write them: with meters, several losses, previews, chunks and rows in another order."""

import queue
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric

import lightning_extend as lx
from lightning_extend.graph.state import restoring
from tests import tiny
from tests.users import Bypassing, counted, overlapping

TRAIN, VAL = overlapping(256), overlapping(160, seed=1)


def batches(x, y):
    return list(zip(x.split(32), y.split(32), strict=True))


def module_with(step, classes=4, lr=0.0):
    """``step(module, batch)`` is its validation step. What that returns is logged as its loss."""

    class Own(Bypassing):
        def validation_step(self, batch):
            loss = step(self, batch)
            if loss is not None:
                self.log("val_loss", loss, batch_size=32)

    torch.manual_seed(0)
    return Own(tiny.mlp(classes), lr)


def fit(module, *callbacks):
    trainer = tiny.trainer(callbacks=list(callbacks), num_sanity_val_steps=0)
    trainer.fit(module, tiny.loader(*TRAIN), tiny.loader(*VAL))
    return trainer


class Slotted:
    __slots__ = ("last", "rows")

    def __init__(self):
        self.rows = 0


def test_an_extra_pass_leaves_what_the_module_holds_as_it_was():
    def step(self, batch):
        x, y = batch
        held = self.held
        held.meters[0].rows += len(x)
        held.meters[0].last = len(x)
        held.counts["val"] += len(x)
        held.labels.update(y.tolist())
        self.metrics["rows"].update(len(x))
        np.add.at(self.matrix, y.numpy(), 1)
        held.draws += [held.numpy.random(), held.legacy.rand(), held.python.random()]
        held.draws.append(torch.rand(1, generator=held.torch).item())
        return F.cross_entropy(self(x), y)

    draws = []
    for callbacks in ([], [lx.LogitDrift(), lx.DepthProbe(), lx.LayerConvergence(), lx.ICKRefit(l2=0.01)]):
        module = module_with(step)
        module.matrix, module.metrics = np.zeros(4), {"rows": SumMetric()}
        held = module.held = SimpleNamespace(meters=(Slotted(),), counts={"val": torch.zeros(())}, labels=Counter())
        held.numpy, held.legacy, held.python = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        held.torch, held.draws = torch.Generator().manual_seed(0), []
        fit(module, *callbacks)
        rows = [held.meters[0].rows, held.counts["val"], held.labels.total(), module.matrix.sum()]
        assert [*rows, module.metrics["rows"].compute()] == [len(VAL[1])] * 5
        draws.append(held.draws)
    assert draws[0] == draws[1]


def test_restoring_leaves_alone_what_is_shared():
    model = tiny.mlp()
    model.data, model.queue, model.meter = TensorDataset(VAL[0]), queue.Queue(), Slotted()
    with restoring(model):
        model.data.epoch = 1
        model.queue.put("kept")
        model.meter.last = 1
    assert model.data.epoch == 1 and model.queue.get_nowait() == "kept" and not hasattr(model.meter, "last")


@pytest.mark.parametrize("name", ["val_loss", "costly"])
@pytest.mark.parametrize("other", ["unmoved", "better"])
def test_no_refit_is_kept_that_worsens_any_logged_loss(name, other):
    def costly(self, x, y):
        return F.cross_entropy(self(x), y, torch.tensor([1e-3, 1e-3, 1e-3, 1]))

    def step(self, batch):
        x, y = batch
        self.log(name, costly(self, x, y))
        if other == "unmoved":
            self.log("a_loss", x.square().mean())
        elif name == "val_loss":
            self.log("a_loss", F.cross_entropy(self(x), y))

    module = module_with(step).eval()
    module.net[-1].bias.data[3] = 6
    loss = np.mean([costly(module, *batch).item() for batch in batches(*VAL)])
    result = lx.refit_classifier(module, batches(*TRAIN), batches(*VAL), l2=0.01)
    found = result.history[-1]
    assert found.gain > 0.1 and not found.accepted and module.net[-1].bias[3] == 6
    assert found.loss_after > found.loss_before == pytest.approx(loss)
    assert ("(val_loss)" in result.verdict()) == (name == "val_loss")


def test_the_old_classes_are_by_default_all_that_the_reference_gives():
    old = tiny.trained_mlp().eval()
    module = module_with(lambda self, batch: self.loss(batch), lr=0.05)
    trainer = fit(module, lx.Cannibalisation(reference=old))
    expected = counted(tiny.run(old, VAL[0]), tiny.run(module.eval(), VAL[0]), VAL[1])
    for key in ("cannibalisation/rate", "cannibalisation/negative_flip_rate"):
        assert 0 < trainer.callback_metrics[key] == pytest.approx(expected[key])
