"""The old model that the monitors compare with, run at most once for each distinct batch."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ..activations.cache import BatchCache
from ..activations.store import Store
from ..analysis.route import Reading, Route, model_in, route_of_old_model, tensors_of
from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.guard import named_tensors
from ..modules.base import ExtendModule
from ..torch_internals import is_scripted, own_buffers, own_children, own_parameters, with_tables

CACHE_GIB = 1


class OldModel:
    """Reads a batch as the new model did. Readings are kept by the whole batch, on which a row's bits depend."""

    def start(self, pl_module: LightningModule) -> None:
        """Once per run, when the module has its weights and its device."""
        self._forget_readings()

    def leave_device(self) -> None:
        """When a run has ended, well or not. The callback outlives it, and must hold no memory of a GPU."""
        self._forget_readings()

    def _forget_readings(self) -> None:
        self._cache = BatchCache(self._work, Store(CACHE_GIB))
        self._packings: dict[Hashable, _Packing] = {}
        self._asked: tuple[Route, Any] | None = None

    def end_round(self) -> None:
        self._cache.end_epoch()

    def read(self, route: Route, batch: Any, fed: Inputs) -> Reading:
        """``route`` is the new model's, and ``fed`` is what its first layer got from the batch."""
        self._asked = (route, batch)
        given = [x for x in tensors_of(batch).values() if x.ndim] if route.is_step else []
        # A step may prepare the same batch in another way each time.
        prepared = [x for x in fed.tensors if not any(_is_equal(x, other) for other in given)]
        key = Inputs((*given, *prepared, *fed.others, *fed.kwargs, repr(_signature(route))), {})
        kept = self._cache(key, key)
        return self._packings[_signature(route), len(kept)].reading(kept)

    def _work(self, key: Inputs) -> list[Tensor]:
        assert self._asked is not None
        route, batch = self._asked
        reading = self._run(route, batch)
        packing = _Packing(reading)
        tensors = packing.tensors(reading)
        self._packings[_signature(route), len(tensors)] = packing
        return tensors

    def _run(self, route: Route, batch: Any) -> Reading:
        raise NotImplementedError


class SeparateModel(OldModel):
    """A model of its own: a copy of the user's ``reference=``, or else the base of one of our modules."""

    def __init__(self, reference: nn.Module | None) -> None:
        self._reference = reference

    def start(self, pl_module: LightningModule) -> None:
        super().start(pl_module)
        self._module = pl_module
        self._model: nn.Module | None = None
        self._routes: dict[Hashable, Route] = {}

    def leave_device(self) -> None:
        super().leave_device()
        self._model, self._routes = None, {}
        if self._reference is not None:
            self._reference.cpu()

    def _run(self, route: Route, batch: Any) -> Reading:
        if self._model is None:
            with torch.inference_mode(False):
                self._model = self._placed(self._module)
        dtype = _dtype_of(self._model)
        if self._reference is None and dtype not in (None, _dtype_of(route.module)):
            # The module was cast after its fit, and its inputs with it. Its base still takes the earlier dtype.
            batch = route.inputs(batch).map(lambda x: x.to(dtype) if x.is_floating_point() else x)
        if _signature(route) not in self._routes:
            self._routes[_signature(route)] = route_of_old_model(self._model, route, batch, transferred=True)
        return self._routes[_signature(route)].read(batch)

    def _placed(self, pl_module: LightningModule) -> nn.Module:
        """The old model, on the module's device and at the Trainer's precision."""
        model = self._reference
        if model is None:
            assert isinstance(pl_module, ExtendModule)
            model = pl_module.unchanged_base()
        if isinstance(model, type(pl_module)):
            model.trainer = pl_module.trainer  # Its step may ask for it.
        return pl_module.trainer.precision_plugin.convert_module(model).to(pl_module.device)


class ModuleBeforeFit(OldModel):
    """A user's module as ``fit`` found it: a copy of every weight and buffer, and of each submodule's attributes.

    A deep copy would not do. It fails on an open file or a lock, and its closures and compiled ``forward`` go on
    calling the live module, which would hide any drift.

    Args:
        changed: What ``changed()`` gave when the module's present weights were saved.
    """

    def __init__(self, pl_module: LightningModule, changed: Mapping[str, Tensor], io: ModelIO) -> None:
        self.module = pl_module
        self._states: list[tuple[nn.Module, dict[str, Any]]] = []
        tied: dict[int, object] = {}
        for part in pl_module.modules():
            if not is_scripted(part):
                self._states.append((part, _attributes_copied(part, tied)))
            elif list(part.parameters()):
                raise ExtendError(
                    "Cannot keep the earlier state of a TorchScript module. Give the old model as reference=."
                )
        with self._swapped_in():
            tensors = named_tensors(pl_module)
            if not changed.keys() <= tensors.keys():  # The checkpoint names them as the module's model does.
                tensors = named_tensors(model_in(pl_module, io)) | tensors
            for name in changed.keys() & tensors.keys():
                tensors[name].data = changed[name].to(tensors[name], copy=True)

    def start(self, pl_module: LightningModule) -> None:
        super().start(pl_module)
        trainer, device = pl_module.trainer, pl_module.device
        with self._swapped_in():
            pl_module.trainer = trainer
            pl_module.to(device)

    def leave_device(self) -> None:
        super().leave_device()
        self._follow_live_devices()
        with self._swapped_in():
            self.module.cpu()

    def changed(self) -> dict[str, Tensor]:
        """The earlier values of the tensors that have changed since. A checkpoint holds the others already."""
        live = named_tensors(self.module)
        with self._swapped_in():
            before = named_tensors(self.module)
        return {
            name: tensor.detach()
            for name, tensor in before.items()
            if name not in live or not torch.equal(tensor, live[name].to(tensor))
        }

    def _run(self, route: Route, batch: Any) -> Reading:
        self._follow_live_devices()
        with self._swapped_in():
            return route.read(batch)

    def _follow_live_devices(self) -> None:
        """A tensor that is a plain attribute moves only when one of the user's hooks moves it."""
        for part, state in self._states:
            for name, live in vars(part).items():
                if isinstance(live, Tensor) and isinstance(state.get(name), Tensor):
                    state[name] = state[name].to(live.device)

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        """Meanwhile the module is as it was."""
        live = [(part, vars(part)) for part, _ in self._states]
        now = vars(self.module)
        try:
            for part, state in self._states:
                object.__setattr__(part, "__dict__", state)
            # A step may need what the module's hooks have set up since, such as a list for its outputs.
            tables = (own_parameters(self.module), own_buffers(self.module), own_children(self.module))
            added = [key for key in now if key not in vars(self.module) and not any(key in table for table in tables)]
            vars(self.module).update({key: now[key] for key in added})
            yield
        finally:
            for part, state in live:
                object.__setattr__(part, "__dict__", state)


class _Packing:
    """Where a reading's tensors are in a flat list, which is what the cache keeps."""

    def __init__(self, reading: Reading) -> None:
        self._outputs = list(reading.outputs)
        self._layers = list(reading.layers)
        self._path = reading.path
        self._has_own_scores = reading.scores is not None and reading.path is None
        self._several_heads = reading.several_heads

    def tensors(self, reading: Reading) -> list[Tensor]:
        tensors = [*reading.outputs.values(), *reading.layers.values()]
        if self._has_own_scores:
            assert reading.scores is not None
            tensors.append(reading.scores)
        return tensors

    def reading(self, tensors: list[Tensor]) -> Reading:
        outputs = dict(zip(self._outputs, tensors, strict=False))
        layers = dict(zip(self._layers, tensors[len(outputs) :], strict=False))
        scores = tensors[-1] if self._has_own_scores else outputs.get(self._path)  # type: ignore[arg-type]
        return Reading(scores, outputs, self._path, layers, several_heads=self._several_heads)


def _signature(route: Route) -> Hashable:
    """Two routes with the same signature compute the same from a batch."""
    return route.entry.name, getattr(route.entry, "loader_index", 0), route.plan


def _attributes_copied(part: nn.Module, tied: dict[int, object]) -> dict[str, Any]:
    attributes = {key: copy.copy(x) if isinstance(x, dict | list | set) else x for key, x in vars(part).items()}
    buffers = {key: x if x is None else x.detach().clone() for key, x in own_buffers(part).items()}
    return with_tables(attributes, parameters=copy.deepcopy(own_parameters(part), tied), buffers=buffers)


def _dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def _is_equal(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device) and torch.equal(x, y)
