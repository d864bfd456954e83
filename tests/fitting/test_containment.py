"""A new class takes only what looks like it, with all, some or none of the old data."""

import warnings

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.model.containment import uncontained
from tests import digits, tiny
from tests.digits import TEST, TRAIN, add, mean, only, predicted, recall, strangers, taken

WAYS = {
    "solved": dict,
    "gradient": lambda: {"solver": "gradient", "epochs": 10},
    "prototypes": lambda: {"extension": lx.Prototypes()},
    "hidden": lambda: {"extension": lx.Head(hidden=[16]), "epochs": 10},
    "lora": lambda: {"extension": lx.LoRA(), "epochs": 10},
}


@pytest.mark.parametrize("old", [9, 7])
@pytest.mark.parametrize("way", WAYS)
def test_no_old_data(way, old):
    base, new = digits.base(old), range(old, 10)
    module = add(base, map(str, new), only(TRAIN, new), may_take=range(old), **WAYS[way]())
    unseen = only(TEST, range(old))[0]
    assert torch.equal(tiny.run(module, TEST[0])[:, :old], tiny.run(base, TEST[0]))
    assert recall(module, new) > 0.55
    assert taken(module, unseen, old) < 0.07
    assert taken(module, strangers(), old) < 0.05
    with uncontained(module.model):
        assert taken(module, unseen, old) > 0.3


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_only_the_look_alike_old_class_is_in_the_data(solver):
    base, (x, y) = digits.base(), only(TRAIN, [4, 9])
    module = add(base, "9", (x, y), solver=solver, epochs=10, may_take=[0, 1, 2, 3, 5, 6, 7, 8])
    others = only(TEST, [0, 1, 2, 3, 5, 6, 7, 8])[0]
    assert recall(module, [9]) > 0.55
    assert taken(module, only(TEST, [4])[0]) < 0.05
    assert taken(module, others) < 0.05
    row = lx.fit_softmax(tiny.run(base[:-1], x), y, fixed_logits=tiny.run(base, x))
    assert taken(lambda x: torch.cat([base(x), row(base[:-1](x))], 1), others) > 0.2


@pytest.mark.parametrize("apply", [True, False])
def test_rows_solved_against_a_lone_look_alike_are_not_refitted_as_logits(apply):
    data = only(TRAIN, [3, 9])
    module = add(digits.base(), "9", data, may_take=[0, 1, 2, 4, 5, 6, 7, 8])
    served = tiny.run(module, TEST[0])
    with pytest.raises(lx.ExtendError, match="against one old class alone"):
        lx.refit_classifier(module, [data], [only(TEST, [3, 9])], apply=apply)
    assert torch.equal(tiny.run(module, TEST[0]), served)
    # The re-fit of a later addition competes with these scores, so they must stay logits.
    with uncontained(module.model):
        assert torch.equal(tiny.run(module, TEST[0]), served)


@pytest.mark.parametrize("old_data", [True, False])
@pytest.mark.parametrize("which", range(4))
def test_one_example_gives_a_weak_class_that_takes_little(which, old_data):
    example = only(TRAIN, [9])[0][which : which + 1]
    x, y = (part[: 400 * old_data] for part in only(TRAIN, range(9)))
    data = torch.cat([x, example]), torch.cat([y, torch.tensor([9])])
    module = add(digits.base(), "9", data, may_take=() if old_data else range(9))
    assert predicted(module, example).item() == 9
    assert taken(module, only(TEST, range(9))[0]) < 0.03
    assert taken(module, strangers()) < 0.03


@pytest.mark.parametrize("way", ["solved", "prototypes"])
def test_with_all_old_classes_inputs_of_no_class_are_left_alone(way):
    module = add(digits.base(), "9", TRAIN, **WAYS[way]())
    assert recall(module, [9]) > 0.75
    assert taken(module, only(TEST, range(9))[0]) < 0.04
    assert taken(module, strangers()) < 0.05
    if way == "prototypes":
        with uncontained(module.model):
            assert taken(module, strangers()) > 0.1


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_with_no_old_data_the_class_that_would_be_emptied_is_named(solver):
    base, names = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3)), ["ant", "bee", "cat"]
    data = only(tiny.blobs(200, 4), [3])
    sent = predicted(base, data[0]).bincount(minlength=3) / len(data[0])
    exposed = [name for name, share in zip(names, sent, strict=True) if share >= 1 / 3]
    with pytest.raises(lx.ExtendError, match="may_take") as error:
        add(base, "d", data, class_names=names, solver=solver)
    assert [name for name in names if repr(name) in str(error.value)] == exposed
    module = add(base, "d", data, class_names=names, solver=solver, may_take=exposed, epochs=5)
    x, y = tiny.blobs(800, 4, seed=1)
    assert taken(module, x[y == 3], 3) > 0.6
    assert taken(module, x[y < 3], 3) < 0.05


@pytest.mark.parametrize("trainable", ["classifier", "all"])
def test_old_weights_cannot_move_with_no_old_data(trainable):
    with pytest.raises(lx.ExtendError, match=f"trainable='{trainable}'.*no example of any old class"):
        add(digits.base(), "9", only(TRAIN, [9]), trainable=trainable, may_take=range(9))


def test_a_second_addition_needs_only_its_own_examples():
    first = add(digits.base(8), "8", only(TRAIN, [8]), may_take=range(8))
    second = add(first.export(), "9", only(TRAIN, [9]), may_take=range(9))
    assert torch.equal(tiny.run(second, TEST[0])[:, :9], tiny.run(first, TEST[0]))
    assert recall(second, [9]) > 0.55
    assert recall(second, [8]) > max(0.45, recall(first, [8]) - 0.1)
    assert taken(second, only(TEST, range(8))[0], 8) < 0.07
    assert taken(second, strangers(), 8) < 0.05


class Positions(nn.Module):
    """The digits' base on each token of (batch, length, 64), or on each pixel of (batch, 64, height, width)."""

    def __init__(self, pixels):
        super().__init__()
        self.layers = layers = digits.base()
        for index in (0, 2) if pixels else ():
            conv = nn.Conv2d(layers[index].in_features, layers[index].out_features, 1)
            conv.load_state_dict({"weight": layers[index].weight[..., None, None], "bias": layers[index].bias})
            layers[index] = conv

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("pixels", [False, True], ids=["tokens", "pixels"])
def test_tokens_and_pixels_with_only_the_new_class_labelled(pixels, solver):
    def grouped(x):
        x = x[: len(x) // 6 * 6]
        return x.view(-1, 2, 3, 64).permute(0, 3, 1, 2).contiguous() if pixels else x.view(-1, 6, 64)

    def found(x):
        return mean(tiny.run(module, grouped(x)).argmax(1 if pixels else 2) == 9)

    base, (x, y) = Positions(pixels).eval(), TRAIN
    y = y.masked_fill(y < 9, -100)[:996].view(-1, *((2, 3) if pixels else (6,)))
    module = add(base, "9", (grouped(x), y), solver=solver, epochs=5, may_take=range(9))
    x = grouped(TEST[0])
    assert torch.equal(tiny.run(module, x).narrow(1 if pixels else 2, 0, 9), tiny.run(base, x))
    assert found(only(TEST, [9])[0]) > 0.55
    assert found(only(TEST, range(9))[0]) < 0.05
    assert found(strangers()) < 0.05
    with uncontained(module.model):
        assert found(only(TEST, range(9))[0]) > 0.25


def scenes(n, seed=0):
    """Background, a red square of class 1, and a square of class 2 that shows only in the blue channel."""
    generator = torch.Generator().manual_seed(seed)
    x, y = 0.3 * torch.randn(n, 3, 8, 8, generator=generator), torch.zeros(n, 8, 8, dtype=torch.long)
    y[:, :3, :3], y[:, 5:, 5:] = 1, 2
    x[:, 0] += 2 * (y == 1)
    x[:, 2] += 2 * (y == 2)
    return x, y


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("blind", [True, False])
def test_a_segmenter_that_cannot_see_the_new_class_keeps_its_background_and_says_so(blind, solver):
    x, y = scenes(64)
    base = tiny.trained(nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 2, 1)), x, y % 2, steps=150)
    if blind:
        base[0].weight.data[:, 2] = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = add(base, ["sign"], (x, y), class_names=["background", "car"], solver=solver, epochs=40)
    said = any("cannot tell 'sign' from 'background'" in str(warning.message) for warning in caught)
    x, y = scenes(64, seed=1)
    found = predicted(module, x)
    assert said == blind
    assert mean(found[y == 0] == 2) < 0.08
    assert mean(found[y == 1] == 1) > 0.9
    assert blind or mean(found[y == 2] == 2) > 0.8
