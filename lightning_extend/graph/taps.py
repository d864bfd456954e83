"""Reading, or replacing, what a layer returns during one forward pass.

A tap is a layer's name for its output, or ``<name>:input`` for its first argument. Taps replace the layer's ``forward``
on the instance. Hooks would push torch's transformer layers off their fast path, and so change the old outputs' bits.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..batches import Inputs, tensors_in
from ..errors import ExtendError, nearest

INPUT = ":input"

# Called in place of a tapped layer, with its name, its real forward and its arguments.
Listener = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# Per thread, so that one model can serve several at once.
_local = threading.local()


class _Done(BaseException):
    """Every tap is recorded. Not an Exception, so that a model's own ``except`` cannot swallow it."""


def layer_of(tap: str) -> str:
    return tap.removesuffix(INPUT)


def find_layer(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = (name for name, _ in model.named_modules() if name)
        raise ExtendError(f"The model has no layer {name!r}. The nearest names are {nearest(name, names)}.") from None


def first_tensor(value: Any, width: int = 0) -> Tensor | None:
    """The tensor that a tap reads from a layer's output or arguments. Nested tokens are padded to ``width``."""
    tensor = next(iter(tensors_in(value).values()), None)
    if tensor is None or not tensor.is_nested:
        return tensor
    tensor = tensor.to_padded_tensor(0)
    return nn.functional.pad(tensor, (0, 0, 0, max(0, width - tensor.shape[-2])))


class Taps:
    """Intercepts the named layers of a model until ``remove``. Copies and pickles along with the model."""

    def __init__(self, model: nn.Module, taps: Iterable[str] = ()) -> None:
        self.layers: list[str] = []
        self.add(model, taps)

    def add(self, model: nn.Module, taps: Iterable[str]) -> None:
        layers = {name: find_layer(model, name) for name in map(layer_of, taps) if name not in self.layers}
        for name, layer in layers.items():
            vars(layer)["forward"] = _Intercept(self, name, layer)
            self.layers.append(name)

    def remove(self, model: nn.Module) -> None:
        for name in reversed(self.layers):
            layer = model.get_submodule(name)
            previous = vars(layer).pop("forward").previous
            if previous is not None:
                vars(layer)["forward"] = previous
        self.layers = []

    def listen(self, model: Callable[..., Any], inputs: Inputs, listener: Listener) -> Any:
        """Runs the model, with ``listener`` called in place of each tapped layer."""
        outer = getattr(_local, "listeners", ())
        _local.listeners = ((self, listener), *outer)
        try:
            return inputs.run(model)
        finally:
            _local.listeners = outer

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """As ``listen``, for passes that somebody else runs. Such spans may overlap without nesting."""
        _local.listeners = ((self, listener), *getattr(_local, "listeners", ()))
        try:
            yield
        finally:
            _local.listeners = tuple(entry for entry in _local.listeners if entry[0] is not self)

    def record(
        self,
        model: Callable[..., Any],
        inputs: Inputs,
        taps: Iterable[str],
        keep: Callable[[str, Tensor], Any] = lambda tap, tensor: tensor.clone(),
        stop: bool = False,
        swap: Callable[[str, Callable[..., Any]], Callable[..., Any]] = lambda name, forward: forward,
    ) -> tuple[Any, dict[str, Any]]:
        """The model's output, and ``keep(tap, tensor)`` for each tap.

        ``keep`` must not return the tensor itself, which an in-place layer may overwrite next.
        With ``stop`` the pass ends at the deepest tap, and the output is None. ``swap`` may give a tapped layer
        another forward.
        """
        wanted = list(dict.fromkeys(taps))
        found: dict[str, Any] = {}
        width = inputs.width

        def see(tap: str, value: Any) -> None:
            if tap not in wanted:
                return
            tensor = first_tensor(value, width)
            if tap in found or tensor is None:
                problem = "runs more than once in a forward pass" if tap in found else "gives no tensor"
                raise ExtendError(f"The layer {layer_of(tap)!r} {problem}. Tap the block that holds it.")
            found[tap] = keep(tap, tensor)
            if stop and len(found) == len(wanted):
                raise _Done(found)

        def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            see(name + INPUT, (args, kwargs))
            output = swap(name, forward)(*args, **kwargs)
            see(name, output)
            return output

        try:
            output = self.listen(model, inputs, listener)
        except _Done as done:
            if done.args[0] is not found:  # a recording around this one is complete
                raise
            output = None
        for tap in wanted:
            if tap not in found:
                raise ExtendError(f"The layer {layer_of(tap)!r} never ran on these inputs. Tap a layer that does.")
        return output, found


class _Intercept:
    def __init__(self, owner: Taps, name: str, layer: nn.Module) -> None:
        self.owner, self.name, self.layer = owner, name, layer
        self.previous = vars(layer).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.previous if self.previous is not None else partial(type(self.layer).forward, self.layer)
        for owner, listener in getattr(_local, "listeners", ()):
            if owner is self.owner:
                return listener(self.name, forward, args, kwargs)
        return forward(*args, **kwargs)


@contextmanager
def tapped(model: nn.Module, taps: Iterable[str]) -> Iterator[Taps]:
    """Taps for a while; afterwards the model is as it was."""
    installed = Taps(model, taps)
    try:
        yield installed
    finally:
        installed.remove(model)
