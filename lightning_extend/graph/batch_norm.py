"""Living with ``sync_batchnorm``, which swaps each BatchNorm for a new module before a fit, and again after it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from ..errors import ExtendError, listing
from ..torch_internals import BatchNorm, own_buffers, own_children


def refuse_lossy_swaps(model: nn.Module, swapped: Collection[nn.Module]) -> None:
    """Raises if a BatchNorm among the ``swapped`` layers of ``model`` does more than its replacement would."""
    norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm) and layer in swapped}
    plain = (BatchNorm.forward, nn.SyncBatchNorm.forward)
    subclassed = [name for name, layer in norms.items() if type(layer).forward not in plain]
    if subclassed:
        raise ExtendError(
            f"sync_batchnorm replaces {listing(subclassed, 4)}, and would drop what the forward of "
            f"{type(norms[subclassed[0]]).__name__} adds, such as an activation. Leave sync_batchnorm off."
        )
    tapped = [name for name, layer in norms.items() if "forward" in vars(layer)]
    if tapped:
        raise ExtendError(
            f"sync_batchnorm replaces {listing(tapped, 4)}, and the tap or the new layer there would go with it. "
            "Choose the next layer, or leave sync_batchnorm off."
        )


@contextmanager
def keeping_batch_norms(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has its own BatchNorms again, with the statistics of those that stood in for them.

    Lightning leaves a private class in their place, which an export could not be loaded without.
    """
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in own_children(parent).items()
        if isinstance(child, BatchNorm)
    ]
    try:
        yield
    finally:
        for parent, name, own in places:
            stand_in = own_children(parent)[name]
            own_buffers(own).update(own_buffers(stand_in))  # The parameters are the same objects throughout.
            own_children(parent)[name] = own.train(parent.training)
