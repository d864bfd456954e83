"""Where work in float64 runs: on the tensor's own device if that has the dtype, and else on the host."""

import torch
from torch import Tensor

from ..errors import ExtendError


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def require_float64(device: torch.device) -> None:
    """For an output whose targets float32 cannot tell apart."""
    if not has_float64(device):
        raise ExtendError(
            f"The targets are so large beside their spread that the output needs float64, which {device.type} lacks. "
            "Subtract a constant from them, or use the CPU."
        )


def where_float64_is(tensor: Tensor) -> Tensor:
    """The tensor, in its own dtype, on a device that has float64.

    Matrix decompositions go there too, whatever their dtype, as MPS lacks most of them.
    """
    return tensor if has_float64(tensor.device) else tensor.cpu()


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values and the right singular vectors, on the rows' device."""
    _, singular, axes = torch.linalg.svd(where_float64_is(rows), full_matrices=False)
    return singular.to(rows.device), axes.to(rows.device)
