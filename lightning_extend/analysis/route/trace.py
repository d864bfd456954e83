"""One watched run of a step: the layers that it calls, and what it hands to a loss or takes a decision from."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...batches import Inputs, tensors_in
from ...graph.modes import device_of
from ...graph.random_state import RandomState
from ...graph.taps import Taps, tapped
from ...tasks import MISSING


class Kind(IntEnum):
    """The ways to use scores. An earlier one is the better evidence that a tensor holds them."""

    CLASS_LOSS = 0
    LABEL_LOSS = 1
    DECISION = 2
    REGRESSION_LOSS = 3
    SQUASH = 4


def _named(kind: Kind, *names: str) -> dict[Any, Kind]:
    return {getattr(owner, name): kind for name in names for owner in (F, torch, Tensor) if hasattr(owner, name)}


KINDS = (
    _named(Kind.CLASS_LOSS, "cross_entropy", "nll_loss")
    | _named(Kind.LABEL_LOSS, "binary_cross_entropy", "binary_cross_entropy_with_logits")
    | _named(Kind.DECISION, "argmax", "max", "topk")
    | _named(Kind.REGRESSION_LOSS, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
    | _named(Kind.SQUASH, "softmax", "log_softmax", "sigmoid")
)
LOSSES = (Kind.CLASS_LOSS, Kind.LABEL_LOSS, Kind.REGRESSION_LOSS)

# These move a target's values about, or cast them, and change none.
REARRANGING = {
    *("__getitem__", "view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "pad"),
    *("contiguous", "clone", "detach", "to", "type", "type_as", "cpu", "cuda", "long", "int", "float", "double"),
}


class Place(NamedTuple):
    """One call of a layer, or of one of the functions in ``KINDS``. ``turn`` counts its calls in a step from 0."""

    of: Any
    turn: int


@dataclass
class Call:
    """A call of a layer with weights.

    Attributes:
        outputs: Copies of the tensors in ``output``, by path.
        ran: The layers that ran meanwhile.
        outermost: Whether the step called it, and not another layer.
        final: Whether it is outermost, and its output went into no other layer.
        reweighted: Whether the step combined its output with a parameter, outside any layer.
    """

    place: Place
    inputs: Inputs
    outermost: bool
    final: bool
    reweighted: bool = False
    output: Any = None
    outputs: dict[str, Tensor] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)


@dataclass
class Use:
    """A tensor that the step treated as scores.

    Attributes:
        target: A loss's target, with ``MISSING`` for the class id ``ignored``.
        origin: The path of the batch's tensor that was only rearranged to make the target.
        made_from: The calls whose outputs went into the scores.
        within: The call during which it happened.
    """

    place: Place
    scores: Tensor
    target: Tensor | None
    ignored: int
    origin: str | None
    made_from: frozenset[Place]
    within: Place | None

    @property
    def kind(self) -> Kind:
        return KINDS[self.place.of]


def loss_arguments(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Tensor, Any, int]:
    """Copies of what one of ``KINDS`` was given: the scores in this package's layout, the target, and the void id."""
    scores = (args[0] if args else kwargs["input"]).detach().clone()
    if KINDS[function] not in LOSSES:
        return scores, None, MISSING
    target = (args[1] if len(args) > 1 else kwargs["target"]).detach().clone()
    if KINDS[function] != Kind.CLASS_LOSS:
        return scores, target, MISSING
    ignored = kwargs.get("ignore_index", MISSING)
    if scores.ndim == 3:  # torch's losses take tokens as (examples, classes, tokens).
        scores = scores.mT
        target = target.mT if target.ndim == 3 else target
    return scores, without_ignored(target, ignored), ignored


def without_ignored(target: Tensor, ignored: int) -> Tensor:
    return target if ignored == MISSING else target.long().masked_fill(target == ignored, MISSING)


class Trace(TorchFunctionMode):
    """Runs an entry once. Call it inside ``aside``.

    Args:
        head: A layer whose calls are recorded even if another layer makes them.

    Attributes:
        calls: The calls that the step itself made, and the head's.
        events: The places of those calls and of the uses, in the order in which they ended.
        turns: How often each layer and function ran.
        error: What the step raised, if it did not finish.
        augments: Whether it drew random numbers before its first call.
    """

    def __init__(self, module: nn.Module, entry: Callable[..., Any], inputs: Inputs, head: str | None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.uses: list[Use] = []
        self.events: list[Place] = []
        self.turns: Counter[Any] = Counter()
        self.error: Exception | None = None
        self.augments = False
        self._head = head
        self._running: Call | None = None
        self._device = device_of(module)
        self._random = RandomState.now(self._device)
        self._made_from = WeakIdKeyDictionary()
        self._weights = WeakIdKeyDictionary(dict.fromkeys(module.parameters(), True))  # And what is made from them.
        batch = tensors_in(inputs.args[0]) if inputs.args else {}
        self._origins = WeakIdKeyDictionary({tensor: path for path, tensor in batch.items()})
        layers = _tappable(module)
        self._weighted = {name for name, layer in layers.items() if not name or any(True for _ in layer.parameters())}
        with taps_on(module, layers) as taps, self:
            try:
                taps.listen(entry, inputs, self._hear)
            except Exception as error:  # This is the user's code, outside the loop that it was written for.
                self.error = error

    @property
    def first(self) -> Call:
        """The first call that the step itself made."""
        return next(call for call in self.calls if call.outermost)

    def layers_run(self) -> dict[str, bool]:
        """Each layer that ran, with whether that was during the first call."""
        during_first = self.first.ran
        return {name: name in during_first for name in self.turns if isinstance(name, str)}

    def _hear(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = Place(name, self.turns[name])
        self.turns[name] += 1
        outermost = self._running is None and name in self._weighted
        if self._running is not None:
            self._running.ran.add(name)
        if not outermost and name != self._head:
            return forward(*args, **kwargs)

        call = Call(place, Inputs(args, kwargs), outermost, final=outermost, ran={name})
        if outermost:
            self.augments |= not self.calls and not self._random.is_current(self._device)
            fed = self._sources(tensors_in((args, kwargs)).values())
            for earlier in self.calls:
                earlier.final &= earlier.place not in fed
            self._running = call
        try:
            call.output = forward(*args, **kwargs)
        finally:
            if outermost:
                self._running = None
        tensors = tensors_in(call.output)
        call.outputs = {path: tensor.detach().clone() for path, tensor in tensors.items()}
        if outermost:
            self._made_from.update((tensor, frozenset([place])) for tensor in tensors.values())
        self.calls.append(call)
        self.events.append(place)
        return call.output

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in KINDS:
            self._note_use(function, args, kwargs)
        if KINDS.get(function) == Kind.CLASS_LOSS and len(args) > 1 and not args[1].is_floating_point():
            # An old model has no score for a new class's label, and on a GPU that error would end the process.
            args = (args[0], args[1].clamp(max=args[0].shape[min(1, args[0].ndim - 1)] - 1), *args[2:])
        result = function(*args, **kwargs)
        self._follow(getattr(function, "__name__", ""), args, kwargs, result)
        return result

    def _note_use(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        place = Place(function, self.turns[function])
        self.turns[function] += 1
        given = [*args, *kwargs.values()]
        made_from = self._sources(given[:1])
        is_loss = KINDS[function] in LOSSES
        # Inside a layer, a softmax or a maximum is part of the network.
        if not is_loss and (self._running is not None or not made_from or given[0].ndim < 2):
            return
        scores, target, ignored = loss_arguments(function, args, kwargs)
        origin = self._origins.get(args[1] if len(args) > 1 else kwargs["target"]) if is_loss else None
        if is_loss and self._sources(given[1:2]):  # The target is a teacher's output, and no label.
            target = None
        within = None if self._running is None else self._running.place
        self.uses.append(Use(place, scores, target, ignored, origin, made_from, within))
        self.events.append(place)

    def _follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        in_place = name in ("__setitem__", "__iadd__", "__isub__") or (name.endswith("_") and name[0] != "_")
        if first is not None and first in self._origins:
            if in_place:
                del self._origins[first]
            elif name in REARRANGING and isinstance(result, Tensor):
                self._origins[result] = self._origins[first]
        if self._running is None:
            self._follow_outputs(list(tensors_in((args, kwargs)).values()), first if in_place else result)

    def _follow_outputs(self, given: list[Tensor], result: Any) -> None:
        results = list(tensors_in(result).values())
        sources = self._sources(given)
        has_weights = any(tensor in self._weights for tensor in given)
        if sources:
            self._made_from.update((tensor, sources) for tensor in results)
        elif has_weights:
            self._weights.update((tensor, True) for tensor in results)
        if has_weights and any(tensor.ndim > 1 for tensor in results):  # A learned weight of a loss does not count.
            for call in self.calls:
                call.reweighted |= call.place in sources

    def _sources(self, values: Iterable[Any]) -> frozenset[Place]:
        tensors = (value for value in values if isinstance(value, Tensor))
        return frozenset().union(*(self._made_from.get(tensor, ()) for tensor in tensors))


def _tappable(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that Python calls. Those inside a TorchScript module are out of its sight."""
    layers: dict[str, nn.Module] = {}
    scripted: tuple[str, ...] = ()
    for name, layer in module.named_modules():
        if name.startswith(scripted):
            continue
        if isinstance(layer, torch.jit.ScriptModule):
            scripted += (name + "." if name else "",)
        layers[name] = layer
    return layers


def taps_on(module: nn.Module, layers: Iterable[str]) -> AbstractContextManager[Taps]:
    """As ``tapped``. A TorchScript module binds its forward only when it is first looked up, and a tap needs that."""
    return tapped(module, [name for name in layers if hasattr(module.get_submodule(name), "forward")])
