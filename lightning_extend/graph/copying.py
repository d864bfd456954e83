"""Deep copies of a model that never run or change the original's layers.

``copy.deepcopy`` shares functions. So a lambda, a hook or a wrapped ``forward`` in its copy goes on using the layers of
the original. Here each such function is made again around the copied layers, and the result is searched for what is
left. What no search of the code can find, ``check_independent`` finds by running the copy.
"""

import copy
import threading
import weakref
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..batches import Inputs, tensors_in
from ..errors import ExtendError
from ..torch_internals import TorchDispatchMode, without_compilation, written_arguments
from .references import filled, forward_methods, globals_used, reachable
from .state import restoring, uncompiled

REMEDY = "Reach the model's layers through self, or hold them in an nn.Module."


def deep_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """``memo`` is as for ``copy.deepcopy``: it maps the id of an object to what stands for it in the copy."""
    clone = copy.deepcopy(model, memo)
    _Rebinder(memo).rebind_copies()
    _refuse_leftovers(clone, model)
    return clone


def check_independent(clone: nn.Module, original: nn.Module, example: Inputs) -> None:
    """Runs ``clone``, and refuses it before it calls a layer, reads a weight or writes a buffer of ``original``."""
    layers = {id(layer): name for name, layer in original.named_modules()}
    thread = threading.get_ident()

    def before_layer(layer: nn.Module, args: Any) -> None:
        if id(layer) in layers and threading.get_ident() == thread:
            raise _OriginalUsed(layers[id(layer)])

    inputs = example.map(Tensor.clone)
    try:
        with (
            restoring(clone),
            torch.no_grad(),
            uncompiled(clone),
            register_module_forward_pre_hook(before_layer),
            _TensorWatch(original),
        ):
            inputs.run(clone)
    except _OriginalUsed as used:
        raise ExtendError(
            f"A copy of the model still uses {_part(used.args[0])} of the original, which must never run or change. "
            f"Look for a global or a class attribute that leads to it. {REMEDY}"
        ) from None


class _OriginalUsed(BaseException):
    """Not an Exception, so that a model's own ``except`` cannot swallow it."""


class _TensorWatch(TorchDispatchMode):
    """Stops an operation that would read one of a model's parameters, or might write one of its buffers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.parameters = {id(x): name for name, x in model.named_parameters()}
        self.buffers = {id(x): name for name, x in model.named_buffers()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A view may be written later, and batch norm's schema hides that it writes its statistics.
        may_write = func.is_view or written_arguments(func) or "batch_norm" in func.name()
        for x in tensors_in((args, kwargs)).values():
            if id(x) in self.parameters:
                raise _OriginalUsed(self.parameters[id(x)])
            if id(x) in self.buffers and may_write:
                raise _OriginalUsed(self.buffers[id(x)])
        return func(*args, **kwargs)


class _Rebinder:
    """Goes through all that a ``deepcopy`` made, and replaces the callables that still lead to the original."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo
        self.copies: set[int] = set()
        self.rebound: dict[int, tuple[Any, Any]] = {}  # It keeps each original alive, so that its id stays its own.
        self.waiting: list[Any] = []
        self._note_new_copies()

    def rebind_copies(self) -> None:
        while self.waiting:
            self._rebind_inside(self.waiting.pop())

    def _note_new_copies(self) -> None:
        for key, made in list(self.memo.items()):
            # Under its own id the memo lists the originals, to keep them alive.
            if key != id(self.memo) and id(made) not in self.copies:
                self.copies.add(id(made))
                if id(made) != key:
                    self.memo[id(made)] = made  # A copy is not copied again.
                    self.waiting.append(made)

    def _rebind_inside(self, holder: Any) -> None:
        if isinstance(holder, partial):
            keywords = {name: self._rebind(value) for name, value in holder.keywords.items()}
            state = (self._rebind(holder.func), self._rebind(holder.args), keywords, vars(holder))
            holder.__setstate__(state)  # type: ignore[attr-defined]
        if isinstance(holder, dict | list):
            self._rebind_items(holder)
        if isinstance(getattr(holder, "__dict__", None), dict):
            self._rebind_items(vars(holder))

    def _rebind_items(self, container: dict[Any, Any] | list[Any]) -> None:
        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            rebound = self._rebind(item)
            if rebound is not item:
                container[key] = rebound

    def _rebind(self, value: Any) -> Any:
        """What should stand in the copy for a value that ``deepcopy`` has put there."""
        if type(value) is tuple:
            items = tuple(map(self._rebind, value))
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        if isinstance(value, MethodType):
            function = self._rebind(value.__func__)
            return value if function is value.__func__ else MethodType(function, value.__self__)
        if not isinstance(value, FunctionType | BuiltinMethodType | MethodWrapperType | weakref.ref):
            return value
        if id(value) not in self.rebound:
            self.rebound[id(value)] = (value, self._remake(value) if self._leads_to_original(value) else value)
        return self.rebound[id(value)][1]

    def _leads_to_original(self, start: Any, is_global: bool = False) -> bool:
        for value, through_global in reachable(start, self.copies):
            was_copied = id(value) in self.memo
            if is_global or through_global:
                # Remaking a module-level function keeps it from being pickled, so that takes the model's own parts.
                if was_copied and isinstance(value, nn.Module | Tensor):
                    return True
            elif was_copied or isinstance(value, nn.Module):
                return True
        return False

    def _counterpart(self, value: Any, is_global: bool = False) -> Any:
        """What a remade function should hold where the original held ``value``."""
        if not self._leads_to_original(value, is_global):
            return value
        if id(value) in self.memo:
            return self._rebind(self.memo[id(value)])
        try:
            made = copy.deepcopy(value, self.memo)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise ExtendError(
                f"A function in the model reaches its layers through a {type(value).__name__}, which cannot be copied "
                f"({error}). {REMEDY}"
            ) from error
        self._note_new_copies()
        return self._rebind(made)

    def _remake(self, value: Any) -> Any:
        if isinstance(value, weakref.ref):
            return weakref.ref(self.memo[id(value())]) if id(value()) in self.memo else value
        if not isinstance(value, FunctionType):
            return getattr(self._counterpart(value.__self__), value.__name__)
        if without_compilation(value) is not value:  # As with a compiled model, the copy runs uncompiled.
            return self._counterpart(without_compilation(value))
        return self._remake_function(value)

    def _remake_function(self, function: FunctionType) -> FunctionType:
        # The new function is registered while still empty, because what it holds may lead back to it.
        unfilled = []
        cells = []
        for cell in function.__closure__ or ():
            if id(cell) not in self.rebound and filled(cell) and self._leads_to_original(cell.cell_contents):
                self.rebound[id(cell)] = (cell, CellType())
                unfilled.append(cell)
            cells.append(self.rebound[id(cell)][1] if id(cell) in self.rebound else cell)
        named = {name: x for name, x in globals_used(function).items() if self._leads_to_original(x, is_global=True)}
        namespace = dict(function.__globals__) if named else function.__globals__
        remade = FunctionType(function.__code__, namespace, function.__name__, None, tuple(cells))
        self.rebound[id(function)] = (function, remade)

        for cell in unfilled:
            self.rebound[id(cell)][1].cell_contents = self._counterpart(cell.cell_contents)
        for name, value in named.items():
            namespace[name] = self._counterpart(value, is_global=True)
        remade.__defaults__ = tuple(map(self._counterpart, function.__defaults__ or ())) or None
        remade.__kwdefaults__ = {name: self._counterpart(x) for name, x in (function.__kwdefaults__ or {}).items()}
        vars(remade).update({name: self._counterpart(x) for name, x in vars(function).items()})
        return remade


def _refuse_leftovers(clone: nn.Module, original: nn.Module) -> None:
    """Refuses a copy from which an attribute, or the code of a ``forward``, still leads to the original."""
    own = {id(part) for part in (*clone.modules(), *clone.parameters())}
    foreign = {id(part): name for name, part in (*original.named_modules(), *original.named_parameters())}

    def refuse_if_leads_back(start: Any, where: str) -> None:
        for value, _ in reachable(start, own):
            if id(value) in foreign:
                raise ExtendError(
                    f"The model cannot be copied: in a copy, {where} would still use {_part(foreign[id(value)])} of "
                    f"the original, which must never run or change. {REMEDY}"
                )

    for name, module in clone.named_modules():
        for attribute, value in vars(module).items():
            refuse_if_leads_back(value, repr(f"{name}.{attribute}".lstrip(".")))
    for kind in dict.fromkeys(map(type, clone.modules())):
        for method in forward_methods(kind):
            refuse_if_leads_back(method, f"the code of {method.__qualname__}")


def _part(name: str) -> str:
    return repr(name) if name else "the whole"
