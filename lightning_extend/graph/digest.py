"""Content hashes of tensors. Version counters cannot stand in: BatchNorm updates and ``.data`` edits bump none."""

from collections.abc import Iterable, Mapping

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
    real = None if mask is None or mask.ndim != 2 else (mask != 0).cpu().numpy()
    states = [xxhash.xxh3_64() for _ in range(size)]
    columns = inputs.args, [inputs.kwargs[name] for name in sorted(inputs.kwargs)]
    for tensor in Inputs(columns, {}).tensors:
        if tensor.shape[:1] != (size,) or not tensor.numel():
            continue
        padded = real is not None and tensor.shape[:2] == real.shape
        rows = raw_bytes(tensor).reshape(*tensor.shape[: 2 if padded else 1], -1)
        for index, state in enumerate(states):
            state.update((rows[index][real[index]] if padded else rows[index]).data)  # type: ignore[index]
    return torch.tensor([state.intdigest() >> 1 for state in states])


def fingerprint(state: Mapping[str, object]) -> str:
    """Identifies a model by its ``state_dict``. Stored files hold this value, so it must never change.

    Names and order are left out, because libraries rename and reorder layers between their releases.
    """
    digests = sorted(digest([value]) for value in state.values() if isinstance(value, Tensor))
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())
