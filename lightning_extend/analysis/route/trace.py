"""One watched run of a step: the layers that it calls, and what it hands to a loss or takes a decision from."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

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
from ...torch_internals import is_scripted
from .flow import REARRANGING, Flow, Lineage, Operation, Place, Site
from .pairing import Pairings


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


@dataclass
class Call:
    """A call of a layer with weights.

    Attributes:
        fed: What its inputs were computed from.
        outputs: Copies of the tensors in ``output``, by path.
        lineages: What each of those was computed from.
        ran: The layers that ran meanwhile.
        outermost: Whether the step called it, and not another layer.
        final: Whether it is outermost, and its output went into no other layer.
        reweighted: Whether the step combined its output with a parameter, outside any layer.
    """

    place: Place
    inputs: Inputs
    fed: Lineage
    outermost: bool
    final: bool
    reweighted: bool = False
    output: Any = None
    outputs: dict[str, Tensor] = field(default_factory=dict)
    lineages: dict[str, Lineage] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)


@dataclass
class Use:
    """A tensor that the step treated as scores.

    Attributes:
        target: A loss's target, with ``MISSING`` for the class id ``ignored``.
        origin: The path of the batch's tensor that was only rearranged to make the target.
        made_from: The calls whose outputs went into the scores.
        within: The call during which it happened.
        lineage: All that the scores were computed from.
        labels: The paths of the batch's tensors that the target was computed from.
    """

    place: Place
    scores: Tensor
    target: Tensor | None
    ignored: int
    origin: str | None
    made_from: frozenset[Place]
    within: Place | None
    lineage: Lineage
    labels: frozenset[str]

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
        labels: The path of the batch's default target.

    Attributes:
        calls: The calls that the step itself made, and the head's.
        events: The places of those calls, of the uses and of all else that the step computed, as they ended.
        turns: How often each layer and function ran.
        error: What the step raised, if it did not finish.
        failed_in_layer: Whether a layer raised it.
        augments: Whether it drew random numbers before its first call.
    """

    def __init__(
        self, module: nn.Module, entry: Callable[..., Any], inputs: Inputs, head: str | None, labels: str | None = None
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.uses: list[Use] = []
        self.events: list[Place] = []
        self.turns: Counter[Any] = Counter()
        self.error: Exception | None = None
        self.failed_in_layer = False
        self.augments = False
        self._head = head
        self._is_copying = False
        self._running: Call | None = None
        self._device = device_of(module)
        self._random = RandomState.now(self._device)
        self._made_from = WeakIdKeyDictionary()
        self._weights = WeakIdKeyDictionary(dict.fromkeys(module.parameters(), True))  # And what is made from them.
        batch = tensors_in(inputs.args[0]) if inputs.args else {}
        self._origins = WeakIdKeyDictionary({tensor: path for path, tensor in batch.items()})
        self._flow = Flow(module, batch)
        self.pairings = Pairings(self._flow, self._origins, None if labels is None else batch.get(labels), labels)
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

    def first_of(self, lineage: Lineage) -> Call:
        """The first call that went into a tensor. A teacher, or a pass on noisy inputs, may have come before it."""
        return next((call for call in self.calls if call.place in lineage.calls), self.first)

    def weights_in_calls(self) -> set[str]:
        """The module's tensors that went into the output of some call."""
        return {name for call in self.calls for lineage in call.lineages.values() for name in lineage.weights}

    def layers_run(self, first: Call | None = None) -> dict[str, bool]:
        """Each layer that ran, with whether that was during the first call."""
        during_first = (first or self.first).ran
        return {name: name in during_first for name in self.turns if isinstance(name, str)}

    def _hear(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = Place(name, self.turns[name])
        self.turns[name] += 1
        outermost = self._running is None and name in self._weighted
        if self._running is not None:
            self._running.ran.add(name)
        if not outermost and name != self._head:
            return forward(*args, **kwargs)

        given = tensors_in((args, kwargs)).values()
        call = Call(place, Inputs(args, kwargs), self._flow.of(given), outermost, final=outermost, ran={name})
        if outermost:
            self.augments |= not self.calls and not self._random.is_current(self._device)
            fed = self._sources(given)
            for earlier in self.calls:
                earlier.final &= earlier.place not in fed
            self._running = call
        try:
            call.output = forward(*args, **kwargs)
        except Exception:
            self.failed_in_layer = True
            raise
        finally:
            if outermost:
                self._running = None
        tensors = tensors_in(call.output)
        self._is_copying = True
        call.outputs = {path: tensor.detach().clone() for path, tensor in tensors.items()}
        self._is_copying = False
        if outermost:
            self._made_from.update((tensor, frozenset([place])) for tensor in tensors.values())
            self._flow.returned(place, call.fed, tensors.values())
        around = Lineage(calls=frozenset([(self._running or call).place]))
        call.lineages = {path: self._flow.of([tensor]).joined(around) for path, tensor in tensors.items()}
        self.calls.append(call)
        self.events.append(place)
        return call.output

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_copying:
            return function(*args, **kwargs)
        if function in KINDS:
            self._note_use(function, args, kwargs)
        if KINDS.get(function) == Kind.CLASS_LOSS and len(args) > 1 and not args[1].is_floating_point():
            # An old model has no score for a new class's label, and on a GPU that error would end the process.
            args = (args[0], args[1].clamp(max=args[0].shape[min(1, args[0].ndim - 1)] - 1), *args[2:])
        result = function(*args, **kwargs)
        operation = Operation.of(function, args, kwargs, result)
        if not operation.made:
            return result
        if self._running is None:
            loss = Place(function, self.turns[function] - 1) if KINDS.get(function) in LOSSES else None
            self.events.append(self.pairings.see(Site.calling(function), operation, loss))
            self._follow_outputs(operation.given, operation.made)
        self._follow_origin(operation)
        self._flow.follow(operation, in_layer=self._running is not None)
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
        lineage = self._flow.of(given[:1])
        if within is not None:
            lineage = lineage.joined(Lineage(calls=frozenset([within])))
        labels = self._flow.of(given[1:2]).batch if is_loss else frozenset()
        self.uses.append(Use(place, scores, target, ignored, origin, made_from, within, lineage, labels))
        self.events.append(place)

    def _follow_origin(self, operation: Operation) -> None:
        if not operation.given or operation.given[0] not in self._origins:
            return
        origin = self._origins[operation.given[0]]
        if operation.in_place:
            del self._origins[operation.given[0]]
        elif operation.name in REARRANGING:
            self._origins.update((tensor, origin) for tensor in operation.made)

    def _follow_outputs(self, given: list[Tensor], results: list[Tensor]) -> None:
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
        if is_scripted(layer):
            scripted += (name + "." if name else "",)
        layers[name] = layer
    return layers


def taps_on(module: nn.Module, layers: Iterable[str]) -> AbstractContextManager[Taps]:
    """As ``tapped``. A TorchScript module binds its forward only when it is first looked up, and a tap needs that."""
    return tapped(module, [name for name in layers if hasattr(module.get_submodule(name), "forward")])
