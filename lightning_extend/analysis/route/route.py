"""Running a module on batches, once it is known where its scores and their target are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...batches import Inputs, ModelIO, bind
from ...errors import ExtendError, listing
from ...graph.modes import device_of, evaluating
from ...torch_internals import own_buffers, own_children, own_parameters, with_tables
from .entries import Forward, Step, as_batch, aside, size_of, tensors_of
from .recording import Finished, Plan, Reading, Recording, StandIn, is_encoder_decoder, scores_in
from .sources import by_example
from .targets import TargetSource
from .trace import taps_on


class Strayed(ExtendError):
    """On some batch a step did not run what it ran on the traced one."""


class Route:
    """A module, the way into it, and what to record on the way. ``find_route`` makes one.

    Attributes:
        network: The module's layers, under their own names, with a forward that takes ``inputs(batch)``.
        ran: The layers that ran when it was traced, each with whether that was during the first call. It is empty if
            the route needed no trace.
        doubt: Why the target cannot be trusted, if it cannot.
        input_weights: The module's tensors with which the step itself prepares the inputs.
        score_weights: Those that it applies to its layers' outputs.
        spare_labels: The path of the batch's labels, if the scores do not depend on them, but a run must get past a
            loss or a margin that does. An old model would fail there on a new class.
    """

    def __init__(
        self,
        module: nn.Module,
        entry: Forward | Step,
        io: ModelIO,
        plan: Plan,
        ran: Mapping[str, bool],
        stand_in: StandIn | None = None,
    ) -> None:
        self.module = module
        self.entry = entry
        self.io = io
        self.plan = plan
        self.ran = ran
        self.stand_in = stand_in
        self.doubt: str | None = None
        self.input_weights: frozenset[str] = frozenset()
        self.score_weights: frozenset[str] = frozenset()
        self.spare_labels: str | None = None
        self.network = self.layers_of(module)
        self._is_aside = False

    @property
    def is_step(self) -> bool:
        return isinstance(self.entry, Step)

    def layers_of(self, part: nn.Module) -> nn.Module:
        """As ``network``, with the layers of one part of the module, named as that part names them."""
        gives_scores = self.plan.scores is None or self.plan.scores.place == self.plan.first
        if isinstance(self.entry, Forward) and self.entry.model is part and gives_scores:
            return part
        return _Network(part, self)

    def with_layers(self, layers: Sequence[str]) -> "Route":
        """The same route, which records these taps. They must run before its scores are complete."""
        return self._with(replace(self.plan, layers=tuple(layers)))

    def with_path(self, path: str) -> "Route":
        """The same route to another tensor of the same output, whose target is the batch's."""
        assert self.plan.scores is not None
        scores = replace(self.plan.scores, path=path, probabilities=False)
        return self._with(replace(self.plan, scores=scores, target=TargetSource()))

    def with_stand_in(self, stand_in: StandIn) -> "Route":
        """The same route with another model in it."""
        plan = replace(self.plan, layers=(), target=replace(self.plan.target, loss=None, mask=None))
        if plan.scores is not None and plan.last in self.plan.target.places and not plan.scores.others:
            plan = replace(plan, last=plan.scores.place)
        if plan.scores is not None and plan.scores.place == plan.first:
            plan = replace(plan, last=plan.first, scores=replace(plan.scores, others=()))
        return self._with(plan, stand_in)

    def without_labels(self, path: str) -> "Route":
        """The same route, on which all those labels are the first class's."""
        return self._with(replace(self.plan, target=TargetSource(path, inner_classes=1)), self.stand_in)

    def _with(self, plan: Plan, stand_in: StandIn | None = None) -> "Route":
        route = Route(self.module, self.entry, self.io, plan, self.ran, stand_in)
        route.doubt = self.doubt
        route.input_weights = self.input_weights
        route.score_weights = self.score_weights
        route.spare_labels = self.spare_labels
        return route

    @contextmanager
    def aside(self, parameters: bool = False) -> Iterator[None]:
        """For passes that leave no trace. Around a whole loop, it saves each ``read`` that work."""
        with ExitStack() as stack:
            stack.enter_context(aside(self.module, parameters))
            stack.enter_context(evaluating(self.network))
            if self.stand_in is not None:
                stack.enter_context(aside(self.stand_in.model))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would not see the taps.
            stack.callback(setattr, self, "_is_aside", self._is_aside)
            self._is_aside = True
            yield

    def inputs(self, batch: Any) -> Inputs:
        """The arguments of ``network``: a copy of the batch, or of its inputs, on the module's device."""
        inputs = self.entry.inputs(batch)
        if isinstance(self.entry, Forward) or inputs.mask is not None:
            return inputs
        mask = self._mask_of(batch)
        return inputs if mask is None else Inputs(inputs.args, {"attention_mask": mask.to(device_of(self.module))})

    def size_of(self, batch: Any) -> int:
        """The number of examples."""
        if isinstance(self.entry, Forward):
            return self.io.get_inputs(batch, self.entry.model).size
        return size_of(as_batch(batch))

    def _mask_of(self, batch: Any) -> Tensor | None:
        try:
            return self.io.get_inputs(batch, self._first_layer).mask
        except ExtendError:  # Only the step knows what is in such a batch.
            return None

    def scores_in(self, output: Any) -> Tensor:
        """The scores in the output of ``network``."""
        return scores_in(output, self.plan.path, self.io)

    def read(self, batch: Any) -> Reading:
        """One pass of its own, which ends as soon as all is recorded."""
        return self.record(batch).reading

    def record(self, batch: Any) -> Recording:
        """As ``read``, with what the model was fed."""
        with ExitStack() as stack:
            if not self._is_aside:
                stack.enter_context(self.aside())
            ready = self.entry.transferred(batch)
            was_filled_up = self.io.has_target(ready) and not self.io.has_target(as_batch(batch))
            target = self.given_target(ready)
            inputs = self.entry.arguments(ready)
            size = inputs.size if inputs.tensors else 0
            recording = self.run(inputs)
        self.complete(recording, target, size)
        if was_filled_up:
            recording.reading.target = None
        return recording

    def given_target(self, batch: Any) -> Tensor | None:
        """A copy of the batch's target, lined up with the scores. None if it has none, or only the loss is given it."""
        source = self.plan.target
        if source.path is not None and self.io.target is None:
            given = tensors_of(batch).get(source.path)
        else:
            given = self.io.get_target(batch) if source.loss is None and self.io.has_target(batch) else None
        if given is None:
            return None
        target = source.aligned(given.to(device_of(self.module), copy=True))
        if source.mask is not None and source.mask.path is not None:
            mask = source.shifted(tensors_of(batch)[source.mask.path].to(target.device), fill=0)
            target = source.mask.applied(target, mask)
        return target

    def run(self, inputs: Inputs) -> Recording:
        source = self.plan.target
        if source.inner_classes is not None and source.path is not None:
            # A loss is computed before the run ends, and an old one has no score for a new class's label.
            labels = tensors_of(inputs.args[0])[source.path]
            fitting = labels.where(labels == source.ignored, labels.clamp(max=source.inner_classes - 1))
            inputs = inputs.map(lambda x: fitting if x is labels else x)
        recording = Recording(self.plan, self.io, stops=True, stand_in=self.stand_in)
        try:
            self._listen(inputs, recording)
        except Finished as finished:
            if finished.args[0] is not recording:
                raise
        except (TypeError, RuntimeError) as error:
            raise self._failure(error) from error
        return recording

    def _listen(self, inputs: Inputs, recording: Recording) -> None:
        layers = self.plan.tapped
        if isinstance(self.entry, Forward) and layers == {self.plan.first.of} and not self.plan.layers:
            # Only the model's own output is wanted. That needs no tap, which a TorchScript model would refuse.
            recording.hear(self.plan.first.of, self.entry, *inputs)
            return
        if self.stand_in is not None:
            layers.add(self.stand_in.layer)
        with taps_on(self.module, layers) as taps, recording if self.plan.needs_functions else nullcontext():
            taps.listen(self.entry, inputs, recording.hear)

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, torch.OutOfMemoryError):
            return error
        if self.stand_in is not None:
            called = f"Calling the old {type(self.stand_in.model).__name__} on the new model's inputs"
        else:
            called = f"Calling {type(self.module).__name__}.{self.entry.name} on a batch"
        return ExtendError(f"{called} failed: {error}\nSet io=ModelIO(inputs=..., model=...) to what should run.")

    @contextmanager
    def listening(self) -> Iterator[Recording]:
        """Records the run of the step that somebody else makes meanwhile, and changes nothing in it."""
        assert not self.plan.needs_functions
        recording = Recording(self.plan, self.io, stops=False)
        with taps_on(self.module, self.plan.tapped) as taps, taps.listening(recording.hear):
            yield recording

    def is_complete(self, recording: Recording) -> bool:
        """Whether the run went where the traced one did."""
        has_scores = self.plan.scores is None or recording.reading.scores is not None
        has_target = all(place in recording.computed for place in self.plan.target.places)
        return has_scores and has_target and set(self.plan.layers) <= set(recording.reading.layers)

    def complete(self, recording: Recording, target: Tensor | None, size: int) -> None:
        """Gives a recording's reading its target and its mask. ``size`` is the number of examples."""
        reading = recording.reading
        if recording.no_scores is not None and self.plan.scores is not None:
            raise recording.no_scores
        if not self.is_complete(recording):
            missing = [layer for layer in self.plan.layers if layer not in reading.layers]
            lacking = "scores" if reading.scores is None else "target"
            raise Strayed(
                f"On this batch {type(self.module).__name__}.{self.entry.name} gave no {listing(missing) or lacking} "
                "where it did on the first. Set io=ModelIO(model=...) to a layer that gives the scores of every batch."
            )
        if reading.scores is not None and self.plan.scores is not None and not self.plan.scores.is_layer:
            reading.scores = by_example(reading.scores, size)
        reading.target = target
        if reading.scores is not None:
            reading.target = self.plan.target.completed(target, recording.computed, reading.scores)
        if self.plan.scores is not None and self.plan.scores.probabilities:
            self._read_as_logits(reading)
        if recording.fed is not None:
            reading.mask = self._mask_in(recording.fed, reading)

    def _read_as_logits(self, reading: Reading) -> None:
        """All who count with a label's score take it for a logit."""
        assert reading.scores is not None
        scores = reading.scores.to(torch.promote_types(reading.scores.dtype, torch.float32))
        if self.stand_in is not None and ((scores < 0) | (scores > 1)).any():
            name = type(self.module).__name__
            raise ExtendError(
                f"{name} gives probabilities, and the old {type(self.stand_in.model).__name__} does not. Give the old "
                f"model as a {name} too, or set io=ModelIO(model=...) to the layer that gives the logits."
            )
        limits = torch.finfo(scores.dtype)
        reading.scores = scores.clamp(limits.tiny, 1 - limits.eps / 2).logit()
        if reading.path is not None:
            reading.outputs[reading.path] = reading.scores

    def _mask_in(self, fed: Inputs, reading: Reading) -> Tensor | None:
        if is_encoder_decoder(self._first_layer) and reading.scores is not None and reading.scores.ndim == 3:
            return fed.named("decoder_attention_mask")  # Its scores are for other tokens than the encoder's.
        if fed.mask is None and len(fed.args) > 1:
            return bind(self._first_layer, fed.args).mask
        return fed.mask

    @property
    def _first_layer(self) -> nn.Module:
        return self.entry.model if isinstance(self.entry, Forward) else self.module.get_submodule(self.plan.first.of)

    def target_of(self, reading: Reading) -> Tensor | None:
        """The reading's target, for those who count with it. Raises if it may not line up with the scores."""
        if self.doubt is not None and reading.target is not None:
            raise ExtendError(self.doubt)
        return reading.target


class _Network(nn.Module):
    """A module's layers and tensors, with a route for its forward."""

    def __init__(self, part: nn.Module, route: Route) -> None:
        super().__init__()
        tables = {"children": own_children(part), "parameters": own_parameters(part), "buffers": own_buffers(part)}
        vars(self).update(with_tables({}, **tables), _part=part, _route=route, training=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        part, route = vars(self)["_part"], vars(self)["_route"]
        part.training = self.training
        recording = route.run(Inputs(args, kwargs))
        if route.plan.scores is not None and not route.plan.scores.is_layer:
            return by_example(recording.output, Inputs(args, kwargs).size)
        return recording.output
