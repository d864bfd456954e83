"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def inner(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b.T + bias``."""
    if not _suits(a, b):
        return a @ b.T if bias is None else torch.addmm(bias, a, b.T)
    b, bias = b if b.T.is_contiguous() else b.contiguous(), bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, bias, "none", [], "")


def _suits(a: Tensor, b: Tensor) -> bool:
    plain = all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in (a, b))
    return plain and len(a) > 4 and a.numel() * len(b) > 2**22 and torch.backends.mkldnn.is_available()


class _Frozen(torch.autograd.Function):
    """A linear layer with a gradient for its input alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return inner(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return inner(gradient, ctx.saved_tensors[0].T), None, None


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:  # the name that Linear's callers may use
    learns = torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())
    plain = type(input) is Tensor and type(layer.weight) is nn.Parameter and not input.is_nested and input.ndim > 1
    if learns or not plain or torch.is_autocast_enabled("cpu") or not _suits(x := input.flatten(0, -2), layer.weight):
        return F.linear(input, layer.weight, layer.bias)
    return _Frozen.apply(x, layer.weight, layer.bias).unflatten(0, input.shape[:-1])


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
