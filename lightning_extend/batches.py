"""How a batch reaches a model, and where the scores are in what comes back."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .errors import ExtendError, listing, nearest
from .torch_internals import defines_forward, is_scripted, tree_leaves, tree_map, tree_map_only, without_compile_wrapper

Field = int | str | list[int | str] | Callable[[Any], Any] | None
TARGET_KEYS = ("labels", "label")  # A model never gets these.
OTHER_TARGET_KEYS = ("target", "targets", "y")  # One of these is the target if a batch has none of those.


class Inputs(NamedTuple):
    """The arguments of one forward call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def rows(self, index: Any) -> "Inputs":
        """Some of the examples, by a slice or a list of positions."""
        size = self.size

        def pick(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x[index] if x.ndim and len(x) == size else x
            if _is_column(x) and len(x) == size:
                return x[index] if isinstance(index, slice) else [x[i] for i in index]
            return x

        return Inputs(*tree_map(pick, (self.args, self.kwargs), is_leaf=_is_column))

    def example(self) -> "Inputs":
        """Two rows: enough to see the batch axis, and some models squeeze a single one away."""
        return self.rows([0, min(1, self.size - 1)])

    @property
    def leaves(self) -> list[Any]:
        given = [*self.args, *self.kwargs.values()]
        # A step asks several times, and on a GPU it takes as long as its Python does.
        is_flat = all(isinstance(value, Tensor) for value in given)
        return given if is_flat else tree_leaves(given)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def others(self) -> list[Any]:
        """The arguments that are no tensors."""
        return [leaf for leaf in self.leaves if not isinstance(leaf, Tensor)]

    @property
    def size(self) -> int:
        """The number of examples."""
        for tensor in self.tensors:
            if tensor.ndim:
                return len(tensor)
        raise ExtendError("The inputs hold no tensor. Set io=ModelIO(inputs=...) to take the tensors from a batch.")

    @property
    def mask(self) -> Tensor | None:
        """The attention mask, (examples, tokens)."""
        return self.named("attention_mask")

    def named(self, name: str, default: Any = None) -> Any:
        """A keyword argument, or an item of a mapping that is the first argument."""
        value = self.kwargs.get(name)
        if value is None and self.args and isinstance(self.args[0], Mapping):
            value = self.args[0].get(name)
        return default if value is None else value

    @property
    def width(self) -> int:
        """The number of tokens, padding included, or 0 if there is no attention mask."""
        return self.mask.shape[-1] if isinstance(self.mask, Tensor) else 0


@dataclass(frozen=True)
class ModelIO:
    """Overrides the rules that read a batch and a model's output.

    Each of ``inputs``, ``target``, ``id`` and ``scores`` is an index, a key, a list of them, or a function.

    Args:
        model: The submodule of a LightningModule to call, by name.
        inputs: The model's arguments in a batch. A tuple is passed by position, a mapping by name.
        target: The target in a batch.
        id: The row ids in a batch.
        scores: The scores in the model's output.
        classifier: The name of the layer that makes the scores.
    """

    model: str | None = None
    inputs: Field = None
    target: Field = None
    id: Field = None
    scores: Field = None
    classifier: str | None = None

    def get_model(self, module: nn.Module) -> nn.Module:
        """What to call: the module itself, or its one child with parameters if it has no ``forward``."""
        if self.model is not None:
            modules = dict(module.named_modules(remove_duplicate=False))
            if self.model not in modules:
                raise ExtendError(f"ModelIO(model={self.model!r}) is no submodule. Try {nearest(self.model, modules)}.")
            return modules[self.model]
        if has_forward(module):
            return module
        children = {name: child for name, child in module.named_children() if list(child.parameters())}
        if len(children) != 1:
            raise ExtendError(
                f"{type(module).__name__} has no forward, and its children with parameters are "
                f"{listing(children) or 'none'}. Set io=ModelIO(model=...) to the one to call, or add a forward."
            )
        return next(iter(children.values()))

    def get_inputs(self, batch: Any, model: nn.Module) -> Inputs:
        if isinstance(batch, Inputs):
            return batch
        if self.inputs is not None:
            return bind(model, _pick(batch, self.inputs, "inputs"))
        if isinstance(batch, Mapping):
            return bind(model, self._without_target(batch, model))
        if not isinstance(batch, tuple | list):
            return bind(model, batch)
        if len(batch) <= 2 or (len(batch) == 3 and isinstance(self.id, int)):
            return bind(model, batch[0])
        return self._inputs_of_triple(batch, model)

    def _without_target(self, batch: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
        others = tree_leaves([self.target, self.id, "id"])
        # A decoder may take its target as an argument too.
        if self.target is None and _target_key(batch) not in _signature(model).names:
            others.append(_target_key(batch))
        return {key: batch[key] for key in batch if key not in others}

    def _inputs_of_triple(self, batch: Sequence[Any], model: nn.Module) -> Inputs:
        """The values say what the items are, and the model's signature must agree."""
        signature = _signature(model)
        if _has_mask(batch) and "attention_mask" in signature.names and self.target in (None, 2, -1):
            return Inputs((batch[0],), {"attention_mask": batch[1]})
        fills_forward = isinstance(batch[0], Mapping | tuple | list) or signature.required <= 1
        if _has_index(batch) and fills_forward and self.target in (None, 1):
            return bind(model, batch[0])
        raise ExtendError(
            f"A batch has {len(batch)} items, not (inputs, target), and they are not clearly (inputs, target, index) "
            "or (input_ids, attention_mask, labels). Set io=ModelIO(inputs=..., target=...) to their positions."
        )

    def get_target(self, batch: Any) -> Tensor:
        target = self._find_target(batch)
        if not isinstance(target, Tensor):
            raise ExtendError(
                f"Found no target tensor in a batch ({_describe(batch)}). "
                "Give (inputs, target) or a mapping with 'labels', or set io=ModelIO(target=...)."
            )
        return target

    def _find_target(self, batch: Any) -> Any:
        if self.target is not None:
            return _pick(batch, self.target, "target")
        if isinstance(batch, Mapping):
            return batch.get(_target_key(batch))
        if not isinstance(batch, tuple | list) or not batch:
            return None
        if self.inputs is None and _has_mask(batch):
            return batch[2]
        inputs = 0 if self.inputs is None or callable(self.inputs) else self.inputs
        taken = {place % len(batch) for place in tree_leaves([inputs, self.id]) if isinstance(place, int)}
        return next((item for place, item in enumerate(batch) if place not in taken), None)

    def has_target(self, batch: Any) -> bool:
        try:
            self.get_target(batch)
        except ExtendError:
            return False
        return True

    def get_ids(self, batch: Any) -> list[Any] | None:
        if isinstance(batch, Inputs):
            return None
        if self.id is not None:
            ids = _pick(batch, self.id, "id")
        elif isinstance(batch, Mapping):
            ids = batch.get("id")
        elif self.inputs is None and self.target in (None, 1) and _has_index(batch):
            ids = batch[2]
        else:
            ids = None
        if ids is None:
            return None
        return ids.tolist() if isinstance(ids, Tensor) else list(ids)

    def get_scores(self, output: Any) -> Tensor:
        """The scores in a model's output. Of a model with added outputs, the old ones."""
        scores = output
        if self.scores is not None and not isinstance(output, Tensor):
            if isinstance(output, Mapping) and "old" in output and self.scores not in list(output):
                return self.get_scores(output["old"])
            scores = _pick(output, self.scores, "scores")
        elif isinstance(output, Mapping):
            # "out" is the main output of torchvision's segmentation models.
            key = next((key for key in ("logits", "old", "out") if key in output), None)
            if key is not None:
                return self.get_scores(output[key])
        elif hasattr(output, "logits"):
            scores = output.logits
        elif isinstance(output, tuple | list):  # a loss may come first
            scores = next((item for item in output if isinstance(item, Tensor) and item.ndim), None)
        if not isinstance(scores, Tensor) or not scores.ndim:
            raise ExtendError(
                f"Found no scores in the model's output ({_describe(output)}). Set io=ModelIO(scores=...)."
            )
        return scores


def bind(model: nn.Module, value: Any) -> Inputs:
    """A tensor, tuple or mapping as the arguments that ``model`` takes."""
    if isinstance(value, Inputs):
        return value
    names, _, open_ended = _signature(model)
    if isinstance(value, tuple | list):
        if "attention_mask" in names[1 : len(value)]:
            return Inputs((value[0],), dict(zip(names[1:], value[1:], strict=False)))
        return Inputs(tuple(value), {})
    if not isinstance(value, Mapping):
        return Inputs((value,), {})
    value = {key: value[key] for key in value if key not in TARGET_KEYS}
    tensors = {key: item for key, item in value.items() if isinstance(item, Tensor)}
    named = {key: item for key, item in value.items() if key in names}
    if open_ended and (named or not names):
        return Inputs((), tensors | named)
    if named and names[0] in named:
        return Inputs((), named)
    rest = [item for key, item in tensors.items() if key not in named]
    return Inputs((rest[0],), named) if len(rest) == 1 else Inputs((value,), {})


def has_forward(module: nn.Module) -> bool:
    """The forward of ``nn.Module`` and of ``LightningModule`` only raises."""
    if is_scripted(module):
        return hasattr(module, "forward")
    return defines_forward(module) and type(module).forward.__qualname__ != "LightningModule.forward"


def takes_argument(model: nn.Module, name: str) -> bool:
    return name in _signature(model).names


def one_loader(loaders: Any) -> Any:
    """The batches of a dict or list of loaders in turn. A single loader stays as it is."""
    several = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(several, list | tuple) and all(isinstance(loader, DataLoader) for loader in several):
        return chain.from_iterable(several)
    return loaders


def peek(batches: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first batch, or None if there is none, and all the batches. Those that are None are skipped."""
    rest = (batch for batch in batches if batch is not None)
    first = next(rest, None)
    return first, rest if first is None else chain([first], rest)


def tensors_in(output: Any) -> dict[str, Tensor]:
    """Every tensor in a nested output, by its path. A bare tensor has the path ''."""
    if isinstance(output, Tensor):
        return {"": output}
    if isinstance(output, Mapping):
        items: Any = output.items()
    elif isinstance(output, tuple | list):
        items = enumerate(output)
    else:
        items = vars(output).items() if hasattr(output, "__dataclass_fields__") else ()
    return {f"{key}.{path}".rstrip("."): x for key, item in items for path, x in tensors_in(item).items()}


def _is_column(value: Any) -> bool:
    """A plain list with a value for each example, such as lengths."""
    return isinstance(value, list) and all(isinstance(item, int | float | str) for item in value)


def _target_key(batch: Mapping[str, Any]) -> str | None:
    for key in TARGET_KEYS:
        if key in batch:
            return key
    found = [key for key in OTHER_TARGET_KEYS if key in batch]
    return found[0] if len(found) == 1 else None


def _could_have_mask(batch: Any) -> bool:
    """Whether a batch of three starts with token ids and whole numbers of the same shape."""
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        return False
    if not all(isinstance(item, Tensor) and item.ndim == 2 for item in batch[:2]):
        return False
    return batch[0].shape == batch[1].shape and not batch[0].is_floating_point()


def _has_mask(batch: Any) -> bool:
    """Whether a batch is (input_ids, attention_mask, labels): each row of a mask is one unbroken run of ones."""
    if not _could_have_mask(batch):
        return False
    mask = batch[1].long()
    runs = mask[:, 0] + (mask.diff() == 1).sum(1)
    return bool(((mask == 0) | (mask == 1)).all() and (runs == 1).all())


def _has_index(batch: Any) -> bool:
    """Whether a batch is (inputs, target, index). An index seldom repeats, and then so does the target."""
    if not isinstance(batch, tuple | list) or len(batch) != 3 or _could_have_mask(batch):
        return False
    _, target, index = batch
    if isinstance(index, Tensor) and index.ndim == 1 and not index.is_floating_point():
        index = index.tolist()
    if not isinstance(target, Tensor) or not isinstance(index, tuple | list) or target.shape[:1] != (len(index),):
        return False
    if not all(isinstance(name, int | str) for name in index):
        return False
    row_of = {name: row for row, name in enumerate(index)}
    if len(row_of) == len(index):
        return True
    return 2 * len(row_of) >= len(index) and torch.equal(target, target[[row_of[name] for name in index]])


class _Signature(NamedTuple):
    names: list[str]
    required: int  # How many of them have no default.
    open_ended: bool  # Whether it takes any keyword.


def _signature(model: nn.Module) -> _Signature:
    # A wrapper that passes its arguments on names the module that receives them.
    receiver = without_compile_wrapper(getattr(model, "receiver", model))
    if is_scripted(receiver):
        return _Signature([], 0, True)
    return _signature_of(type(receiver).forward)


@lru_cache
def _signature_of(forward: Callable[..., Any]) -> _Signature:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = sum(p.default is p.empty for p in named)
    return _Signature([p.name for p in named], required, any(p.kind is p.VAR_KEYWORD for p in parameters))


def _pick(source: Any, field: Field, name: str) -> Any:
    if callable(field):
        return field(source)
    if isinstance(field, list):
        return tuple(_pick(source, item, name) for item in field)
    try:
        return getattr(source, field) if isinstance(field, str) and not isinstance(source, Mapping) else source[field]
    except (AttributeError, LookupError, TypeError):
        raise ExtendError(f"ModelIO({name}={field!r}) is not in {_describe(source)}. Correct that field.") from None


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a mapping with the keys {listing(value)}"
    if isinstance(value, tuple | list):
        return f"a sequence of {listing(type(item).__name__ for item in value)}"
    return f"a {type(value).__name__}"
