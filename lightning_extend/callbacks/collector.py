"""The one collector of what a module's step computes, which serves all monitors that see the same batches."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import LightningModule
from torch import Tensor

from ..analysis.outputs import shared_outputs
from ..analysis.route import (
    STEPS,
    Reading,
    Recording,
    Route,
    Strayed,
    copy_of,
    find_route,
)
from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.random_state import RandomState, drawing_apart
from ..logs import Fallbacks
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..reporting.terminal import progress
from ..runtime import internals
from ..runtime.loaders import Pass, precision, val_loaders
from ..runtime.shards import counting_once
from ..torch_internals import is_compiled
from .old_model import OldModel
from .sampling import as_in_validation


class Wants(NamedTuple):
    """What a monitor needs of each batch.

    Attributes:
        target: Whether it counts with targets, and so needs them in at least one loader.
        other_outputs: Whether it reads outputs other than the scores.
    """

    scores: bool = True
    target: bool = True
    other_outputs: bool = False
    layers: Sequence[str] = ()
    old_model: OldModel | None = None


class Subscriber(Protocol):
    def wants(self, pl_module: LightningModule) -> Wants: ...

    def update(self, loader: str, new: Reading, old: Reading | None, pl_module: LightningModule) -> None: ...


@dataclass
class _Run:
    """One route on one batch. ``heard`` is the recording of the Trainer's own step, where that can serve."""

    route: Route
    heard: Recording | None = None


class Collector:
    """Reads each batch once with the new model and once with each old one, and hands the readings to the monitors.

    The route is traced anew in each round, on each loader's first batch, because a step may change with its weights.
    """

    def __init__(self, monitors: Sequence[Subscriber], pl_module: LightningModule, io: ModelIO) -> None:
        self.monitors = monitors
        self.module = pl_module
        self.io = io
        self.loaders: dict[str, Any] = {}
        self._fallbacks = Fallbacks()
        self._listening = ExitStack()
        self._routes: dict[str, list[Route]] = {}
        # Whether our module's model may return more of the base's outputs than its step.
        self._may_share_outputs = True

    # In the Trainer's own loop.

    def begin_round(self) -> None:
        self.loaders, in_turn = internals.running_loaders(self.module.trainer)
        if not in_turn:
            name = type(self.monitors[0]).__name__
            raise ExtendError(f"{name} needs the loaders one by one: give a plain list or dict of them.")
        self._begin(self.monitors, len(self.loaders))
        self._unpadded = counting_once(self.module.trainer)
        self._runs: list[_Run] = []

    def before_step(self, batch: Any, loader_index: int) -> None:
        if batch is None:  # A collate function has dropped it.
            return
        name = list(self.loaders)[loader_index]
        with precision(self.module.trainer):
            self._runs = [_Run(route) for route in self._routes_for(name, loader_index, batch)]
        self._batch = batch if isinstance(self.module, ExtendModule) else copy_of(batch)
        self._random = self._random_state(self._runs)
        for run in self._runs:
            if self._can_listen(run.route):
                run.heard = self._listening.enter_context(run.route.listening())

    def after_step(self, outputs: Any, loader_index: int) -> None:
        self.stop_listening()
        if not self._runs:
            return
        name = list(self.loaders)[loader_index]
        with precision(self.module.trainer):
            new, old = self._read(loader_index, self._runs, self._batch, self._random, outputs)
        size = self._runs[0].route.size_of(self._batch)
        rows = self._unpadded(name, self.loaders[name], size)
        if rows < size:
            new = new.first(rows, size)
            old = {model: reading.first(rows, size) for model, reading in old.items()}
        self._deliver(name, new, old)
        self._batch = None
        self._runs = []

    def stop_listening(self) -> None:
        self._listening.close()

    def forget_batches(self) -> None:
        """A route holds the batch that it was traced on."""
        self.stop_listening()
        self._routes, self._runs, self._batch = {}, [], None

    def _can_listen(self, route: Route) -> bool:
        if route.entry.name != self._steps()[0]:
            return False
        if route.plan.needs_functions:
            reason = "it computes its scores or their target outside any layer"
        elif internals.is_compiled(self.module) or any(map(is_compiled, self.module.modules())):
            reason = "listening would change the compiled graph"
        else:
            return True
        what = f"reusing what {type(self.module).__name__}.{route.entry.name} computes, and runs each batch again"
        self._fallbacks.give_up(what, f"{reason}. That costs only time, and changes no figure")
        return False

    # In a pass of its own.

    def measure(self, monitors: Sequence[Subscriber], loader: Any) -> None:
        """A pass over ``loader``, a dict of them, or else the validation loaders, for some of the monitors."""
        trainer = self.module.trainer
        loaders = val_loaders(trainer)
        known = list(loaders)
        limit = trainer.limit_val_batches
        if loader is not None:
            loaders = {str(name): x for name, x in loader.items()} if isinstance(loader, Mapping) else {"0": loader}
            limit = 1.0
        self._begin(monitors, len(loaders))
        for position, name in enumerate(loaders):
            index = _loader_index(name, position, known)
            batches = Pass(loaders[name], trainer, "val", index, limit=limit)
            for batch in progress(batches, type(monitors[0]).__name__):
                with as_in_validation(trainer):
                    runs = [_Run(route) for route in self._routes_for(name, index, batch)]
                    new, old = self._read(index, runs, batch, self._random_state(runs))
                self._deliver(name, new, old)

    # One batch.

    def _begin(self, monitors: Sequence[Subscriber], loaders: int) -> None:
        self._wants = {monitor: monitor.wants(self.module) for monitor in monitors}
        self._needs_labels = loaders == 1 and any(wants.target for wants in self._wants.values())
        self._routes = {}

    def _steps(self) -> Sequence[str]:
        return ("test_step", *STEPS) if self.module.trainer.testing else STEPS

    def _routes_for(self, name: str, loader_index: int, batch: Any) -> list[Route]:
        if name not in self._routes:
            self._routes[name] = self._find_routes(loader_index, batch)
        return self._routes[name]

    def _find_routes(self, loader_index: int, batch: Any) -> list[Route]:
        """One route, or two if the step that computes the scores does not run the wanted layers."""
        wanted = self._wants.values()
        layers = list(dict.fromkeys(layer for wants in wanted for layer in wants.layers))
        find = partial(find_route, self.module, batch, self.io, transferred=True, fallbacks=self._fallbacks)
        find = partial(find, steps=self._steps(), loader_index=loader_index)
        if not any(wants.scores for wants in wanted):
            return [find(scores=False, layers=layers)]
        target = any(wants.target for wants in wanted)
        route = find(target=target)
        if not layers:
            return [route]
        joint = find(target=target, layers=layers) if route.ran.keys() >= set(layers) or not route.is_step else None
        if joint is not None and joint.entry.name == route.entry.name:
            return [joint]
        return [route, find(scores=False, layers=layers)]

    def _random_state(self, runs: list[_Run]) -> RandomState | None:
        """A step may draw random numbers to prepare its inputs, and every pass over the batch must get the same."""
        return RandomState.now(self.module.device) if any(run.route.is_step for run in runs) else None

    def _read(
        self, index: int, runs: list[_Run], batch: Any, random: RandomState | None, outputs: Any = None
    ) -> tuple[Reading, dict[OldModel, Reading]]:
        try:
            readings = [self._read_by(run, batch, random, outputs) for run in runs]
        except Strayed:  # The step took another branch on this batch, which so needs a trace of its own.
            runs = [_Run(route) for route in self._find_routes(index, batch)]
            readings = [self._read_by(run, batch, random, outputs) for run in runs]
        (new, old), *more = readings
        for more_new, more_old in more:
            new.layers |= more_new.layers
            for model in old:
                old[model].layers |= more_old[model].layers
        if any(wants.target for wants in self._wants.values()):
            new.target = runs[0].route.target_of(new)
        if new.target is None and self._needs_labels:
            new.target = self.io.get_target(batch)  # This raises, and says what the batch holds.
        return new, old

    def _read_by(
        self, run: _Run, batch: Any, random: RandomState | None, outputs: Any
    ) -> tuple[Reading, dict[OldModel, Reading]]:
        route = run.route
        if isinstance(self.module, ExtendModule) and outputs is not None:
            fed = self.io.get_inputs(batch, route.module)
            old = self._read_old(route, batch, fed, random)
            new = self._from_our_step(outputs, route, batch, fed, old)
            if new is None:
                new = route.read(batch)
                self._may_share_outputs = any(shared_outputs(new, reading) for reading in old.values())
            return new, old
        if run.heard is None:
            with drawing_apart(self.module.device, random):
                recording = route.record(batch)
        else:
            recording = run.heard
            route.complete(recording, route.given_target(batch), route.size_of(batch))
        if recording.fed is None:
            raise Strayed(f"On this batch {type(self.module).__name__} did not run the layer that it ran first before.")
        return recording.reading, self._read_old(route, batch, recording.fed, random)

    def _read_old(self, route: Route, batch: Any, fed: Inputs, random: RandomState | None) -> dict[OldModel, Reading]:
        models = dict.fromkeys(wants.old_model for wants in self._wants.values() if wants.old_model is not None)
        with drawing_apart(self.module.device, random):
            return {model: model.read(route, batch, fed) for model in models}

    def _from_our_step(
        self, outputs: Any, route: Route, batch: Any, fed: Inputs, old: dict[OldModel, Reading]
    ) -> Reading | None:
        """What one of our modules' steps returned, unless something that is wanted is not in it."""
        if not isinstance(outputs, Mapping) or not isinstance(outputs.get("scores"), Tensor):
            return None
        has_several_outputs = self._may_share_outputs and any(len(reading.outputs) > 1 for reading in old.values())
        if has_several_outputs and any(wants.other_outputs for wants in self._wants.values()):
            return None
        reading = Reading(outputs["scores"], target=route.given_target(batch), mask=fed.mask)
        if not isinstance(self.module, AddOutput):
            return reading
        return replace(reading, outputs={self.module.name: outputs["new"]}) if "new" in outputs else None

    def _deliver(self, name: str, new: Reading, old: dict[OldModel, Reading]) -> None:
        for monitor, wants in self._wants.items():
            monitor.update(name, new, None if wants.old_model is None else old[wants.old_model], self.module)


def _loader_index(name: str, position: int, known: list[str]) -> int:
    """The ``dataloader_idx`` for a loader of a callback's own. A step expects only those that the Trainer gives."""
    if name in known:
        return known.index(name)
    return position if position < len(known) or not known else 0
