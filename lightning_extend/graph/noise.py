"""Telling the noise of a kernel from a change of the model.

Some kernels add their terms in another order in each call, and cuDNN may pick another algorithm. A pass that is to be
compared with another therefore asks torch for its deterministic kernels. Others have no such version, so a difference
that rounding explains is let through as well, if further runs show noise too, and it does not follow the random
generators.
"""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import listing
from ..logs import Fallbacks
from .digest import digest
from .modes import device_of
from .random_state import drawing_apart

Named = Callable[[], Mapping[str, Tensor]]

# The ``relative_change`` that rounding explains. A GPU's float32 products may keep only ten bits.
HALF_PRECISION_NOISE = 5e-2
GPU_NOISE = 5e-3
CPU_NOISE = 5e-5
RANDOMNESS_TRIALS = 16  # So many that noise does not follow the generators by chance.


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Meanwhile torch takes a deterministic kernel wherever it has one, and cuDNN does not choose by timing."""
    with ExitStack() as stack:
        if not torch.are_deterministic_algorithms_enabled():
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*deterministic")
            stack.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
        if torch.backends.cudnn.benchmark:
            stack.callback(setattr, torch.backends.cudnn, "benchmark", True)
            torch.backends.cudnn.benchmark = False
        yield


def noise_limit(model: nn.Module) -> float:
    """The ``relative_change`` that noise may cause in this model, on its device and under the present autocast."""
    device = device_of(model)
    if torch.is_autocast_enabled(device.type) or any(parameter.itemsize < 4 for parameter in model.parameters()):
        return HALF_PRECISION_NOISE
    return CPU_NOISE if device.type == "cpu" else GPU_NOISE


def relative_change(before: Tensor, now: Tensor) -> float:
    """The largest change of a value, as a share of the values' size. For integers, the share of them that changed."""
    before, now = _on_host(before), _on_host(now)
    if (before.shape, before.dtype) != (now.shape, now.dtype):
        return math.inf
    changed = (before != now) & ~(before.isnan() & now.isnan())
    if not changed.any():
        return 0.0
    if not before.is_floating_point():
        return float(changed.double().mean())
    change = float((before[changed].double() - now[changed].double()).abs().max())
    # A model marks what it rules out with a huge number. That never changes, and must not count as the size.
    ordinary = before[before.isfinite() & (before != 0)].double().abs()
    size = max(float(before[changed].abs().max()), float(ordinary.median()) if len(ordinary) else 0.0)
    return change / size if size and math.isfinite(change) else math.inf


def is_noise(before: Tensor, now: Tensor, model: nn.Module) -> bool:
    """Whether two runs of the model gave the same, but for rounding."""
    return relative_change(before, now) <= noise_limit(model)


class Baseline:
    """What a model gave once, to compare later runs with.

    Args:
        outputs: Runs ``model`` on one fixed input, at the precision that holds now, and returns tensors by name.
    """

    def __init__(self, model: nn.Module, outputs: Named) -> None:
        self._outputs = outputs
        self._device, self._limit = device_of(model), noise_limit(model)
        self._fallbacks = Fallbacks()
        self.values = self._run()

    def moved(self) -> list[str]:
        """Runs the model again, and names the outputs that differ by more than noise. Noise is logged once."""
        now = self._run()
        changes = {name: relative_change(x, now[name]) if name in now else math.inf for name, x in self.values.items()}
        changed = [name for name, change in changes.items() if change]
        beyond_noise = [name for name in changed if changes[name] > self._limit_for(self.values[name])]
        if beyond_noise or not changed:
            return beyond_noise
        results = self._results_by_random_state()
        if results is not None and results[0] != results[1]:  # As under a faint dropout.
            return changed
        if results is not None and results[0] == digest(now.values()):
            # The change has come to stay, so it is no noise. Another algorithm's float32 rounding may still explain it.
            lasting = [name for name in changed if changes[name] > CPU_NOISE]
            if lasting:
                return lasting
        self._fallbacks.give_up(
            f"comparing {listing(name or 'the output' for name in changed)} bit for bit",
            f"two runs differ by {max(changes.values()):.1g} of its size, as when a kernel is not deterministic",
        )
        return []

    def _run(self) -> dict[str, Tensor]:
        with repeatable_kernels():
            return {name: _on_host(x).clone() for name, x in self._outputs().items()}

    def _limit_for(self, output: Tensor) -> float:
        """A model may switch autocast on by itself."""
        return HALF_PRECISION_NOISE if output.is_floating_point() and output.itemsize < 4 else self._limit

    def _results_by_random_state(self) -> dict[int, str] | None:
        """A hash of the result under each of two states of the generators. None if one gives different results."""
        results: dict[int, str] = {}
        for trial in range(RANDOMNESS_TRIALS):
            state = trial.bit_count() % 2  # This order has no period, which noise could share.
            with drawing_apart(self._device):
                if state:
                    _draw_from_all(self._device)
                result = digest(self._run().values())
            if results.setdefault(state, result) != result:
                return None
        return results


def _draw_from_all(device: torch.device) -> None:
    random.random()
    np.random.random()
    torch.rand(1, device="cpu")
    torch.rand(1, device=device)


def _on_host(tensor: Tensor) -> Tensor:
    """As plain, dense and real values."""
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
