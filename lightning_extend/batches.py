"""How a batch reaches a model, and where the scores are in what comes back."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader

from .errors import ExtendError, listing, nearest

Field = int | str | list[int | str] | Callable[[Any], Any] | None
TARGET_KEYS = ("labels", "label")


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
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def others(self) -> list[Any]:
        """The arguments that are no tensors."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if not isinstance(leaf, Tensor)]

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
        # The forward of nn.Module and of LightningModule only raises.
        if type(module).forward.__qualname__ not in ("_forward_unimplemented", "LightningModule.forward"):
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
            others = tree_leaves([self.target, self.id, "id"])
            return bind(model, {key: batch[key] for key in batch if key not in others})
        if isinstance(batch, tuple | list):
            if len(batch) > 2 + isinstance(self.id, int):
                raise ExtendError(
                    f"A batch has {len(batch)} items, not (inputs, target). "
                    "Set io=ModelIO(inputs=..., target=...) to their positions."
                )
            batch = batch[0]
        return bind(model, batch)

    def get_target(self, batch: Any) -> Tensor:
        if self.target is not None:
            target = _pick(batch, self.target, "target")
        elif isinstance(batch, Mapping):
            target = next((batch[key] for key in TARGET_KEYS if key in batch), None)
        else:
            target = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
        if not isinstance(target, Tensor):
            raise ExtendError(
                f"Found no target tensor in a batch ({_describe(batch)}). "
                "Give (inputs, target) or a mapping with 'labels', or set io=ModelIO(target=...)."
            )
        return target

    def has_target(self, batch: Any) -> bool:
        try:
            self.get_target(batch)
        except ExtendError:
            return False
        return True

    def get_ids(self, batch: Any) -> list[Any] | None:
        if self.id is not None and not isinstance(batch, Inputs):
            ids = _pick(batch, self.id, "id")
        else:
            ids = batch.get("id") if isinstance(batch, Mapping) else None
        return None if ids is None else ids.tolist() if isinstance(ids, Tensor) else list(ids)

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
    # A wrapper that passes its arguments on names the module that receives them.
    receiver = getattr(model, "receiver", model)
    names, open_ended = _parameters(type(getattr(receiver, "_orig_mod", receiver)).forward)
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


def one_loader(loaders: Any) -> Any:
    """The batches of a dict or list of loaders in turn. A single loader stays as it is."""
    several = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if isinstance(several, list | tuple) and all(isinstance(loader, DataLoader) for loader in several):
        return chain.from_iterable(several)
    return loaders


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


@lru_cache
def _parameters(forward: Callable[..., Any]) -> tuple[list[str], bool]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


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
