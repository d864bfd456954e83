"""Copies of a model, and its mode and device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import nn

from ..errors import ExtendError
from ..torch_internals import without_compile_wrapper
from .copying import deep_copy


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside a ``torch.compile`` wrapper, so that its layers keep their names."""
    if not isinstance(model, nn.Module):
        raise ExtendError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return without_compile_wrapper(model)


def private_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares nothing with ``model``.

    It keeps the ``requires_grad`` flags: they select kernels even under ``no_grad``, and so change output bits.
    """
    model = unwrapped(model)
    memo: dict[int, object] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name in ("_trainer", "_fabric"):
                memo[id(value)] = None
            elif isinstance(value, torch.Tensor) and not value.is_leaf:  # weight_norm and pruning leave these
                memo[id(value)] = value.detach().clone()
    with torch.inference_mode(False):
        clone = deep_copy(model, memo)
        for module in clone.modules():
            if isinstance(module, nn.RNNBase):  # Its copied weights lie apart, and cuDNN would join them in each call.
                module.flatten_parameters()
    clone.zero_grad()
    return clone.eval()


def follow_device(model: nn.Module) -> None:
    """A LightningModule learns its ``device`` only from a parent that has registered it."""
    for module in model.modules():
        if "_device" in vars(module):
            vars(module)["_device"] = device_of(model)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and ``no_grad``; afterwards each submodule has its own mode again."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def full_precision(like: torch.Tensor) -> Iterator[None]:
    """Switches autocast off on the tensor's device, and makes float32 the default, which a -true precision changes.

    If both hold already, an exported graph shows nothing.
    """
    with ExitStack() as stack:
        if torch.is_autocast_enabled(like.device.type):
            stack.enter_context(torch.autocast(like.device.type, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
