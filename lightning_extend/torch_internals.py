"""Every name of torch that is private, or that some supported release lacks, each behind one function or alias.

When a new torch moves one of them, its test in ``tests/test_torch_internals.py`` fails, and only this file changes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.data import DataLoader

__all__ = [
    "EXTRA_STATE_KEY",
    "BatchNorm",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

EXTRA_STATE_KEY = "_extra_state"  # A state dict holds the value of ``get_extra_state`` under this key.


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. Unlike ``named_children``, it lists a repeated child each time."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters, with None for an absent one such as a bias."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers, persistent or not."""
    return module._buffers


def with_tables(
    attributes: Mapping[str, Any],
    *,
    children: dict[str, Any] | None = None,
    parameters: dict[str, Any] | None = None,
    buffers: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """A copy of ``vars(module)`` in which the given tables stand for the module's own."""
    tables = {"_modules": children, "_parameters": parameters, "_buffers": buffers}
    return dict(attributes) | {name: table for name, table in tables.items() if table is not None}


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Gives the module a new table of children, and so parts it from a shallow copy that shared the old one."""
    module._modules = children


def defines_forward(module: nn.Module) -> bool:
    """Whether the module's class has a forward other than that of ``nn.Module``, which only raises."""
    return type(module).forward is not nn.Module.forward


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Converts the module's tensors as ``to`` does, through any override of that step."""
    module._apply(convert, recurse)


class ConversionHook(nn.Module):
    """A module that is told when ``to``, ``cuda``, ``half`` and the like convert it or one of its parents."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.before_conversion(fn, recurse)
        super()._apply(fn, recurse)
        self.after_conversion()
        return self

    def before_conversion(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """Here a module can pass ``convert`` on, by ``convert_tensors``, to modules that are not its children."""

    def after_conversion(self) -> None:
        """The module's tensors now have their new device and dtype."""


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile(module)`` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """Whether this module itself came from ``torch.compile(module)``, or had ``module.compile()`` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def without_compilation(function: Any) -> Any:
    """What ``torch.compile(function)`` runs, uncompiled; or else the function itself."""
    while (original := _compiled_from(function)) is not None:
        # ``functools.wraps`` copies the attribute to an outer decorator, which is not itself compiled.
        if _compiled_from(getattr(function, "__wrapped__", None)) is original:
            break
        function = original
    return function


def _compiled_from(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", None)


def is_scripted(module: nn.Module) -> bool:
    """Whether TorchScript runs this module. torch is dropping TorchScript, and no module is one once it has gone."""
    return isinstance(module, getattr(getattr(torch, "jit", None), "ScriptModule", ()))


def is_exporting() -> bool:
    """Whether ``torch.export`` is tracing. torch 2.6 shows that only under ``strict=False``."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag  # In torch 2.9, the public function says yes under ``compile`` too.
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()


def forget_example_inputs(program: torch.export.ExportedProgram) -> None:
    """Keeps the inputs that it was traced on out of a program's file. In torch 2.6 the public setter refuses None."""
    program._example_inputs = None


def edit_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Tensors made in inference mode keep no count, and give 0."""
    return 0 if tensor.is_inference() else tensor._version


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an ATen operator changes in place."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ weight.T + bias`` by oneDNN. Raises AttributeError or RuntimeError if this torch cannot do that."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def forget_workers(loader: DataLoader[Any]) -> None:
    """Parts a shallow copy of a loader from the persistent workers of the original."""
    loader._iterator = None


def stop_workers(loader: DataLoader[Any]) -> None:
    """Ends a loader's persistent workers now, though a traceback or an unfinished pass may still hold them."""
    iterator: Any = loader._iterator
    if iterator is not None:
        iterator._shutdown_workers()
    forget_workers(loader)
