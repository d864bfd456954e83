"""A second torch device, "sim", made of host memory. Importing this installs it for the rest of the process.

Each operator runs its CPU kernel on the same memory, once ``limits.py`` has had the chance to refuse the call.
"""

import functools

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils import backend_registration

from . import limits
from .limits import NAME, on_device

aten = torch.ops.aten
HOST = torch.device("cpu")
HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
GENERATOR = torch.Generator()

# These only describe memory, so the CPU's kernel can work on the device's tensor itself.
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex", "is_set_to"}
# These have one kernel for all devices, which does not know this one.
SHARED = {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "linalg_qr"}

# The main entries of CUDA's two lists for autocast.
IN_HALF = (
    "linear conv1d conv2d conv_transpose2d.input matmul mm bmm addmm baddbmm mv einsum scaled_dot_product_attention"
)
IN_FULL = (
    "layer_norm group_norm softmax.int log_softmax.int exp log log1p logsumexp pow.Tensor_Scalar softplus "
    "cross_entropy_loss nll_loss mse_loss kl_div binary_cross_entropy_with_logits"
)


class DeviceModule(backend_registration._DummyBackendModule):
    """``torch.sim``, the counterpart of ``torch.cuda``."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def manual_seed(self, seed):
        GENERATOR.manual_seed(seed ^ 0x5EED)  # No real device draws the same numbers as the host.

    manual_seed_all = manual_seed

    def synchronize(self, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(precision):
    """What puts a Trainer on the device. Lightning would otherwise choose the autocast and the scaler of CUDA."""
    options = {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, accelerator=Accelerator())}
    if not str(precision).endswith("mixed"):
        return options | {"precision": precision}
    scaler = torch.amp.GradScaler(NAME) if precision == "16-mixed" else None
    return options | {"plugins": [MixedPrecision(precision, NAME, scaler)]}


def as_host(tensor):
    """A CPU tensor on the same memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=HOST).set_(tensor.untyped_storage().host, *layout)


def as_device(tensor):
    """A tensor of the device on the same memory."""
    limits.check_dtype(tensor.dtype)
    return _point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(HOST_KERNELS, tensor, storage, *layout)


def _lowered(value, given):
    """An argument as the CPU's kernel takes it."""
    if isinstance(value, Tensor):
        host = value.detach() if value.is_cpu else as_host(value)
        given[id(host)] = host, value
        return host
    if type(value) in (list, tuple):
        return [_lowered(item, given) for item in value]
    return HOST if type(value) is torch.device else value


def _lifted(value, given):
    """A result as the device's kernel gives it."""
    if isinstance(value, Tensor):
        return given[id(value)][1] if id(value) in given else as_device(value)
    if type(value) in (list, tuple):
        return type(value)([_lifted(item, given) for item in value])
    return value


def _with_own_generator(operator, args, kwargs):
    of_host = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


class Kernel:
    """One operator on the device."""

    def __init__(self, operator):
        self.operator = operator
        self.name = operator.overloadpacket.__name__
        self.parameters = [parameter.name for parameter in operator._schema.arguments]
        self.tensor_positions = [
            position
            for position, parameter in enumerate(operator._schema.arguments)
            if str(parameter.type) == "Tensor" and not parameter.kwarg_only
        ]
        self.may_resize = operator._schema.is_mutable and self.name != "copy_"
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def __call__(self, *args, **kwargs):
        with torch._C.DisableTorchFunction():  # The caller's modes have seen this call already.
            return self._run(args, kwargs)

    def _run(self, args, kwargs):
        limits.check_call(self.name, dict(zip(self.parameters, args, strict=False), **kwargs))
        given = {}  # From the id of each tensor that the CPU's kernel gets, to that tensor and the caller's own.
        args = _lowered(args, given)
        kwargs = {key: _lowered(value, given) for key, value in kwargs.items()}

        # The 2 of `x * 2` arrives as a number where the schema has a tensor, so it needs another overload.
        has_number = any(not isinstance(args[position], Tensor) for position in self.tensor_positions)
        operator = self.operator.overloadpacket if has_number else self.operator
        result = _with_own_generator(operator, args, kwargs) if self.is_random else operator(*args, **kwargs)

        if self.may_resize:
            for host, own in given.values():
                if (own.shape, own.stride(), own.data_ptr()) != (host.shape, host.stride(), host.data_ptr()):
                    _point_at(own, host)
        return _lifted(result, given)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or name == "_fused_sdp_choice" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if name.partition(".")[0] in VIEWS and has_kernel(full_name, "CPU"):
            ATEN.impl(name, functools.partial(_operator(name).redispatch, HOST_KERNELS), "PrivateUse1")
        elif name in SHARED or has_kernel(full_name, "CPU"):
            ATEN.impl(name, Kernel(_operator(name)), "PrivateUse1")
    # Module.to then keeps each Parameter object, as it does for CUDA and MPS.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        ATEN.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)


def _autocast(operator, fixed_dtype, *args, **kwargs):
    def cast(value):
        if isinstance(value, list):
            return [cast(item) for item in value]
        if on_device(value) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(fixed_dtype or torch.get_autocast_dtype(NAME))
        return value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operator(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})


def _register_autocast():
    ALL_OPERATORS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((IN_HALF, None), (IN_FULL, torch.float32)):
        for name in names.split():
            ATEN.impl(name, functools.partial(_autocast, _operator(name), dtype), "AutocastPrivateUse1")


def _register_copying():
    """The device has no allocator, so torch cannot copy or pickle its storages. A pickle loads on the host."""
    deepcopy, reduce = Tensor.__deepcopy__, Tensor.__reduce_ex__

    def copied(tensor, memo):
        if not on_device(tensor):
            return deepcopy(tensor, memo)
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

    def reduced(tensor, protocol):
        return reduce(tensor.detach().cpu() if on_device(tensor) else tensor, protocol)

    Tensor.__deepcopy__, Tensor.__reduce_ex__ = copied, reduced


ATEN, ALL_OPERATORS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register_kernels()
_register_autocast()
_register_copying()
