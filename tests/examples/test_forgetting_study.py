import json

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn import functional as F

import lightning_extend as lx
from examples.forgetting import report, training
from examples.forgetting.networks import Maxout, WinnerTakeAll, draw
from examples.forgetting.tasks import Task
from examples.forgetting.train import study
from tests import tiny


def tasks():
    old = Task(*((x + 3 * torch.randn_like(x), y) for x, y in (tiny.blobs(100, 4, seed=seed) for seed in range(3))))
    return old, Task(*((x.flip(1), y) for x, y in old))


def test_maxout_and_winner_take_all():
    x = torch.tensor([[1.0, -5.0, 2.0, 3.0, -4.0, 2.0]], requires_grad=True)
    assert Maxout()(x).tolist() == [[3, -4, 2]]
    assert WinnerTakeAll()(x).tolist() == [[0, 0, 2, 3, -4, 0]]
    assert torch.autograd.grad(WinnerTakeAll()(x).sum(), x)[0].tolist() == [[0, 0, 1, 1, 1, 0]]


class Learner(L.LightningModule):
    def __init__(self, network, setting):
        super().__init__()
        self.network, self.setting = network.train(), setting

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.network(batch[0])

    def configure_optimizers(self):
        return training.optimizer_for(self.network, self.setting)


@pytest.mark.parametrize(("activation", "dropout"), [("maxout", True), ("sigmoid", False), ("relu", True)])
def test_the_stop_rule_is_that_of_forgetting_with_lightnings_callbacks(activation, dropout):
    (old, new), setting = tasks(), draw(activation, dropout, 1)
    plain, _ = training.learn_old(setting, old)
    record = training.learn_new(plain, setting, old, new)

    key = "forgetting/combined_error"
    callbacks = [lx.Forgetting(), EarlyStopping(key, patience=training.PATIENCE), ModelCheckpoint(".", monitor=key)]
    trainer = tiny.trainer(max_epochs=training.MAX_EPOCHS, callbacks=callbacks, enable_checkpointing=True)
    # Loaders with generators of their own leave the global one to dropout, as in the plain loop.
    val = {
        name: tiny.loader(*task.val, 100, generator=torch.Generator()) for name, task in (("old", old), ("new", new))
    }
    trainer.fit(Learner(training.learn_old(setting, old)[0], setting), training.Batches(new.train, setting.seed), val)
    best = torch.load(callbacks[2].best_model_path)
    assert (best["epoch"], trainer.current_epoch) == (record["best"], len(record["val"]))
    assert trainer.current_epoch == record["best"] + 1 + training.PATIENCE < training.MAX_EPOCHS
    assert all(map(torch.equal, best["state_dict"].values(), plain.state_dict().values()))


def test_the_study_resumes_and_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MAX_EPOCHS", 3)
    pairs = {"pair": tasks()}
    assert study(pairs, tmp_path, 1, seconds=-1) == 8
    assert study(pairs, tmp_path, 1) == 0
    first, second = sorted((tmp_path / "pair").iterdir())[:2]
    kept, lost = first.read_text(), json.loads(second.read_text())
    second.unlink()
    study(pairs, tmp_path, 1)
    assert first.read_text() == kept  # it holds its run's duration
    assert json.loads(second.read_text())["test"] == lost["test"]

    methods = report.read(tmp_path / "pair")
    runs = [runs[0] for runs in methods.values()]
    frozen = report.frozen_extension(runs, *pairs["pair"])
    assert frozen[0] == min(runs, key=lambda run: run["before"]["val"])["before"]["test"]
    assert len(report.table(methods, frozen).splitlines()) == 11
    assert len(report.plot("pair", methods, frozen).axes[0].lines) == 9


def test_validation_chooses_the_frontier_and_test_places_it():
    val = [[1, 9], [2, 8.5], [3, 3], [5, 4], [9, 1], [10, 1]]
    assert report.frontier([{"val": val, "test": [[i, -i] for i in range(6)]}]) == [[0, 0], [2, -2], [4, -4]]
