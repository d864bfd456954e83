"""A figure that is read from a step is true, or it is refused with a remedy that works."""

import copy

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torchmetrics.functional import accuracy, f1_score

import lightning_extend as lx
from tests import steps, tiny
from tests.steps import VAL, Stepping
from tests.users import counted

X, Y = VAL
RENAMED = torch.tensor([3, 0, 1, 2])


def module_with(step, classes=4, **parts):
    """A module whose validation step is ``step(module, x, y)``."""

    class Module(Stepping):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            step(self, *batch)

    module = Module(classes)
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


def assert_true(old, new, labels=Y, io=None, scores=lambda module: module(X)):
    """By ``compare``, and by the callbacks in the Trainer's own loop."""
    with torch.no_grad():
        expected = counted(scores(old), scores(new), labels)
    if len(list(new.children())) > 1:  # Another head may have moved further.
        del expected["drift/max"], expected["drift/mean"]
    callbacks = [lx.LogitDrift(3, old, io=io), lx.Cannibalisation(3, old)]
    (logged,) = tiny.trainer(callbacks=callbacks).validate(new, new.loader(X, Y), verbose=False)
    for found in (lx.compare(old, new, new.loader(X, Y), io=io).scalars(), logged):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def noisy(x):
    return x + torch.randn_like(x)


def focal(scores, y):
    logs = scores.log_softmax(1)
    return F.nll_loss((1 - logs.exp()) ** 2 * logs, y)


def sorted_accuracy(module, x, y):
    order = x[:, 0].argsort()
    return module(x[order]).argmax(1) == y[order]


def top_two(module, x, y):
    best = module(x).topk(2)[1].t()
    return best.eq(y.view(1, -1).expand_as(best))


PLAIN_SCORES = {
    "margin": lambda m, x, y: F.cross_entropy(m(x) - F.one_hot(y, 4), y),
    "margin by hand": lambda m, x, y: (m(x) - F.one_hot(y, 4)).log_softmax(1).gather(1, y[:, None]),
    "focal": lambda m, x, y: focal(m(x), y),
    "micro-batches": lambda m, x, y: [F.cross_entropy(m(a), b) for a, b in zip(x.split(16), y.split(16), strict=True)],
    "noisy first": lambda m, x, y: [F.cross_entropy(m(noisy(x)), y), F.cross_entropy(m(x), y)],
    "noisy first, no loss": lambda m, x, y: [m(noisy(x)), m(x)],
    "noise by NumPy": lambda m, x, y: [F.cross_entropy(m(a), y) for a in (torch.tensor(x.numpy() + 1), x)],
    "sorted": sorted_accuracy,
    "coarse first": lambda m, x, y: [m(x).argmax(1) // 2 == y // 2, m(x).argmax(1) == y],
    "rows by index": lambda m, x, y: m(x).argmax(1)[torch.arange(2)] == y[torch.arange(2)],
    "one by one": lambda m, x, y: [F.cross_entropy(m(a[None]), b[None]) for a, b in zip(x, y, strict=True)],
    "top two": top_two,
    "macro average": lambda m, x, y: f1_score(m(x), y, "multiclass", num_classes=4, average="macro"),
    "some rows": lambda m, x, y: m(x).argmax(1)[y < 3] == y[y < 3],
}


@pytest.mark.parametrize("step", PLAIN_SCORES)
@pytest.mark.parametrize("plain_old", [False, True])
def test_the_scores_are_the_heads_own_on_the_whole_clean_batch(step, plain_old):
    old, new = (module_with(PLAIN_SCORES[step], classes) for classes in (3, 4))
    assert_true(old.net if plain_old else old, new)


RENAMING = {
    "gather": lambda m, x, y: m(x).log_softmax(1).gather(1, RENAMED[y][:, None]),
    "index": lambda m, x, y: m(x)[torch.arange(len(y)), RENAMED[y]],
    "one-hot": lambda m, x, y: m(x).softmax(1) * F.one_hot(RENAMED[y], 4).float(),
    "equality": lambda m, x, y: m(x).argmax(1) == (y - 1) % 4,
    "function": lambda m, x, y: accuracy(m(x), RENAMED[y], "multiclass", num_classes=4),
    "metric": lambda m, x, y: torchmetrics.F1Score("multiclass", num_classes=4, average="macro")(m(x), RENAMED[y]),
}


@pytest.mark.parametrize("step", RENAMING)
def test_a_label_map_is_followed_without_a_loss_of_torchs(step):
    assert_true(module_with(RENAMING[step], 3), module_with(RENAMING[step]), RENAMED[Y])


OUT_OF_SIGHT = {
    "renumbers or": lambda m, x, y: RENAMED.argsort()[m(x).argmax(1)] == y,
    "other labels": lambda m, x, y: m(x).argmax(1) == torch.tensor([(label - 1) % 4 for label in y.tolist()]),
    "what they are for": lambda m, x, y: m(x).argmax(1).numpy() == RENAMED[y].numpy(),
    "renumbers": lambda m, x, y: (m(x).argmax(1) + 1) % 4 == y,
}


@pytest.mark.parametrize("problem", OUT_OF_SIGHT)
def test_labels_that_cannot_be_followed_are_refused(problem):
    old, new = (module_with(OUT_OF_SIGHT[problem], classes) for classes in (3, 4))
    with pytest.raises(lx.ExtendError, match=rf"{problem}.*ModelIO\(target="):
        lx.compare(old, new, new.loader(X, Y))
    assert_true(old, new, RENAMED[Y], lx.ModelIO(target=lambda batch: RENAMED[batch[1]]))


def test_reordered_scores_do_not_get_the_batchs_labels():
    old, new = (module_with(lambda m, x, y: m(x[x[:, 0].argsort()]), classes) for classes in (3, 4))
    with pytest.raises(lx.ExtendError, match=r"not in the order.*ModelIO\(target="):
        lx.compare(old, new, new.loader(X, Y))
    assert_true(old, new, io=lx.ModelIO(target=lambda batch: batch[1][batch[0][:, 0].argsort()]))


def test_a_step_may_normalise_by_its_batch():
    old, new = (module_with(lambda m, x, y: m(x - x.mean(0)), classes) for classes in (3, 4))
    assert_true(old, new, scores=lambda module: torch.cat([module(x - x.mean(0)) for x in X.split(32)]))


def test_a_training_step_that_mixes_examples_is_not_followed(caplog):
    class Mixing(Stepping):
        validation_step = None

        def scores(self, x):
            return self(0.6 * x + 0.4 * x.roll(1, 0))

    old, new = Mixing(3), Mixing()
    expected = counted(tiny.run(old, X), tiny.run(new, X), Y)
    found = lx.compare(old, new, new.loader(X, Y)).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert "mixes the examples" in caplog.text


@pytest.mark.parametrize("prepare", [lambda x: x / 50, lambda x: x - 2], ids=["scaled", "shifted"])
def test_a_training_step_that_augments_and_rescales_is_refused(prepare):
    class Augmenting(Stepping):
        validation_step = None

        def scores(self, x):
            return self(prepare(x) + 0.01 * torch.randn_like(x))

    old, new = Augmenting(3), Augmenting()
    with pytest.raises(lx.ExtendError, match=r"augments its inputs and also rescales.*ModelIO\(inputs="):
        lx.compare(old, new, new.loader(X, Y))
    expected = counted(tiny.run(old, prepare(X)), tiny.run(new, prepare(X)), Y)
    found = lx.compare(old, new, new.loader(X, Y), io=lx.ModelIO(inputs=lambda batch: prepare(batch[0]))).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_a_forward_that_rescales_as_the_training_step_does_may_stand_in():
    class Augmenting(Stepping):
        validation_step = None

        def forward(self, x):
            return self.net(x / 50)

        def scores(self, x):
            return self.net((x + 0.1 * torch.randn_like(x)) / 50)

    old, new = Augmenting(3), Augmenting()
    expected = counted(tiny.run(old, X), tiny.run(new, X), Y)
    found = lx.compare(old, new, new.loader(X, Y)).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("plain_old", [False, True])
def test_a_sigmoids_output_is_a_probability_under_a_hand_written_loss(plain_old):
    def dice(module, x, y):
        probabilities = module(x)
        return 2 * (probabilities * y[:, : probabilities.shape[1]]).sum() / (probabilities.sum() + y.sum())

    old, new = module_with(dice, 3), module_with(dice)
    batches = new.loader(X, F.one_hot(Y).float())
    expected = lx.compare(old.net, new.net, batches, task="multilabel").scalars()
    old.net.append(nn.Sigmoid())
    new.net.append(nn.Sigmoid())
    reference = old.net if plain_old else old
    callbacks = [lx.LogitDrift(3, reference, task="multilabel"), lx.Cannibalisation(3, reference, task="multilabel")]
    (logged,) = tiny.trainer(callbacks=callbacks).validate(new, batches, verbose=False)
    assert logged["cannibalisation/rate"] == pytest.approx((new(X)[Y < 3, 3] > 0.5).float().mean().item())
    for key in ("drift/max", "drift/flip_rate", "drift/kl"):
        assert logged[key] == pytest.approx(expected[key], rel=1e-3)


NO_ONE_PASS = {
    "in parts": lambda m, x, y: [F.cross_entropy(m(a / 2), b) for a, b in zip(x.split(8), y.split(8), strict=True)],
    "several times": lambda m, x, y: [F.cross_entropy(m(x + 1), y), F.cross_entropy(m(x * 2), y)],
}


@pytest.mark.parametrize("problem", NO_ONE_PASS)
def test_a_step_with_no_one_pass_is_refused(problem):
    old, new = (module_with(NO_ONE_PASS[problem], classes) for classes in (3, 4))
    with pytest.raises(lx.ExtendError, match=rf"{problem}.*ModelIO\(inputs="):
        lx.compare(old, new, new.loader(X, Y))
    assert_true(old, new, io=lx.ModelIO(inputs=lambda batch: batch[0] / 2), scores=lambda module: module(X / 2))


class Arc(nn.Linear):
    def forward(self, x, y=None):
        scores = super().forward(x)
        return scores if y is None else scores - F.one_hot(y, self.out_features)


@pytest.mark.parametrize("with_accuracy", [False, True])
def test_a_head_that_puts_the_margin_in_itself(with_accuracy):
    def step(module, x, y):
        features = module.net[1](module.net[0](x))
        F.cross_entropy(module.net[2](features, y), y)
        if with_accuracy:
            module.net[2](features).argmax(1)

    old, new = module_with(step, 3), module_with(step)
    old.net[2], new.net[2] = Arc(16, 3), Arc(16, 4)
    assert_true(old, new)


def auxiliary(module, x, y):
    features = module.net[:2](x)
    return F.cross_entropy(module.other[2](features), y) + F.cross_entropy(module.net[2](features), y)


SECOND_HEADS = {
    "auxiliary": auxiliary,
    "teacher first": lambda m, x, y: [F.cross_entropy(m.other(x), y), F.cross_entropy(m(x), y)],
    "average": lambda m, x, y: [F.cross_entropy(m.other(x), y), F.cross_entropy(m.net(x), y)],
}


@pytest.mark.parametrize("step", SECOND_HEADS)
@pytest.mark.parametrize("plain_old", [False, True])
def test_of_several_heads_the_forwards_gives_the_scores(step, plain_old):
    old, new = (module_with(SECOND_HEADS[step], classes, other=steps.net(classes)) for classes in (3, 4))
    assert_true(old.net if plain_old else old, new)


def calibrated(old, forward, kind="parameter"):
    module = type("Calibrated", (Stepping,), {"forward": forward})()
    module.net = copy.deepcopy(old)
    if kind == "buffer":
        module.register_buffer("extra", torch.linspace(1, 3, 8))
    else:
        module.extra = nn.Parameter(torch.linspace(1, 3, 8))
    return module


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        (lambda m, x: m.net(x) + m.extra[:4], "parameter"),
        (lambda m, x: m.net(x) + m.extra[:4], "buffer"),
        (lambda m, x: m.net(x + m.extra), "parameter"),
        (lambda m, x: m.net(x) / m.extra[3].item(), "parameter"),
    ],
)
def test_a_plain_old_model_does_not_get_the_new_ones_weights(forward, kind):
    old = steps.net()
    new = calibrated(old, forward, kind)
    moved = (new(X) - old(X)).abs().max().item()
    assert 0.1 < lx.compare(old, new, new.loader(X, Y)).drift.max == pytest.approx(moved, rel=1e-4)


def test_a_plain_old_model_gets_what_the_forward_prepares():
    old = steps.net()
    new = calibrated(old, lambda m, x: m.net(x / 255) + m.extra[:4])
    assert lx.compare(old, new, new.loader(X, Y)).drift.max == pytest.approx(new.extra[3].item())


@pytest.mark.parametrize("kind", ["temperature", "prompt", "buffer"])
def test_a_plain_old_model_with_no_sure_place_is_refused(kind):
    builders = {
        "temperature": steps.Tempering,
        "prompt": steps.Prompting,
        "buffer": lambda: calibrated(steps.net(), lambda m, x: m.net(x - m.extra), "buffer"),
    }
    new = builders[kind]()
    if kind == "temperature":
        new.temperature.data += 1
    old = copy.deepcopy(new.net)
    old[2].bias.data[0] += 0.5
    with pytest.raises(lx.ExtendError, match=r"with '(temperature|prompt|extra)'.*ModelIO\(model="):
        lx.compare(old, new, new.loader(X, Y))
    assert lx.compare(old, new, new.loader(X, Y), io=lx.ModelIO(model="net")).drift.max == pytest.approx(0.5)


@pytest.mark.parametrize("plain_old", [False, True])
def test_what_reaches_binary_cross_entropy_is_a_probability(plain_old):
    old, new = (module_with(lambda m, x, y: F.binary_cross_entropy(m(x), y), classes) for classes in (3, 4))
    batches = [(X, F.one_hot(Y, 4).float())]
    expected = lx.compare(old.net, new.net, batches, task="multilabel").scalars()
    old.net.append(nn.Sigmoid())
    new.net.append(nn.Sigmoid())
    with pytest.raises(lx.ExtendError, match="without its sigmoid"):
        lx.compare(old.net, new.net, batches, task="multilabel")
    found = lx.compare(old.net if plain_old else old, new, batches, task="multilabel").scalars()
    assert found == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert found["cannibalisation/rate"] == pytest.approx((new(X)[Y < 3, 3] > 0.5).float().mean().item())


def token_losses(scores, y):
    return F.cross_entropy(scores.mT, y, reduction="none")


MASKED = {
    "product": lambda scores, y, real: token_losses(scores, y) * real,
    "computed": lambda scores, y, real: token_losses(scores, y).flatten() * (real.flatten() > 0).float(),
    "filled": lambda scores, y, real: token_losses(scores, y).masked_fill(real == 0, 0),
    "by hand": lambda scores, y, real: -scores.log_softmax(2).gather(2, y[..., None])[..., 0] * real,
    "picked": lambda scores, y, real: scores.argmax(2)[real == 1] == y[real == 1],
}


@pytest.mark.parametrize("masking", MASKED)
@pytest.mark.parametrize("shift", [0, 1])
def test_tokens_whose_loss_is_masked_do_not_count(masking, shift):
    def step(module, x, y, real):
        scores = module(x)
        MASKED[masking](scores[:, :-1] if shift else scores, y[:, shift:], real[:, shift:]).sum()

    old, new = module_with(step, 3), module_with(step)
    x, y = X[:96].view(12, 8, 8), Y[:96].view(12, 8)
    real = (torch.arange(8) < 3 + torch.arange(12)[:, None] % 5).long()
    kept = real[:, shift:] == 1
    expected = counted(*(tiny.run(model, x)[:, : 8 - shift][kept] for model in (old, new)), y[:, shift:][kept])
    batches = list(zip(x.split(8), y.split(8), real.split(8), strict=True))
    found = lx.compare(old, new, batches).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    drift = lx.LogitDrift(reference=old)
    tiny.trainer(callbacks=[drift]).validate(new, torch.utils.data.DataLoader(batches, None), verbose=False)
    assert drift.result.mean == pytest.approx(expected["drift/mean"], rel=1e-3)


@pytest.mark.parametrize("judge", ["loss", "metric"])
def test_a_map_drifts_at_the_size_of_its_labels(judge):
    def upsampled(module, x):
        return F.interpolate(module(x), 8, mode="bilinear")

    def step(module, x, y):
        if judge == "loss":
            return F.cross_entropy(upsampled(module, x), y, ignore_index=255)
        return accuracy(upsampled(module, x), y, "multiclass", num_classes=4, ignore_index=255)

    old, new = (module_with(step, net=nn.Conv2d(3, classes, 1, 2)) for classes in (3, 4))
    x, y = torch.randn(4, 3, 8, 8), torch.randint(4, (4, 8, 8))
    y[:, :4] = 255
    x[:, :, :2] *= 30
    expected = counted(*(upsampled(model, x).detach().movedim(1, -1)[y < 4] for model in (old, new)), y[y < 4])
    found = lx.compare(old, new, [(x, y)]).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    drift = lx.LogitDrift(reference=old)
    tiny.trainer(callbacks=[drift]).validate(new, torch.utils.data.DataLoader([(x, y)], None), verbose=False)
    assert drift.result.max == pytest.approx(expected["drift/max"], rel=1e-3)


def test_the_log_says_that_a_second_pass_costs_only_time(caplog):
    module = steps.CountingFromOne()
    tiny.trainer(callbacks=[lx.Cannibalisation(3)]).validate(module, module.loader(X, Y), verbose=False)
    assert "costs only time" in caplog.text
