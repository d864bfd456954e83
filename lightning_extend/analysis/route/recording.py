"""What one run of a step or a forward gives, whether the Trainer makes that run or this package does."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...batches import TARGET_KEYS, Inputs, ModelIO, bind, tensors_in
from ...errors import ExtendError
from ...graph.taps import INPUT, first_tensor, layer_of, tapped
from .flow import Operation, Place, Site
from .sources import ScoreSource
from .targets import TargetSource
from .trace import KINDS, loss_arguments

NO_OUTPUTS = ("loss", "past_key_values")  # A Transformers model returns these beside its answers.


@dataclass
class Reading:
    """One batch as a model saw it.

    Attributes:
        outputs: All that the model returned with a row for each example, by path. The scores may be among them.
        path: The path of the scores, if they are.
        layers: The outputs of the layers that were asked for.
        target: In the layout of the scores, with -100 where the step's loss ignores a class id.
        mask: The attention mask.
        several_heads: Whether the model returned a tuple of which more than one item could be the scores.
    """

    scores: Tensor | None = None
    outputs: dict[str, Tensor] = field(default_factory=dict)
    path: str | None = None
    layers: dict[str, Tensor] = field(default_factory=dict)
    target: Tensor | None = None
    mask: Tensor | None = None
    several_heads: bool = False

    def first(self, rows: int, size: int) -> "Reading":
        """The first rows of a batch of that size."""

        def cut(x: Any) -> Any:
            return x[:rows] if x is not None and len(x) == size else x

        outputs, layers = ({name: cut(x) for name, x in named.items()} for named in (self.outputs, self.layers))
        parts = {"scores": cut(self.scores), "target": cut(self.target), "mask": cut(self.mask)}
        return replace(self, outputs=outputs, layers=layers, **parts)


@dataclass(frozen=True)
class Plan:
    """What to record, and where.

    Attributes:
        scores: None if only layers are wanted.
        first: The first call on the way to the scores. Its arguments are the inputs as the step prepared them.
        last: The call or use after which the rest of the step adds nothing.
    """

    scores: ScoreSource | None
    target: TargetSource
    layers: tuple[str, ...]
    first: Place
    last: Place | None

    @property
    def path(self) -> str | None:
        return None if self.scores is None else self.scores.path

    @property
    def places(self) -> list[Place]:
        heads = [] if self.scores is None else [self.scores.place, *self.scores.others]
        return [place for place in (self.first, self.last, *self.target.places, *heads) if place is not None]

    @property
    def tapped(self) -> set[str]:
        return {place.of for place in self.places if isinstance(place.of, str)} | set(map(layer_of, self.layers))

    @property
    def needs_functions(self) -> bool:
        """Whether something that it wants is the argument of a function, and no layer's output."""
        return any(not isinstance(place.of, str) for place in self.places)


@dataclass(frozen=True)
class StandIn:
    """Another model that runs in place of a layer. With ``ends``, its output is the whole step's."""

    layer: str
    model: nn.Module
    ends: bool
    layers: Sequence[str] = ()  # Those of its own to record.

    def replaces(self, place: Place, first: Place) -> bool:
        """One that ends the step waits for the pass that gives the scores."""
        is_early = self.ends and place.of == first.of and place != first
        return place.of == self.layer and not is_early

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        inputs = self._inputs(args, kwargs)
        with tapped(self.model, self.layers) as taps:
            return taps.record(self.model, inputs, self.layers)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        labels = kwargs.get("labels")
        if is_encoder_decoder(self.model) and isinstance(labels, Tensor) and labels.ndim == 2:
            return Inputs(args, kwargs)  # It makes its decoder's inputs from the labels.
        # It may lack the classes that the labels name, and its forward may name its arguments differently.
        kwargs = {name: value for name, value in kwargs.items() if name not in TARGET_KEYS}
        if args and kwargs:
            return Inputs(args, kwargs)
        return bind(self.model, kwargs or (args[0] if len(args) == 1 else args))


class Finished(BaseException):
    """All is recorded. It is no Exception, so that a step's own ``except`` cannot swallow it."""


class Recording(TorchFunctionMode):
    """Listens to one run, as the listener of the plan's taps and, if the plan needs it, as a mode.

    A mode takes torch's transformer layers off their fast path, so it must never be on in the Trainer's own run.

    Attributes:
        output: The value that holds the scores, or the last call's.
        fed: The arguments of the first call.
    """

    def __init__(self, plan: Plan, io: ModelIO, stops: bool, stand_in: StandIn | None = None) -> None:
        super().__init__()
        self.plan = plan
        self.reading = Reading()
        self.output: Any = None
        self.fed: Inputs | None = None
        self.computed: dict[Place, Tensor] = {}  # The target and its mask, if the step computes them.
        self.no_scores: ExtendError | None = None
        self._io = io
        self._stops = stops
        self._stand_in = stand_in
        self._turns: Counter[Any] = Counter()
        self._at_sites = {place.of.function for place in plan.target.places if isinstance(place.of, Site)}

    def hear(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = self._next(name)
        if place == self.plan.first:
            self.fed = Inputs(tuple(dict(arg) if isinstance(arg, Mapping) else arg for arg in args), kwargs)
        self._keep_layer(name + INPUT, place.turn, (args, kwargs))
        if self._stand_in is not None and self._stand_in.replaces(place, self.plan.first):
            output, self.reading.layers = self._stand_in.run(args, kwargs)
            if self._stand_in.ends:
                self._keep_scores(output)
                raise Finished(self)
        else:
            output = forward(*args, **kwargs)
        self._keep_layer(name, place.turn, output)

        source = self.plan.scores
        if source is None:
            self.output = output
        elif place == source.place:
            self._keep_scores(output)
        elif place in source.others:
            self._keep_outputs(output, name)
        self._stop_at(place)
        return output

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function in KINDS:
            place = self._next(function)
            if place in self.plan.places:
                scores, target, _ = loss_arguments(function, args, kwargs or {})
                if self.plan.scores is not None and place == self.plan.scores.place:
                    self.output = self.reading.scores = scores
                if place == self.plan.target.loss:
                    self.computed[place] = target
                self._stop_at(place)
        result = function(*args, **(kwargs or {}))
        if function in self._at_sites:
            place = self._next(Site.calling(function))
            if place in self.plan.target.places:
                self.computed[place] = Operation.of(function, args, kwargs or {}, result).made[0].detach().clone()
                self._stop_at(place)
        return result

    def _next(self, of: Any) -> Place:
        self._turns[of] += 1
        return Place(of, self._turns[of] - 1)

    def _stop_at(self, place: Place) -> None:
        if self._stops and place == self.plan.last:
            raise Finished(self)

    def _keep_layer(self, tap: str, turn: int, value: Any) -> None:
        tensor = first_tensor(value, self.fed.width if self.fed else 0) if tap in self.plan.layers else None
        if tensor is not None:
            # A copy, because the next layer may work in place.
            self.reading.layers[tap if turn == 0 else f"{tap} (call {turn + 1})"] = tensor.clone()

    def _keep_scores(self, output: Any) -> None:
        self.output = output
        kept = self._keep_outputs(output, "")
        try:
            scores = scores_in(output, self.plan.path, self._io)
        except ExtendError as error:  # It matters only to those who then ask for the scores.
            self.no_scores = error
            return
        self.reading.path = next((path for path, original in kept.items() if original is scores), None)
        path = self.reading.path
        self.reading.scores = scores.clone() if path is None else self.reading.outputs[path]
        self.reading.several_heads = self._io.scores is None and _count_heads(output) > 1

    def _keep_outputs(self, output: Any, layer: str) -> dict[str, Tensor]:
        """Copies the tensors, because the step may edit them next. Returns the originals."""
        found = {}
        for path, tensor in tensors_in(output).items():
            parts = [part for part in (layer, *path.split(".")) if part]
            if tensor.ndim and not set(parts) & set(NO_OUTPUTS):
                # A model with added outputs returns its base's under "old", and those keep the base's own names.
                found[".".join(parts[1:] if parts[:1] == ["old"] else parts)] = tensor
        self.reading.outputs |= {path: tensor.clone() for path, tensor in found.items()}
        return found


def is_encoder_decoder(model: nn.Module) -> bool:
    """As a Transformers config says."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def scores_in(output: Any, path: str | None, io: ModelIO) -> Tensor:
    """The tensor at that path. A stand-in's output may have another form, and then ``io`` decides."""
    tensors = tensors_in(output)
    scores = tensors.get(path) if path is not None else None
    return scores if scores is not None and scores.ndim else io.get_scores(output)


def _count_heads(output: Any) -> int:
    items: Sequence[Any] = output if isinstance(output, tuple | list) else ()
    return sum(isinstance(item, Tensor) and item.ndim > 0 and item.is_floating_point() for item in items)
