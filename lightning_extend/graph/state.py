"""Keeping a model's state as it is: across extra passes, and against ``train()``."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from ..torch_internals import is_compiled
from .recurrent import DifferentiableForward
from .snapshot import Snapshot


@contextmanager
def restoring(model: nn.Module, parameters: bool = False) -> Iterator[None]:
    """Afterwards each module has the mode, layers, buffers and attributes that it had.

    So have the containers, plain objects, arrays and random generators under its attributes, within the bounds of a
    ``Snapshot``. With ``parameters`` those get their values back too. A lazy module keeps what its first pass makes
    of it.
    """
    before = Snapshot(model, parameters)
    try:
        yield
    finally:
        before.restore()


def uncompiled(model: nn.Module) -> AbstractContextManager[object]:
    """Meanwhile compiled layers run as they were written, so that an extra pass compiles nothing."""
    has_compiled_layer = any(map(is_compiled, model.modules()))
    return torch.compiler.set_stance("force_eager") if has_compiled_layer else nullcontext()


def hold(module: nn.Module) -> None:
    """Keeps this module, though not its children, in eval mode whatever calls ``train``. Copies stay held."""
    if isinstance(module, nn.RNNBase) and not isinstance(vars(module).get("train"), _Held):
        vars(module)["forward"] = DifferentiableForward(module)
    vars(module)["train"] = _Held(module)
    module.training = False


def release(module: nn.Module) -> None:
    if isinstance(vars(module).get("train"), _Held):
        del vars(module)["train"]
    if isinstance(vars(module).get("forward"), DifferentiableForward):
        previous = vars(module).pop("forward").previous
        if previous is not None:
            vars(module)["forward"] = previous


class _Held:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.module.training = False
        return self.module
