"""A copy of a model never runs or changes the original's layers, however its code reaches them."""

import copy
import functools
import pickle
import threading
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.batches import Inputs
from lightning_extend.graph.copying import check_independent
from lightning_extend.graph.cut import twin
from lightning_extend.graph.modes import private_copy
from tests import tiny
from tests.versions import needs_torchscript

X = tiny.blobs(6, 3)[0]
MODEL = None
SETTINGS = SimpleNamespace(model=None, factor=1)


class Net(nn.Module):
    """``stem`` is some way of calling ``norm``."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 3)

    def normalise(self, x):
        return self.norm(x)

    def forward(self, x):
        stem = self.stem
        while isinstance(stem, list | tuple | dict):
            stem = stem[0]
        return self.head(stem(x))


class Caller:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def by_global(x):
    return MODEL.norm(x)


def by_another_function(x):
    return torch.stack([by_global(x) for _ in range(1)])[0]


def recursive(net):
    def stem(x, depth=1):
        return stem(x, depth - 1) if depth else net.norm(x)

    return stem


def hooked(net):
    net.first = nn.Identity()
    net.first.register_forward_hook(lambda layer, args, output: net.norm(output))
    return net.first


def wrapped(decorator):
    def wrap(net):
        net.norm.forward = decorator(net.norm.forward)
        return [net.norm]

    return wrap


def holding(value, function):
    """A closure over ``value`` alone."""
    return lambda x: function(value, x)


def with_empty_cell(net):
    def stem(x):
        return net.norm(x) if len(x) else optional

    if not net.training:
        optional = None
    return stem


STEMS = {
    "lambda": lambda net: lambda x: net.norm(x),
    "bound method": lambda net: net.normalise,
    "closure over a method": lambda net: holding(net.normalise, lambda method, x: method(x)),
    "closure over a list": lambda net: holding([net.norm], lambda layers, x: layers[0](x)),
    "closure over an object": lambda net: holding(SimpleNamespace(net=net), lambda box, x: box.net.norm(x)),
    "closure over a weak reference": lambda net: holding(weakref.ref(net), lambda ref, x: ref().norm(x)),
    "closure over tensors": lambda net: holding(
        (net.norm.running_mean, net.norm.running_var, net.norm.weight, net.norm.bias),
        lambda tensors, x: nn.functional.batch_norm(x, *tensors),
    ),
    "closure as a method": lambda net: MethodType(lambda self, x: net.norm(x), net),
    "default": lambda net: lambda x, norm=net.norm: norm(x),
    "keyword default": lambda net: lambda x, *, norm=net.norm: norm(x),
    "partial": lambda net: functools.partial(Net.normalise, net),
    "partial of a closure": lambda net: functools.partial(lambda _, x: net.norm(x), None),
    "closure in a partial": lambda net: functools.partial(lambda x, call: call(x), call=lambda x: net.norm(x)),
    "nested containers": lambda net: [{0: (lambda x: net.norm(x),)}],
    "callable object": lambda net: Caller(lambda x: net.norm(x)),
    "global": lambda net: by_global,
    "global in another function": lambda net: by_another_function,
    "recursive": recursive,
    "empty cell": with_empty_cell,
    "hook": hooked,
    "autocast forward": wrapped(torch.autocast("cpu", enabled=False)),
    "no_grad forward": wrapped(torch.no_grad()),
    "compiled forward": wrapped(torch.compile(backend="eager")),
    "compiled layer": lambda net: torch.compile(net.norm, backend="eager"),
}


@pytest.fixture
def net(monkeypatch):
    net = Net()
    monkeypatch.setitem(globals(), "MODEL", net)
    monkeypatch.setattr(SETTINGS, "model", net)
    return net


def expected(net):
    return net.head(nn.functional.batch_norm(X, net.norm.running_mean, net.norm.running_var, *net.norm.parameters()))


@pytest.mark.parametrize("stem", STEMS)
def test_a_private_copy_runs_its_own_layers(stem, net):
    net.stem = STEMS[stem](net)
    before = copy.deepcopy(net.state_dict())
    clone = private_copy(private_copy(net))
    clone.norm.running_mean += 1
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(clone(X), expected(clone))
        torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
        assert torch.equal(net.eval()(X), expected(net))
    check_independent(clone, net, Inputs((X,), {}))


@pytest.mark.parametrize("stem", STEMS)
def test_a_twin_runs_its_own_layers_on_the_same_weights(stem, net):
    net.stem = STEMS[stem](net)
    ran = []
    net.norm.register_forward_pre_hook(lambda layer, args: ran.append(layer))
    other = twin(net).eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        net.norm.weight += 1
        assert torch.equal(other(X), expected(net))
    assert net.norm not in ran


def test_a_hook_fills_the_copys_own_list_and_the_callers_own_log(net):
    kept, log = [], []
    net.stem, net.kept = net.normalise, kept
    net.norm.register_forward_hook(lambda *args: kept.append(1) or log.append(1))
    net.add = kept.append
    clone = private_copy(net)
    clone(X)
    clone.add(2)
    assert (kept, clone.kept, log) == ([], [1, 2], [1])


def test_a_layer_that_only_a_closure_holds_is_copied_too(net):
    hidden = nn.BatchNorm1d(8)
    net.stem = lambda x: hidden(x)
    private_copy(net)(X)
    assert hidden.num_batches_tracked == 0


def scaled(x):
    return x * SETTINGS.factor


def test_a_function_that_needs_no_layer_is_shared_and_still_pickles(net):
    net.stem = scaled
    assert pickle.loads(pickle.dumps(private_copy(net))).stem is scaled


class NamesTheGlobal(Net):
    @torch.no_grad()
    def forward(self, x):
        return self.head(self.through_the_global(x))

    def through_the_global(self, x):
        return MODEL.norm(x)


class NamesItElsewhere(Net):
    def forward(self, x):
        return self.head(self.norm(x))

    def report(self):
        return repr(MODEL)


def test_a_forward_that_names_the_model_is_refused(monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", NamesTheGlobal())
    with pytest.raises(lx.ExtendError, match="NamesTheGlobal.through_the_global would still use the whole"):
        private_copy(MODEL)
    monkeypatch.setitem(globals(), "MODEL", NamesItElsewhere())
    assert torch.equal(private_copy(MODEL)(X), expected(MODEL))


@pytest.mark.parametrize(
    ("stem", "message"),
    [
        (lambda net: functools.cache(net.norm), "'stem' would still use 'norm'"),
        (lambda net: {holding(net.norm, nn.Module.__call__)}, "'stem' would still use 'norm'"),
        (lambda net: holding(SimpleNamespace(net=net, lock=threading.Lock()), print), "SimpleNamespace, which cannot"),
    ],
)
def test_what_cannot_be_rebound_is_refused_by_name(stem, message, net):
    net.stem = stem(net)
    with pytest.raises(lx.ExtendError, match=message):
        private_copy(net)


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        (lambda x: SETTINGS.model.norm(x), "'norm'"),
        (lambda x: SETTINGS.model.norm.forward(x), "'norm.num_batches_tracked'"),
        (lambda x: x * SETTINGS.model.norm.weight, "'norm.weight'"),
        (lambda x: x + SETTINGS.model.norm.running_mean[:1].add_(1), "'norm.running_mean'"),
    ],
)
def test_what_only_a_run_can_find_is_refused_before_it_happens(stem, name, net):
    net.stem = stem
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(lx.ExtendError, match=f"still uses {name} of the original"):
        check_independent(private_copy(net), net, Inputs((X,), {}))
    with pytest.raises(lx.ExtendError, match=f"still uses {name} of the original"):
        lx.insert_layer(net, "head:input", X)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript, id="script"),
        torch.fx.symbolic_trace,
        lambda model: nn.Sequential(nn.utils.parametrizations.weight_norm(model[0])),
        lambda model: nn.Sequential(nn.utils.weight_norm(model[0])),
        lambda model: nn.Sequential(nn.LSTM(8, 3)),
    ],
)
def test_torchs_own_kinds_of_module_are_copied(convert):
    model = convert(tiny.mlp()).eval()
    clone = private_copy(model)
    check_independent(clone, model, Inputs((X,), {}))
    torch.testing.assert_close(clone(X), model(X), atol=0, rtol=0)


@pytest.mark.parametrize("stem", ["lambda", "autocast forward"])
def test_a_fit_leaves_the_callers_base_alone(stem, net):
    net.stem = STEMS[stem](net)
    before = copy.deepcopy(net.state_dict())
    module = lx.AddClasses(net, ["new"])
    tiny.trainer().fit(module, tiny.loader(*tiny.blobs(64, 4)))
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(tiny.run(module, X)[:, :3], tiny.run(net.eval(), X))
