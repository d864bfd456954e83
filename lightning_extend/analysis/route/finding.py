"""Choosing the way into a module, and verifying it on one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ...batches import Inputs, ModelIO, has_forward, takes_argument
from ...errors import ExtendError, listing
from ...graph.modes import unwrapped
from ...graph.taps import find_layer, layer_of
from ...logs import Fallbacks
from .entries import ExtendsAModel, Forward, Step, as_batch, copy_of, overrides, plain_model, size_of, tensors_of
from .flow import PICKING, Place
from .recording import Plan
from .route import Route
from .sources import Match, NoWholeScores, ScoreSource, by_example, find_scores
from .stand_in import stand_in_for
from .targets import Doubt, TargetSource, find_target, from_loss
from .trace import Trace
from .trials import forward_gives, keeps_rows, only_augments, served_by_forward, traced

STEPS = ("validation_step", "training_step")


class _Unsuited(Exception):
    """A step that works, but does not compute what is wanted. The message says how."""


class _Augments(_Unsuited):
    """A training step that changes its inputs at random, or mixes its examples."""

    def __init__(self, how: str, trace: Trace) -> None:
        super().__init__(f"{how}, as augmentation does")
        self.trace = trace


class _ForwardGivesIt(Exception):
    """A step that never holds its whole scores, which the forward was seen to give."""


def find_route(
    module: nn.Module,
    batch: Any,
    io: ModelIO | None = None,
    *,
    scores: bool = True,
    target: bool | None = True,
    head: str | None = None,
    layers: Sequence[str] = (),
    steps: Sequence[str] = STEPS,
    loader_index: int = 0,
    transferred: bool = False,
    strict: bool = True,
    fallbacks: Fallbacks | None = None,
) -> Route:
    """The first of the module's steps that computes what is wanted, or else its forward.

    Args:
        scores: False if only layers are wanted.
        target: False if the target is not worth a pass of its own, which one that the step computes would take.
            It still is where it says which tokens or pixels count. None if it is of no use at all.
        head: The layer whose output is the scores, if the caller knows it.
        layers: The taps that must run, and are recorded.
        steps: Those to try, in order. With none, the route is the forward.
        transferred: Whether a Trainer has applied the transfer hooks to the batches.
        strict: Whether a step that fails is an error, unless ``io`` says what to run. Else the forward stands in.
    """
    io = io or ModelIO()
    if isinstance(unwrapped(module), ExtendsAModel):
        io = replace(io, model=None)  # That field has chosen the module's base already.
    module = plain_model(module)
    for layer in [*layers, *([] if head is None else [head])]:
        find_layer(module, layer_of(layer))
    if io.model is not None:
        io.get_model(module)  # This refuses a name that is no submodule.
    finder = _Finder(module, batch, io, scores, target, head, tuple(layers))
    told = io.model is not None or io.inputs is not None
    problems: list[str] = []
    given_up = None
    failure = None
    augmented = None
    for name in steps_of(module, steps):
        try:
            return finder.through_step(name, loader_index, transfers=not transferred)
        except _Unsuited as reason:
            problems.append(f"Its {name} {reason}.")
            if isinstance(reason, _Augments):
                given_up = f"its {name} {reason}"
                augmented = reason.trace
        except _ForwardGivesIt:
            break
        except ExtendError as error:
            problems.append(f"Cannot follow {type(module).__name__}.{name}. {error}")
            given_up = f"its {name} could not be followed ({error.__cause__ or error!r})"
            failure = error
            if scores:  # Another step's scores need not be this one's.
                break
    if failure is not None and strict and not told and io.has_target(batch):
        raise ExtendError(" ".join(problems)) from failure.__cause__
    try:
        route = finder.through_forward()
    except ExtendError as error:
        raise ExtendError(" ".join([str(error), *problems])) from error.__cause__
    if augmented is not None and strict and not told and not only_augments(module, io, batch, augmented):
        raise ExtendError(
            f"{type(module).__name__}.training_step augments its inputs and also rescales them, so neither it nor the "
            "forward shows the model as it is served. Add a validation_step, or set io=ModelIO(inputs=...) to the "
            "inputs as the model takes them."
        )
    if given_up is not None and not told:
        what = f"on what {type(module).__name__}'s step does to its inputs, and called its forward"
        (fallbacks or Fallbacks()).give_up(what, given_up)
    return route


def model_in(module: nn.Module, io: ModelIO) -> nn.Module:
    """The part of a module whose layers have the names that the user knows: what ``io`` would call, if anything."""
    return unwrapped(io.get_model(module)) if _is_callable(module, io) else module


def route_of_old_model(old: nn.Module, new: Route, batch: Any, transferred: bool = False) -> Route:
    """A route on which an old model gets the inputs that the new one gets, prepared in the same way."""
    old = plain_model(old)
    io = new.io
    if io.model is not None and io.model not in dict(old.named_modules()):
        io = replace(io, model=None)
    names = dict(old.named_modules())
    layers = [layer for layer in new.plan.layers if layer_of(layer) in names]
    scores = new.plan.scores is not None or not layers
    find = partial(find_route, old, io=io, scores=scores, target=None, layers=layers, transferred=transferred)
    if isinstance(new.entry, Forward):
        # A module with several parts and no forward can be entered only through its steps.
        return find(batch, steps=() if _is_callable(old, io) else STEPS)
    spare = new.spare_labels if new.spare_labels in tensors_of(batch) else None
    example = batch
    if spare is not None:
        example = copy_of(batch)
        tensors_of(example)[spare].clamp_(max=0)
    steps = [new.entry.name, *STEPS]
    if any(steps_of(old, steps)):
        route = find(example, steps=steps, loader_index=new.entry.loader_index)
    else:
        route = new.with_stand_in(replace(stand_in_for(io.get_model(old), new, batch), layers=layers))
    return route.without_labels(spare) if spare is not None and route.is_step else route


def _is_callable(module: nn.Module, io: ModelIO) -> bool:
    weighted = [child for child in module.children() if list(child.parameters())]
    return io.model is not None or has_forward(module) or len(weighted) == 1


def steps_of(module: nn.Module, names: Sequence[str]) -> Iterator[str]:
    for name in dict.fromkeys(names):
        # With manual optimisation, a training step changes the weights itself.
        is_safe = name != "training_step" or getattr(module, "automatic_optimization", False)
        if is_safe and hasattr(module, "on_validation_start") and overrides(module, name):
            yield name


class _Finder:
    """Traces an entry on the batch, and makes the plan for it."""

    def __init__(
        self,
        module: nn.Module,
        batch: Any,
        io: ModelIO,
        scores: bool,
        target: bool | None,
        head: str | None,
        layers: tuple[str, ...],
    ) -> None:
        self.module = module
        self.batch = batch
        self.io = io
        self.scores = scores
        self.target = target
        self.head = head
        self.layers = layers

    def through_step(self, name: str, loader_index: int, transfers: bool) -> Route:
        if not tensors_of(as_batch(self.batch)):
            raise _Unsuited("takes batches whose tensors cannot be found")
        head = self._head_in_step()
        failure = None
        for example in self._examples():
            try:
                step = Step(self.module, name, self.io, example, loader_index, transfers)
                ready = step.transferred(example)
            except (AttributeError, RuntimeError) as error:  # A transfer hook needs the Trainer.
                raise _failed(error) from error
            trace = traced(self.module, step, step.arguments(ready), head, self._labels_in(ready))
            failure = trace.error if self._lacks(trace, head) else None
            if failure is None:
                break
        if failure is not None:
            raise _failed(failure) from failure
        if self._lacks(trace, head):
            raise _Unsuited(f"never ran {self._lacks(trace, head)}")
        if name == "training_step" and trace.augments:
            raise _Augments("draws random numbers", trace)
        return self._route(step, trace, ready, head)

    def _head_in_step(self) -> str | None:
        """The user's ``model`` is the layer to read, and their ``scores`` are a field of that layer's output."""
        if self.head is not None or (self.layers and not self.scores):
            return self.head
        is_named = self.io.model is not None or (self.scores and self.io.scores is not None)
        if is_named and _is_callable(self.module, self.io):
            return self._name_of(self.io.get_model(self.module))
        return None

    def _examples(self) -> list[Any]:
        """The batch. If it has no labels, also with some, as most steps need them. They reach only the loss."""
        batch = as_batch(self.batch)
        if isinstance(batch, tuple | list) and len(batch) == 3 and self.io.get_ids(batch) is not None:
            return [batch, batch[:2]]  # A validation step may not expect the index that training batches have.
        if self.io.has_target(batch) or self.io.target is not None:
            return [batch]
        labels = torch.zeros(size_of(batch), dtype=torch.long)
        if isinstance(batch, Mapping):
            return [batch, {**batch, "labels": labels}]
        if isinstance(batch, Tensor):  # A step that expects a pair would take the first two rows for one.
            return [[batch, labels], batch]
        return [batch, [*batch, labels]] if isinstance(batch, tuple | list) else [batch]

    def through_forward(self) -> Route:
        model = self.io.get_model(self.module)
        entry = Forward(model, self.io)
        inputs = entry.inputs(self.batch)
        place = Place(self._name_of(model), 0)
        source = ScoreSource(place if self.head is None else Place(self.head, 0)) if self.scores else None
        ran: dict[str, bool] = {}
        if self.layers or self.head is not None:
            trace = traced(self.module, entry, inputs, self.head)
            remedy = "Set io=ModelIO(model=..., inputs=...) to what should run."
            if trace.error is not None:
                remedy = _remedy(trace.error, remedy)
                raise ExtendError(f"{type(model).__name__} failed on a batch with {trace.error!r}. {remedy}")
            if self._lacks(trace, self.head):
                raise ExtendError(f"{type(model).__name__} never ran {self._lacks(trace, self.head)}. {remedy}")
            ran = trace.layers_run()
        last = None if self.head is None or self.layers else Place(self.head, 0)
        route = Route(self.module, entry, self.io, Plan(source, TargetSource(), self.layers, place, last), ran)
        return self._with_own_alignment(route, model, entry.inputs(self.batch), self.batch) if self.scores else route

    def _labels_in(self, batch: Any) -> str | None:
        """The path of the target by ``io``, if that is one of the batch's tensors."""
        given = self.io.get_target(batch) if self.io.has_target(batch) else None
        return next((path for path, tensor in tensors_of(batch).items() if tensor is given), None)

    def _lacks(self, trace: Trace, head: str | None) -> str:
        """What the run did not reach, in words."""
        done = {name for call in trace.calls for name in call.ran} if trace.error else set(trace.turns)
        wanted = [*map(layer_of, self.layers), *([] if head is None else [head])]
        missing = [name or "forward" for name in wanted if name not in done]
        return listing(missing) if missing or trace.calls else "a layer with weights"

    def _route(self, step: Step, trace: Trace, ready: Any, head: str | None) -> Route:
        if not self.scores:
            last = self._last(trace, None, TargetSource()) if head is None else Place(head, 0)
            plan = Plan(None, TargetSource(), self.layers, trace.first.place, last)
            route = Route(self.module, step, self.io, plan, trace.layers_run())
            route.input_weights = trace.first.fed.weights
            return route

        source, match = self._scores(trace, ready, head)
        doubt = None
        try:
            target = self._target(step, trace, match, ready, head)
        except Doubt as error:
            target = TargetSource()
            doubt = f"Cannot follow the labels in {type(self.module).__name__}.{step.name}. {error}"
        has_tokens = match.scores is not None and by_example(match.scores, size_of(ready)).ndim > 2
        is_worth_a_pass = self.target or (self.target is not None and has_tokens)
        if target.places and not is_worth_a_pass:
            target = TargetSource()

        first = trace.first_of(match.lineage)
        plan = Plan(source, target, self.layers, first.place, self._last(trace, source, target))
        route = Route(self.module, step, self.io, plan, trace.layers_run(first))
        route.doubt = doubt
        route.input_weights = first.fed.weights
        route.score_weights = match.lineage.weights - trace.weights_in_calls()
        route.spare_labels = self._spare_labels(trace, match, ready, plan)
        if from_loss(match) is None and target == TargetSource():
            return self._with_own_alignment(route, self.module.get_submodule(first.place.of), first.inputs, ready)
        return route

    def _spare_labels(self, trace: Trace, match: Match, ready: Any, plan: Plan) -> str | None:
        path = self._labels_in(ready)
        if path is None or path in match.lineage.batch or match.lineage.edits & PICKING:
            return None
        passed = set(takewhile(lambda place: place != plan.last, trace.events))
        losses = [use for use in trace.uses if use.place in passed and use.within is None]
        is_read = any(path in use.labels for use in losses)
        is_read |= match.loss is not None and path in match.loss.lineage.batch
        return path if is_read and not tensors_of(ready)[path].is_floating_point() else None

    def _scores(self, trace: Trace, ready: Any, head: str | None) -> tuple[ScoreSource, Match]:
        served = partial(served_by_forward, self.module, trace, self.io)
        tensors = tensors_of(ready)
        try:
            return find_scores(trace, self.io, head, size_of(ready), tensors, self._labels_in(ready), served)
        except NoWholeScores as lack:
            if forward_gives(self.module, self.io, self.batch, lack, trace, self._labels_in(ready)):
                raise _ForwardGivesIt from lack
            raise

    def _target(self, step: Step, trace: Trace, match: Match, ready: Any, head: str | None) -> TargetSource:
        """The target's source. One in the batch is good only if the scores are in the batch's order."""
        given = self.io.get_target(ready) if self.io.has_target(ready) else None
        told = self.io.target is not None
        size = size_of(ready)
        target = find_target(trace, match, size, tensors_of(ready), given, told, callable(self.io.target))
        if target.loss is not None or callable(self.io.target):
            return target
        if keeps_rows(self.module, step, ready, match, head):
            return target
        if step.name == "training_step":
            raise _Augments("mixes the examples of a batch", trace)
        computed = from_loss(match)
        if computed is not None and not told:
            return computed
        raise Doubt("Its scores are not in the order of the batch's examples.")

    def _last(self, trace: Trace, source: ScoreSource | None, target: TargetSource) -> Place:
        """The last event that matters. The step's later metrics and logging must not run again."""
        wanted = {*map(layer_of, self.layers)}
        places = set() if source is None else {source.place, *source.others}
        places.update(target.places)
        for call in trace.calls:
            if call.place.turn == 0 or wanted & call.ran:
                places.add(call.place)
        return next(place for place in reversed(trace.events) if place in places)

    def _with_own_alignment(self, route: Route, model: nn.Module, inputs: Inputs, batch: Any) -> Route:
        """Where no loss showed how labels per token line up with the scores, the model's own loss may."""
        given = self.io.get_target(batch) if self.io.has_target(batch) else None
        if given is None or given.ndim != 2 or given.is_floating_point() or callable(self.io.target):
            return route
        tokens = [x for x in inputs.tensors if x.shape == given.shape and not x.is_floating_point()]
        if not tokens:
            return route
        given = given.to(tokens[0].device)
        if takes_argument(model, "labels"):
            labelled = Inputs(inputs.args, inputs.kwargs | {"labels": given.clone()})
            entry = Forward(model, self.io)
            trace = traced(self.module, entry, labelled, None)
            if trace.error is None and trace.uses:
                _, match = find_scores(trace, ModelIO(), None, len(given), {}, None)
                if match.call is not None and from_loss(match) is not None:
                    found = find_target(trace, match, len(given), {}, given, told=True, is_function=False)
                    route.plan = replace(route.plan, target=replace(found, path=None, inner_classes=None))
                    return route
        present = given >= 0
        if present.any() and torch.equal(tokens[0][present], given[present]) and len(given[present].unique()) > 2:
            route.doubt = (
                "The labels are the input tokens themselves, as a causal language model's are before its loss shifts "
                "them, and no loss showed how they line up with the scores. Compute the loss in validation_step, or "
                "set io=ModelIO(target=...) to a function that gives each position's label."
            )
        return route

    def _name_of(self, layer: nn.Module) -> str:
        return next(name for name, module in self.module.named_modules() if module is layer)


def _failed(error: Exception) -> ExtendError:
    remedy = "To call the model directly, set io=ModelIO(inputs=...) to the inputs as the model takes them."
    return ExtendError(f"It failed on a batch, outside the Trainer's loop, with {error!r}. {_remedy(error, remedy)}")


def _remedy(error: Exception, usual: str) -> str:
    if isinstance(error, RuntimeError) and "device" in str(error):
        return "If a later hook moves a tensor to the device, make that tensor a buffer instead, with register_buffer."
    return usual
