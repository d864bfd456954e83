"""What each tensor of a traced step was computed from, and where."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# These move a tensor's values about, or cast them, and change none.
REARRANGING = {
    *("getitem", "view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "pad", "split"),
    *("chunk", "contiguous", "clone", "detach", "to", "type", "type_as", "cpu", "cuda", "requires_grad"),
    *("long", "int", "float", "double", "bool", "unbind"),
}
# These take their values from the first tensor, and from any other only a shape, a dtype or a device.
SHAPING = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
PICKING = {"getitem", "index_select", "masked_select"}


class Place(NamedTuple):
    """One call of a layer, of a function, or of a ``Site``. ``turn`` counts its calls in a step from 0."""

    of: Any
    turn: int


class Site(NamedTuple):
    """A function as one line of the user's code calls it. How often the layers call it meanwhile does not matter."""

    function: Any
    file: str
    line: int

    @classmethod
    def calling(cls, function: Any) -> "Site":
        frame = inspect.currentframe()
        assert frame is not None
        while frame.f_back is not None and _only_passes_on(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        return cls(function, frame.f_code.co_filename, frame.f_lineno)


def _only_passes_on(module: str) -> bool:
    return module.startswith(("torch.", "lightning_extend.")) and not module.startswith("torch.nn.modules")


class Operation(NamedTuple):
    """One call of a function of torch's.

    Attributes:
        name: Without underscores at its ends, so that it is the same for the in-place form.
        given: The tensors whose values it read.
        made: The tensors that it returned, or wrote to.
    """

    name: str
    given: list[Tensor]
    made: list[Tensor]
    in_place: bool

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> "Operation":
        name = getattr(function, "__name__", "")
        in_place = name in ("__setitem__", "__iadd__", "__isub__") or (name.endswith("_") and name[0] != "_")
        made = _tensors(args[:1] if in_place else [result])
        name = name.strip("_")
        given = _tensors([*args, *kwargs.values()]) if made else []
        if name in SHAPING:
            given = given[:1]
        elif name.endswith("_like"):
            given = []
        elif name.startswith("new_"):
            given = given[1:]
        return cls(name, given, made, in_place and name != "requires_grad")

    @property
    def picks_by_mask(self) -> bool:
        return self.name in PICKING and any(index.dtype == torch.bool for index in self.given[1:])


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


class Lineage(NamedTuple):
    """All that a tensor's values were computed from.

    Attributes:
        batch: The paths of the batch's tensors.
        weights: The names of the module's parameters, buffers and other tensors.
        calls: The calls that the step made of layers with weights.
        edits: The names of the functions by which the step itself changed values.
        is_sigmoid: Whether the last function to change the values was a sigmoid.
    """

    batch: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()
    calls: frozenset[Place] = frozenset()
    edits: frozenset[str] = frozenset()
    is_sigmoid: bool = False

    def joined(self, other: "Lineage") -> "Lineage":
        return Lineage(
            self.batch | other.batch,
            self.weights | other.weights,
            self.calls | other.calls,
            self.edits | other.edits,
            self.is_sigmoid,
        )


class Flow:
    """Keeps the lineage of every tensor. A value that passes through Python or NumPy loses it."""

    def __init__(self, module: nn.Module, batch: Mapping[str, Tensor]) -> None:
        self._lineages = WeakIdKeyDictionary()
        for prefix, layer in module.named_modules():
            own = [*vars(layer).items(), *layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False)]
            for name, tensor in own:
                if isinstance(tensor, Tensor) and tensor not in self._lineages:
                    self._lineages[tensor] = Lineage(weights=frozenset([f"{prefix}.{name}".lstrip(".")]))
        for path, tensor in batch.items():
            self._lineages[tensor] = self.of([tensor]).joined(Lineage(batch=frozenset([path])))

    def of(self, tensors: Iterable[Tensor]) -> Lineage:
        found = None
        for tensor in tensors:
            lineage = self._lineages.get(tensor)
            if lineage is not None:
                found = lineage if found is None else found.joined(lineage)
        return Lineage() if found is None else found

    def follow(self, operation: Operation, in_layer: bool) -> None:
        lineage = self.of(operation.given)
        if operation.name in PICKING:
            # Rows that were picked by their labels do not contain those labels.
            picked_from = self.of(operation.given[:1]).batch
            lineage = lineage._replace(batch=picked_from or lineage.batch)
        only_rearranges = operation.name in REARRANGING and len(operation.given) == 1
        if not only_rearranges:
            lineage = lineage._replace(is_sigmoid=operation.name == "sigmoid")
        if not in_layer and not only_rearranges:
            lineage = lineage._replace(edits=lineage.edits | {operation.name})
        for tensor in operation.made:
            self._lineages[tensor] = lineage

    def returned(self, place: Place, fed: Lineage, outputs: Iterable[Tensor]) -> None:
        """Notes what a call returned. Inside TorchScript nothing is seen, so there all its inputs count."""
        for tensor in outputs:
            lineage = self.of([tensor])
            if not lineage.batch:
                lineage = lineage.joined(fed)
            self._lineages[tensor] = lineage._replace(calls=lineage.calls | {place})
