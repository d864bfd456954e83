"""An old and a new model on the same batches, with their classes in one order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import ModelIO, has_forward, one_loader, peek, tensors_in
from ..errors import ExtendError, listing
from ..graph.classifier import class_axis
from ..graph.modes import device_of, unwrapped
from ..graph.noise import is_noise
from ..graph.random_state import drawing_apart
from ..logs import give_up
from ..model.names import class_names_of
from ..reporting.terminal import progress
from ..tasks import MISSING, MULTICLASS, Task
from .route import Reading, Route, find_route, plain_model, route_of_old_model


class Pair:
    """Reads batches with both models.

    Attributes:
        names: The new model's classes, the old ones first. None if neither model names them.
        route: Into the new model, once a batch has been read.
    """

    def __init__(self, old: nn.Module, new: nn.Module, class_names: Sequence[str] | None, io: ModelIO) -> None:
        self.old, self.new, self.io = old, new, io
        self.old_names = _class_names(old)
        new_names = class_names or _class_names(new)
        self.order = old_first(self.old_names, new_names)
        if new_names and self.order is not None:
            new_names = [new_names[index] for index in self.order]
        self.names = new_names or self.old_names
        self.route: Route

    def read(self, loader: Any, task: Task, description: str) -> Iterator[tuple[Reading, Reading]]:
        """The old and the new model's reading of each batch, on the new model's device."""
        first, batches = peek(progress(one_loader(loader), description))
        if first is None:
            return
        self.route = find_route(self.new, first, self.io)
        old_route = route_of_old_model(self.old, self.route, first)
        forwards = self._forwards(first)
        with self.route.aside(), old_route.aside():
            for batch in batches:
                # A step may draw random numbers to prepare its inputs, and both models must get the same.
                with drawing_apart(device_of(self.route.module)):
                    old = old_route.read(batch)
                new = self.route.read(batch)
                for reading, route in zip((old, new), forwards, strict=False):
                    reading.outputs |= {f"forward.{path}".rstrip("."): x for path, x in _outputs(route, batch).items()}
                new.target = self.route.target_of(new)
                assert old.scores is not None and new.scores is not None
                old.scores = old.scores.to(new.scores.device)
                yield old, self.reordered(new, task)

    def _forwards(self, batch: Any) -> list[Route]:
        """Routes to what the two models serve, if that is more than their steps compute."""
        models = [plain_model(model) for model in (self.old, self.new)]
        if not self.route.is_step or "" in self.route.ran or not all(map(has_forward, models)):
            return []
        if type(models[0]) is not type(models[1]):
            return []
        io = replace(self.io, model=None)
        try:
            routes = [find_route(model, batch, io, scores=False, steps=()) for model in models]
            served = _outputs(routes[1], batch)
        except ExtendError as error:
            give_up("comparing what the models' forward returns beside what their step computes", str(error))
            return []
        scores = self.route.read(batch).scores
        is_the_scores = scores is not None and all(is_noise(scores, x, self.new) for x in served.values())
        return [] if is_the_scores else routes

    def reordered(self, reading: Reading, task: Task) -> Reading:
        """The new model's scores and target with the old classes first."""
        scores, target = reading.scores, reading.target
        if self.order is None or scores is None:
            return reading
        axis = class_axis(scores)
        if scores.shape[axis] != len(self.order):
            raise ExtendError(f"The new model has {scores.shape[axis]} scores but {len(self.order)} class names.")
        index = torch.tensor(self.order, device=scores.device)
        if target is not None and task.competes:
            target = MULTICLASS.convert(target)
            MULTICLASS.check(target, len(self.order))
            target = index.argsort()[target.clamp(min=0)].masked_fill(target == MISSING, MISSING)
        elif target is not None:
            target = target.index_select(axis, index)
        return replace(reading, scores=scores.index_select(axis, index), target=target)


def old_first(old: Sequence[str] | None, new: Sequence[str] | None) -> list[int] | None:
    """The new model's class ids with the old classes first, or None if they are in that order."""
    if not old or not new or len(new) < len(old):
        return None
    if list(old) == list(new)[: len(old)] or not set(old) & set(new):
        return None
    unclear = [name for name in old if list(new).count(name) != 1 or list(old).count(name) != 1]
    if unclear:
        raise ExtendError(
            f"The models' classes differ in name or order, and {listing(unclear)} must then be in each exactly once. "
            "Give class_names= with the new model's classes, spelled as the old model spells them."
        )
    ids = {name: index for index, name in enumerate(new)}
    first = [ids[name] for name in old]
    return first + sorted(set(range(len(new))) - set(first))


def _class_names(model: nn.Module) -> list[str] | None:
    return class_names_of(unwrapped(model))


def _outputs(route: Route, batch: Any) -> dict[str, Tensor]:
    return {path: x for path, x in tensors_in(route.record(batch).output).items() if x.ndim}
