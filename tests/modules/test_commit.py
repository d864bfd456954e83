"""A fit succeeds whole, or leaves the module and the Trainer as they were."""

import copy
import gc
import io
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, TQDMProgressBar, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn

import lightning_extend as lx
from lightning_extend.model.identity import fingerprint
from tests import tiny, users

X = users.overlapping(64, seed=9)[0]
KINDS = {
    "solved": lambda base: lx.AddClasses(base, ["d"], max_cannibalisation=0.05, replay=2),
    "steps": lambda base: lx.AddClasses(base, ["d"], max_cannibalisation=0.05, extension=lx.Adapter()),
    "classifier": lambda base: lx.AddClasses(base, ["d"], trainable="classifier"),
    "all": lambda base: lx.AddClasses(base, ["d"], trainable="all"),
    "output": lambda base: lx.AddOutput(base, 4, "multiclass", extension=lx.Head(hidden=[8]), cache="dataset"),
    "layer": lambda base: lx.AddLayer(lx.widen(base, 1), "2", force=True, trainable="all"),
}
HOOKS = ["setup", "on_fit_start", "on_train_batch_end", "on_validation_end", "on_fit_end", "teardown"]


@pytest.fixture(scope="module")
def base():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x, y = users.overlapping(400)
        return tiny.trained(tiny.mlp(), x[y < 3], y[y < 3])


def loaders(seed=0):
    return tiny.loader(*users.overlapping(160, seed), 80), tiny.loader(*users.overlapping(400, seed + 1), 400)


def fitted(module, **options):
    tiny.trainer(**options).fit(module, *loaders())
    return module


def everything(module):
    """All that a user can see of a module."""
    return {
        "tensors": {name: x.tolist() for name, x in module.state_dict().items()},
        "model": {name: x.tolist() for name, x in module.model.state_dict().items()},
        "flags": [(id(p), p.requires_grad) for p in (*module.parameters(), *module.model.parameters())],
        "modes": [part.training for part in (*module.modules(), *module.model.modules())],
        "results": [result.to_dict() for result in module.results],
    }


def raising(hook, error):
    def fail(*args, **kwargs):
        raise error

    return LambdaCallback(**{hook: fail})


@pytest.mark.parametrize("fitted_before", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_error_or_ctrl_c_at_any_point_leaves_the_module_as_it_was(base, kind, fitted_before, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)  # After Ctrl-C, Lightning ignores every further one.
    module = KINDS[kind](base)
    if fitted_before:
        fitted(module)
    before = everything(module)
    for place, hook in enumerate(HOOKS):
        error, seen = (KeyboardInterrupt(), SystemExit) if place % 2 else (OSError(), OSError)
        with pytest.raises(seen):
            tiny.trainer(callbacks=[raising(hook, error)], num_sanity_val_steps=0).fit(module, *loaders(seed=3))
        assert everything(module) == before, hook


def test_every_callback_hears_of_a_failure_once_and_sees_the_draft_even_if_one_fails_too(base):
    heard, module = [], fitted(KINDS["all"](base))
    before = everything(module)
    listener = LambdaCallback(on_exception=lambda *args: heard.append(everything(module) != before))
    for more, error in (([], OSError), ([raising("on_exception", KeyError())], KeyError)):
        trainer = tiny.trainer(callbacks=[raising("on_train_end", OSError()), listener, *more])
        given = list(trainer.callbacks)
        with pytest.raises(error):
            trainer.fit(module, *loaders())
        assert everything(module) == before and trainer.callbacks == given
    assert heard == [True, True]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_failed_fit_at_another_precision_casts_nothing(base, precision):
    module = fitted(KINDS["all"](base))
    before = everything(module)
    with pytest.raises(OSError):
        fitted(module, precision=precision, callbacks=[raising("on_train_end", OSError())])
    assert everything(module) == before and module(X).dtype == torch.float32
    fitted(module, precision=precision).save("saved")
    assert lx.load("saved", base).fitted


def test_a_checkpoint_of_the_other_kind_of_fit_is_refused_and_renames_nothing(base):
    trainer = tiny.trainer()
    trainer.fit(lx.AddClasses(base, ["d"], class_names=list("xyz"), solver="gradient"), *loaders())
    trainer.save_checkpoint("steps.ckpt")
    module = fitted(lx.AddClasses(base, ["d"], class_names=list("abc")))
    with pytest.raises(lx.ExtendError, match="cannot resume that run"):
        tiny.trainer(max_epochs=2).fit(module, *loaders(), ckpt_path="steps.ckpt")
    assert module.class_names == module.export().class_names == list("abcd")


def test_steps_after_a_solved_fit_against_one_old_class_start_afresh(base):
    x, y = tiny.blobs(400, 4)
    train, options = tiny.loader(x[y >= 2], y[y >= 2]), {"may_take": [0, 1]}
    module, fresh = lx.AddClasses(base, ["d"], **options), lx.AddClasses(base, ["d"], lr=1e-2, **options)
    tiny.trainer().fit(module, train)
    assert module.addition.containment.relative
    module.lr = 1e-2
    for each in (module, fresh):
        tiny.trainer(max_epochs=10).fit(each, train)
    assert torch.equal(*(tiny.run(each, x).argmax(1) for each in (module, fresh)))
    assert (tiny.run(module, x[y == 3]).argmax(1) == 3).float().mean() > 0.8


def test_a_loader_that_breaks_leaves_the_budget_and_its_shift(base):
    class Breaking(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if index == 100:
                raise OSError("truncated")
            return super().__getitem__(index)

    module = fitted(KINDS["solved"](base))
    budget, scores = module.budget, module(X)
    with pytest.raises(OSError, match="truncated"):
        tiny.trainer().fit(module, torch.utils.data.DataLoader(Breaking(*users.overlapping(160)), 32), loaders()[1])
    module.save("saved")
    assert budget.binds and module.budget is budget and torch.equal(lx.load("saved", base)(X), scores)


@pytest.mark.parametrize("how", ["made", "sized", "failed", "no epoch"])
def test_a_module_that_was_never_fitted_does_not_ship(base, how):
    module = lx.AddClasses(base, ["d"], solver="gradient", example=X if how == "sized" else None)
    if how == "failed":
        with pytest.raises(OSError):
            fitted(module, callbacks=[raising("on_train_end", OSError())])
    if how == "no epoch":
        fitted(module, max_epochs=0)
    for ship in (lambda: module.save("saved"), module.export, lambda: lx.AddOutput(module)):
        with pytest.raises(lx.ExtendError, match="not been fitted"):
            ship()
    assert not Path("saved").exists()


def test_a_solved_fit_ends_on_a_full_bar_and_leaves_the_trainer_and_its_checkpoint_callback_alone(base):
    class Bar(TQDMProgressBar):
        def on_train_epoch_end(self, *args):
            shown.append((self.train_progress_bar.n, self.train_progress_bar.total, saver.every_n_epochs))

    def settings():
        return trainer.max_epochs, trainer.min_epochs, trainer.check_val_every_n_epoch, trainer.log_every_n_steps

    shown, saver = [], ModelCheckpoint("kept", every_n_epochs=5)
    options = {"max_epochs": 20, "min_epochs": 3, "check_val_every_n_epoch": 4}
    trainer = tiny.trainer(callbacks=[Bar(), saver], enable_progress_bar=True, enable_checkpointing=True, **options)
    before, module = settings(), lx.AddClasses(base, ["d"])
    trainer.fit(module, tiny.loader(*users.overlapping(320)), loaders()[1])
    assert shown == [(1, 1, 5)] and settings() == before and "val/f1" in trainer.callback_metrics
    assert torch.equal(lx.load(saver.best_model_path, base)(X), module(X))


def test_a_reused_trainer_gives_the_new_figures_or_refuses(base):
    (x, y), (held, truth) = users.overlapping(800), users.overlapping(2000, seed=1)
    lost = lx.Cannibalisation()
    trainer, seen = tiny.trainer(callbacks=[lost]), []
    for labels in (y, torch.where((y == 0) & (torch.arange(800) % 16 > 0), 3, y)):
        module = lx.AddClasses(base, ["d"])
        trainer.fit(module, tiny.loader(x, labels), tiny.loader(held, truth, 500))
        predicted = tiny.run(module, held).argmax(1)
        assert lost.result.rate == pytest.approx((predicted[truth < 3] == 3).float().mean().item())
        assert trainer.callback_metrics["val/accuracy"] == pytest.approx((predicted == truth).float().mean().item())
        seen.append(lost.result.rate)
    assert seen[0] != seen[1]
    for module in (KINDS["all"](base), KINDS["layer"](base)):
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not lost]
        with pytest.raises(lx.ExtendError, match="new Trainer"):
            trainer.fit(module, *loaders())


def test_a_trainer_serves_again_only_to_go_on_from_where_its_fit_ended(base):
    module, trainer = KINDS["output"](base), tiny.trainer(max_epochs=2)
    trainer.fit(module, *loaders())
    trainer.fit_loop.max_epochs = 9
    with pytest.raises(lx.ExtendError, match="new Trainer"):
        trainer.fit(KINDS["output"](base), *loaders())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, *loaders())
    assert trainer.global_step == 6

    failing = raising("on_train_epoch_end", OSError())
    retried = tiny.trainer(max_epochs=9, callbacks=[failing])
    with pytest.raises(OSError):
        retried.fit(module, *loaders())
    retried.callbacks.remove(failing)
    with pytest.raises(lx.ExtendError, match="new Trainer"):
        retried.fit(module, *loaders())


def test_a_weight_average_has_no_part_of_a_stale_solution(base):
    def fit(seed, *callbacks, **options):
        module, trainer = lx.AddClasses(base, ["d"]), tiny.trainer(callbacks=list(callbacks))
        trainer.fit(module, *loaders(seed), **options)
        trainer.save_checkpoint("last.ckpt")
        return module(X)

    first = fit(0, WeightAveraging())
    resumed = fit(5, WeightAveraging(), ckpt_path="last.ckpt")
    assert torch.allclose(resumed, fit(5), atol=1e-5) and not torch.allclose(resumed, first, atol=1e-2)


def test_validating_after_an_averaged_fit_scores_the_layer_that_was_kept(base):
    (x, y), val = users.overlapping(160), loaders()[1]
    module, trainer = lx.AddLayer(lx.widen(base, 1), "2", lr=0.05), tiny.trainer(callbacks=[WeightAveraging()])
    trainer.fit(module, tiny.loader(x, (y + 1) % 3), val)
    held, truth = val.dataset.tensors
    loss = nn.functional.cross_entropy(tiny.run(module.export(), held), truth)
    assert trainer.validate(module, val, verbose=False)[0]["val/loss"] == pytest.approx(loss.item())


def test_a_subclass_must_not_drop_a_hook_of_the_fit(base):
    with pytest.raises(lx.ExtendError, match=r"Call super\(\).on_fit_end"):

        class Dropping(lx.AddClasses):
            def on_fit_end(self):
                pass

    class Calling(lx.AddClasses):
        def on_fit_end(self):
            super().on_fit_end()

    assert fitted(Calling(base, ["d"])).fitted


@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize("every", [{"every_n_train_steps": 7}, {"every_n_epochs": 1}])
def test_a_checkpoint_holds_its_budget_or_claims_none(base, every, averages, recwarn):
    saver, (held, truth) = ModelCheckpoint("kept", save_top_k=-1, **every), users.overlapping(2000, seed=1)
    module = lx.AddClasses(base, ["d"], max_cannibalisation=0.01, solver="gradient")
    trainer = tiny.trainer(max_epochs=2, enable_checkpointing=True, callbacks=[saver, *[WeightAveraging()] * averages])
    trainer.fit(module, tiny.loader(*users.overlapping(640)), tiny.loader(held, truth, 500))
    for path in Path("kept").iterdir():
        recwarn.clear()
        loaded = lx.load(path, base)
        if "every_n_epochs" in every:
            assert loaded.max_cannibalisation == 0.01 and not recwarn
            assert (tiny.run(loaded, held[truth < 3]).argmax(1) == 3).float().mean() < 0.01
        else:
            assert loaded.max_cannibalisation is None and "does not hold" in str(recwarn.pop().message)
            assert loaded.addition.calibration.budget == 0


def test_without_validation_a_checkpoint_holds_a_budget_on_old_traffic(base):
    x, y = users.overlapping(4000, seed=1)
    saver, fresh = ModelCheckpoint("kept"), users.overlapping(8000, seed=2)
    module = lx.AddClasses(base, ["d"], max_cannibalisation=0.01, solver="gradient", old_traffic=x[y < 3])
    tiny.trainer(enable_checkpointing=True, callbacks=[saver]).fit(module, tiny.loader(*users.overlapping(640)))
    loaded = lx.load(saver.best_model_path, base)
    assert loaded.max_cannibalisation == 0.01
    assert (tiny.run(loaded, fresh[0][fresh[1] < 3]).argmax(1) == 3).float().mean() < 0.01


def test_resuming_a_finished_layer_gives_the_epoch_that_was_kept(base):
    def fit(**options):
        x, y = users.overlapping(160)
        module = lx.AddLayer(lx.widen(base, 1), "2", X, lr=0.05)
        trainer = tiny.trainer(max_epochs=2, enable_checkpointing=True, callbacks=[ModelCheckpoint("kept", "last")])
        trainer.fit(module, tiny.loader(x, (y + 1) % 3), loaders()[1], **options)
        return tiny.run(module, X)

    assert torch.equal(fit(), fit(ckpt_path="kept/last.ckpt"))


# Learning rates.


def first_rates(module):
    found = []

    def note(trainer, _):
        found.extend(group.get("initial_lr", group["lr"]) for group in trainer.optimizers[0].param_groups)

    fitted(module, callbacks=[LambdaCallback(on_train_start=note)])
    return set(found)


@pytest.mark.parametrize("kind", [lx.Adapter, lx.SideNetwork, lambda: lx.Head(hidden=[8])])
def test_a_rate_on_the_extension_or_the_module_is_the_one_used(base, kind):
    extension = kind()
    extension.lr = 1e-5
    module = lx.AddClasses(base, ["d"], extension=extension)
    assert first_rates(module) == {1e-5}
    module.save("saved")
    assert first_rates(lx.load("saved", base)) == {1e-5}
    assert first_rates(lx.AddClasses(base, ["d"], extension=kind(), trainable="all", lr=3e-4)) == {3e-4}


def test_an_extension_keeps_the_weights_that_it_was_given(base):
    class Projected(lx.Head):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))

        def forward(self, features, mask):
            return self.gain * super().forward(features, mask)

    extension = Projected()
    extension.gain.fill_(3)
    module = fitted(lx.AddClasses(base, ["d"], extension=extension))
    module.save("saved")
    assert module.extension.gain == lx.load("saved", base).extension.gain == 3 and not list(extension.parameters())


def test_a_setting_that_a_save_would_lose_is_refused(base):
    extension = lx.Head(hidden=[8])
    extension.temperature = 2.0
    with pytest.raises(lx.ExtendError, match="do not bring back 'temperature'"):
        lx.AddClasses(base, ["d"], extension=extension, example=X)


@pytest.mark.parametrize("kind", ["steps", "output", "layer"])
def test_lr_find_suggests_a_rate_and_changes_nothing_else(base, kind):
    module, trainer = KINDS[kind](base), tiny.trainer(max_epochs=30)
    before = everything(module)
    finder = Tuner(trainer).lr_find(module, tiny.loader(*users.overlapping(640)), loaders()[1], num_training=40)
    assert module.lr == finder.suggestion() > 0
    module.lr = None
    assert everything(module) == before
    module.lr = finder.suggestion()
    assert first_rates(module) == {finder.suggestion()}


def test_lr_find_on_a_solved_module_says_why_not(base):
    with pytest.raises(lx.ExtendError, match="solver='gradient'"):
        Tuner(tiny.trainer()).lr_find(lx.AddClasses(base, ["d"]), loaders()[0])


# What is shipped.


def edit(module):
    module.network[0].weight.data[0, 0] += 0.5


@pytest.mark.parametrize("change", [edit, lambda module: module.half().float()], ids=["edited", "cast"])
def test_changed_frozen_weights_show_as_drift_and_do_not_ship(base, change):
    own, (x, y) = copy.deepcopy(base), users.overlapping(64)
    module, drift = fitted(lx.AddClasses(own, ["d"])), lx.LogitDrift()
    change(module)
    tiny.trainer(callbacks=[drift]).validate(module, tiny.loader(x, y, 64), verbose=False)
    assert drift.result.max == (tiny.run(module, x)[:, :3] - tiny.run(own, x)).abs().max() > 0
    for ship in (lambda: module.save("saved"), module.export, lambda: fitted(module)):
        with pytest.raises(lx.OutputMovedError, match="edited or cast"):
            ship()
    del own
    gc.collect()
    with pytest.raises(lx.OutputMovedError, match="edited or cast"):
        tiny.trainer(callbacks=[lx.LogitDrift()]).validate(module, tiny.loader(x, y))


def test_a_module_cast_to_the_trainers_precision_is_not_called_exact(base):
    module, drift = fitted(lx.AddClasses(base, ["d"])).bfloat16(), lx.LogitDrift()
    with pytest.raises(lx.OutputMovedError, match="cast"):
        tiny.trainer(callbacks=[drift], precision="bf16-true").validate(module, loaders()[1], verbose=False)


@pytest.mark.parametrize("make", [KINDS["classifier"], lambda base: lx.AddLayer(lx.widen(base, 1), "2", force=True)])
def test_an_edit_that_a_save_would_lose_does_not_ship(base, make):
    module = fitted(make(base))
    edit(module)
    with pytest.raises(lx.OutputMovedError, match=r"0\.weight"):
        module.save("saved")


def test_a_pickled_module_holds_no_training_row_and_no_traffic(base):
    (x, y), (traffic, truth) = users.overlapping(160), users.overlapping(400, seed=4)
    module = lx.AddClasses(base, ["d"], old_traffic=traffic[truth < 3])
    assert torch.equal(pickle.loads(pickle.dumps(module)).old_traffic, module.old_traffic)  # Its fit is still to come.
    tiny.trainer().fit(module, tiny.loader(x, y))
    torch.save(module, file := io.BytesIO())
    assert not any(row.numpy().tobytes() in file.getvalue() for row in torch.cat([x, traffic]))
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(again(X), module(X))
    with pytest.raises(lx.ExtendError, match="old_traffic"):
        tiny.trainer().fit(again, tiny.loader(x, y))
    again.old_traffic = module.old_traffic
    tiny.trainer().fit(again, tiny.loader(x, y))
    assert torch.equal(again(X), module(X))


def test_removing_a_class_erases_its_replay_rows_and_keeps_the_bases_fingerprint(base):
    full = fitted(lx.AddClasses(base, ["d"], replay=5)).export()
    fewer, stored = full.remove_class("d"), full.additions[0].calibration.replay
    file = pickle.dumps(fewer)
    assert [row.numpy().tobytes() in file for row in stored] == [True] * 15 + [False] * 5
    assert fingerprint(fewer) == fingerprint(full)  # Extensions that earlier releases saved on it know it by that.


def test_an_extension_on_a_model_without_a_class_refuses_the_model_with_it(base):
    full = fitted(lx.AddClasses(base, ["d"])).export()
    fewer = full.remove_class("d")
    module = fitted(lx.AddClasses(fewer, ["e"]))
    module.save("saved")
    assert torch.equal(lx.load("saved", fewer)(X), module(X))
    with pytest.raises(lx.ExtendError, match="4 classes, not 3"):
        lx.load("saved", full)


def test_renaming_the_old_classes_does_not_make_it_another_base(base):
    first = fitted(lx.AddClasses(base, ["d"], class_names=["a", "b", "c"])).export()
    module = lx.AddClasses(first, ["e"], class_names=["x", "y", "z"])
    tiny.trainer().fit(module, tiny.loader(*tiny.blobs(200, 5)))
    module.save("saved")
    assert lx.load("saved", first).class_names == ["x", "y", "z", "d", "e"]


@pytest.mark.parametrize("path", ["saved", "saved.ckpt"])
@pytest.mark.parametrize("kind", ["solved", "output", "layer"])
def test_a_base_with_the_same_weights_and_another_activation_is_refused(base, kind, path):
    module, trainer = KINDS[kind](base), tiny.trainer()
    trainer.fit(module, *loaders())
    module.save("saved")
    trainer.save_checkpoint("saved.ckpt")
    other = lx.widen(base, 1) if kind == "layer" else copy.deepcopy(base)
    assert lx.load(path, other).class_names == module.class_names
    other[2] = nn.Tanh()
    with pytest.raises(lx.ExtendError, match="not the one"):
        lx.load(path, other)


def test_replay_on_a_convolution_classifier_opens_and_serves_the_next_class():
    base = tiny.trained(
        nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 3, 1), nn.Flatten()),
        *tiny.images(90, 3),
    )
    x, y = tiny.images(200, 5)
    module = lx.AddClasses(base, ["d"], replay=10)
    tiny.trainer().fit(module, tiny.loader(x[y < 4], y[y < 4]))
    module.save("saved")
    loaded = lx.load("saved", base)
    assert torch.equal(loaded(x), module(x))
    later = lx.AddClasses(loaded.export(), ["e"])
    tiny.trainer().fit(later, tiny.loader(x[y == 4], y[y == 4]))
    assert not later.containment.unseen


def test_an_export_says_that_joined_log_probabilities_are_logits(base, capsys):
    for network, says in ((base, False), (nn.Sequential(base, nn.LogSoftmax(1)), True)):
        fitted(lx.AddClasses(network, ["d"])).save("saved")
        capsys.readouterr()
        lx.load("saved", network).export()
        assert ("Apply log_softmax" in capsys.readouterr().out) == says


@pytest.mark.parametrize("kind", KINDS)
def test_validation_measures_the_very_scores_that_the_export_serves(base, kind):
    class Collect(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, index, loader=0):
            served = tiny.run(module.export(), batch[0])
            pairs.append((outputs["new"], served.new) if kind == "output" else (outputs["scores"], served))

    pairs, trainer = [], tiny.trainer(max_epochs=2, callbacks=[Collect()], num_sanity_val_steps=0)
    module = KINDS[kind](base)
    trainer.fit(module, loaders()[0], tiny.loader(*users.overlapping(201, 1), 100))
    assert len(pairs) >= 3 and all(torch.equal(*pair) for pair in pairs)


def test_a_base_that_is_random_in_eval_mode_is_known_by_its_weights_alone(base, caplog):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    noisy = nn.Sequential(Noisy(), base)
    fitted(lx.AddOutput(noisy, 4, "multiclass", extension=lx.Head("1.5"), trainable="all")).save("saved")
    assert "another output each time" in caplog.text and lx.load("saved", noisy).fitted
