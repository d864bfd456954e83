"""A module's forward in place of a step that runs its model in chunks, or more than once."""

from typing import Any

import torch
from torch import Tensor

from ..errors import ExtendError
from ..graph.survey import Survey
from .route import Route, find_route
from .route.trace import Trace
from .row_order import ROUNDING, flat_rows, name_of

NAME_THE_INPUTS = "Set io=ModelIO(inputs=...) to the inputs as forward takes them, which lets forward run instead."


def covering(route: Route, batch: Any, **wanted: Any) -> Route:
    """The route, if it runs its layers once on the whole batch, and else the forward. ``wanted`` is for that one."""
    if not route.is_step:
        return route
    with route.aside():
        survey = Survey(route.network, route.inputs(batch))
    layers = dict(route.network.named_modules())
    weighted = [name for name in survey.points if name and name in layers and list(layers[name].parameters())]
    if not weighted or not all(map(survey.problem, weighted)):
        return route
    cause = f"does not run its layers just once on the whole batch: {weighted[-1]!r} {survey.problem(weighted[-1])}"
    return forward_in_place_of(route, batch, cause, **wanted)


def forward_in_place_of(step: Route, batch: Any, cause: str, **wanted: Any) -> Route:
    """The module's forward, if it computes what the step does. ``cause`` says why the step itself cannot serve."""
    try:
        forward = find_route(step.module, batch, step.io, steps=(), **wanted)
        _verify(forward, step, batch)
    except ExtendError as error:
        raise ExtendError(
            f"{name_of(step)} {cause}. Its forward cannot stand in for it. {error} {NAME_THE_INPUTS}"
        ) from error
    return forward


def _verify(forward: Route, step: Route, batch: Any) -> None:
    """The last layer with weights must give the same rows on both. The step may add rows or leave some out."""
    trace = _traced(forward, batch, None)
    if trace.error is not None:
        raise ExtendError(f"It failed on the batch with {trace.error!r}.")
    if step.io.inputs is not None:  # The user has said what the forward takes.
        return
    layers = dict(forward.module.named_modules())
    layer = [name for name in trace.layers_run() if not name or list(layers[name].parameters(recurse=False))][-1]
    served, stepped = (_rows_from(layer, route, batch) for route in (forward, step))
    stepped = [rows for rows in stepped if served and rows.shape[1] == served[0].shape[1]]
    if not stepped or not _one_holds_the_other(served[0], torch.cat(stepped)):
        raise ExtendError(f"It gives {layer!r} other inputs than the step does.")


def _traced(route: Route, batch: Any, layer: str | None) -> Trace:
    with route.aside(parameters=route.entry.name == "training_step"):
        return Trace(route.module, route.entry, route.entry.inputs(batch), layer)


def _rows_from(layer: str, route: Route, batch: Any) -> list[Tensor]:
    """The output of each of a layer's calls, in a run to the end."""
    calls = [call for call in _traced(route, batch, layer).calls if call.place.of == layer]
    outputs = [next((x for x in call.outputs.values() if x.ndim), None) for call in calls]
    return [flat_rows(x) for x in outputs if x is not None and len(x)]


def _one_holds_the_other(served: Tensor, stepped: Tensor) -> bool:
    spread = (served - served.mean(0)).norm(dim=1).mean()
    same = torch.cdist(served, stepped) <= ROUNDING * spread + 1e-6 * served.norm(dim=1).mean()
    if same.any(1).all():
        return True
    # A step that leaves rows out must not be taken for one that ran a few as they came, and failed on the rest.
    return bool(same.any(0).all()) and 2 * len(stepped) >= len(served)
