"""The loss by which a module judges itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...batches import Inputs, ModelIO, takes_argument
from ...errors import ExtendError
from .entries import Forward, Step, aside
from .finding import STEPS, model_in, steps_of
from .trace import KINDS, LOSSES


class OwnLoss:
    """A module's loss on a batch: its validation step's, else its training step's, else its forward's given labels.

    Args:
        transferred: Whether a Trainer has applied the transfer hooks to the batches.
    """

    def __init__(self, module: nn.Module, io: ModelIO, transferred: bool) -> None:
        self.module = module
        self.io = io
        self.transferred = transferred

    def __call__(self, batch: Any, loader_index: int = 0) -> float | None:
        """None if the module computes no loss on this batch."""
        failure = None
        with aside(self.module), torch.compiler.set_stance("force_eager"):
            for name in steps_of(self.module, STEPS):
                step = Step(self.module, name, self.io, batch, loader_index, transfers=not self.transferred)
                heard = _Losses(step, step.inputs(batch))
                if heard.loss is not None:
                    return heard.loss
                if name == "validation_step":
                    failure = heard.error
            if failure is not None:
                raise ExtendError(
                    f"{type(self.module).__name__}.validation_step failed outside the Trainer's loop with "
                    f"{failure!r}, so its loss cannot judge a re-fit. Use apply=False to only measure."
                ) from failure
            return self._of_forward(batch)

    def _of_forward(self, batch: Any) -> float | None:
        model = model_in(self.module, self.io)
        if not takes_argument(model, "labels") or callable(self.io.target):
            return None
        forward = Forward(model, self.io)
        inputs = forward.inputs(batch)
        labels = self.io.get_target(batch).to(inputs.tensors[0].device)
        output = Inputs(inputs.args, inputs.kwargs | {"labels": labels}).run(forward)
        return _number(output.get("loss")) if isinstance(output, Mapping) else None


class _Losses(TorchFunctionMode):
    """Runs a step to its end. Its loss is what it returns or logs as one, or else the sum of torch's that it calls."""

    def __init__(self, step: Step, inputs: Inputs) -> None:
        super().__init__()
        self.error: Exception | None = None
        self._logged: dict[str, float] = {}
        self._called: list[Tensor] = []
        self._returned: float | None = None
        vars(step.module)["log"] = self._log  # ``aside`` undoes this.
        try:
            with self:
                output = inputs.run(step)
        except Exception as error:  # This is the user's code, which may need its loop once it has its loss.
            self.error = error
            return
        if isinstance(output, Mapping):
            self._returned = _number(output.get("loss"))
        elif step.name == "training_step":  # A validation step may return any figure, such as its accuracy.
            self._returned = _number(output)

    @property
    def loss(self) -> float | None:
        if self._returned is not None:
            return self._returned
        if self._logged:  # Of "val_loss" and "val_loss_aux", the shorter name is the whole.
            return self._logged[min(self._logged, key=len)]
        return sum(float(loss.float().mean()) for loss in self._called) if self._called else None

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        number = _number(value)
        if "loss" in name.lower() and number is not None:
            self._logged[name] = number

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if KINDS.get(function) in LOSSES:
            self._called.append(result)
        return result


def _number(value: Any) -> float | None:
    is_number = isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_number else None
