"""Gradients through a recurrent layer in eval mode, which cuDNN refuses.

Its backward pass needs what only a forward pass in train mode keeps. Without dropout that mode computes the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..batches import tensors_in

PLAIN_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """A forward pass in here can be followed by a backward pass, also through recurrent layers in eval mode."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        yield
        return
    with ExitStack() as stack:
        for layer in filter(_may_refuse, model.modules()):
            if type(layer).forward in PLAIN_FORWARDS:
                _set_for_now(stack, layer, "dropout", 0.0)
                _set_for_now(stack, layer, "training", True)
            else:  # A subclass may have a dropout of its own, which train mode would switch on.
                _set_for_now(stack, torch.backends.cudnn, "enabled", False)
        yield


def _may_refuse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.RNNBase) and not layer.training and not all(p.is_cpu for p in layer.parameters())


def _set_for_now(stack: ExitStack, holder: object, name: str, value: object) -> None:
    stack.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


class DifferentiableForward:
    """A frozen recurrent layer's forward, for passes that somebody else runs. Copies and pickles along with it."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.previous = vars(layer).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.previous if self.previous is not None else partial(type(self.layer).forward, self.layer)
        if not any(x.requires_grad for x in tensors_in((args, kwargs)).values()):
            return forward(*args, **kwargs)
        with differentiable(self.layer):
            return forward(*args, **kwargs)
