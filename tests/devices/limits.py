"""What the simulated device refuses: what CUDA does and, while ``like_mps`` is set, what Apple's MPS does too."""

import torch
from torch import Tensor

NAME = "sim"
like_mps = False
MUST_REPEAT = 2  # The deterministic mode in which torch raises, and does not only warn.

COPIES = {"copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}

# Those that torch 2.6 has no MPS kernel for, of the operators that a solver or an analysis might reach for.
NOT_ON_MPS = {
    *("_linalg_eigh", "linalg_eig", "_linalg_eigvals", "_linalg_svd", "linalg_qr", "linalg_lstsq", "geqrf"),
    *("linalg_cholesky_ex", "cholesky", "_cholesky_solve_helper", "cholesky_inverse", "linalg_matrix_exp"),
    *("_linalg_solve_ex", "linalg_lu_factor_ex", "linalg_lu_solve", "_linalg_det", "_linalg_slogdet"),
    *("kthvalue", "nanmedian", "mode", "unique_dim", "_cummax_helper", "_cummin_helper", "_logcumsumexp"),
    *("index_reduce", "index_reduce_", "index_copy", "index_copy_", "take", "put_", "_cdist_backward"),
    *("_adaptive_avg_pool3d", "avg_pool3d", "max_pool3d_with_indices", "_standard_gamma", "poisson", "binomial"),
}
ADAPTIVE_POOLS = {"_adaptive_avg_pool2d", "adaptive_max_pool2d"}

# From the documentation of torch.use_deterministic_algorithms.
NEVER_DETERMINISTIC = {
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "adaptive_max_pool2d_backward"),
    *("avg_pool3d_backward", "upsample_linear1d_backward", "upsample_bicubic2d_backward", "grid_sampler_2d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "nll_loss2d_forward", "histc", "put_", "kthvalue"),
}


def on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def check_dtype(dtype):
    if like_mps and dtype == torch.float64:
        raise TypeError("MPS has no float64.")


def check_call(name, arguments):
    if name not in COPIES:
        _check_one_device(name, arguments)
    if like_mps:
        _check_mps(name, arguments)
    elif torch.get_deterministic_debug_mode() == MUST_REPEAT and not _is_deterministic(name, arguments):
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA.")


def _check_one_device(name, arguments):
    """Only a scalar that is read, and the indices into a tensor of the device, may be on the host."""
    if arguments.get("generator") is not None:
        raise RuntimeError(f"{name} expected a generator of the device, but found one of the CPU.")
    for parameter, value in arguments.items():
        if name in INDEXING and parameter == "indices":
            continue
        for item in value if type(value) in (list, tuple) else [value]:
            if not isinstance(item, Tensor) or not item.is_cpu:
                continue
            if item.ndim or (parameter == "self" and (name in INDEXING or name.endswith("_"))):
                raise RuntimeError(f"{name} expected all tensors on the same device, but `{parameter}` is on the CPU.")


def _check_mps(name, arguments):
    if name in NOT_ON_MPS:
        raise NotImplementedError(f"MPS has no {name}.")
    if (
        name == "copy_"
        and arguments.get("non_blocking")
        and on_device(arguments["self"]) != on_device(arguments["src"])
    ):
        raise RuntimeError("A non_blocking copy to or from MPS can read memory that has been freed.")
    if name in ADAPTIVE_POOLS:
        for given, wanted in zip(arguments["self"].shape[-2:], arguments["output_size"], strict=True):
            if given % wanted and wanted % given:
                raise RuntimeError(f"MPS cannot pool {given} cells into {wanted}.")


def _is_deterministic(name, arguments):
    if name == "bincount":
        return arguments.get("weights") is None
    if name in ("median", "nanmedian"):
        return "dim" not in arguments
    if name in ("cumsum", "cumsum_"):
        return not (arguments.get("dtype") or arguments["self"].dtype).is_floating_point
    if name in ("scatter_reduce", "scatter_reduce_"):
        return arguments["reduce"] != "prod"
    return name not in NEVER_DETERMINISTIC
