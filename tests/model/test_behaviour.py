"""A base is known by what it computes, within what another device's rounding explains."""

import copy
import json
import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_extend import ExtendError
from lightning_extend.batches import Inputs, bind
from lightning_extend.model.behaviour import check_behaviour, describe_behaviour
from lightning_extend.model.witness import make_inputs, uniform
from lightning_extend.torch_internals import TorchDispatchMode
from tests import tiny
from tests.versions import SWITCHES_ATTENTION


def described(model, x, taps=()):
    """As a file gives it back."""
    description = describe_behaviour(model, bind(model, x), taps)
    assert description is not None
    return json.loads(json.dumps(description, sort_keys=True, allow_nan=False))


class TF32(TorchDispatchMode):
    """Rounds the operands of products to ten bits after the point, as a GPU may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "convolution"):
            args = [self.rounded(x) if isinstance(x, torch.Tensor) and x.ndim > 1 else x for x in args]
        return func(*args, **(kwargs or {}))

    @staticmethod
    def rounded(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU, std=1.0, offset=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("std", torch.tensor(std), persistent=False)
        self.a, self.b, self.c, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 3)
        self.activation, self.offset = activation(), offset

    def forward(self, x):
        x = x / self.std
        for layer in (self.a, self.b, self.c):
            x = self.activation(layer(x))
        return self.head(x) + self.offset


class Forward(nn.Module):
    """Some layers, with a function of them and the inputs as its forward."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


X = tiny.blobs(4, 3)[0]


def swapped():
    model = Net()
    model.b, model.c = model.c, model.b
    return model


@pytest.mark.parametrize("other", [lambda: Net(nn.Tanh), lambda: Net(nn.GELU), lambda: Net(std=1.1), swapped])
def test_another_function_on_the_same_weights_is_refused(other):
    description = described(Net(), X)
    check_behaviour(Net(), description)
    with pytest.raises(ExtendError, match="the output differs by .* another activation"):
        check_behaviour(other(), description)


def test_a_common_offset_hides_nothing():
    description = described(Net(offset=1e4), X)
    check_behaviour(Net(offset=1e4).double(), description)
    with pytest.raises(ExtendError, match="differs"):
        check_behaviour(Net(nn.Tanh, offset=1e4), description)


def test_another_active_adapter_is_refused():
    import peft

    options = {"target_modules": ["a", "b"], "init_lora_weights": False}
    model = peft.get_peft_model(Net(), peft.LoraConfig(**options), "sales")
    model.add_adapter("support", peft.LoraConfig(**options))
    description = described(model, X)
    model.set_adapter("support")
    with pytest.raises(ExtendError, match="differs"):
        check_behaviour(model, description)


def test_a_tap_is_covered_where_the_output_would_not_show_it():
    def model(activation):
        return Forward(lambda side, net, x: (side(x), net(x))[1], activation, Net())

    check_behaviour(model(nn.Tanh()), described(model(nn.ReLU()), X))
    with pytest.raises(ExtendError, match="the layer 'layers.0' differs"):
        check_behaviour(model(nn.Tanh()), described(model(nn.ReLU()), X, ["layers.0"]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: {"first": net(x), "second": x + 1}, "the output 'second' differs"),
        (lambda net, x: {"first": net(x)}, "the output 'second' is missing"),
        (lambda net, x: {"first": net(x)[:, :2], "second": x}, r"has the shape \(2, 2\), not \(2, 3\)"),
        (lambda net, x: {"first": net(x).flip(1), "second": x}, "the output 'first' differs"),
        (lambda net, x: {"first": net(x) * torch.nan, "second": x}, "NaN"),
        (lambda net, x: net(x[:, :2]), "raised RuntimeError"),
    ],
)
def test_every_output_and_its_shape_is_covered(function, message):
    description = described(Forward(lambda net, x: {"first": net(x), "second": x}, Net()), X)
    with pytest.raises(ExtendError, match=message):
        check_behaviour(Forward(function, Net()), description)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (None, "abc", None),
        ("abc", None, None),
        (["LABEL_0", "1", "c"], "abc", None),
        ("abc", "acb", "class 1, 'c', was class 2"),
        ("abc", "abd", "class 2, 'd', had another name"),
        ("abc", "ab", "2 classes, not 3"),
    ],
)
def test_the_class_list(saved, loaded, message):
    model = Net()
    model.class_names = saved
    description = described(model, X)
    model.class_names = loaded
    with pytest.raises(ExtendError, match=message) if message else nullcontext():
        check_behaviour(model, description)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_other_rounding_is_accepted(family, caplog):
    build, data = tiny.FAMILIES[family]
    x, y = data(12, 3)
    model = tiny.trained(build(), x, y, steps=5)
    description = described(model, x)
    check_behaviour(copy.deepcopy(model).double(), description)
    check_behaviour(copy.deepcopy(model).bfloat16(), description)
    with TF32():
        rounded = described(model, x)
    assert rounded["sketches"] != description["sketches"]
    check_behaviour(model, rounded)
    if family == "bert" and SWITCHES_ATTENTION:
        model.set_attn_implementation("eager")
        check_behaviour(model, description)
    assert not caplog.messages


def test_an_expert_chosen_by_a_near_tie_is_accepted_but_another_expert_is_not():
    def mixture(router, first, second, x):
        scores = router(x)
        return torch.where(scores[:, :1] > scores[:, 1:], first(x), second(x))

    model = Forward(mixture, nn.Linear(8, 2), nn.Linear(8, 3), nn.Linear(8, 3))
    router, (made_up,) = model.layers[0], make_inputs(model, described(model, X)["inputs"]).args
    with torch.no_grad():
        scores = router(made_up)[0]
        router.bias[0] += scores[1] - scores[0] + 1e-5
        description, before = described(model, X), model(made_up)
        router.bias[0] -= 2e-5  # This stands for another device's rounding.
        assert (model(made_up)[0] - before[0]).abs().max() > 0.1
    check_behaviour(model, description)
    model.layers[1], model.layers[2] = model.layers[2], model.layers[1]
    with pytest.raises(ExtendError, match="differs"):
        check_behaviour(model, description)


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_modes_change_nothing(mode):
    model = Forward(lambda net, x: net(x + torch.arange(8)), Net())
    expected = described(model, X)
    with mode():
        assert described(model, X) == expected
        check_behaviour(model, expected)


def test_one_pass_leaves_the_model_and_the_random_numbers_alone():
    calls = []

    def restless(net, x):
        calls.append((len(x), torch.rand(()), random.random(), np.random.rand()))
        net[1].running_mean += 1
        return net(x)

    model = Forward(restless, tiny.mlp()).train()
    weights = copy.deepcopy(model.state_dict())
    states = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
    check_behaviour(model, described(model, X, ["layers.0.4"]))
    assert [call[0] for call in calls] == [2, 2, 2]  # The description runs twice, to tell a random model.
    assert states == (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()))
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_the_description_holds_nothing_of_the_example():
    model = tiny.bert().eval()
    assert described(model, tiny.texts(2, 2, seed=0)[0]) == described(model, tiny.texts(2, 2, seed=2)[0])
    assert described(Net(), X) == described(Net(), X.flip(1))


def packed(rnn, x, lengths):
    return rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]


def padded(attention, x, padding):
    return attention(x, x, x, key_padding_mask=padding)[0]


def categories(small, large, x):
    return small(x[:, 0]) + small.weight[x[:, 0]] + nn.functional.one_hot(x[:, 0], 3) + large(x[:, 1])


UNUSUAL = {
    "lengths": lambda: (Forward(packed, nn.GRU(3, 4)), (torch.randn(2, 6, 3), [6, 3])),
    "padding": lambda: (
        Forward(padded, nn.MultiheadAttention(4, 1, batch_first=True)),
        (torch.randn(2, 5, 4), torch.arange(5) > torch.tensor([[4], [1]])),
    ),
    "categories": lambda: (
        Forward(categories, nn.Embedding(2, 3), nn.Embedding(900, 3)),
        (torch.tensor([[0, 700], [1, 5]]),),
    ),
    "positive": lambda: (Forward(lambda net, x: net(x.log()), Net()), (X.abs(),)),
    "bytes": lambda: (Forward(lambda net, x: net(x / 255), Net()), (torch.randint(256, (2, 8), dtype=torch.uint8),)),
    "saturating": lambda: (Forward(lambda net, x: net(x.abs().tanh()), Net()), (1e3 * X,)),
    "mapping": lambda: (Forward(lambda net, x: net(x["z"] - x["a"]), Net()), ({"z": X, "a": X, "n": None},)),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_made_up_inputs_are_valid_and_move_the_output(kind):
    model, args = UNUSUAL[kind]()
    description = described(model, Inputs(args, {}))
    first, second = description["sketches"]["the output"]["rows"]
    assert first != pytest.approx(second, rel=1e-3)
    check_behaviour(model, description)


def test_a_model_that_classifies_at_its_end_token():
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
    model = transformers.T5ForSequenceClassification(transformers.T5Config(**sizes, decoder_start_token_id=0))
    ids = torch.tensor([[9, 8, 1, 0], [4, 5, 19, 1]])
    check_behaviour(model, described(model, {"input_ids": ids, "attention_mask": (ids > 0).long()}))


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (lambda x, text: x, (X, ["a secret"] * 4), "type str"),
        (lambda x: torch.ones(len(x), 3), (X,), "the same output"),
        (lambda x: torch.linalg.cholesky(x), (torch.eye(9).repeat(2, 1, 1),), "LinAlgError"),
    ],
)
def test_a_model_with_no_witness_is_reported_once(function, args, reason, caplog):
    assert describe_behaviour(Forward(function), Inputs(args, {})) is None
    assert len(caplog.messages) == 1 and reason in caplog.text


def test_the_generator_is_splitmix64():
    assert uniform(2, seed=0).tolist() == [(0xE220A8397B1DCDAF >> 11) / 2**53, (0x6E789E6AA1B965F4 >> 11) / 2**53]


def test_a_description_from_an_earlier_release_still_holds():
    """Saved files depend on the made-up inputs and on the sketch, so neither may change."""
    model = Forward(lambda image, ids, lengths: (image.tanh(), ids * lengths[:, None]))
    check_behaviour(model, json.loads((Path(__file__).parent / "behaviour.json").read_text()))
