"""The structure of added layers: a private network with new layers in it, and which of its weights train."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ...analysis.growth import Growth
from ...batches import Inputs
from ...errors import ExtendError, check_choice, listing
from ...graph.modes import device_of, private_copy
from ...graph.surgery import Insertion, attach, insert
from ...model.extended import ExtendedModel
from ...model.links import Link
from ..data import TrainingData
from ..goal import Goal
from ..state import ModelState

Trainable = Literal["layer", "all"]
CacheMode = Literal["auto", False]


@dataclass(eq=False)
class LayerState(ModelState):
    """``untrained`` has the new layers' first weights, with which the network computes the previous function."""

    insertions: list[Insertion] = field(default_factory=list)
    untrained: dict[str, Tensor] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [insertion.name for insertion in self.insertions]

    @property
    def trained(self) -> bool:
        now = self.model.state_dict()
        return any(isinstance(x, Tensor) and not x.equal(now[key].cpu()) for key, x in self.untrained.items())


class Development(NamedTuple):
    """Fresh rows that judge one step of growth, and the record that the step joins."""

    loader: Iterable[Any]
    record: Growth


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerGoal(Goal):
    """The fields are the arguments of ``AddLayer``. ``block`` is a pattern, of which each place gets a copy."""

    after: list[str | None]
    block: nn.Module | None
    links: list[Link]
    force: bool
    development: Development | None = None

    def __post_init__(self) -> None:
        check_choice("trainable", self.trainable, Trainable)
        check_choice("cache", self.cache, CacheMode)
        if not 0 <= self.distill < math.inf:
            raise ExtendError(f"distill={self.distill!r} must be a finite weight, zero or more.")
        if not all(isinstance(link, Link) for link in self.links):
            raise ExtendError("links= must be a list of lx.Link.")
        if not self.task.decides and any(link.where == "previous_right" for link in self.links):
            raise ExtendError("A regression is never exactly right. Give the link a function as where=.")

    def build(self, state: ModelState, example: Inputs) -> LayerState:
        def scores(output: Any) -> list[Tensor]:
            return [self.io.get_scores(output)]

        model = private_copy(state.original)
        insertions = [insert(model, place, example, self.block, scores) for place in self.after]
        on_device = example.example().map(lambda x: x.detach().to(device_of(model), copy=True))
        return replace(self._holding(state, model, insertions), example=on_device)

    def draft(self, state: ModelState, data: TrainingData) -> LayerState:
        assert isinstance(state, LayerState)
        inputs = data.first_of(shuffle=True).inputs
        if not state.built:
            return self.build(state, inputs)
        drafted = self._holding(state, private_copy(state.model), state.insertions)
        return replace(
            drafted, untrained=state.untrained, last_step=state.last_step, example=inputs.example().map(Tensor.clone)
        )

    def _holding(self, state: ModelState, model: nn.Module, insertions: list[Insertion]) -> LayerState:
        layers = {insertion.name: model.get_submodule(insertion.name) for insertion in insertions}
        if self.trainable == "layer":
            learned = nn.ModuleDict({"layers": nn.ModuleList(layers.values())})
        elif isinstance(model, ExtendedModel):  # It would keep its parts out of train mode.
            learned = nn.ModuleDict(dict(model.named_children()))
        else:
            learned = nn.ModuleDict({"network": model})
        untrained = {f"{name}.{key}": x for name, layer in layers.items() for key, x in weights_on_host(layer).items()}
        return LayerState(
            state.original, model, learned, behaviour=state.behaviour, insertions=insertions, untrained=untrained
        )

    def check_ready(self, state: ModelState) -> None:
        if not state.built:
            raise ExtendError("The new layer does not exist yet. Give example=, or fit first.")

    def export(self, state: ModelState, native: bool, example: Any) -> tuple[nn.Module, list[str]]:
        if native:
            raise ExtendError("The base's own code has no place for a new layer. Export as a program or as ONNX.")
        return restore_flags(private_copy(state.model), state.original), []

    def describe(self, state: ModelState) -> dict[str, Any]:
        assert isinstance(state, LayerState)
        return {"trainable": self.trainable, "task": self.task.name, "layers": list(map(asdict, state.insertions))}

    def rebuild(self, state: ModelState, description: dict[str, Any]) -> LayerState:
        assert isinstance(state, LayerState)
        if description["trainable"] != self.trainable:
            raise ExtendError(f"This was saved with trainable={description['trainable']!r}. Give the module the same.")
        insertions = [Insertion(**layer) for layer in description["layers"]]
        self._check_block(insertions)
        if state.built and insertions == state.insertions:
            return state
        model = private_copy(state.original)
        for insertion in insertions:
            attach(model, insertion, self.block)
        return replace(self._holding(state, model, insertions), example=state.example)

    def _check_block(self, insertions: list[Insertion]) -> None:
        given = None if self.block is None else type(self.block).__name__
        wanted = {insertion.shape["block"] for insertion in insertions} - {given}
        if None in wanted:
            raise ExtendError("This was saved with the built-in layer. Leave block= out.")
        if wanted:
            raise ExtendError(
                f"This was saved with your own block, a {listing(wanted)}, and code is never saved. Give one as block=."
            )


def weights_on_host(module: nn.Module) -> dict[str, Tensor]:
    return {key: x.to("cpu", copy=True) if isinstance(x, Tensor) else x for key, x in module.state_dict().items()}


def restore_flags(model: nn.Module, original: nn.Module) -> nn.Module:
    """``requires_grad`` selects kernels, and so changes output bits, even under ``no_grad``."""
    flags = {name: p.requires_grad for name, p in original.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags.get(name, True))
    return model
