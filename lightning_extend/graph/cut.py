"""Running only the top of a network, from activations that an earlier pass recorded."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ..batches import Inputs
from ..logs import give_up
from ..torch_internals import own_buffers, own_parameters
from .copying import deep_copy
from .modes import evaluating
from .noise import repeatable_kernels
from .recurrent import differentiable
from .survey import Survey
from .taps import INPUT, Taps, tapped


class Cut(TypedDict):
    """The layers below a cut do not run. Those in ``recorded`` return their real output.

    The others return the last recorded one, as their values are known not to matter. ``skipped`` gives the length of
    the tuple that each layer returns, or 0 for a bare tensor.
    """

    skipped: dict[str, int]
    recorded: list[str]


def twin(model: nn.Module) -> nn.Module:
    """The same structure on the same weights, so that layers can be swapped or hooked in one and not the other."""
    # The tables are shared too, since a move to another device puts new tensors into them.
    tables = [table for module in model.modules() for table in (own_parameters(module), own_buffers(module))]
    copy = deep_copy(model, {id(shared): shared for shared in (*tables, *model.parameters(), *model.buffers())})
    for layer in copy.modules():
        if isinstance(layer, nn.TransformerEncoder):  # only its own fused layers can take nested tensors
            layer.use_nested_tensor = False
    return copy


def run_above(
    taps: Taps, model: nn.Module, inputs: Inputs, cut: Cut, recorded: Mapping[str, Tensor], until: str
) -> Tensor:
    """The tap ``until``, with the layers below the cut skipped."""

    def stand_in(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        if name not in cut["skipped"]:
            return forward
        value = recorded[name if name in recorded else cut["recorded"][-1]].clone()
        length = cut["skipped"][name]
        output = (value, *[None] * (length - 1)) if length else value
        return lambda *args, **kwargs: output

    with differentiable(model):
        # A tracer cannot be left by an exception, and drops the unused head by itself.
        _, found = taps.record(model, inputs, [until], stop=not torch.compiler.is_compiling(), swap=stand_in)
    return found[until]


def find_cut(survey: Survey, before: str, until: str) -> Cut:
    """The cut after the last block that ends by the tap ``before``; or none, if it would change ``until`` at all."""
    layers = _layers_below(survey, before)
    if not layers:
        return Cut(skipped={}, recorded=[])
    skipped = {name: survey.points[name].length for name in layers}
    with evaluating(survey.model), repeatable_kernels(), tapped(survey.model, [*layers, until]) as taps:
        trial = _Trial(survey, taps, skipped, until)
        # Most networks need only the last layer's output; some also the first's, such as its embeddings.
        last = layers[-1:]
        first_and_last = list(dict.fromkeys([layers[0], layers[-1]]))
        for recorded in (last, first_and_last):
            if trial.problem(recorded) is None:
                return Cut(skipped=skipped, recorded=recorded)

        problem = trial.problem(layers)
        if problem is not None:
            give_up(f"skipping the frozen layers up to {layers[-1]!r}, which will run in every step", problem)
            return Cut(skipped={}, recorded=[])
        recorded = layers
        for name in layers[:-1]:
            fewer = [other for other in recorded if other != name]
            if trial.problem(fewer) is None:
                recorded = fewer
        return Cut(skipped=skipped, recorded=recorded)


def _layers_below(survey: Survey, before: str) -> list[str]:
    """The outermost layers that have ended with the last block that ends by the tap ``before``, in their order."""
    order = {tap: position for position, tap in enumerate(survey.points)}
    blocks = [name for name in survey.layers() if order[name] <= order[before] and not name.endswith(INPUT)]
    if not blocks:
        return []
    ended = [tap for tap in order if order[tap] <= order[blocks[-1]] and not tap.endswith(INPUT)]
    readable = [name for name in ended if not survey.problem(name)]
    return [name for name in readable if not any(name.startswith(other + ".") for other in readable)]


class _Trial:
    """Tries cuts that skip the same layers against the whole network's value at ``until``."""

    def __init__(self, survey: Survey, taps: Taps, skipped: dict[str, int], until: str) -> None:
        self.model, self.taps, self.skipped, self.until = survey.model, taps, skipped, until
        self.passes: list[tuple[Inputs, dict[str, Tensor]]] = []
        # There is a second batch size, so that a cut cannot pass by an accident of shapes.
        for inputs in (survey.inputs, survey.inputs.rows([-1, 0, -1])):
            _, found = taps.record(self.model, inputs.map(torch.clone), [*skipped, until], stop=True)
            self.passes.append((inputs, found))

    def problem(self, recorded: list[str]) -> str | None:
        """Why these layers' outputs cannot stand for all the skipped ones, if they cannot."""
        cut = Cut(skipped=self.skipped, recorded=recorded)
        for inputs, found in self.passes:
            stored = {name: found[name] for name in recorded}
            try:
                value = run_above(self.taps, self.model, inputs.map(torch.clone), cut, stored, self.until)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The base's own code may raise anything at a stand-in of the wrong kind.
                return f"without them the model raised {error!r:.200}"
            if not torch.equal(value, found[self.until]):
                return f"without them {self.until!r} changes"
        return None
