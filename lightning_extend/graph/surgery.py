"""Inserting a layer into a trained network without changing what it computes.

The layer before it, its host, gets a ``forward`` on the instance that also calls the new layer. So the model keeps its
class and every name, and a tap on the host reads what the next layer gets. Hooks would do the same, but they push
torch's transformer layers off their fast path, which changes output bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Inputs, bind, tensors_in
from ..errors import ExtendError, listing
from ..torch_internals import own_children, tree_flatten, tree_unflatten
from .copying import check_independent
from .modes import device_of, evaluating, private_copy
from .noise import Baseline
from .recurrent import differentiable
from .residual import Residual, Shape, plan_residual
from .survey import CONTAINERS, Survey
from .taps import INPUT, find_layer, layer_of, tapped

# It picks from what a model returns the tensors that a new layer must be able to change.
PickOutputs = Callable[[Any], Sequence[Tensor]]


@dataclass(frozen=True)
class Insertion:
    """Where a new layer is and what it is like: all that rebuilding it needs, as JSON values."""

    place: str
    name: str
    shape: Shape


def insert_layer(model: nn.Module, after: str | None, example: Any, block: nn.Module | None = None) -> nn.Module:
    """A copy of ``model``, in eval mode, with one more layer and bit for bit the same outputs on ``example``.

    Args:
        model: Any module. It is not changed, and its layers keep their names in the copy.
        after: The layer whose output the new one takes; ``"<layer>:input"`` for its input; None for the first layer's.
        example: An input: a tensor, a tuple of arguments or a mapping of them.
        block: Your own layer, which must keep its input's shape. A copy is added to that input through a gate that
            starts at zero. By default a two-layer perceptron, or two convolutions on a feature map.
    """
    grown = private_copy(model)
    inputs = bind(grown, example).map(lambda x: x.to(device_of(grown)))
    check_independent(grown, model, inputs)
    insert(grown, after, inputs, block)
    return grown


def all_outputs(output: Any) -> list[Tensor]:
    return list(tensors_in(output).values())


def insert(
    model: nn.Module,
    after: str | None,
    inputs: Inputs,
    block: nn.Module | None = None,
    outputs: PickOutputs = all_outputs,
) -> Insertion:
    """Inserts in place, and checks that no output moved and that ``outputs`` give the new layer a gradient."""
    inputs = inputs.map(lambda x: x.to(device_of(model)))
    survey = Survey(model, inputs)
    place = _place(survey, after, outputs)
    _, found = survey.read([place])
    value = found[place]
    before = Baseline(model, lambda: _outputs(model, inputs))
    with torch.inference_mode(False):
        shape = plan_residual(survey, place, value, block)
        insertion = Insertion(place, _free_name(model, place), shape)
        attach(model, insertion, block).adapt(value)
    moved = before.moved() or [key for key, x in before.values.items() if x.isnan().any()]
    if moved:
        names = listing(key or "output" for key in moved)
        raise ExtendError(
            f"A layer after {place!r} would change {names}. Look for values that are not finite, or for "
            f"randomness that eval mode leaves on; or choose another place, such as {_choices(survey, outputs)}."
        )
    return insertion


def attach(model: nn.Module, insertion: Insertion, block: nn.Module | None = None) -> Residual:
    """Adds the described layer, untrained. Needs no data."""
    layer = Residual(insertion.shape, block).to(device_of(model)).eval()
    holder, _, name = insertion.name.rpartition(".")
    find_layer(model, holder).add_module(name, layer)
    host = find_layer(model, layer_of(insertion.place))
    vars(host)["forward"] = _Detour(host, layer, insertion.place.endswith(INPUT))
    return layer


def places(survey: Survey, taps: Sequence[str], outputs: PickOutputs = all_outputs) -> list[str]:
    """Those of ``taps`` that can take a layer: they run once, on floats, and ``outputs`` have a gradient there."""
    taps = [tap for tap in taps if _problem(survey, tap) is None]
    with torch.inference_mode(False):
        probes = {tap: torch.zeros((), device=device_of(survey.model), requires_grad=True) for tap in taps}

    def probed(tap: str, value: Any) -> Any:
        return _on_first_tensor(lambda x: x + probes[tap], value) if tap in probes else value

    def listener(name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = probed(name + INPUT, (args, kwargs))
        return probed(name, forward(*args, **kwargs))

    with tapped(survey.model, taps) as installed:

        def run(inputs: Inputs) -> Sequence[Tensor]:
            return outputs(installed.listen(survey.model, inputs, listener))

        found = reached(survey.model, run, survey.inputs, [*probes.values()])
    return [tap for tap, used in zip(taps, found, strict=True) if used]


def reached(
    model: nn.Module, run: Callable[[Inputs], Sequence[Tensor]], inputs: Inputs, leaves: Sequence[Tensor]
) -> list[bool]:
    """For each leaf, whether a gradient flows to it from what ``run``, a pass of ``model``, returns."""
    with torch.inference_mode(False), torch.enable_grad(), differentiable(model):
        totals = [x.sum() for x in run(inputs.map(Tensor.clone)) if x.requires_grad]
        if not totals or not leaves:
            return [False] * len(leaves)
        return [gradient is not None for gradient in torch.autograd.grad(totals, leaves, allow_unused=True)]


def _place(survey: Survey, after: str | None, outputs: PickOutputs) -> str:
    if after is None:
        after = next((tap for tap in survey.points if layer_of(tap)), INPUT)
    if not isinstance(after, str):
        raise ExtendError(f"after={after!r} must be a layer's name, such as {_choices(survey, outputs)}, or None.")
    find_layer(survey.model, layer_of(after))
    if not places(survey, [after], outputs):
        problem = _problem(survey, after) or "does not lead to the output by any path with a gradient"
        raise ExtendError(
            f"No layer can go at {after!r}: it {problem}. These places can take one: {_choices(survey, outputs)}."
        )
    return after


def _problem(survey: Survey, tap: str) -> str | None:
    if not layer_of(tap) and any(not isinstance(child, Residual) for child in survey.model.children()):
        return "is the whole model, not one of its layers"
    return survey.problem(tap)


def _choices(survey: Survey, outputs: PickOutputs) -> str:
    return listing(places(survey, survey.layers(), outputs), 40) or "none"


def _outputs(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    with evaluating(model):
        return tensors_in(inputs.map(Tensor.clone).run(model))  # cloned, as a first layer may work in place


def _free_name(model: nn.Module, place: str) -> str:
    """The new layer is a child of its host; or, since a container runs and counts its children, of the nearest one."""
    path = [layer_of(place)]
    holder = find_layer(model, path[0])
    while isinstance(holder, CONTAINERS) and len(holder):
        children = list(own_children(holder).items())
        name, holder = children[0] if place.endswith(INPUT) else children[-1]
        path.append(name)
    if isinstance(holder, CONTAINERS):
        raise ExtendError(f"{'.'.join(path)!r} is an empty container. Choose the layer before it.")
    names = (f"inserted_{number}" for number in count())
    path.append(next(name for name in names if not hasattr(holder, name)))
    return ".".join(filter(None, path))


def _on_first_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    leaves, structure = tree_flatten(value)
    first = next((i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)), None)
    if first is None:
        raise ExtendError(
            f"A layer cannot be put into a {type(value).__name__}. Choose the layer that made its tensor."
        )
    leaves[first] = function(leaves[first])
    return tree_unflatten(leaves, structure)


class _Detour:
    """A host's forward, with a new layer before or after it. Copies and pickles along with the model."""

    def __init__(self, host: nn.Module, layer: Residual, before: bool) -> None:
        self.host, self.layer, self.before = host, layer, before
        self.previous = vars(host).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # the name by which ``inspect`` finds the signature
        return self.previous if self.previous is not None else type(self.host).forward.__get__(self.host)

    @property
    def __code__(self) -> CodeType:  # torch.export reads it from a root's forward
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.before:
            args, kwargs = _on_first_tensor(self.layer, (args, kwargs))
            return self.__wrapped__(*args, **kwargs)
        return _on_first_tensor(self.layer, self.__wrapped__(*args, **kwargs))
