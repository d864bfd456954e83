"""99 and 33 validation rows on two ranks: the sampler repeats one of each."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

import lightning_extend as lx
from tests import tiny
from tests.steps import Normalising
from tests.users import Plain, counted, logged, overlapping, widened

TRAIN, VAL = overlapping(128), overlapping(99, seed=1)


def fit(module, callbacks, val):
    trainer = tiny.trainer(callbacks=callbacks, strategy="ddp", devices=2, max_epochs=2)
    trainer.fit(module, tiny.loader(*TRAIN), val)
    return trainer


def _check(trainer, base, new, lost, drift):
    expected = counted(tiny.run(base, VAL[0]), tiny.run(new.eval(), VAL[0]), VAL[1])
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert sum(lost.result.per_class["support"].values()) == drift.result.count == 99


def case_counts_equal_one_devices(folder):
    base = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20)
    for options in ({}, {"loader": tiny.loader(*VAL, 128)}):  # one batch, so a rank has none
        module, monitors = Plain(widened(base)), [lx.Cannibalisation(3, **options), lx.LogitDrift(**options)]
        # At seven rows a batch, the repeated row is a batch of its own.
        trainer = fit(module, [*monitors, lx.Report("report.html")], tiny.loader(*VAL, 7))
        _check(trainer, base, module.net, *monitors)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sync_dist")
        returned = trainer.test(module, tiny.loader(*VAL), verbose=False)[0]
    _check(trainer, base, module.net, *monitors)
    assert returned["cannibalisation/rate"] == pytest.approx(monitors[0].result.rate)
    trainer.strategy.barrier()
    assert monitors[0].result.verdict()[:20] in (folder / "report.html").read_text()


def case_add_classes_does_not_drift(folder):
    base = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20)
    module, monitors = lx.AddClasses(base, ["d"]), [lx.Cannibalisation(), lx.LogitDrift()]
    _check(fit(module, monitors, tiny.loader(*VAL)), base, module.export(), *monitors)
    assert monitors[1].result.max == 0


def case_forgetting(folder):
    module, forgetting, data = Plain(tiny.mlp(4)), lx.Forgetting(), {"old": VAL, "new": overlapping(33, seed=2)}
    callbacks = [forgetting, EarlyStopping("forgetting/combined_error")]
    fit(module, callbacks, {name: tiny.loader(*rows) for name, rows in data.items()})
    wrong = [(tiny.run(module.net.eval(), x).argmax(1) != y).to(torch.float32).mean() for x, y in data.values()]
    assert forgetting.result.latest[1:] == pytest.approx([float(share) for share in wrong])


def case_a_step_that_gathers_does_not_stall_a_rank_without_batches(folder):
    class Gathering(Normalising):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.all_gather(self.loss(batch)).mean(), rank_zero_only=True, sync_dist=True)

    module = Gathering()
    train, val = (tiny.loader(*module.batch(*rows), 128) for rows in (TRAIN, VAL))
    lost, refit = lx.Cannibalisation(3, loader=val), lx.ICKRefit(l2=0.01)
    tiny.trainer(callbacks=[lost, refit], strategy="ddp", devices=2).fit(module, train, val)
    scores, y = module.truth(*VAL)
    assert lost.result.rate == pytest.approx(float((scores.argmax(1)[y < 3] == 3).double().mean()))
    assert refit.result.history[0].loss_after == pytest.approx(float(torch.nn.functional.cross_entropy(scores, y)))
