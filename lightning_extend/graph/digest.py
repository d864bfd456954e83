"""Content hashes of tensors. Version counters cannot stand in: BatchNorm updates and ``.data`` edits bump none."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor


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


def fingerprint(state: Mapping[str, object]) -> str:
    """Identifies a model by its ``state_dict``. Stored files hold this value, so it must never change.

    Names and order are left out, because libraries rename and reorder layers between their releases.
    """
    digests = sorted(digest([value]) for value in state.values() if isinstance(value, Tensor))
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())
