"""One traced pass that learns a model's layers: their order, shapes and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..batches import Inputs
from ..errors import ExtendError, listing
from ..torch_internals import edit_count
from .modes import evaluating
from .taps import INPUT, find_layer, first_tensor, layer_of, tapped

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def canonical(tensor: Tensor, flipped: bool) -> Tensor:
    """A tap as vectors (N, D), tokens (N, L, D) or maps (N, C, H, W), whatever layout its layer uses."""
    if tensor.ndim == 1:
        return tensor[:, None]
    if flipped:
        tensor = tensor.movedim(-1, 1)
    return tensor.flatten(2, -2) if tensor.ndim > 4 else tensor


@dataclass
class Point:
    """What one tap saw. ``shape`` is as the layer gives it, and None if it gave no tensor."""

    calls: int = 0
    shape: tuple[int, ...] | None = None
    floating: bool = False
    flipped: bool = False  # 1-D convolutions and channels-last maps; see ``canonical``
    length: int = 0  # of the tuple that held the tensor, if one did
    tensor: int = -1  # taps that saw one tensor object share this number
    edits: int = 0  # how often that tensor had been changed in place


class Survey:
    """Every tap of a model on some inputs. ``points`` is in the order of running, and lacks layers that never ran."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.points: dict[str, Point] = {}
        self._last_weighted: tuple[nn.Module, tuple[int, ...]] | None = None
        self._tensor_numbers = WeakIdKeyDictionary()
        with evaluating(model), tapped(model, [name for name, _ in model.named_modules()]) as taps:
            self.output = taps.listen(model, inputs, self._listen)

    def _listen(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._see(name + INPUT, (args, kwargs))
        output = forward(*args, **kwargs)
        layer = self.model.get_submodule(name)
        if isinstance(layer, (nn.Linear, *CONVOLUTIONS)) and isinstance(output, Tensor) and not output.is_nested:
            self._last_weighted = layer, tuple(output.shape)
        self._see(name, output)
        return output

    def _see(self, tap: str, value: Any) -> None:
        tensor = first_tensor(value, self.inputs.width)
        point = self.points.setdefault(tap, Point())
        point.calls += 1
        if tensor is not None:
            point.shape = tuple(tensor.shape)
            point.floating = tensor.is_floating_point()
            point.flipped = self._flipped(point.shape)
            point.length = len(value) if isinstance(value, tuple) else 0
            point.tensor = self._tensor_numbers.setdefault(tensor, len(self.points))
            point.edits = edit_count(tensor)

    def _flipped(self, shape: tuple[int, ...]) -> bool:
        """Read from the output of the last weight layer, whose channel axis is known."""
        if self._last_weighted is None or len(shape) < 3:
            return False
        layer, its_shape = self._last_weighted
        if len(shape) == 3:
            return isinstance(layer, nn.Conv1d) and shape[1] == its_shape[1]
        if isinstance(layer, nn.Linear):  # a gate such as squeeze-and-excitation works on vectors, and tells nothing
            return len(its_shape) > 2 and shape[-1] == its_shape[-1] and shape[1] != its_shape[-1]
        return shape != its_shape and shape[1:] == (*its_shape[2:], its_shape[1])

    def problem(self, tap: str) -> str | None:
        """Why a tap cannot be read, if it cannot."""
        point = self.points.get(tap)
        if point is None:
            return "never runs in a forward pass"
        if point.calls > 1:
            return f"runs {point.calls} times in one forward pass"
        if not point.shape or not point.floating:
            return "gives no floating-point tensor"
        if point.shape[0] != self.inputs.size:
            return "does not have one row per example"
        return None

    def require(self, tap: str) -> Point:
        find_layer(self.model, layer_of(tap))
        if problem := self.problem(tap):
            raise ExtendError(f"The layer {tap!r} {problem}. Choose another, such as {listing(self.layers(), 30)}.")
        return self.points[tap]

    def layers(self) -> list[str]:
        """The depths worth reading, shallowest first: stem layers, each block of a stack, pooling and the head."""
        total = _weights(self.model)

        def expand(prefix: str, module: nn.Module) -> list[str]:
            names = []
            for name, child in module.named_children():
                name = prefix + name
                is_coarse = isinstance(child, CONTAINERS) or _has_stack(child) or 2 * _weights(child) > total
                if is_coarse or self.problem(name):
                    names += expand(name + ".", child)
                # A block's own output, with its residual sum, is no child's output.
                if not self.problem(name):
                    names.append(name)
            return names

        chosen = set(expand("", self.model))
        # Of the layers that hand one tensor along, the first to hold its final value stands for all.
        standing: dict[int, str] = {}
        for tap, point in self.points.items():
            earlier = standing.get(point.tensor)
            if tap in chosen and (earlier is None or self.points[earlier].edits < point.edits):
                standing[point.tensor] = tap
        return [tap for tap in self.points if tap in standing.values()] or [INPUT]

    def read(self, taps: list[str]) -> tuple[Any, dict[str, Tensor]]:
        """The output and the taps' values on the surveyed inputs, as their layers give them."""
        with evaluating(self.model), tapped(self.model, taps) as installed:
            return installed.record(self.model, self.inputs, taps)


def _weights(module: nn.Module) -> int:
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))


def _has_stack(module: nn.Module) -> bool:
    """Whether it holds a container of repeated blocks."""
    for layer in module.modules():
        if isinstance(layer, CONTAINERS):
            kinds = [type(child) for child in layer.children() if list(child.children())]
            if len(kinds) > len(set(kinds)):
                return True
    return False
