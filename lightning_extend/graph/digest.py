"""Content hashes of tensors. Version counters cannot stand in: BatchNorm updates and ``.data`` edits bump none."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..batches import Inputs


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """The tensor's values as a flat uint8 array; a view where possible."""
    flat = tensor.detach().cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def digest(tensors: Iterable[Tensor]) -> str:
    """One hash of the dtypes, shapes and values."""
    state = xxhash.xxh3_128()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        state.update(raw_bytes(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).data)
    return state.hexdigest()


def example_keys(inputs: Inputs) -> Tensor:
    """A number for each example's content, whatever its batch and its padding."""
    size, mask = inputs.size, inputs.mask
    is_real = None if mask is None or mask.ndim != 2 else (mask != 0).cpu().numpy()
    states = [xxhash.xxh3_64() for _ in range(size)]
    in_fixed_order = Inputs((inputs.args, [inputs.kwargs[name] for name in sorted(inputs.kwargs)]), {})
    for tensor in in_fixed_order.tensors:
        if tensor.shape[:1] != (size,) or not tensor.numel():
            continue
        if is_real is not None and tensor.shape[:2] == is_real.shape:
            tokens = raw_bytes(tensor).reshape(*is_real.shape, -1)
            rows = [row[real] for row, real in zip(tokens, is_real, strict=True)]
        else:
            rows = list(raw_bytes(tensor).reshape(size, -1))
        for state, row in zip(states, rows, strict=True):
            state.update(row.data)
    return torch.tensor([state.intdigest() >> 1 for state in states])  # Shifted, so that it fits a signed integer.
