"""A copy of what some modules hold, to put back after a pass that should leave no trace."""

import operator
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..torch_internals import own_buffers, own_children, own_parameters

# The bounds on what is copied from under one attribute, nearest first. More than this is data, and no running count.
MAX_VALUES = 2000
MAX_ARRAYS = 64
MAX_BYTES = 2**25

CONTAINERS = (OrderedDict, dict, list, deque, set)
LEAVES = frozenset({str, bytes, int, float, bool, type(None), *weakref.ProxyTypes})
LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Event, threading.Condition)
ABSENT = object()

# Objects of these packages are shared with the rest of the program, or stand for something outside it. Among them are
# the Trainer, loggers, optimizers, loaders, data sets, files and threads.
SHARED_PACKAGES = {
    *(sys.stdlib_module_names - {"abc", "argparse", "collections", "types", "typing"}),
    *("torch", "numpy", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_extend"),
    *("datasets", "pandas", "matplotlib", "rich", "tqdm", "wandb", "mlflow", "tensorboard", "tensorboardX"),
}


class Snapshot:
    """The attributes and buffers of a model's modules, and what is in and under those attributes."""

    def __init__(self, model: nn.Module, parameters: bool) -> None:
        self._undo: list[Callable[[], object]] = []
        modules = list(model.modules())
        self._seen = set(map(id, modules))
        # The modules' own tensors come first, so that no bound applies to one that an attribute also leads to.
        attributes = [value for module in modules for value in self._keep_module(module, parameters)]
        for value in attributes:
            self._keep_under(value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep_module(self, module: nn.Module, parameters: bool) -> list[Any]:
        """Returns the attributes that are left to look into."""
        if _is_lazy(module):
            return []
        for table in (vars(module), own_children(module), own_parameters(module), own_buffers(module)):
            if isinstance(table, dict) and self._is_new(table):  # TorchScript keeps its tables outside Python.
                self._keep_container(table)
        attributes = [value for value in vars(module).values() if type(value) not in LEAVES]
        held = [*attributes, *own_buffers(module).values()]
        if parameters:
            held += own_parameters(module).values()
        for value in held:
            if isinstance(value, Tensor) and value.layout == torch.strided and self._is_new(value):
                self._keep_array(value)
        return attributes

    def _keep_under(self, attribute: Any) -> None:
        if type(attribute) in CONTAINERS and not attribute:  # Nearly all are the empty tables of a module's hooks.
            self._undo.append(attribute.clear)
            return
        values_left, arrays_left, bytes_left = MAX_VALUES, MAX_ARRAYS, MAX_BYTES
        waiting = deque([attribute])
        while waiting:
            value = waiting.popleft()
            if type(value) in LEAVES or not self._is_new(value):
                continue
            if _is_plain_array(value):
                if arrays_left and value.nbytes <= bytes_left:
                    arrays_left -= 1
                    bytes_left -= value.nbytes
                    self._keep_array(value)
                continue
            for held in self._keep(value):
                if len(held) <= values_left:
                    values_left -= len(held)
                    waiting.extend(held)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _keep(self, value: Any) -> Iterable[Any]:
        """Keeps one value's own state. Returns the collections of the values that it holds."""
        held: list[Any] = []
        if isinstance(value, tuple):
            held.append(value)
        elif isinstance(value, CONTAINERS):
            held.append(self._keep_container(value))
        else:
            self._keep_generator(value)
        if _is_plain_object(value):
            held += [self._keep_container(getattr(value, "__dict__", {})), self._keep_slots(value)]
        return held

    def _keep_container(self, container: Any) -> list[Any]:
        """Returns its items. A subclass may refuse to be changed, so the methods are those of its built-in class."""
        kind: Any = next(parent for parent in CONTAINERS if issubclass(type(container), parent))
        keys, items = _contents(container, kind)
        self._undo.append(partial(_refill, container, kind, keys, items))
        return items

    def _keep_slots(self, value: Any) -> list[Any]:
        slots = _slots_of(type(value))
        items = [_in_slot(value, slot) for slot in slots]
        self._undo += [partial(_set_slot, value, slot, item) for slot, item in zip(slots, items, strict=True)]
        return items

    def _keep_generator(self, value: Any) -> None:
        if isinstance(value, np.random.Generator):
            value = value.bit_generator
        if isinstance(value, np.random.BitGenerator):
            self._undo.append(partial(setattr, value, "state", value.state))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))

    def _keep_array(self, array: Tensor | np.ndarray) -> None:
        if isinstance(array, Tensor):
            self._undo.append(partial(_set_tensor, array, array.detach().clone()))
        else:
            self._undo.append(partial(np.copyto, array, array.copy()))


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*own_parameters(module).values(), *own_buffers(module).values()]))


def _is_plain_array(value: Any) -> bool:
    """Subclasses are left out: a parameter has a rule of its own, and a memory map is a file."""
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_nested and not value.is_meta
    return type(value) is np.ndarray and value.flags.writeable


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are its state, and only its holder changes them. A lock says that other threads do."""
    kind: Any = type(value)
    if issubclass(kind, nn.Module):  # Such as a metric in a plain dict.
        return not _is_lazy(value)
    if _is_shared(kind):
        return False
    return not any(issubclass(type(item), LOCKS) for item in getattr(value, "__dict__", {}).values())


@cache
def _is_shared(kind: type) -> bool:
    if kind in (object, tuple, *CONTAINERS):  # These have no attributes.
        return True
    parents = [parent for parent in kind.__mro__ if parent not in (object, tuple, *CONTAINERS)]
    return any(str(parent.__module__).partition(".")[0] in SHARED_PACKAGES for parent in parents)


def _slots_of(kind: type) -> list[Any]:
    members = (member for parent in kind.__mro__ if "__slots__" in vars(parent) for member in vars(parent).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _contents(container: Any, kind: Any) -> tuple[list[Any], list[Any]]:
    """The keys, if it has any, and the items."""
    if issubclass(kind, dict):
        return list(kind.keys(container)), list(kind.values(container))
    return [], list(kind.__iter__(container))


def _refill(container: Any, kind: Any, keys: list[Any], items: list[Any]) -> None:
    keys_now, items_now = _contents(container, kind)
    if len(items_now) == len(items) and all(map(operator.is_, keys_now + items_now, keys + items)):
        return
    kind.clear(container)
    if issubclass(kind, dict):
        for key, item in zip(keys, items, strict=True):
            kind.__setitem__(container, key, item)
    elif kind is set:
        set.update(container, items)
    else:
        kind.extend(container, items)


def _in_slot(value: Any, slot: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return ABSENT


def _set_slot(value: Any, slot: Any, item: Any) -> None:
    if _in_slot(value, slot) is item:
        return
    if item is ABSENT:
        slot.__delete__(value)
    else:
        slot.__set__(value, item)


def _set_tensor(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        tensor.data = value
    elif not torch.equal(tensor, value) and not tensor.isclose(value, 0, 0, equal_nan=True).all():
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(value)
