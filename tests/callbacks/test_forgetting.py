import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lightning_extend as lx
from tests import tiny
from tests.users import AddedHead, Plain, overlapping

OLD = tiny.blobs(45, 3, seed=1)
NEW = (tiny.blobs(70, 3, seed=2)[0].flip(1), tiny.blobs(70, 3, seed=2)[1])
VAL = {"new": tiny.loader(*NEW), "old": tiny.loader(*OLD)}


def wrong(scores, y):
    return float((scores.argmax(1) != y).float().mean())


def test_gives_lightning_its_stop_rule(base):
    before = [wrong(tiny.run(base, x), y) for x, y in (OLD, NEW)]
    forgetting, key = lx.Forgetting(), "forgetting/combined_error"
    callbacks = [EarlyStopping(key, patience=2), checkpoint := ModelCheckpoint(monitor=key), forgetting]
    trainer, module = tiny.trainer(callbacks=callbacks, max_epochs=50, enable_checkpointing=True), Plain(base.train())
    trainer.fit(module, tiny.loader(*NEW), VAL)
    history = forgetting.result.history
    assert history[0] == pytest.approx((0, *before)) and len(history) == trainer.current_epoch + 1 < 50
    module.load_state_dict(torch.load(checkpoint.best_model_path)["state_dict"])
    best = [wrong(tiny.run(module.net.eval(), x), y) for x, y in (OLD, NEW)]
    assert checkpoint.best_model_score == pytest.approx(sum(best) / 2) == min(e.combined for e in history[1:])
    found = trainer.test(module, VAL, verbose=False)[0]
    assert [found["forgetting/old_error"], found["forgetting/new_error"]] == pytest.approx(best)


def test_resume_continues_the_history():
    def run(epochs, path=None):
        trainer = tiny.trainer(callbacks=[forgetting := lx.Forgetting()], max_epochs=epochs)
        module = Plain(torch.nn.Linear(8, 3))
        module.net.weight.data[:], module.net.bias.data[:] = torch.eye(3, 8), 0
        trainer.fit(module, tiny.loader(*NEW), VAL, ckpt_path=path, weights_only=True)
        trainer.save_checkpoint("last.ckpt")
        return forgetting.result.history

    whole, _ = run(4), run(2)
    assert run(4, "last.ckpt") == whole


def test_a_head_per_task():
    class Named(AddedHead):
        def forward(self, x):
            return dict(zip(("new", "old"), super().forward(x), strict=True))

        def loss(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0])["new"], batch[1])

    module, forgetting = Named(), lx.Forgetting()
    tiny.trainer(callbacks=[forgetting]).fit(module, tiny.loader(*NEW), VAL)
    expected = wrong(tiny.run(module, OLD[0])["old"], OLD[1]), wrong(tiny.run(module, NEW[0])["new"], NEW[1])
    assert forgetting.result.latest[1:] == pytest.approx(expected)
    with pytest.raises(lx.ExtendError, match="head per task"):
        tiny.trainer(callbacks=[lx.Forgetting()]).fit(AddedHead(), tiny.loader(*NEW), VAL)


def test_an_added_output_forgets_nothing(base):
    module, forgetting = lx.AddOutput(base, 3, "multiclass", extension=lx.Head()), lx.Forgetting()
    tiny.trainer(callbacks=[forgetting]).fit(module, tiny.loader(*NEW), VAL)
    expected = wrong(tiny.run(base, OLD[0]), OLD[1]), wrong(tiny.run(module, NEW[0]).new, NEW[1])
    assert forgetting.result.latest[1:] == pytest.approx(expected)
    assert forgetting.result.status() == "ok"


def test_an_added_class(base):
    (x, y), module, forgetting = overlapping(200), lx.AddClasses(base, ["d"]), lx.Forgetting()
    val = {"old": tiny.loader(x[y < 3], y[y < 3]), "new": tiny.loader(x[y == 3], y[y == 3])}
    tiny.trainer(callbacks=[forgetting]).fit(module, tiny.loader(x, y), val)
    start, end = forgetting.result.history
    assert start[1:] == pytest.approx((wrong(tiny.run(base, x[y < 3]), y[y < 3]), 1))
    assert end[1:] == pytest.approx([wrong(tiny.run(module, x[rows]), y[rows]) for rows in (y < 3, y == 3)])
