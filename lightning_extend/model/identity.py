"""Which weights a base has, and whether they are still the ones that it was given with."""

import xxhash
from torch import Tensor, nn

from ..graph.digest import digest
from .addition import Addition


def fingerprint(model: nn.Module) -> str:
    """Identifies a model by its ``state_dict``. Stored files hold this value, so it must never change.

    Names and order are left out, because libraries rename and reorder layers between their releases.
    """
    erased = {
        id(part.calibration.replay): part.replay_digest
        for part in model.modules()
        if isinstance(part, Addition) and part.replay_digest is not None
    }
    tensors = [value for value in model.state_dict(keep_vars=True).values() if isinstance(value, Tensor)]
    digests = sorted(erased.get(id(tensor)) or digest([tensor]) for tensor in tensors)
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def moved_tensors(original: nn.Module, model: nn.Module, learned: nn.Module) -> list[str]:
    """The names of the tensors that differ between ``original`` and ``model``, though they are not ``learned``."""
    trained = set(map(id, learned.state_dict(keep_vars=True).values()))
    now = model.state_dict(keep_vars=True)
    return [
        name
        for name, before in original.state_dict(keep_vars=True).items()
        if isinstance(before, Tensor) and now[name] is not before and id(now[name]) not in trained
        if digest([now[name]]) != digest([before])
    ]
