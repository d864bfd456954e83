"""Each private name of torch still means what the package takes it to mean."""

import copy
import multiprocessing
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_extend import torch_internals as internals
from tests.versions import needs_torchscript


def test_trees_reach_the_tensors_in_nested_containers():
    tree = {"a": (torch.ones(1), [2]), "b": OrderedDict(c=torch.zeros(1))}
    leaves, structure = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, 2, 0]
    assert internals.tree_unflatten([3, 4, 5], structure) == {"a": (3, [4]), "b": {"c": 5}}
    assert internals.tree_map(int, tree) == {"a": (1, [2]), "b": {"c": 0}}
    assert internals.tree_map_only(torch.Tensor, lambda x: "x", tree) == {"a": ("x", [2]), "b": {"c": "x"}}


def test_batch_norm_covers_every_kind_and_no_other_norm():
    kinds = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm]
    assert all(issubclass(kind, internals.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, internals.BatchNorm)


def test_a_dispatch_mode_sees_operators_and_what_they_write():
    written = []

    class Watch(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.append(internals.written_arguments(func))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Watch():
        x.add(x)
        x.add_(x)
        torch.add(x, x, out=x)
    assert written == [[], [(0, "self")], [(3, "out")]]


def test_the_extra_state_key():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 7

    assert Stateful().state_dict() == {internals.EXTRA_STATE_KEY: 7}


def test_the_tables_are_live():
    norm, relu = nn.BatchNorm1d(2), nn.ReLU()
    model = nn.Sequential(norm, norm)
    assert internals.own_children(model) == {"0": norm, "1": norm}
    internals.own_children(model)["1"] = relu
    internals.own_parameters(norm)["bias"] = None
    internals.own_buffers(norm)["running_mean"] = None
    assert model[1] is relu and norm.bias is None and norm.running_mean is None


def test_other_tables_can_stand_for_a_modules_own():
    module, relu, weight, count = nn.Linear(2, 2), nn.ReLU(), nn.Parameter(torch.ones(1)), torch.ones(1)
    other = nn.Module()
    tables = {"children": {"relu": relu}, "parameters": {"weight": weight}, "buffers": {"count": count}}
    vars(other).update(internals.with_tables(vars(module), **tables))
    assert other.relu is relu and other.weight is weight and other.count is count and other.in_features == 2
    assert list(module.state_dict()) == ["weight", "bias"]


def test_a_shallow_copy_gets_children_of_its_own():
    model = nn.Sequential(nn.ReLU())
    other = copy.copy(model)
    internals.set_children(other, {})
    assert (len(model), len(other)) == (1, 0)


def test_defines_forward():
    assert internals.defines_forward(nn.ReLU()) and not internals.defines_forward(nn.ModuleList())


def test_a_conversion_of_the_parent_reaches_the_hook():
    outsider, seen = nn.Linear(1, 1), []

    class Hooked(internals.ConversionHook, nn.Linear):
        def before_conversion(self, convert, recurse):
            internals.convert_tensors(outsider, convert, recurse)

        def after_conversion(self):
            seen.append(self.weight.dtype)

    nn.Sequential(Hooked(1, 1)).double()
    assert seen == [torch.float64] and outsider.weight.dtype == torch.float64


def test_compiled_modules_and_functions():
    layer = nn.Linear(1, 1)
    wrapper = torch.compile(layer, backend="eager")
    assert internals.without_compile_wrapper(wrapper) is layer is internals.without_compile_wrapper(layer)
    assert internals.is_compiled(wrapper) and not internals.is_compiled(layer)
    layer.compile(backend="eager")
    assert internals.is_compiled(layer)

    def double(x):
        return 2 * x

    compiled = torch.compile(double, backend="eager")
    assert internals.without_compilation(compiled) is double is internals.without_compilation(double)
    decorated = torch.no_grad()(compiled)
    assert internals.without_compilation(decorated) is decorated


def test_edit_count():
    x = torch.ones(2)
    before = internals.edit_count(x)
    x[:1].add_(1)
    assert internals.edit_count(x) == before + 1
    with torch.inference_mode():
        assert internals.edit_count(torch.ones(2).add_(1)) == 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch was built without oneDNN.")
def test_onednn_linear():
    x, weight, bias = torch.randn(5, 3), torch.randn(4, 3), torch.randn(4)
    torch.testing.assert_close(internals.onednn_linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_a_copy_of_a_loader_leaves_the_originals_workers_alone():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    other = copy.copy(loader)
    internals.forget_workers(other)
    assert [int(x) for x in other] == [0, 1, 2]
    assert [int(x) for x in batches] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_persistent_workers_stop_while_their_iterator_is_held():
    others = set(multiprocessing.active_children())
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - others
    next(batches)
    internals.stop_workers(loader)
    assert not worker.is_alive()


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_known():
    assert internals.is_scripted(torch.jit.script(nn.ReLU()))


def test_a_plain_module_is_not_scripted_even_once_torch_has_dropped_the_class(monkeypatch):
    assert not internals.is_scripted(nn.ReLU())
    monkeypatch.delattr(torch.jit, "ScriptModule", raising=False)
    assert not internals.is_scripted(nn.ReLU())


def test_export_is_told_from_a_plain_call_and_from_compilation():
    class Sign(nn.Module):
        def forward(self, x):
            return -x if internals.is_exporting() else x

    x = torch.ones(2)
    assert torch.equal(torch.export.export(Sign(), (x,), strict=False).module()(x), -x)
    assert torch.equal(Sign()(x), x) and torch.equal(torch.compile(Sign(), backend="eager")(x), x)


def test_a_program_is_saved_without_its_example():
    program = torch.export.export(nn.ReLU(), (torch.ones(2),), strict=False)
    internals.forget_example_inputs(program)
    torch.export.save(program, "program.pt2")
    assert not torch.export.load("program.pt2").example_inputs
