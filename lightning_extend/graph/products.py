"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..logs import give_up
from ..torch_internals import onednn_linear

# Below these sizes the call costs more than it saves.
FEWEST_ROWS = 5
FEWEST_MULTIPLICATIONS = 2**22

_onednn_works = torch.backends.mkldnn.is_available()


def inner(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b.T + bias``."""
    global _onednn_works
    if _suits(a, b):
        weight = b if b.T.is_contiguous() else b.contiguous()
        try:
            return onednn_linear(a.contiguous(), weight, None if bias is None else bias.contiguous())
        except (AttributeError, RuntimeError) as error:
            product = _plain_inner(a, b, bias)  # If the arguments are at fault, this raises too.
            _onednn_works = False
            give_up("oneDNN's faster matrix products", f"this torch's operator raised {error!r:.200}")
            return product
    return _plain_inner(a, b, bias)


def _plain_inner(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a @ b.T if bias is None else torch.addmm(bias, a, b.T)


def _suits(a: Tensor, b: Tensor) -> bool:
    is_plain = all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in (a, b))
    return _onednn_works and is_plain and len(a) >= FEWEST_ROWS and a.numel() * len(b) > FEWEST_MULTIPLICATIONS


class _Frozen(torch.autograd.Function):
    """A linear layer with a gradient for its input alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return inner(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return inner(gradient, ctx.saved_tensors[0].T), None, None


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:  # Linear's callers may pass ``input`` by that name.
    learns = torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())
    is_plain = type(input) is Tensor and type(layer.weight) is nn.Parameter and not input.is_nested and input.ndim > 1
    if is_plain and not learns and not torch.is_autocast_enabled("cpu"):
        rows = input.flatten(0, -2)
        if _suits(rows, layer.weight):
            return _Frozen.apply(rows, layer.weight, layer.bias).unflatten(0, input.shape[:-1])
    return F.linear(input, layer.weight, layer.bias)


@contextmanager
def quick(layers: list[nn.Linear]) -> Iterator[None]:
    """For a while, the large products of those layers that do not learn go through ``inner``."""
    free = [layer for layer in layers if "forward" not in vars(layer)]  # a tap must still be read
    for layer in free:
        vars(layer)["forward"] = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in free:
            del vars(layer)["forward"]
