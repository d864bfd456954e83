import copy
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import lightning_extend as lx
from tests import tiny
from tests.heads import Classifier, Steps, TwoHeads, changed, data, state
from tests.users import collecting
from tests.versions import logistic_regression

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:Checkpoint directory")
TRAIN, VAL = tiny.blobs(96, 3), tiny.blobs(64, 3, seed=1)
L2 = 0.01  # most tests have no need to cross-validate it


def accuracy(scores, y):
    return (scores.argmax(1) == y).double().mean().item()


def reference(features, y, bias=True):
    """The probabilities of scikit-learn's solution."""
    features = features.double().numpy()
    fitted = logistic_regression(L2 * len(y), tol=1e-10, max_iter=5000, fit_intercept=bias).fit(features, y.numpy())
    return torch.from_numpy(fitted.predict_proba(features)).float()


def fit(module, *others, train=None, ckpt_path=None, refit=None, **options):
    refit = refit or lx.ICKRefit(l2=L2)
    trainer = tiny.trainer(callbacks=[refit, *others], **options)
    trainer.fit(module, data() if train is None else train, data(64, 1), ckpt_path=ckpt_path)
    return refit.result


@pytest.mark.parametrize("bias", [True, False])
def test_the_final_layer_alone_reaches_its_optimum(bias):
    model = tiny.mlp()[:-1].append(nn.Linear(16, 3, bias))
    before, was = state(model), accuracy(tiny.run(copy.deepcopy(model).eval(), VAL[0]), VAL[1])
    result = lx.refit_classifier(model, data(), data(64, 1), l2=L2)
    assert model.training and changed(before, model) == {name for name in before if name.startswith("6.")}
    model.eval()
    expected = reference(tiny.run(model[:-1], TRAIN[0]), TRAIN[1], bias)
    torch.testing.assert_close(tiny.run(model, TRAIN[0]).softmax(1), expected, atol=1e-3, rtol=0)
    assert result.gain == pytest.approx(accuracy(tiny.run(model, VAL[0]), VAL[1]) - was)
    assert result.accepted and "still gaining" in repr(result) and result.plot().axes
    again = lx.refit_classifier(model, data(), data(64, 1), l2=L2)
    assert (again.gain, again.accepted) == (0, False) and "converged" in repr(again)


def test_a_worse_refit_is_dropped_and_a_measurement_changes_nothing():
    good, fresh = tiny.trained(tiny.mlp(), *TRAIN), tiny.mlp()
    before = state(good), state(fresh)
    worse = lx.refit_classifier(good, tiny.loader(TRAIN[0], TRAIN[1].roll(1)), data(64, 1))
    measured = lx.refit_classifier(fresh, data(), data(64, 1), apply=False)
    assert worse.gain < 0 < measured.gain and not worse.accepted and not measured.accepted
    assert not changed(before[0], good) and not changed(before[1], fresh)


def dense_texts(n, classes, seed=0):
    x, y = tiny.texts(n, classes, seed=seed)
    return x, y[:, None].expand(-1, 12)  # padding has labels too, and must not count


def dense_images(n, classes, seed=0):
    x, y = tiny.images(n, classes, 4, seed)
    return x, y[:, None, None].expand(-1, 4, 4)


SHAPES = tiny.FAMILIES | {
    "log_softmax": (lambda: tiny.mlp().append(nn.LogSoftmax(1)), tiny.blobs),
    "temperature": (lambda: tiny.mlp().append(nn.BatchNorm1d(3, 4.0, affine=False)), tiny.blobs),
    "tokens": (partial(tiny.bert, head="TokenClassification"), dense_texts),
    "pixels": (lambda: nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 3, 1)), dense_images),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_finds_the_final_layer(shape):
    build, make = SHAPES[shape]
    model, (x, y) = build().eval(), make(48, 3, seed=1)

    def score():
        right = tiny.logits(tiny.run(model, x)).argmax(-1 if shape == "tokens" else 1) == y
        return right[x["attention_mask"] == 1 if shape == "tokens" else ...].double().mean().item()

    before, was, last = state(model), score(), list(dict(model.named_parameters()))[-1]
    result = lx.refit_classifier(model, tiny.loader(*make(96, 3)), tiny.loader(x, y))
    assert result.accepted and result.gain == pytest.approx(score() - was)
    assert {name.rpartition(".")[0] for name in changed(before, model)} == {last.rpartition(".")[0]}


@pytest.mark.parametrize(
    ("outputs", "target", "predicted"),
    [
        (1, lambda y: (y == 0).long(), lambda scores: (scores[:, 0] > 0).long()),
        (3, lambda y: 1 - F.one_hot(y, 3), lambda scores: (scores > 0).long()),
        (3, lambda y: F.one_hot(y, 3).float(), lambda scores: F.one_hot(scores.argmax(1), 3)),
    ],
    ids=["binary", "multilabel", "one_hot"],
)
def test_other_targets(outputs, target, predicted):
    model = tiny.mlp(outputs).eval()
    result = lx.refit_classifier(model, tiny.loader(TRAIN[0], target(TRAIN[1]), 1), tiny.loader(VAL[0], target(VAL[1])))
    assert result.accepted and (predicted(tiny.run(model, VAL[0])) == target(VAL[1])).float().mean() > 0.95


def test_a_class_without_examples_keeps_its_row_and_its_predictions():
    x, y = tiny.blobs(200, 4)
    model = tiny.trained(tiny.mlp(4), x, y)
    model[-1].bias.data[0] -= 12
    row = model[-1].weight[3].clone()
    assert lx.refit_classifier(model, data(), data(64, 1)).accepted
    assert torch.equal(model[-1].weight[3], row) and accuracy(tiny.run(model, x[y == 3]), y[y == 3]) > 0.9


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * F.linear(F.normalize(x), F.normalize(self.weight))


def tied():
    model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8), nn.Linear(8, 3))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("build", "y", "options", "message"),
    [
        (lambda: tiny.mlp().requires_grad_(False), TRAIN[1], {}, "Frozen and protected layers"),
        (lambda: tiny.mlp()[:-1].append(Cosine(16, 3)), TRAIN[1], {}, "Set layer="),
        (tied, TRAIN[1], {}, "tied"),
        (tiny.mlp, TRAIN[1], {"layer": "head"}, "no layer 'head'"),
        (tiny.mlp, TRAIN[1] + 1, {}, r"ModelIO\(target="),
        (partial(tiny.mlp, 1), TRAIN[0][:, 0], {}, "for classifiers"),
        (tiny.mlp, TRAIN[1], {"io": lx.ModelIO(target=5)}, "target=5"),
    ],
)
def test_refusals(build, y, options, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.refit_classifier(build(), tiny.loader(TRAIN[0], y), tiny.loader(TRAIN[0], y), **options)


SCHEDULES = {  # 12 epochs of 3 steps; the epochs whose validation follows a boundary
    "constant": (None, "epoch", [11]),
    "step": (partial(schedulers.StepLR, step_size=4, gamma=0.9), "epoch", [3, 7, 11]),
    "multi_step": (partial(schedulers.MultiStepLR, milestones=[1, 2, 9]), "epoch", [0, 1, 8, 11]),
    "multi_step_by_step": (partial(schedulers.MultiStepLR, milestones=[7, 20]), "step", [2, 6, 11]),
    "plateau": (partial(schedulers.ReduceLROnPlateau, patience=3), "epoch", [5, 9, 11]),
    "cosine": (partial(schedulers.CosineAnnealingLR, T_max=13), "epoch", [6, 10, 11]),
    "cosine_by_step": (partial(schedulers.CosineAnnealingLR, T_max=37), "step", [6, 9, 11]),
    "restarts": (partial(schedulers.CosineAnnealingWarmRestarts, T_0=5), "epoch", [2, 3, 4, 7, 8, 9, 11]),
    "one_cycle": (partial(schedulers.OneCycleLR, max_lr=1e-4, total_steps=36), "step", [7, 9, 11]),
    "rest_then_linear": (partial(schedulers.LambdaLR, lr_lambda=lambda i: min(1, 1.17 - i / 50)), "step", [11]),
    "exponential": (partial(schedulers.ExponentialLR, gamma=0.7), "epoch", [1, 6, 11]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_stage_boundaries(name):
    schedule, interval, expected = SCHEDULES[name]
    result = fit(Classifier(schedule=schedule, interval=interval), max_epochs=12)
    assert [refit.epoch for refit in result.history] == expected


class Stream(IterableDataset):
    def __init__(self, rounds=1):
        self.rounds = rounds

    def __iter__(self):
        for _ in range(self.rounds):
            yield from zip(*TRAIN, strict=True)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, 12),
        ({"max_epochs": 2, "val_check_interval": 2}, 5),
        ({"max_epochs": 2, "val_check_interval": 1, "limit_train_batches": 2}, 4),
        ({"max_epochs": -1, "max_steps": 8}, 6),
        ({"max_epochs": -1, "max_steps": 5, "accumulate_grad_batches": 2}, 4),
        ({"max_epochs": 3, "check_val_every_n_epoch": None, "val_check_interval": 4}, 8),
        ({"max_epochs": 2, "train": DataLoader(Stream(), 32)}, 6),
        ({"max_steps": 5, "val_check_interval": 2, "train": DataLoader(Stream(10**9), 32)}, 4),
        ({"max_epochs": 2, "limit_val_batches": 0, "refit": lx.ICKRefit(l2=L2, loader=data(64, 1))}, 6),
    ],
)
def test_the_last_scheduled_validation(options, step):
    assert [(refit.step, refit.accepted) for refit in fit(Classifier(), **options).history] == [(step, True)]


def test_a_run_that_stops_early_is_still_measured():
    result = fit(Classifier(), callbacks.EarlyStopping("flat", patience=1), max_epochs=9)
    assert result.gain > 0 and not result.accepted


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_validation_the_checkpoint_and_the_optimizer_see_the_refit(optimizer):
    module = Classifier(schedule=partial(schedulers.MultiStepLR, milestones=[1]), optimizer=optimizer)
    saver = callbacks.ModelCheckpoint(".", "{epoch}", "val_accuracy", save_top_k=-1)
    first = fit(module, saver, max_epochs=2, enable_checkpointing=True).history[0]
    saved = torch.load("epoch=0.ckpt", weights_only=True)
    states = saved["optimizer_states"][0]["state"]
    assert sorted(index for index, state in states.items() if any(x.any() for x in state.values())) == list(range(6))
    assert [int(entry["step"]) for entry in module.trainer.optimizers[0].state.values()][:6] == [6] * 6
    module.load_state_dict(saved["state_dict"])
    scored = next(iter(saver.best_k_models.values()))
    assert first.accepted and first.after == accuracy(tiny.run(module.eval(), VAL[0]), VAL[1]) == scored


@pytest.mark.parametrize("name", ["multi_step", "one_cycle", "step"])
def test_a_resume_repeats_nothing(name):
    def run(**options):
        torch.manual_seed(0)
        module = Classifier(nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)), *SCHEDULES[name][:2])
        saver = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False)
        return module, fit(module, saver, max_epochs=12, enable_checkpointing=True, **options).history

    whole, history = run()
    boundary = SCHEDULES[name][2][-2]
    for epoch in (boundary - 1, boundary, boundary + 1):  # each from the files of the run before it
        resumed, again = run(ckpt_path=f"epoch={epoch}.ckpt")
        assert again == history and not changed(state(whole), resumed)


@pytest.mark.parametrize("layer", [None, "new_head", "new_head.3"])
def test_a_protected_head_stays_exact(layer):
    module = TwoHeads()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    before = state(module)
    result = fit(module, lx.GraphFreeze("old_head"), refit=lx.ICKRefit(layer))
    assert result.accepted and result.layers == ["new_head.3"]
    assert {name for name in changed(before, module) if "new_head.2" not in name} == {
        "new_head.3.weight",
        "new_head.3.bias",
    }
    with pytest.raises(lx.ExtendError, match="Frozen and protected layers"):
        fit(TwoHeads(), lx.GraphFreeze("old_head"), refit=lx.ICKRefit("old_head"))


def test_inputs_that_the_steps_prepare():
    class Negating(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step((-batch[0], batch[1]), batch_idx)

        def validation_step(self, batch, batch_idx):
            super().validation_step((-batch[0], batch[1]), batch_idx)

    module = Negating()
    assert fit(module).history[-1].after == module.trainer.callback_metrics["val_accuracy"] > 0.9


def test_a_module_without_a_forward_is_reached_through_its_step():
    module = Steps()
    module.validation_step = module.training_step
    with pytest.raises(lx.ExtendError, match="Set layer="):
        fit(module)
    assert fit(module, refit=lx.ICKRefit("new_head", l2=L2)).accepted
    assert accuracy(tiny.run(nn.Sequential(module.trunk, module.new_head).eval(), VAL[0]), VAL[1]) > 0.9


def test_settings_that_cannot_work():
    with pytest.raises(lx.ExtendError, match="validation loader, or set loader="):
        fit(Classifier(), limit_val_batches=0)
    with pytest.raises(lx.ExtendError, match="EMAWeightAveraging.*apply=False"):
        fit(Classifier(), callbacks.EMAWeightAveraging())
    with pytest.raises(lx.ExtendError, match="train_loader="):
        fit(Classifier(), train={"a": data(), "b": data()})


def test_mixed_precision():
    module = Classifier()
    assert fit(module, precision="bf16-mixed").accepted and module.trainer.callback_metrics["val_accuracy"] > 0.9


def extended(module, **options):
    refit, frozen = lx.ICKRefit(l2=L2), tiny.loader(*tiny.blobs(128, 4))
    tiny.trainer(callbacks=[refit], **options).fit(module, frozen, tiny.loader(*tiny.blobs(128, 4, seed=1)))
    return refit.result


STILL = partial(torch.optim.SGD, lr=0.0)


def test_old_and_new_rows_reach_their_joint_optimum():
    module, (x, y) = (
        lx.AddClasses(tiny.trained(tiny.mlp(), *TRAIN), ["new"], trainable="all", optimizer=STILL),
        tiny.blobs(128, 4),
    )
    assert extended(module).layers == ["base.6", "additions.0.extension.out"]
    expected = reference(tiny.run(module.network[:-1], x), y)
    torch.testing.assert_close(tiny.run(module, x).softmax(1), expected, atol=2e-3, rtol=0)


def test_frozen_rows_stay_exact():
    base, (x, y) = tiny.trained(tiny.mlp(), *TRAIN), tiny.blobs(128, 4, seed=1)
    module = lx.AddClasses(base, ["new"], optimizer=STILL)
    result = extended(module)
    assert result.accepted and result.history[-1].after == accuracy(tiny.run(module, x), y)
    exported = module.export()
    exported.additions[0].extension.out.bias.data -= 50
    for model in (exported, module):
        assert lx.refit_classifier(model, tiny.loader(x, y), tiny.loader(x, y)).layers == ["additions.0.extension.out"]
        assert torch.equal(tiny.run(model, x)[:, :3], tiny.run(base, x))
    with pytest.raises(lx.ExtendError, match="no example of the classes that are frozen"):
        lx.refit_classifier(exported, tiny.loader(x[y == 3], y[y == 3]), tiny.loader(x, y))


def test_an_added_output_is_the_head_to_refit():
    module = lx.AddOutput(tiny.mlp(4), 4, "multiclass", extension=lx.Head(), trainable="all", optimizer=STILL)
    result = extended(module)
    assert result.accepted and result.layers == ["additions.0.extension.out"]


def test_a_solved_head_has_converged():
    result = extended(lx.AddClasses(tiny.trained(tiny.mlp(), *TRAIN), ["new"]), max_epochs=5)
    assert "converged" in result.verdict() and result.scalars() == {"ick/gain": 0, "ick/accepted": 0}


def test_the_samplers_weights_count():
    module, weights = Classifier(lr=0.0), torch.tensor([1.0, 1, 8])[TRAIN[1]]
    module.net = nn.Linear(8, 3)
    assert fit(module, train=data(sampler=WeightedRandomSampler(weights, 96))).accepted
    fitted = logistic_regression(L2 * 96, tol=1e-10, max_iter=5000)
    fitted.fit(TRAIN[0].double().numpy(), TRAIN[1].numpy(), (weights / weights.mean()).numpy())
    expected = torch.from_numpy(fitted.predict_proba(TRAIN[0].double().numpy())).float()
    assert (expected - reference(*TRAIN)).abs().max() > 0.01
    torch.testing.assert_close(tiny.run(module, TRAIN[0]).softmax(1), expected, atol=1e-3, rtol=0)


def test_a_budgets_shift_neither_judges_a_refit_nor_is_lost_to_one():
    module, (x, y) = lx.AddClasses(tiny.trained(tiny.mlp(), *TRAIN), ["new"]), tiny.blobs(128, 4, seed=1)
    tiny.trainer(limit_val_batches=0).fit(module, tiny.loader(*tiny.blobs(128, 4)))
    model = module.export()
    unshifted = accuracy(tiny.run(model, x), y)
    model.additions[0].calibration.shift.fill_(50)
    before = state(model)
    found = lx.refit_classifier(model, tiny.loader(x, y), tiny.loader(x, y), apply=False).history[0]
    assert found.before == pytest.approx(unshifted, abs=0.02) and not changed(before, model)
    assert accuracy(tiny.run(model, x), y) < 0.8


def test_a_refit_in_double_precision():
    val = tiny.loader(*tiny.blobs(200, 4, seed=1))
    refit = lx.ICKRefit("head")
    tiny.trainer(precision="64-true", callbacks=[refit]).fit(collecting(), val, val)
    assert refit.result.gain >= 0


def test_a_refit_cannot_undo_a_budget():
    val = tiny.loader(*tiny.blobs(200, 4, seed=1))
    base = tiny.trained_mlp()
    module = lx.AddClasses(base, ["d"], max_cannibalisation=0.05)
    tiny.trainer().fit(module, tiny.loader(*tiny.blobs(80, 4)), val)
    with pytest.raises(lx.ExtendError, match="budget"):
        lx.refit_classifier(module.export(), val, val)
