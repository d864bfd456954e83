"""A Trainer that is used again never shows the figures of an earlier fit or of another module."""

import html
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

import lightning_extend as lx
from tests import tiny
from tests.steps import TRAIN, VAL, Stepping

PREFIXES = {"drift", "cannibalisation", "forgetting", "ick", "svcca", "probe", "freeze"}
LOADERS = {"old": tiny.loader(*VAL), "new": tiny.loader(*VAL)}


def page():
    return html.unescape(Path("report.html").read_text())


def prefixes(trainer):
    return {key.partition("/")[0] for key in trainer.callback_metrics} & PREFIXES


@pytest.fixture
def used():
    callbacks = [lx.LogitDrift(), lx.Cannibalisation(3), lx.Forgetting(), lx.ICKRefit(l2=0.1), lx.LayerConvergence()]
    callbacks += [lx.DepthProbe(), lx.GraphFreeze("net.0")]
    trainer = tiny.trainer(callbacks=list(callbacks))
    trainer.fit(Stepping(), tiny.loader(*TRAIN), LOADERS)
    assert prefixes(trainer) == PREFIXES
    return trainer, callbacks


def test_a_second_fit_that_takes_no_step(used):
    trainer, callbacks = used
    trainer.fit(Stepping(), tiny.loader(*TRAIN), LOADERS)
    assert [callback.result for callback in callbacks[:-1]] == [None] * 6
    assert not prefixes(trainer)


def test_a_second_fit_that_trains_another_module(used):
    trainer, callbacks = used
    earlier, module = [callback.result for callback in callbacks], Stepping()
    wrong = float((module(VAL[0]).argmax(1) != VAL[1]).double().mean())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, tiny.loader(*TRAIN), LOADERS)
    assert all(callback.result not in (None, old) for callback, old in zip(callbacks[:-1], earlier, strict=False))
    assert [errors.old for errors in callbacks[2].result.history[:-1]] == pytest.approx([wrong])
    assert len(callbacks[3].result.history) == len(callbacks[4].result.times) == 1


def test_validating_another_module(used):
    trainer, callbacks = used
    with pytest.raises(lx.ExtendError, match="no old model"):
        trainer.validate(Stepping(), LOADERS, verbose=False)
    assert [callback.result for callback in callbacks] == [None] * 7
    assert not prefixes(trainer)


@pytest.mark.parametrize("again", ["same module", "other module", "second fit", "failed set-up"])
def test_the_report_keeps_a_finding_only_for_the_module_that_it_is_about(again):
    module, refit = Stepping(), lx.ICKRefit(l2=0.1)
    trainer = tiny.trainer(callbacks=[lx.Report("report.html"), refit])
    trainer.fit(module, tiny.loader(*TRAIN), LOADERS)
    verdict = refit.result.verdict()
    assert verdict in page()
    if again == "second fit":
        trainer.fit(Stepping(), tiny.loader(*TRAIN), LOADERS)
    elif again == "failed set-up":
        trainer.callbacks.insert(0, LambdaCallback(setup=lambda *args, **kwargs: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            trainer.fit(Stepping(), tiny.loader(*TRAIN), LOADERS)
    else:
        trainer.validate(module if again == "same module" else Stepping(), LOADERS, verbose=False)
    assert (verdict in page()) == (again == "same module")
    assert ("did not finish" in page()) == (again == "failed set-up")


def test_a_class_that_is_no_longer_tested_loses_its_key():
    class Shrinking(Stepping):
        def val_dataloader(self):
            x, y = VAL
            return tiny.loader(x[y >= self.current_epoch], y[y >= self.current_epoch])

    trainer = tiny.trainer(callbacks=[lx.Cannibalisation(3)], max_epochs=2, reload_dataloaders_every_n_epochs=1)
    trainer.fit(Shrinking(), tiny.loader(*TRAIN))
    assert "cannibalisation/class/1" in trainer.callback_metrics
    assert "cannibalisation/class/0" not in trainer.callback_metrics
