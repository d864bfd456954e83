"""Keeping a model's state as it is: across extra passes, and against ``train()``."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_internals import is_compiled

# A subclass of these may refuse to be cleared, so it is left alone.
PLAIN_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)


@contextmanager
def restoring(model: nn.Module, parameters: bool = False) -> Iterator[None]:
    """Afterwards each module has the mode, layers, buffers and attributes that it had.

    With ``parameters`` those get their values back too. A lazy module keeps what its first pass makes of it.
    """
    containers: dict[int, Any] = {}
    tensors: dict[int, Tensor] = {}
    for module in model.modules():
        own_parameters = list(module.parameters(recurse=False))
        own_buffers = list(module.buffers(recurse=False))
        if any(map(nn.parameter.is_lazy, own_parameters + own_buffers)):
            continue
        _collect_containers(vars(module), containers)
        held = [*vars(module).values(), *own_buffers]
        if parameters:
            held += own_parameters
        tensors |= {id(x): x for x in held if isinstance(x, Tensor) and x.layout == torch.strided}
    contents = [container.copy() for container in containers.values()]
    values = [x.detach().clone() for x in tensors.values()]
    try:
        yield
    finally:
        for container, content in zip(containers.values(), contents, strict=True):
            _refill(container, content)
        for x, value in zip(tensors.values(), values, strict=True):
            if x.shape != value.shape:
                x.data = value
            elif not torch.equal(x, value):
                x.detach().copy_(value)


def _collect_containers(value: Any, containers: dict[int, Any]) -> None:
    """Adds the plain containers in and under a value, by their ids."""
    if type(value) in PLAIN_CONTAINERS and id(value) not in containers:
        containers[id(value)] = value
        for item in value.values() if isinstance(value, dict) else value:
            _collect_containers(item, containers)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)


def uncompiled(model: nn.Module) -> AbstractContextManager[object]:
    """Meanwhile compiled layers run as they were written, so that an extra pass compiles nothing."""
    has_compiled_layer = any(map(is_compiled, model.modules()))
    return torch.compiler.set_stance("force_eager") if has_compiled_layer else nullcontext()


def hold(module: nn.Module) -> None:
    """Keeps this module, though not its children, in eval mode whatever calls ``train``. Copies stay held."""
    vars(module)["train"] = _Held(module)
    module.training = False


def release(module: nn.Module) -> None:
    if isinstance(vars(module).get("train"), _Held):
        del vars(module)["train"]


class _Held:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.module.training = False
        return self.module
