"""Bottleneck adapters (Houlsby et al., 2019)."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..graph.survey import Survey
from .adapted import Adapted


class Bottleneck(nn.Module):
    """A residual correction that starts at zero."""

    def __init__(self, width: int, axis: int, rank: int) -> None:
        super().__init__()
        self.axis = axis
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change = self.up(F.gelu(self.down(x.movedim(self.axis, -1).to(self.down.weight.dtype))))
        return x + change.movedim(-1, self.axis).to(x.dtype)

    def after(self, layer: nn.Module, args: Any, output: Any) -> Any:
        return (self(output[0]), *output[1:]) if isinstance(output, tuple) else self(output)


class Adapter(Adapted):
    """A small bottleneck after each of some layers, on the new output's path only.

    Args:
        layers: Names or globs of the layers. By default the top quarter of the blocks.
        rank: The bottleneck's width.
    """

    def targets(self, survey: Survey, layers: list[str]) -> tuple[dict[str, Any], str]:
        targets = {}
        for name in layers:
            point = survey.require(name)
            shape = point.shape or ()
            axis = 1 if (len(shape) > 3) != point.flipped else -1
            targets[name] = [shape[axis], axis]
        return targets, layers[0]

    def adapters(self, targets: dict[str, Any]) -> list[nn.Module]:
        adapters = {name: Bottleneck(width, axis, self.rank) for name, (width, axis) in targets.items()}
        for name, adapter in adapters.items():
            self.twin.get_submodule(name).register_forward_hook(adapter.after)
        return list(adapters.values())
