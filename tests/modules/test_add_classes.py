import copy
import json

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

import lightning_extend as lx
from tests import tiny
from tests.classes import add_class
from tests.digits import only
from tests.tiny import accuracy


def fit(module, train=None, val=None, **options):
    tiny.trainer(**options).fit(module, train or tiny.loader(*tiny.blobs(160, 4)), val)
    return module


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_default_keeps_old_logits_and_the_callers_base(family):
    make, data = tiny.FAMILIES[family]
    base = tiny.trained(make(), *data(48, 3), steps=8).train()
    before = copy.deepcopy(base.state_dict())
    module = fit(lx.AddClasses(base, ["d"]), tiny.loader(*data(160, 4)), tiny.loader(*data(40, 4, seed=1)))
    x, y = data(41, 4, seed=2)
    assert base.training and all(p.requires_grad for p in base.parameters())
    assert all(torch.equal(value, before[name]) for name, value in base.state_dict().items())
    assert not any("forward" in vars(layer) for layer in base.modules())
    old = tiny.logits(tiny.run(base.eval(), x))
    for model in (module.train(), module.export().train()):
        assert torch.equal(tiny.run(model, x)[:, :3], old)
    assert (tiny.run(module, x).argmax(1)[y == 3] == 3).float().mean() > 0.7


def test_solved_rows_are_the_optimum_of_the_balanced_loss(base):
    x, y = tiny.blobs(400, 4)
    x, y = x[(y < 3) | (torch.arange(400) < 60)], y[(y < 3) | (torch.arange(400) < 60)]
    x = x + 1.5 * torch.randn_like(x)
    module = fit(lx.AddClasses(base, ["d"]), tiny.loader(x, y))
    weight, bias = (t.double().requires_grad_() for t in module.extension.rows())
    with torch.no_grad():
        hidden, old = base[:-1](x).double(), base(x).double()
    loss = F.cross_entropy(torch.cat([old, F.linear(hidden, weight, bias)], 1), y, 1 / y.bincount().double())
    gradient, bias_gradient = torch.autograd.grad(loss, [weight, bias])
    # At the optimum the gradient is -l2 times the weights, for some positive l2.
    assert abs(bias_gradient) < 1e-3
    assert F.cosine_similarity(gradient, -weight) > 0.95


@pytest.mark.parametrize("options", [{}, {"solver": "gradient"}, {"solver": "gradient", "cache": "dataset"}])
def test_the_base_runs_once_per_example(base, options):
    seen = tiny.rows_seen(base, "0")
    train, val = tiny.loader(*tiny.blobs(800, 4), shuffle=True), tiny.loader(*tiny.blobs(200, 4, seed=1))
    module = fit(lx.AddClasses(base, ["d"], **options), train, val, max_epochs=5)
    assert 1000 <= sum(seen) < 1060
    assert accuracy(module, *tiny.blobs(200, 4, seed=2)) > 0.9


def test_a_solved_fit_validates_once_and_writes_a_checkpoint(base, tmp_path):
    options = {"check_val_every_n_epoch": 7, "accumulate_grad_batches": 2, "enable_checkpointing": True}
    trainer = tiny.trainer(max_epochs=50, **options)
    module = lx.AddClasses(base, ["d"])
    x, y = tiny.blobs(80, 4, seed=1)
    trainer.fit(module, tiny.loader(*tiny.blobs(160, 4)), tiny.loader(x, y))
    assert (trainer.current_epoch, trainer.global_step, trainer.check_val_every_n_epoch) == (1, 1, 7)
    assert trainer.callback_metrics["val/accuracy"] == pytest.approx(accuracy(module, x, y))
    assert torch.equal(tiny.run(lx.load(trainer.checkpoint_callback.best_model_path, base), x), tiny.run(module, x))


def test_several_classes_follow_in_order(base):
    module = fit(lx.AddClasses(base, ["e", "d"], class_names=list("abc")), tiny.loader(*tiny.blobs(300, 5)))
    assert module.class_names == list("abced")
    assert accuracy(module, *tiny.blobs(200, 5, seed=1)) > 0.85


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("trainable", ["classifier", "all"])
def test_trainable_moves_only_what_it_names(base, trainable, solver):
    module = fit(lx.AddClasses(base, ["d"], trainable=trainable, solver=solver), max_epochs=25)
    before = base.state_dict()
    moved = {name[0] for name, x in module.export().base.state_dict().items() if not torch.equal(x, before[name])}
    assert moved == ({"6"} if trainable == "classifier" else {"0", "1", "4", "6"})
    x, y = tiny.blobs(200, 4, seed=1)
    assert accuracy(module, x, y) > 0.85
    module.save("saved")
    assert torch.equal(tiny.run(lx.load("saved", base), x), tiny.run(module, x))


@pytest.mark.parametrize("trainable", ["classifier", "all"])
def test_distillation_holds_the_old_probabilities(base, trainable):
    x = tiny.blobs(200, 4, seed=1)[0]
    base[1].momentum, base[3].p = 0.0, 0.0

    def drift(distill):
        options = {"trainable": trainable, "distill": distill, "optimizer": lambda p: torch.optim.Adam(p, 3e-3)}
        module = fit(lx.AddClasses(base, ["d"], **options), tiny.loader(*tiny.blobs(160, 4), 160), max_epochs=60)
        return (tiny.run(module, x)[:, :3].div(2).softmax(1) - tiny.run(base, x).div(2).softmax(1)).abs().mean()

    assert drift(30.0) < drift(0.0) / 2


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_old_traffic_stands_in_for_labelled_old_examples(base, solver):
    data = tiny.blobs(400, 4)
    module = lx.AddClasses(base, ["d"], old_traffic=only(data, [0, 1, 2])[0], solver=solver)
    fit(module, tiny.loader(*only(data, [3]), 10), max_epochs=15)
    assert accuracy(module, *tiny.blobs(200, 4, seed=1)) > 0.9


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_an_old_class_that_would_be_emptied_is_named(base, solver):
    data, names = tiny.blobs(500, 5), list("abc")
    sent = {int(tiny.run(base, only(data, [new])[0]).argmax(1).mode().values) for new in (3, 4)}
    train = tiny.loader(*only(data, [*{0, 1, 2} - sent, 3, 4]))
    options = {"class_names": names, "solver": solver}
    with pytest.raises(lx.ExtendError, match="may_take") as error:
        fit(lx.AddClasses(base, ["d", "e"], **options), train)
    assert all(repr(names[old]) in str(error.value) for old in sent)
    assert fit(lx.AddClasses(base, ["d", "e"], may_take=names, **options), train).fitted
    assert fit(lx.AddClasses(base, ["d", "e"], old_traffic=only(data, list(sent))[0], **options), train).fitted


def with_nan():
    x, y = tiny.blobs(40, 4)
    x[17, 0] = torch.nan
    return x, y


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (only(tiny.blobs(40, 4), [3]), "may_take"),
        (tiny.blobs(40, 3), "no example of 'd'"),
        (tiny.blobs(40, 5), "label 4 is out of range"),
        (with_nan(), "NaN"),
        ((torch.randn(40, 8), torch.zeros(40, 4)), "shape"),
    ],
)
def test_bad_data_stops_before_training(base, data, message, solver):
    trainer = tiny.trainer()
    with pytest.raises(lx.ExtendError, match=message):
        trainer.fit(lx.AddClasses(base, ["d"], solver=solver), tiny.loader(*data))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        ("refund", {}, "list of names"),
        (["d", " D"], {}, "listed twice"),
        (["B"], {"class_names": list("abc")}, "already the base's class 1"),
        (["d"], {"class_names": list("aab")}, "twice"),
        (["d"], {"class_names": list("ab")}, "3 scores, but has 2"),
        (["d"], {"class_names": list("abc"), "may_take": ["z"]}, "unknown class"),
        (["d"], {"trainable": "head"}, "Choose one of"),
        (["d"], {"max_cannibalisation": 5}, "share"),
    ],
)
def test_bad_arguments(base, new, options, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.AddClasses(base, new, example=torch.randn(2, 8), **options)


@pytest.mark.parametrize(
    ("tail", "message"), [(nn.Softmax(1), "probabilities"), (nn.Sigmoid(), "probabilities"), (nn.Tanh(), "afterwards")]
)
def test_other_heads_are_refused(base, tail, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.AddClasses(nn.Sequential(base, tail), ["d"], example=torch.randn(2, 8))


def test_log_probabilities_are_logits_too(base):
    base = nn.Sequential(base, nn.LogSoftmax(1))
    module, (x, y) = fit(lx.AddClasses(base, ["d"])), tiny.blobs(100, 4, seed=1)
    assert torch.equal(tiny.run(module, x)[:, :3], tiny.run(base, x)) and accuracy(module, x, y) > 0.9


def test_an_untrained_class_never_wins(base):
    with torch.no_grad():
        base[-1].bias -= 50
    x = tiny.blobs(100, 4)[0]
    module = lx.AddClasses(base, ["d"], optimizer=lambda p: torch.optim.SGD(p, 0.0))
    assert (module(x).argmax(1) < 3).all()
    assert (fit(module)(x).argmax(1) < 3).all()


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_the_budget_holds_on_unseen_data(base, solver):
    def noisy(n, seed):
        x, y = tiny.blobs(n, 4, seed=seed)
        return x + 3.5 * torch.randn_like(x), y

    train, val, (x, y) = tiny.loader(*noisy(400, 0)), tiny.loader(*noisy(2000, 1), 500), noisy(8000, 2)
    free, held = (
        fit(lx.AddClasses(base, ["d"], max_cannibalisation=limit, solver=solver), train, val, max_epochs=10)
        for limit in (None, 0.02)
    )
    held.save("saved")
    rates = [(tiny.run(m, x).argmax(1)[y < 3] == 3).float().mean() for m in (free, lx.load("saved", base))]
    assert rates[0] > 0.02 > rates[1] > 0.005


def test_a_budget_needs_enough_held_out_data(base):
    with pytest.raises(lx.ExtendError, match="validation loader"):
        fit(lx.AddClasses(base, ["d"], max_cannibalisation=0.01))
    with pytest.raises(lx.ExtendError, match="299"):  # the least n with 0.99 ** n <= 0.05
        fit(lx.AddClasses(base, ["d"], max_cannibalisation=0.01), val=tiny.loader(*tiny.blobs(40, 4)))


def test_a_second_class_keeps_the_first(base):
    data, (x, y) = tiny.blobs(500, 5), tiny.blobs(200, 5, seed=1)
    forgetful, first = (
        fit(lx.AddClasses(base, ["d"], replay=replay), tiny.loader(*only(data, [0, 1, 2, 3]))) for replay in (0, 20)
    )
    assert forgetful.addition.calibration.replay.numel() == 0
    contained = fit(lx.AddClasses(forgetful.export(), ["e"]), tiny.loader(*only(data, [0, 1, 2, 4])))
    assert contained.containment.unseen == ["d"] and accuracy(contained, *only((x, y), [3])) > 0.85
    first.save("first")
    second = fit(lx.AddClasses(lx.load("first", base).export(), ["e"]), tiny.loader(*only(data, [4])))
    assert torch.equal(tiny.run(second, x)[:, :4], tiny.run(first, x))
    assert accuracy(second, *only((x, y), [3])) > 0.85 and accuracy(second, x, y) > 0.85
    second.save("second")
    with open("second/extension.json") as file:  # noqa: PTH123
        assert [step["classes"] for step in json.load(file)["lineage"]] == [["d"]]
    assert torch.equal(tiny.run(lx.load("second", first.export()), x), tiny.run(second, x))
    with pytest.raises(lx.ExtendError, match="earlier additions loaded: 'd'"):
        lx.load("second", base)
    without = second.export().remove_class("d")
    assert without.class_names[3:] == ["e"]
    assert torch.equal(tiny.run(without, x), tiny.run(second, x)[:, [0, 1, 2, 4]])


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("columns", [slice(None), slice(3, None)])
def test_multilabel(base, columns, solver):
    x, y = tiny.blobs(400, 4)
    module = lx.AddClasses(base, ["d"], task="multilabel", solver=solver)
    fit(module, train := tiny.loader(x, F.one_hot(y)[:, columns]), train, max_epochs=10)
    peer = LogisticRegression().fit(tiny.run(base[:-1], x), y == 3).score(tiny.run(base[:-1], x), y == 3)
    scores = tiny.run(module, x)
    assert torch.equal(scores[:, :3], tiny.run(base, x))
    assert ((scores[:, 3] > 0) == (y == 3)).float().mean() > peer - 0.05


@pytest.mark.parametrize("options", [{}, {"solver": "gradient"}, {"trainable": "classifier"}])
def test_a_token_classifier_ignores_padding_and_unlabelled_tokens(options):
    base = tiny.bert(head="TokenClassification").eval()
    x = tiny.texts(128, 4)[0]
    x["input_ids"] = torch.randint(5, 13, x["input_ids"].shape) * x["attention_mask"]
    truth, real = (x["input_ids"] - 5) // 2, x["attention_mask"].bool()
    labels = truth.masked_fill(~real, 3)  # padding that claims to be the new class
    labels[:, 0] = -100
    clean = labels.masked_fill(~real, -100)
    modules = [
        fit(lx.AddClasses(base, ["d"], **options), tiny.loader(x, y, 16), max_epochs=15) for y in (labels, clean)
    ]
    scores = tiny.run(modules[0], x)
    assert torch.equal(scores, tiny.run(modules[1], x))
    assert "trainable" in options or torch.equal(scores[..., :3], tiny.run(base, x).logits)
    assert ((scores.argmax(-1) == 3) == (truth == 3))[real].float().mean() > 0.8


class Segmenter(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.body, self.classifier = nn.Conv2d(3, 16, stride, stride), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        return {"out": F.interpolate(self.classifier(self.body(x).relu()), x.shape[2:], mode="bilinear")}


@pytest.mark.parametrize(("stride", "solver"), [(1, "auto"), (2, "auto"), (2, "gradient")])
def test_a_segmentation_model(stride, solver):
    base = Segmenter(stride)
    colours, labels = tiny.blobs(256, 4, 3)
    order = torch.randperm(256)
    x = F.interpolate(colours[order].view(64, 2, 2, 3).permute(0, 3, 1, 2), (16, 12))
    y = F.interpolate(labels[order].view(64, 1, 2, 2).float(), (16, 12))[:, 0].long()
    module = fit(lx.AddClasses(base, ["d"], solver=solver), train := tiny.loader(x, y, 8), train, max_epochs=15)
    scores = tiny.run(module, x)
    assert torch.equal(scores[:, :3], tiny.run(base, x)["out"])
    assert ((scores.argmax(1) == 3) == (y == 3)).float().mean() > 0.85
    assert torch.allclose(tiny.run(module.export(native=True), x)["out"], scores, atol=1e-3)


def test_each_test_loader_gets_its_own_figures(base):
    module, data = (
        fit(lx.AddClasses(base, ["d"])),
        {"near": tiny.blobs(50, 4, seed=1), "far": (torch.randn(50, 8), torch.arange(50) % 4)},
    )
    trainer = tiny.trainer()
    trainer.test(module, {name: tiny.loader(*rows) for name, rows in data.items()}, verbose=False)
    for name, (x, y) in data.items():
        assert trainer.callback_metrics[f"test/{name}/accuracy"] == pytest.approx(accuracy(module, x, y))
        assert trainer.callback_metrics[f"test/{name}/loss"] == pytest.approx(
            float(F.cross_entropy(tiny.run(module, x), y)), rel=1e-4
        )


def test_a_users_optimizer_at_an_ordinary_rate_learns_the_class(base):
    x, y = tiny.blobs(640, 4)
    module = add_class(
        base, tiny.loader(x, y), trainer={"max_epochs": 12}, optimizer=lambda p: torch.optim.AdamW(p, 1e-3)
    )
    assert accuracy(module, x, y) > 0.9
