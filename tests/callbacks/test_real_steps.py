"""Steps as people write them: with meters, several losses, previews, chunks and rows in another order."""

import copy
import queue
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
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


MAP = torch.tensor([1, 0, 0, 1])


def sorting(self, x, y):
    order = x[:, 0].argsort()
    return F.cross_entropy(self(x[order]), y[order])


def sorting_and_back(self, x, y):
    order = x[:, 0].argsort()
    return F.cross_entropy(self(x[order])[order.argsort()], y)


def sorting_but_the_first(self, x, y):
    return F.cross_entropy(self(x), y) if set(x[:, 0].tolist()) <= set(VAL[0][:32, 0].tolist()) else sorting(self, x, y)


def previewing(self, x, y):
    self.preview = self(x[:4]).argmax(1)
    return F.cross_entropy(self(x), y)


def in_chunks(self, x, y):
    return F.cross_entropy(torch.cat([self(part) for part in x.split(16)]), y)


def averaging(self, x, y):
    return F.cross_entropy((self(x) + self(x.flip(1))) / 2, y)


def picking(self, x, y):
    return F.cross_entropy(self(x)[x[:, 0] > -9], y[x[:, 0] > -9])


def reconstructing(self, x, y):
    return F.mse_loss(self(x).repeat(1, 2), x)


def contrasting(self, x, y):
    return F.cross_entropy(self(x) @ self(x).T, torch.arange(len(x)))


def probed(model, loader, **options):
    return list(lx.probe_depths(model, loader, **options).scores.values())


REORDERING = [sorting, sorting_and_back, sorting_but_the_first]


@pytest.mark.parametrize("step", [*REORDERING, previewing, in_chunks, averaging, picking, reconstructing, contrasting])
def test_a_probe_pairs_each_row_with_its_target(step, caplog):
    module = module_with(lambda self, batch: step(self, *batch))
    assert probed(module, batches(*VAL)) == pytest.approx(probed(module.net, batches(*VAL)), abs=0.01)
    assert caplog.text.count("Gave up") == caplog.text.count("one row at a time") == (step in REORDERING)


@pytest.mark.parametrize("prepare", [lambda x: x - x.mean(0), lambda x: x + torch.randn_like(x)])
def test_noise_and_batch_statistics_are_no_reordering(prepare, caplog):
    module = module_with(lambda self, batch: self.loss((prepare(batch[0]), batch[1])))
    assert lx.probe_depths(module, batches(*VAL)).learnable and "Gave up" not in caplog.text


@pytest.mark.parametrize("unrelated", [{}, {"label": torch.arange(32) // 16}])
@pytest.mark.parametrize("mapped", [lambda y: y, lambda y: MAP[y]])
def test_a_probe_takes_the_steps_target(unrelated, mapped):
    module = module_with(lambda self, batch: self.loss((batch["x"], mapped(batch["intent"]))))
    loader = [{"x": x, "intent": y, **unrelated} for x, y in batches(*VAL)]
    assert probed(module, loader) == pytest.approx(probed(module.net, batches(VAL[0], mapped(VAL[1]))))
    named = probed(module, loader, io=lx.ModelIO(target=lambda batch: batch["x"][:, 0]))
    assert named == pytest.approx(probed(module.net, batches(VAL[0], VAL[0][:, 0])))


@pytest.mark.parametrize("step", [*REORDERING, previewing, in_chunks, averaging, picking])
def test_an_audit_pairs_each_row_with_its_id(step):
    module = module_with(lambda self, batch: step(self, *batch[:2]), classes=3)
    (x, y), examples = VAL, [TRAIN[0][TRAIN[1] == 3][:15]]
    history = list(zip(x.split(32), (y % 3).split(32), torch.arange(500, 660).split(32), strict=True))
    found, expected = (lx.audit_labels(model, history, examples) for model in (module, module.net))
    assert found.ids == list(range(500, 660)) and torch.equal(found.labels, y % 3)
    torch.testing.assert_close(found.scores, expected.scores, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("step", [previewing, in_chunks])
def test_the_callbacks_read_the_layers_of_a_step_that_first_runs_some_rows(step):
    found = []
    for loss in (step, lambda self, x, y: self.loss((x, y))):
        callbacks = [lx.DepthProbe(), lx.LayerConvergence()]
        fit(module_with(lambda self, batch, loss=loss: loss(self, *batch), lr=0.05), *callbacks)
        found.append(callbacks[0].result.scalars() | callbacks[1].result.scalars())
    assert found[0] == pytest.approx(found[1])


def refitted(model, loader, **options):
    return list(lx.refit_classifier(model, loader, loader, l2=0.01, apply=False, **options).history[0][:2])


def similar(model, loader, **options):
    earlier = copy.deepcopy(model)
    next(earlier.parameters()).data[:, 0] += 1
    return list(lx.layer_similarity(earlier, model, loader, **options).scores.values())


@pytest.mark.parametrize("analyse", [probed, refitted, similar])
def test_a_forward_that_gets_other_inputs_does_not_stand_in(analyse):
    module = module_with(lambda self, batch: in_chunks(self, batch[0].tanh(), batch[1]))
    with pytest.raises(lx.ExtendError, match=r"Own.validation_step does not .* other inputs .*ModelIO\(inputs="):
        analyse(module, batches(*VAL))
    found = analyse(module, batches(*VAL), io=lx.ModelIO(inputs=lambda batch: batch[0].tanh()))
    assert found == pytest.approx(analyse(module.net, batches(VAL[0].tanh(), VAL[1])))


@pytest.mark.parametrize("analyse", [probed, refitted])
def test_a_forward_does_not_stand_in_with_another_target(analyse):
    module = module_with(lambda self, batch: in_chunks(self, batch[0], 3 - batch[1] // 2 * 2))
    with pytest.raises(lx.ExtendError, match=r"computes its own target.*ModelIO\(target="):
        analyse(module, batches(*VAL))
    found = analyse(module, batches(*VAL), io=lx.ModelIO(target=lambda batch: 3 - batch[1] // 2 * 2))
    assert found == pytest.approx(analyse(module.net, batches(VAL[0], 3 - VAL[1] // 2 * 2)))


def maps(seed):
    x = F.interpolate(torch.randn(32, 4, 4, 4, generator=torch.Generator().manual_seed(seed)), size=8)
    y = x.argmax(1)
    y[:, :2] = 255
    return x, y


SCORES = {
    "averaged": lambda self, x, y: ((self(x) + self(0.5 * x)) / 2, y),
    "picked": lambda self, x, y: (self(x)[y >= 0], y[y >= 0]),
    "chunks": lambda self, x, y: (torch.cat([self(part) for part in x.split(16)]), y),
    "run again": lambda self, x, y: (self.net(x.tanh()), y),
    "enlarged": lambda self, x, y: (F.interpolate(self(x), size=8, mode="bilinear"), y),
}


@pytest.mark.parametrize("kind", SCORES)
def test_a_refit_is_measured_on_the_steps_own_scores(kind, caplog):
    def step(self, batch):
        loss = F.cross_entropy(*SCORES[kind](self, *batch), ignore_index=255)
        if kind == "run again":
            self.served = self(batch[0]).argmax(1)
        return loss

    def accuracy():
        scores, y = SCORES[kind](module, *val)
        return (scores.argmax(1) == y)[y != 255].float().mean().item()

    module, train, val = module_with(step).eval(), TRAIN, VAL
    if kind == "picked":
        train, val = ((x, y.where(x[:, 1] > x[:, 1].quantile(0.3), -1)) for x, y in (train, val))
    if kind == "enlarged":
        module.net = nn.Sequential(nn.Conv2d(4, 8, 2, 2), nn.Conv2d(8, 4, 1))
        train, val = maps(0), maps(1)
    before, refit = accuracy(), lx.ICKRefit(l2=0.01)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    module.training_step = lambda batch: step(module, batch)
    tiny.trainer(callbacks=[refit]).fit(module, tiny.loader(*train), tiny.loader(*val))
    found = refit.result.history[-1]
    assert found.accepted and (found.before, found.after) == pytest.approx((before, accuracy()))
    assert "Gave up" not in caplog.text


def test_a_probe_takes_a_new_target_that_the_steps_loss_would_refuse():
    module = module_with(lambda self, batch: self.loss(batch))
    x, y = VAL
    for target in (x[:, 0], x[:, :3].gt(0).float(), x[:, :4].gt(0).float(), y + 7):
        assert probed(module, batches(x, target)) == pytest.approx(probed(module.net, batches(x, target)))


def test_a_probe_leaves_out_the_rows_that_the_step_drops():
    module = module_with(lambda self, batch: F.cross_entropy(*SCORES["picked"](self, *batch)))
    x, y = VAL
    kept = x[:, 1] > x[:, 1].quantile(0.3)
    expected = probed(module.net, batches(x[kept], y[kept]))
    assert probed(module, batches(x, y.where(kept, -1))) == pytest.approx(expected, abs=1e-4)
