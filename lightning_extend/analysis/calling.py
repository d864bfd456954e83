"""Running somebody's own module far enough to reach some of its layers, and leaving no trace of it."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import Inputs, ModelIO
from ..errors import ExtendError, listing
from ..graph.modes import device_of, evaluating
from ..graph.state import restoring
from ..graph.taps import find_layer, layer_of, tapped


@dataclass(frozen=True)
class Call:
    """How to run ``module``: ``model`` has its layers, under the same names, and takes ``inputs(batch)``."""

    module: nn.Module
    model: nn.Module
    io: ModelIO

    def inputs(self, batch: Any) -> Inputs:
        return move_data_to_device(self.io.get_inputs(batch, self.model), device_of(self.model))

    @contextmanager
    def aside(self, parameters: bool = False) -> Iterator[None]:
        """For passes in eval mode, after which the module's state and the random numbers are as they were."""
        with (
            isolate_rng(),
            restoring(self.module, parameters),
            evaluating(self.model),
            torch.compiler.set_stance("force_eager"),  # compiled code would not see the taps
        ):
            yield

    def problem(self, batch: Any, layers: Collection[str]) -> str | None:
        """Why this call will not do, if it will not."""
        missing = set(map(layer_of, layers))

        def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            missing.discard(name)
            return forward(*args, **kwargs)

        with self.aside(parameters=True), tapped(self.model, sorted(missing)) as taps:
            try:
                taps.listen(self.model, self.inputs(batch).map(Tensor.clone), listener)
            except Exception as error:  # the user's code, on inputs that we guessed
                return f"failed on a batch with {error!r}"
        return f"never ran {listing(sorted(missing))} on a batch" if missing else None


def find_call(module: nn.Module, io: ModelIO, batch: Any, layers: Collection[str] = ()) -> Call:
    """What ``io`` says to call. If there is none, or it fails or misses the layers, a LightningModule's own step."""
    for layer in layers:
        find_layer(module, layer_of(layer))
    try:
        model = io.get_model(module)
    except ExtendError as error:
        if io.model is not None:
            raise
        problems = [str(error)]
    else:
        call = Call(module, module if model is module else _View(module, model), io)
        call.inputs(batch)  # a batch that cannot be read has an error of its own
        if (problem := call.problem(batch, layers)) is None:
            return call
        problems = [f"{type(model).__name__} {problem}. Set io=ModelIO(model=..., inputs=...) to what should run."]
    for name, call in steps(module, io).items():
        if (problem := call.problem(batch, layers)) is None:
            return call
        problems.append(f"Its {name} cannot stand in: it {problem}.")
    raise ExtendError(" ".join(problems))


def steps(module: nn.Module, io: ModelIO) -> dict[str, Call]:
    """A LightningModule's own steps, unless ``io`` says what to run. One that optimises must not be run."""
    # Validation first: it is less likely to mix or augment a batch.
    names = ["validation_step"] + ["training_step"] * getattr(module, "automatic_optimization", False)
    return {
        name: Call(module, _View(module, _Step(module, name)), replace(io, inputs=_whole))
        for name in (names if io.model is None and io.inputs is None else ())
        if not getattr(getattr(module, name, None), "__qualname__", "LightningModule.").startswith("LightningModule.")
    }


def _whole(batch: Any) -> Inputs:
    return Inputs((batch,), {})


class _Step:
    """A step on one batch, which logs nothing."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.step = module, getattr(module, name)
        parameters = inspect.signature(self.step).parameters.values()
        self.indices = [0 for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty][1:]

    def __call__(self, batch: Any) -> Any:
        vars(self.module)["log"] = lambda *args, **kwargs: None  # until ``Call.aside`` ends
        return self.step(batch, *self.indices)


class _View(nn.Module):
    """A module's layers and tensors, with another forward."""

    def __init__(self, module: nn.Module, target: Callable[..., Any]) -> None:
        super().__init__()
        shared = {key: vars(module)[key] for key in ("_modules", "_parameters", "_buffers")}
        vars(self).update(shared, _module=module, _target=target)
        if isinstance(target, nn.Module):
            vars(self)["receiver"] = getattr(target, "receiver", target)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._module.training = self.training  # type: ignore[union-attr]
        return self._target(*args, **kwargs)  # type: ignore[operator]
