"""Running only the top of a network, from activations that an earlier pass recorded."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ..batches import Inputs
from ..torch_internals import own_buffers, own_parameters
from .copying import deep_copy
from .modes import evaluating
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
        return lambda *args, **kwargs: (value, *[None] * (length - 1)) if length else value

    # A tracer cannot be left by an exception, and drops the unused head by itself.
    return taps.record(model, inputs, [until], stop=not torch.compiler.is_compiling(), swap=stand_in)[1][until]


def find_cut(survey: Survey, before: str, until: str) -> Cut:
    """The cut after the last block that ends by the tap ``before``; or none, if it would change ``until`` at all."""
    order = {tap: position for position, tap in enumerate(survey.points)}
    blocks = [name for name in survey.layers() if order[name] <= order[before] and not name.endswith(INPUT)]
    if not blocks:
        return Cut(skipped={}, recorded=[])
    ended = [tap for tap in order if order[tap] <= order[blocks[-1]] and not tap.endswith(INPUT)]
    ended = [name for name in ended if not survey.problem(name)]
    outermost = [name for name in ended if not any(name.startswith(other + ".") for other in ended)]
    skipped = {name: survey.points[name].length for name in outermost}
    # A second batch size, so that a cut cannot pass by an accident of shapes.
    trials = [survey.inputs, survey.inputs.rows([-1, 0, -1])]
    with evaluating(survey.model), tapped(survey.model, [*skipped, until]) as taps:
        truths = [
            taps.record(survey.model, inputs.map(torch.clone), [*skipped, until], stop=True)[1] for inputs in trials
        ]

        def holds(recorded: list[str]) -> bool:
            cut = Cut(skipped=skipped, recorded=recorded)
            try:
                return all(
                    torch.equal(
                        run_above(
                            taps, survey.model, inputs.map(torch.clone), cut, {n: truth[n] for n in recorded}, until
                        ),
                        truth[until],
                    )
                    for inputs, truth in zip(trials, truths, strict=True)
                )
            except Exception:  # the base's own code, given a stand-in of the wrong shape or kind
                return False

        for recorded in (outermost[-1:], list(dict.fromkeys([outermost[0], outermost[-1]]))):
            if holds(recorded):
                return Cut(skipped=skipped, recorded=recorded)
        if not holds(recorded := outermost):
            return Cut(skipped={}, recorded=[])
        for name in outermost[:-1]:
            if holds(fewer := [other for other in recorded if other != name]):
                recorded = fewer
        return Cut(skipped=skipped, recorded=recorded)
