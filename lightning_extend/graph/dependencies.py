"""Which parameters, buffers and modules a layer's output depends on.

The gradient graph is blind to ``detach``, ``no_grad``, indices and buffers, so every operation is watched as well.
Each source is one bit, and a tensor carries the bits of all that went into it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..batches import Inputs, tensors_in
from ..torch_internals import TorchDispatchMode, is_scripted, written_arguments
from .guard import named_tensors
from .taps import tapped

aten = torch.ops.aten
OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
# These hand values to Python, or to a foreign kernel, without any operation being dispatched.
EXITS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, torch.tensor)


@dataclass
class Dependencies:
    """What a trace found, by name.

    Attributes:
        tensors: The parameters and buffers that the layers' outputs depend on, each with the reason.
        modules: The layers, and the modules whose outputs reach them.
        used: Every parameter and buffer that an operation read.
        ran: Every module that ran.
    """

    tensors: dict[str, str]
    modules: set[str]
    used: set[str]
    ran: set[str]


def trace(model: nn.Module, layers: Sequence[str], batches: Iterable[Inputs]) -> Dependencies:
    """Runs the model, in the mode that it is in. A branch that no batch takes is not seen."""
    tensors = named_tensors(model)
    modules = {name: m for name, m in model.named_modules() if not is_scripted(m)}
    bits = {name: 1 << index for index, name in enumerate([*tensors, *modules])}
    parameter_bits = {id(x): bits[name] for name, x in tensors.items()}
    protected = {id(model.get_submodule(name)): name for name in layers}
    flow = _Flow({bits[name]: x for name, x in tensors.items()})
    by_gradient = dict.fromkeys(layers, 0)
    by_data = dict.fromkeys(layers, 0)
    by_python = dict.fromkeys(layers, 0)
    ran: set[str] = set()

    def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ran.add(name)
        output = forward(*args, **kwargs)
        # Dropout in eval mode returns its input, whose other readers do not depend on it.
        if isinstance(output, Tensor) and output.layout == torch.strided and any(output is arg for arg in args):
            output = output.view_as(output)
        outputs = list(tensors_in(output).values())
        for x in outputs:
            flow.carried[x] = flow.carried.get(x, 0) | bits[name]
        layer = protected.get(id(modules[name]))
        if layer is not None:
            by_gradient[layer] |= _union(parameter_bits.get(id(leaf), 0) for leaf in _leaves(outputs))
            by_data[layer] |= _union(map(flow.read, outputs))
            by_python[layer] |= flow.escaped
        return output

    with torch.inference_mode(False), torch.enable_grad():
        for inputs in batches:
            flow.escaped = 0
            with tapped(model, modules) as taps, _Exits(flow), flow:
                taps.listen(model, inputs, listener)

    reasons: dict[str, str] = {}
    for found, reason in (
        (by_gradient, "feeds {!r}"),
        (by_data, "feeds {!r}, with no gradient"),
        (by_python, "reached Python before {!r} ended"),
    ):
        for layer, sources in found.items():
            for name, bit in bits.items():
                if sources & bit:
                    reasons.setdefault(name, reason.format(layer))
    return Dependencies(
        tensors={name: reasons[name] for name in tensors if name in reasons},
        modules=modules.keys() & reasons.keys(),
        used={name for name in tensors if flow.used & bits[name] or name in reasons},
        ran=ran,
    )


class _Flow(TorchDispatchMode):
    """Follows bits through tensors, and through the memory that views and in-place operations share."""

    def __init__(self, sources: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.carried = WeakIdKeyDictionary()
        self.stored: dict[StorageWeakRef | None, int] = {}
        # By byte range, because the weights of one file or one recurrent layer may share a storage.
        self.ranges: dict[StorageWeakRef | None, list[tuple[int, int, int]]] = defaultdict(list)
        self.used = self.escaped = 0
        for bit, x in sources.items():
            storage = _storage(x)
            if storage is None:
                self.carried[x] = bit
            else:
                self.ranges[storage].append((*_extent(x), bit))

    def read(self, x: Tensor) -> int:
        storage = _storage(x)
        bits = self.carried.get(x, 0) | self.stored.get(storage, 0)
        if storage in self.ranges:
            start, end = _extent(x)
            bits |= _union(bit for low, high, bit in self.ranges[storage] if low < end and start < high)
        self.used |= bits
        return bits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):  # only a shape or a dtype is taken
            return output
        inputs = list(tensors_in((args, kwargs)).values())
        if func.overloadpacket in OVERWRITES:
            self._forget(inputs.pop(0))
        storages = set(map(_storage, inputs))
        outputs = list(tensors_in(output).values())
        # A view reads nothing yet. Some that the schema calls views, such as reshape, may copy.
        viewing = func.is_view and all(_storage(x) in storages for x in outputs)
        bits = _union(self.carried.get(x, 0) if viewing else self.read(x) for x in inputs)
        fresh = [x for x in outputs if _storage(x) not in storages]
        for storage in map(_storage, [*_written(func, args, kwargs), *fresh]):
            if storage is not None:
                self.stored[storage] = self.stored.get(storage, 0) | bits
        for x in outputs:
            self.carried[x] = self.carried.get(x, 0) | bits
        # A number or a shape that Python has seen may steer anything that follows.
        if func is aten.index.Tensor:
            self.escaped |= _union(self.read(x) for x in inputs[1:] if x.dtype in (torch.bool, torch.uint8))
        elif isinstance(output, int | float | complex) or torch.Tag.dynamic_output_shape in func.tags:
            self.escaped |= bits
        return output

    def _forget(self, x: Tensor) -> None:
        """What a scratch buffer held before it was overwritten cannot matter."""
        storage = _storage(x)
        if storage not in self.ranges or not x.is_contiguous():
            return
        start, end = _extent(x)
        remaining = []
        for low, high, bit in self.ranges[storage]:
            if low < start:
                remaining.append((low, min(high, start), bit))
            if high > end:
                remaining.append((max(low, end), high, bit))
        self.ranges[storage] = remaining


class _Exits(TorchFunctionMode):
    def __init__(self, flow: _Flow) -> None:
        super().__init__()
        self.flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in EXITS:
            self.flow.escaped |= _union(map(self.flow.read, tensors_in(args).values()))
        return func(*args, **(kwargs or {}))


def _storage(x: Tensor) -> StorageWeakRef | None:
    """A weak reference also keeps the address from being used again."""
    return StorageWeakRef(x.untyped_storage()) if x.layout == torch.strided else None


def _extent(x: Tensor) -> tuple[int, int]:
    """The range of bytes that the tensor spans in its storage."""
    start = int(x.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start * x.element_size(), (start + last + 1) * x.element_size()


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    for position, name in written_arguments(func):
        argument = args[position] if position < len(args) else kwargs.get(name)
        yield from tensors_in(argument).values()


def _leaves(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that a backward pass from the outputs would reach."""
    waiting: list[Any] = [x.grad_fn for x in outputs]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total
