"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def inner(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b.T + bias``."""
    if not _suits(a, b):
        return a @ b.T if bias is None else torch.addmm(bias, a, b.T)
    b, bias = b if b.T.is_contiguous() else b.contiguous(), bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, bias, "none", [], "")


def _suits(a: Tensor, b: Tensor) -> bool:
    plain = all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in (a, b))
    return plain and len(a) > 4 and a.numel() * len(b) > 2**22 and torch.backends.mkldnn.is_available()


class QuickProducts(TorchDispatchMode):
    """Sends a model's large products through ``inner``. A function mode would switch off torch's fused layers."""

    used = False

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not (types or kwargs):
            *bias, a, b = args
            if _suits(a, b.T) and all(x.shape == b.shape[1:] for x in bias):
                self.used = True
                return inner(a, b.T, *bias)
        return function(*args, **kwargs or {})
