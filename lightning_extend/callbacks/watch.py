"""A model's outputs on a validation batch: from the step itself where that is safe, else from a pass of our own."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import TARGET_KEYS, Inputs, ModelIO
from ..errors import ExtendError
from ..graph.modes import evaluating
from ..graph.state import restoring
from ..graph.taps import first_tensor, tapped

Outputs = dict[str, Tensor]
Read = Callable[[Any], Outputs]

SCORES = ":scores"  # the key of the model's scores; a layer's output goes by the layer's name


def has_several_heads(output: Any, io: ModelIO) -> bool:
    """Whether the output is a tuple of which more than one item could be the scores."""
    items = output if isinstance(output, tuple | list) and io.scores is None else ()
    return sum(isinstance(item, Tensor) and item.ndim > 0 and item.is_floating_point() for item in items) > 1


def run(model: nn.Module, inputs: Inputs, read: Read, root: nn.Module, layers: Sequence[str]) -> Outputs:
    """One pass that leaves no trace: what ``read`` takes from the output, and the outputs of layers of ``root``."""
    with isolate_rng(), restoring(root), evaluating(model), tapped(root, layers) as taps:
        try:
            output, found = taps.record(model, inputs.map(torch.clone), layers)
        except (TypeError, RuntimeError) as error:
            raise ExtendError(
                f"Calling {type(model).__name__} on a batch's inputs failed: {error}\n"
                "Set io=ModelIO(inputs=..., model=...) to what the validation step does."
            ) from error
    return found | read(output)


class Overhear:
    """Listens to somebody's validation step, which may have computed all that a monitor needs.

    The first batch of each round gets a pass of our own as well. A layer whose output in the step was equal to that
    pass's is trusted for the rest of the round, as long as it runs once and the step feeds the model the same inputs.
    """

    def __init__(self, module: LightningModule, model: nn.Module, read: Read, layers: Sequence[str]) -> None:
        names = {layer: name for name, layer in module.named_modules()}
        self.module, self.name, self.read, self.layers = module, names.get(model, ""), read, layers
        self.candidates = [self.name, *(names[child] for child in model.children())]
        self.sources: dict[str, str] | None = None  # the layer that gives each output
        self._stack = ExitStack()

    def begin(self, inputs: Inputs) -> None:
        self._inputs, self._fed = inputs, False
        self._calls: list[Inputs] = []
        self._heard: dict[str, list[Outputs]] = defaultdict(list)
        if not _is_compiled(self.module):  # taps would change its graph
            taps = self._stack.enter_context(tapped(self.module, {*self.candidates, *self.layers}))
            self._stack.enter_context(taps.listening(self._listen))

    def stop(self) -> None:
        self._stack.close()

    def _listen(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain = tuple(dict(arg) if isinstance(arg, Mapping) else arg for arg in args)
        call = Inputs(plain, {key: value for key, value in kwargs.items() if key not in TARGET_KEYS})
        if name == self.name:
            self._calls.append(call.map(torch.clone))
        self._fed = self._fed or all(any(_same(x, y) for y in call.tensors) for x in self._inputs.tensors)
        output = forward(*args, **kwargs)
        if self.sources is None or name in self.sources.values():
            heard = {name: tensor} if name in self.layers and (tensor := first_tensor(output)) is not None else {}
            with suppress(Exception):  # most layers give no scores, and io.scores may be the user's function
                heard |= self.read(output)
            self._heard[name].append({key: x.clone() for key, x in heard.items()})
        return output

    def inputs(self) -> Inputs:
        """What the step gave the model, if it called it once on the whole batch: it may have reshaped or scaled it."""
        if len(self._calls) == 1 and self._calls[0].tensors and self._calls[0].size == self._inputs.size:
            self._fed = True
            return self._calls[0]
        return self._inputs

    def outputs(self, own_pass: Callable[[], Outputs]) -> Outputs:
        heard = {name: calls[0] for name, calls in self._heard.items() if len(calls) == 1 and self._fed}
        if self.sources and all(key in heard.get(name, ()) for key, name in self.sources.items()):
            return {key: heard[name][key] for key, name in self.sources.items()}
        outputs = own_pass()
        if self.sources is None:
            # The outermost layer returns last, and so wins.
            found = {key: name for name in heard for key, x in heard[name].items() if _same(x, outputs.get(key))}
            self.sources = found if found.keys() == outputs.keys() else {}
        return outputs


def _same(x: Tensor, y: Tensor | None) -> bool:
    return y is not None and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device) and torch.equal(x, y)


def _is_compiled(module: LightningModule) -> bool:
    return module._compiler_ctx is not None or any(
        "_orig_mod" in layer._modules or layer._compiled_call_impl or isinstance(layer, torch.jit.ScriptModule)
        for layer in module.modules()
    )
