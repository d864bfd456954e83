"""The check that protected tensors and outputs stay bit for bit the same."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from ..errors import OutputMovedError, listing
from .digest import digest

Named = Callable[[], Mapping[str, Tensor]]


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class Guard:
    """Remembers some tensors and outputs, and raises if they later differ.

    Args:
        tensors: Returns the protected parameters and buffers, by name.
        outputs: Runs the model on one fixed input, at one precision, and returns the protected outputs by name.
    """

    def __init__(self, tensors: Named, outputs: Named) -> None:
        self.tensors, self.outputs = tensors, outputs
        self._tensors = _digests(tensors())
        self._outputs = _digests(outputs())

    def check(self) -> None:
        # Outputs first, so that a buffer which the forward writes is seen and named.
        outputs = _moved(self._outputs, self.outputs())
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
