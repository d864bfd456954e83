"""A finding describes the model that the user keeps, whatever the Trainer's settings."""

from collections import defaultdict

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from tests import tiny

X, Y = tiny.blobs(200, 4, seed=1)
VAL = tiny.loader(X, Y)


def own(namespace=L):
    class Own(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.seen = nn.Linear(8, 8), nn.Linear(8, 4), defaultdict(list)

        def training_step(self, batch):
            return F.cross_entropy(self.head(self.body(batch[0])), batch[1])

        def validation_step(self, batch):
            self.seen["losses"].append(self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Own()


def test_training_past_the_last_validation_is_measured():
    base = tiny.trained_mlp()
    module = lx.AddClasses(base, ["d"], trainable="all", optimizer=lambda p: torch.optim.Adam(p, 0.01))
    trainer = tiny.trainer(max_epochs=5, max_steps=19, callbacks=[lx.LogitDrift()])
    trainer.fit(module, tiny.loader(*tiny.blobs(320, 4)), tiny.loader(X, Y, 200))
    assert trainer.callback_metrics["drift/max"] == (tiny.run(module, X)[:, :3] - tiny.run(base, X)).abs().max()


def test_a_reverted_layer_shows_no_drift():
    base = tiny.trained_mlp()
    module = lx.AddLayer(base, "2", optimizer=lambda p: torch.optim.SGD(p, 0.5, maximize=True))
    trainer = tiny.trainer(callbacks=[lx.LogitDrift()])
    trainer.fit(module, *(tiny.loader(*tiny.blobs(200, 3, seed=seed)) for seed in (0, 1)))
    assert torch.equal(tiny.run(module, X), tiny.run(base, X)) and trainer.callback_metrics["drift/max"] == 0


def test_growth_logs_its_steps_in_order():
    base = tiny.trained_mlp()
    logger, loaders = CSVLogger("."), [tiny.loader(*tiny.blobs(96, 3, seed=seed)) for seed in (0, 1)]
    lx.grow(lx.AddLayer(base, "2", force=True), *loaders, steps=2, trainer=lambda: tiny.trainer(logger=logger))
    header, *rows = (line.split(",") for line in open(logger.experiment.metrics_file_path).read().split())  # noqa: PTH123, SIM115
    steps = [int(row[header.index("step")]) for row in rows]
    assert steps == sorted(steps) and steps[-1] >= 6


@pytest.mark.parametrize("make", [lx.LayerConvergence, lambda: lx.ICKRefit("head", apply=False)])
def test_an_observer_leaves_what_a_step_collects(make):
    module = own()
    tiny.trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=[make()]).fit(module, VAL, VAL)
    assert len(module.seen["losses"]) == 2 * len(VAL)


@pytest.mark.parametrize("make", [lambda: lx.ICKRefit("head"), lambda: lx.GraphFreeze("body")])
def test_the_other_namespaces_settings_are_refused_too(make):
    trainer = pl.Trainer(max_epochs=1, logger=False, callbacks=[make(), pl.callbacks.EMAWeightAveraging()])
    with pytest.raises(lx.ExtendError, match="EMAWeightAveraging"):
        trainer.fit(own(pl), VAL, VAL)


def test_a_refit_in_double_precision():
    refit = lx.ICKRefit("head")
    tiny.trainer(precision="64-true", callbacks=[refit]).fit(own(), VAL, VAL)
    assert refit.result.gain >= 0


def test_a_refit_cannot_undo_a_budget():
    base = tiny.trained_mlp()
    module = lx.AddClasses(base, ["d"], max_cannibalisation=0.05)
    tiny.trainer().fit(module, tiny.loader(*tiny.blobs(80, 4)), VAL)
    with pytest.raises(lx.ExtendError, match="budget"):
        lx.refit_classifier(module.export(), VAL, VAL)


@pytest.mark.parametrize("change", ["edited", "cast"])
def test_a_change_to_the_frozen_weights_after_the_fit_is_seen(change):
    base = tiny.trained_mlp()
    module, drift = lx.AddClasses(base, ["d"]), lx.LogitDrift()
    trainer = tiny.trainer(callbacks=[drift])
    trainer.fit(module, tiny.loader(*tiny.blobs(80, 4)), VAL)
    assert drift.result.max == 0
    x = X.bfloat16() if change == "cast" else X
    if change == "edited":
        module.network[0].bias.data += 0.5
    else:
        module.bfloat16()
    trainer.validate(module, tiny.loader(x, Y, 200), verbose=False)
    moved = (tiny.run(module, x)[:, :3].float() - tiny.run(base, x.float())).abs().max().item()
    assert 0 < drift.result.max == pytest.approx(moved, rel=1e-3)
