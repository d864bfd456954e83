"""A finding describes the model that the user keeps, whatever the Trainer's settings."""

import pytest
import torch

import lightning_extend as lx
from tests import tiny

X, Y = tiny.blobs(200, 4, seed=1)
VAL = tiny.loader(X, Y)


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
