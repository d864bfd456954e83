"""The ways into a module, its steps and its forward, and how to take one without leaving a trace."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, cast, runtime_checkable

from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from ...batches import Inputs, ModelIO, tensors_in
from ...graph.modes import device_of, evaluating, unwrapped
from ...graph.random_state import drawing_apart
from ...graph.state import restoring
from ...torch_internals import tree_map_only

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@runtime_checkable
class ExtendsAModel(Protocol):
    """This package's own LightningModules, which lie above it in the layout. Their steps compute what they serve."""

    def unchanged_base(self) -> nn.Module: ...

    def export(self) -> nn.Module: ...


def plain_model(module: nn.Module) -> nn.Module:
    """The model that one of this package's modules would serve. Any other module is its own model."""
    module = unwrapped(module)
    return cast(nn.Module, module.model) if isinstance(module, ExtendsAModel) else module


class Forward:
    """Calls a model on the inputs that ``io`` finds in a batch."""

    name = "forward"

    def __init__(self, model: nn.Module, io: ModelIO) -> None:
        self.model = model
        self.io = io

    def inputs(self, batch: Any) -> Inputs:
        """A copy, because a model may write to its input."""
        device = device_of(self.model)
        return self.io.get_inputs(batch, self.model).map(lambda x: x.to(device, copy=True))

    arguments = inputs

    def transferred(self, batch: Any) -> Any:
        """A forward is called as it is served, without a LightningModule's hooks."""
        return batch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class Step:
    """Calls a LightningModule's step on a whole batch.

    Args:
        example: A batch that the step takes. Others are given its form.
        transfers: Whether to apply the module's transfer hooks, because no Trainer has.
    """

    def __init__(
        self, module: nn.Module, name: str, io: ModelIO, example: Any, loader_index: int, transfers: bool
    ) -> None:
        self.module = module
        self.name = name
        self.io = io
        self.example = example
        self.loader_index = loader_index
        self.transfers = transfers and any(overrides(module, hook) for hook in TRANSFER_HOOKS)
        self._indices = _indices(getattr(module, name), loader_index)
        self._shell = self.transferred(example)

    def transferred(self, batch: Any) -> Any:
        """The batch as the step would get it from a Trainer."""
        batch = as_batch(batch)
        if isinstance(batch, tuple | list) and isinstance(self.example, tuple | list):
            # Training batches often have an index that validation batches lack, or the reverse.
            if len(batch) != len(self.example):
                batch = _filled_up(batch, self.example)[: len(self.example)]
        elif self.io.has_target(self.example) and not self.io.has_target(batch):
            batch = _filled_up(batch, self.example)
        if not self.transfers:
            return batch
        module: Any = self.module
        batch = module.on_before_batch_transfer(copy_of(batch), self.loader_index)
        batch = module.transfer_batch_to_device(batch, device_of(module), self.loader_index)
        return module.on_after_batch_transfer(batch, self.loader_index)

    def inputs(self, batch: Any) -> Inputs:
        """A copy, because a step may edit its batch."""
        return self.arguments(self.transferred(batch))

    def arguments(self, transferred: Any) -> Inputs:
        return Inputs((move_data_to_device(_copied(_opened(transferred)), device_of(self.module)),), {})

    def __call__(self, batch: Any, attention_mask: Tensor | None = None) -> Any:
        """The mask is there only for those who pool the layers' outputs."""
        return getattr(self.module, self.name)(_closed(batch, self._shell), *self._indices)


def overrides(module: nn.Module, method: str) -> bool:
    """Whether a LightningModule, of either namespace, has its own version of a method."""
    function = getattr(module, method, None)
    name = getattr(function, "__qualname__", "")
    return function is not None and name.partition(".")[0] not in ("LightningModule", "DataHooks")


def as_batch(batch: Any) -> Any:
    """A model's arguments stand for a batch without labels."""
    if isinstance(batch, tuple | list) and len(batch) == 1 and isinstance(batch[0], Inputs):
        batch = batch[0]
    if not isinstance(batch, Inputs):
        return batch
    return list(batch.args) if batch.args else batch.kwargs


def tensors_of(batch: Any) -> dict[str, Tensor]:
    """The tensors in a batch, by path."""
    return tensors_in(_opened(batch))


def size_of(batch: Any) -> int:
    """The number of examples."""
    return Inputs((_opened(batch),), {}).size


def copy_of(batch: Any) -> Any:
    """A batch with tensors of its own, because a step may edit those that it is given."""
    return _closed(_copied(_opened(batch)), batch)


@contextmanager
def aside(module: nn.Module, parameters: bool = False) -> Iterator[None]:
    """For passes in eval mode that log nothing, after which the module and the random numbers are as they were."""
    with drawing_apart(device_of(module)), restoring(module, parameters), evaluating(module):
        if hasattr(module, "validation_step"):
            # Other ranks may run another number of such passes, so a step must not wait for them.
            vars(module).update(log=_ignore, print=_ignore, all_gather=_gather_alone)
        yield


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _gather_alone(data: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x[None], data)


def _indices(step: Any, loader_index: int) -> list[int]:
    """The batch's and the loader's index, as far as the step takes them."""
    parameters = list(inspect.signature(step).parameters.values())[1:]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return [0, loader_index] if loader_index else [0]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    # With one loader Lightning gives no index for it, so the parameter keeps its default.
    if len(positional) > 1 and (positional[1].default is positional[1].empty or "loader" in positional[1].name):
        return [0, loader_index]
    return [0, loader_index][: len(positional) if loader_index else min(1, len(positional))]


def _opened(batch: Any) -> Any:
    """A batch in plain containers, whose tensors can be copied and cut into rows."""
    if isinstance(batch, Mapping):
        return {key: _opened(value) if isinstance(value, Mapping) else value for key, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(_opened(item) if isinstance(item, Mapping) else item for item in batch)
    if hasattr(batch, "__dict__") and not isinstance(batch, Tensor | tuple | list):
        return dict(vars(batch))
    return batch


def _closed(opened: Any, like: Any) -> Any:
    """The reverse of ``_opened``, in the classes of another batch."""
    if isinstance(like, Mapping):
        items = {key: _closed(x, like[key]) if isinstance(like.get(key), Mapping) else x for key, x in opened.items()}
        if type(like) is dict or not hasattr(like, "update"):
            return items
        batch: Any = copy.copy(like)
        batch.clear()
        batch.update(items)
        return batch
    if type(like) in (tuple, list) and len(like) == len(opened):
        pairs = zip(opened, like, strict=True)
        return type(opened)(_closed(x, other) if isinstance(other, Mapping) else x for x, other in pairs)
    if isinstance(opened, dict) and hasattr(like, "__dict__"):
        batch = copy.copy(like)
        vars(batch).update(opened)
        return batch
    return opened


def _copied(opened: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, opened)


def _filled_up(batch: Any, example: Any) -> Any:
    """A batch without labels in the form of one with them. The scores do not depend on what is filled in."""
    filler = Inputs((_opened(example),), {}).rows([0] * size_of(batch)).args[0]
    if isinstance(filler, dict) and isinstance(batch, Mapping):
        return _closed(filler | dict(batch), example)
    given = list(batch) if isinstance(batch, tuple | list) else [batch]
    if isinstance(filler, dict):
        keys = [key for key, x in filler.items() if isinstance(x, Tensor) and x.ndim == given[0].ndim]
        return _closed(filler | dict(zip(keys, given, strict=False)), example)
    return [*given, *filler[len(given) :]]
