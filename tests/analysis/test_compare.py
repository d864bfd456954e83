import copy
import json

import pytest
import torch

import lightning_extend as lx
from tests import tiny
from tests.users import Plain, counted, overlapping

NAMES = ["cat", "dog", "eel", "bat"]


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    old, new = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3)), tiny.trained(tiny.mlp(4), *tiny.blobs(120, 4))
    old.class_names, new.class_names = NAMES[:3], NAMES
    return old, new


def test_equals_a_direct_count_and_leaves_the_models_alone(models):
    old, new = models[0], copy.deepcopy(models[1]).train()
    x, y = overlapping(203)
    result = lx.compare(old, new, tiny.loader(x, y))
    assert new.training
    expected = counted(tiny.run(old, x), tiny.run(models[1], x), y)
    assert {key: result.scalars()[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert {row["class"] for row in json.loads(json.dumps(result.to_dict(), allow_nan=False))["table"]} == set(NAMES)


def test_classes_are_matched_by_name(models):
    old, new = models
    order, shuffled = torch.tensor([3, 0, 1, 2]), copy.deepcopy(new)
    shuffled[-1].weight.data, shuffled[-1].bias.data = new[-1].weight[order], new[-1].bias[order]
    shuffled.class_names = sorted(NAMES)
    x, y = overlapping(200)
    expected = lx.compare(old, new, [(x, y)]).scalars()
    assert lx.compare(old, shuffled, [(x, (y + 1) % 4)]).scalars() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(lx.ExtendError, match="'eel' must then be in each exactly once"):
        lx.compare(old, shuffled, [(x, y)], class_names=["bat", "cat", "dog", "fish"])


def test_each_limit_passes_at_the_value_and_fails_past_it(models):
    x, y = overlapping(200)
    old, new = (tiny.run(model, x) for model in models)
    recall = [[float((s.argmax(1)[y == c] == c).double().mean()) for c in range(s.shape[1])] for s in (old, new)]
    precision = [[float((y[s.argmax(1) == c] == c).double().mean()) for c in range(s.shape[1])] for s in (old, new)]
    direct = counted(old, new, y)
    values = {
        "max_drift": direct["drift/max"] * 1.00001,
        "max_mean_drift": direct["drift/mean"] * 1.00001,
        "max_kl": direct["drift/kl"] * 1.00001,
        "max_flip_rate": direct["drift/flip_rate"],
        "max_cannibalisation": direct["cannibalisation/rate"],
        "max_class_cannibalisation": direct["cannibalisation/worst"],
        "max_negative_flip_rate": direct["cannibalisation/negative_flip_rate"],
        "max_recall_drop": max(a - b for a, b in zip(*recall, strict=False)),
        "min_recall": min(recall[1]),
        "min_precision": min(precision[1]),
        "min_new_recall": recall[1][3],
        "min_new_precision": precision[1][3],
    }
    result = lx.compare(*models, [(x, y)])
    result.check(**values)
    for name, value in values.items():
        with pytest.raises(lx.LimitError, match=name):
            result.check(**{name: value + (1e-3 if name.startswith("min") else -1e-3)})


def test_precision_drop():
    """Class 0 keeps its two examples, and gains two that are not its own."""
    y = torch.tensor([0, 0, 1, 1, 1, 1])
    new = torch.nn.Linear(2, 2, bias=False)
    new.weight.data = torch.tensor([[3.0, 0], [0, 1]])
    x = torch.tensor([[1.0, 0], [1, 0], [1, 2], [1, 2], [0, 1], [0, 1]])
    result = lx.compare(torch.nn.Identity(), new, [(x, y)])
    result.check(max_precision_drop=0.5)
    assert result.failures(max_precision_drop=0.4) == ["max_precision_drop is 0.4, but the value is 0.5 for '0'."]


def test_what_was_not_tested_does_not_pass(models):
    x, y = overlapping(200)
    result = lx.compare(*models, [(x[y != 1], y[y != 1])])
    assert result.to_dict()["untested"] == ["dog"] and "Untested" in result.verdict()
    result.check(max_cannibalisation=1, min_recall={"cat": 0}, max_drift=None)
    for limits in ({"max_class_cannibalisation": 1}, {"min_recall": {"dog": 0}}, {"max_precision_drop": 1}):
        with pytest.raises(lx.LimitError, match="untested.*'dog'"):
            result.check(**limits)
    with pytest.raises(lx.LimitError, match="no examples of the old classes"):
        lx.compare(*models, [(x[y == 3], y[y == 3])]).check(max_negative_flip_rate=1)
    unlabelled = lx.compare(models[0], models[0], [x])
    unlabelled.check(max_drift=0)
    assert unlabelled.failures(max_cannibalisation=1) == [
        "max_cannibalisation is untested: the data have no class labels."
    ]
    assert "no new class" in lx.compare(models[1], models[1], [(x, y)]).failures(min_new_recall=0)[0]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_drfit": 0}, "no limit 'max_drfit'.*'max_drift'"),
        ({"max_cannibalisation": 5}, "fraction"),
        ({"max_drift": float("nan")}, "at least 0"),
        ({"min_recall": {"dgo": 0.5}}, "no class 'dgo'. Try 'dog'"),
    ],
)
def test_a_wrong_limit_is_an_error_and_no_verdict(models, limits, message):
    with pytest.raises(lx.ExtendError, match=message) as caught:
        lx.compare(*models, [overlapping(40)]).check(**limits)
    assert not isinstance(caught.value, lx.LimitError)


def test_wrong_models_or_data(models):
    with pytest.raises(lx.ExtendError, match="old model first"):
        lx.compare(*models[::-1], [overlapping(40)])
    with pytest.raises(lx.ExtendError, match="no examples"):
        lx.compare(*models, [])


def test_a_model_that_gives_nan_fails_any_drift_limit(models):
    broken = copy.deepcopy(models[0])
    broken[-1].bias.data[0] = torch.nan
    result = lx.compare(models[0], broken, [tiny.blobs(30, 3)])
    assert result.failures(max_drift=1e30) and result.status() == "fail"
    json.dumps(result.to_dict(), allow_nan=False)


def test_padding_counts_for_nothing():
    old, new = tiny.bert(3, "TokenClassification").eval(), tiny.bert(4, "TokenClassification").eval()
    x, _ = tiny.texts(16, 4)
    y, real = x["input_ids"] % 4, x["attention_mask"] == 1
    expected = counted(tiny.run(old, x).logits[real], tiny.run(new, x).logits[real], y[real])
    found = lx.compare(old, new, [x | {"labels": y}]).scalars()
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


class TwoOutputs(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.intent, self.price = form, torch.nn.Linear(8, 4), torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.form(self.intent(x), self.price(x))


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (lambda intent, price: (intent, price), "1"),
        (lambda intent, price: {"logits": intent, "price": price[:, 0]}, "price"),
        (lambda intent, price: {"logits": intent, "more": [price.round().long()]}, "more.0"),
    ],
)
def test_every_output_that_both_models_have_is_gated(form, name):
    old, batches = TwoOutputs(form), [overlapping(40)]
    new = copy.deepcopy(old)
    lx.compare(old, new, batches).check(max_drift=0)
    new.price.bias.data += 1000
    result = lx.compare(old, new, batches)
    assert result.failures(max_drift=0, max_mean_drift=999, max_flip_rate=0, max_kl=0) == [
        f"max_drift is 0, but the value is 1000 for {name!r}.",
        f"max_mean_drift is 999, but the value is 1000 for {name!r}.",
    ]
    assert f"The output {name!r} moved" in result.verdict() and result.status() == "warn"
    assert result.scalars()["drift/max"] == result.scalars()[f"drift/{name}/max"] == pytest.approx(1000)
    assert json.loads(json.dumps(result.to_dict()))["drift"][0]["where"] == name and result.drift.plot()


def test_an_output_of_another_shape_fails_and_one_that_is_gone_is_named():
    old, batches = TwoOutputs(lambda intent, price: {"logits": intent, "price": price}), [overlapping(40)]
    new = copy.deepcopy(old)
    new.form = lambda intent, price: {"logits": intent, "price": price[:, None, None]}
    assert lx.compare(old, new, batches).failures(max_drift=1e9)
    assert "does not return 'price'" in lx.compare(old, old.intent, batches).verdict()


def test_added_outputs_are_compared_and_so_are_the_bases():
    x, y = overlapping(80)
    base = TwoOutputs(lambda intent, price: {"logits": intent, "price": price})
    module = lx.AddOutput(base, 1, name="age", extension=lx.Head())
    tiny.trainer(limit_val_batches=0).fit(module, tiny.loader(x, x[:, 0]))
    old, new = module.export(), module.export()
    assert list(lx.compare(base, new, [(x, y)]).drift.outputs) == ["logits", "price"]
    new.additions[0].calibration.offset += 1000
    assert lx.compare(old, new, [(x, y)]).failures(max_drift=0) == ["max_drift is 0, but the value is 1000 for 'age'."]


def test_a_head_that_only_forward_or_only_the_step_runs_is_compared():
    class Served(Plain):
        def __init__(self):
            super().__init__(torch.nn.Linear(8, 4))
            self.price, self.age = torch.nn.Linear(8, 1), torch.nn.Linear(8, 1)

        def forward(self, x):
            return self.net(x), self.price(x)

        def loss(self, batch):
            return super().loss(batch) + (100 * self.age(batch[0])).square().mean()

    old = Served()
    for head, name in [("price", "forward.1"), ("age", "age")]:
        new = copy.deepcopy(old)
        getattr(new, head).bias.data += 1000
        failures = lx.compare(old, new, [overlapping(40)]).failures(max_drift=0)
        assert failures == [f"max_drift is 0, but the value is 1000 for {name!r}."]


def test_a_failure_names_every_class_that_fails(models):
    (failure,) = lx.compare(*models, [overlapping(200)]).failures(min_recall=1)
    assert all(repr(name) in failure for name in NAMES)


X, Y = tiny.blobs(200, 4, seed=1)
VAL = tiny.loader(X, Y)


class LossFirst(torch.nn.Linear):
    def forward(self, x):
        return torch.tensor(0.0), super().forward(x)


@pytest.mark.parametrize(
    ("old", "target"), [(LossFirst(8, 4), Y), (torch.nn.Linear(8, 1), Y % 2), (torch.nn.Linear(8, 1), Y.float())]
)
def test_compare_sees_drift_behind_a_loss_and_in_a_single_score(old, target):
    new, loader = copy.deepcopy(old), tiny.loader(X, target)
    new.bias.data[0] += 2
    assert lx.compare(old, new, {"a": loader, "b": loader}).scalars()["drift/max"] == pytest.approx(2, abs=1e-4)


def test_probabilities_give_the_figures_of_their_logits():
    old, new = torch.nn.Linear(8, 3), torch.nn.Linear(8, 4)
    expected = lx.compare(old, new, VAL).scalars()
    found = lx.compare(*(torch.nn.Sequential(model, torch.nn.Softmax(1)) for model in (old, new)), VAL).scalars()
    for key in ("drift/kl", "cannibalisation/mass"):
        assert found[key] == pytest.approx(expected[key], rel=1e-3)


def test_classes_are_matched_by_name_or_refused():
    base = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3))
    base.class_names, permuted, three = list("abc"), copy.deepcopy(base), tiny.blobs(200, 3)
    permuted[-1].weight.data, permuted[-1].bias.data = base[-1].weight.data.flip(0), base[-1].bias.data.flip(0)
    permuted.class_names = list("cba")
    carried = lx.carry_thresholds(base, permuted, tiny.loader(three[0], 2 - three[1]), 0.9)
    assert carried.thresholds == pytest.approx(0.9, abs=0.02)
    permuted.class_names = list("abz")
    with pytest.raises(lx.ExtendError, match="'c' must"):
        lx.compare(base, permuted, VAL)
