"""The check that protected tensors stay bit for bit the same, and outputs as far as their kernels repeat."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..errors import OutputMovedError, listing
from .digest import digest
from .noise import Baseline, Named


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class Guard:
    """Remembers some tensors and outputs, and raises if they later differ.

    Args:
        tensors: Returns the protected parameters and buffers, by name.
        outputs: Runs ``model`` on one fixed input, at the precision that holds now, and returns them by name.
    """

    def __init__(self, model: nn.Module, tensors: Named, outputs: Named) -> None:
        self.tensors = tensors
        self._tensors = _digests(tensors())
        self._outputs = Baseline(model, outputs)

    def check(self) -> None:
        # Outputs first, so that a buffer which the forward writes is seen and named.
        outputs = self._outputs.moved()
        tensors = _moved(self._tensors, self.tensors())
        if tensors:
            raise OutputMovedError(
                f"The old outputs depend on {listing(tensors)}, which changed during fit. Look for a callback or an "
                "optimizer that edits weights, a change of precision, or a forward that writes to it in eval mode."
            )
        if outputs:
            raise OutputMovedError(
                f"The protected output {listing(outputs)} changed on a fixed input, though its weights did not. "
                "Look for randomness that eval mode leaves on, or state outside parameters and buffers."
            )


def _digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: digest([tensor]) for name, tensor in tensors.items()}


def _moved(before: dict[str, str], now: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in before.items() if name not in now or digest([now[name]]) != value]
