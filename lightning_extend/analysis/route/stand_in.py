"""The place of a plain old model in the new module's step, where it gets nothing that the new one has learned."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...errors import ExtendError, listing
from ...graph.modes import unwrapped
from .flow import Lineage
from .recording import StandIn
from .route import Route
from .sources import part_given
from .trace import Call
from .trials import traced


def stand_in_for(old: nn.Module, new: Route, batch: Any) -> StandIn:
    """The old model in place of the layer that it is an earlier state of, or else of all that the step runs."""
    first, source = new.plan.first, new.plan.scores
    weighted = [name for name in new.ran if name and list(new.module.get_submodule(name).parameters(recurse=False))]
    is_one_call = all(new.ran[name] for name in weighted)
    layer = _later_state(old, new, weighted) if is_one_call else None
    named = new.io.model
    if source is not None and named is not None and named == source.place.of and named in (layer, first.of):
        return StandIn(named, old, ends=named != layer)  # The user has named the layer to compare with.

    learned = _parameters(new.module, new.input_weights)
    if learned:
        raise _no_place(old, new, f"prepares its inputs with {listing(learned)}")
    is_layer = source is None or source.is_layer
    if not is_layer:
        if not is_one_call:
            raise _no_place(old, new, "computes its scores from several layers")
        if new.score_weights:
            raise _no_place(old, new, f"computes its scores with {listing(sorted(new.score_weights))}")

    whole = StandIn(first.of, old, ends=is_layer)
    if layer is None:
        return whole
    if layer == first.of:
        return StandIn(layer, old, ends=source is None)

    # That layer lies inside the call, which may do more around it.
    trace = traced(new.module, new.entry, new.entry.inputs(batch), layer)
    outer = next((call for call in trace.calls if call.place == first), trace.first)
    inner = [call for call in trace.calls if call.place.of == layer and _is_within(call, outer)]
    before = _outside(layer, [call.fed for call in inner]) - outer.fed.weights
    if not inner or _parameters(new.module, before):
        return whole
    if before:
        raise _no_place(old, new, f"changes its inputs with {listing(sorted(before))}, which may or may not be new")
    if source is None or not _changes_output(outer, inner[-1]):
        return StandIn(layer, old, ends=source is None)
    # The old model gets what the forward prepares for that layer, and what it returns is final.
    return StandIn(layer, old, ends=True) if source.place == first and trace.turns[layer] == 1 else whole


def _later_state(old: nn.Module, new: Route, weighted: list[str]) -> str | None:
    """The layer with the old model's class and parameters, if it holds all the weighted layers that ran."""
    own_names = [name for name, _ in old.named_parameters()]
    for name in new.ran:
        layer = unwrapped(new.module.get_submodule(name))
        holds_all = not name or all(f"{other}.".startswith(f"{name}.") for other in weighted)
        if holds_all and type(layer) is type(old) and [key for key, _ in layer.named_parameters()] == own_names:
            return name
    return None


def _changes_output(outer: Call, inner: Call) -> bool:
    """Whether the forward does more to a layer's output than to pick from it, reshape it or squash it."""
    if _outside(inner.place.of, outer.lineages.values()) - outer.fed.weights:
        return True
    for returned in outer.outputs.values():
        alike = [x for x in inner.outputs.values() if x.shape == returned.shape and x.ndim]
        if alike and returned.is_floating_point() and not any(part_given(x, returned, False) for x in alike):
            return True
    return False


def _is_within(call: Call, outer: Call) -> bool:
    return any(outer.place in lineage.calls for lineage in call.lineages.values())


def _outside(layer: str, lineages: Iterable[Lineage]) -> set[str]:
    return {name for lineage in lineages for name in lineage.weights if not name.startswith(f"{layer}.")}


def _parameters(module: nn.Module, names: Iterable[str]) -> list[str]:
    return sorted(dict(module.named_parameters(remove_duplicate=False)).keys() & set(names))


def _no_place(old: nn.Module, new: Route, reason: str) -> ExtendError:
    name = type(new.module).__name__
    return ExtendError(
        f"{name}.{new.entry.name} {reason}, so a plain {type(old).__name__} has no place in it. Give the old model as "
        f"a {name} too, or set io=ModelIO(model=...) to the layer whose output it should be compared with."
    )
