"""The losses by which a module judges itself."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...batches import Inputs, ModelIO, takes_argument
from ...errors import ExtendError
from .entries import Forward, Step, aside
from .finding import STEPS, model_in, steps_of
from .trace import KINDS, LOSSES

RETURNED = "loss"
CALLED = "the sum of torch's losses"


class OwnLoss:
    """A module's losses on a batch: its validation step's, else its training step's, else its forward's given labels.

    Args:
        transferred: Whether a Trainer has applied the transfer hooks to the batches.
    """

    def __init__(self, module: nn.Module, io: ModelIO, transferred: bool) -> None:
        self.module = module
        self.io = io
        self.transferred = transferred

    def __call__(self, batch: Any, loader_index: int = 0) -> dict[str, float]:
        """By name: the one that it returns, each that it logs, and ``CALLED``. Empty if it computes none."""
        failure = None
        with aside(self.module), torch.compiler.set_stance("force_eager"):
            for name in steps_of(self.module, STEPS):
                step = Step(self.module, name, self.io, batch, loader_index, transfers=not self.transferred)
                heard = _Losses(step, step.inputs(batch))
                if heard.losses:
                    return heard.losses
                if name == "validation_step":
                    failure = heard.error
            if failure is not None:
                raise ExtendError(
                    f"{type(self.module).__name__}.validation_step failed outside the Trainer's loop with "
                    f"{failure!r}, so its loss cannot judge a re-fit. Use apply=False to only measure."
                ) from failure
            loss = self._of_forward(batch)
        return {} if loss is None else {RETURNED: loss}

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
    """Runs a step to its end. Its losses are what it returns or logs as one, and torch's that it calls."""

    def __init__(self, step: Step, inputs: Inputs) -> None:
        super().__init__()
        self.error: Exception | None = None
        self._logged: dict[str, list[float]] = {}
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
    def losses(self) -> dict[str, float]:
        losses = {name: fmean(values) for name, values in self._logged.items()}
        if self._returned is not None:
            # A step may log one term of its loss under the name by which it returns the whole.
            losses["returned loss" if RETURNED in losses else RETURNED] = self._returned
        if self._called:
            losses[CALLED] = sum(float(loss.float().mean()) for loss in self._called)
        return losses

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        number = _number(value)
        if "loss" in name.lower() and number is not None:
            self._logged.setdefault(name, []).append(number)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if KINDS.get(function) in LOSSES:
            self._called.append(result)
        return result


def _number(value: Any) -> float | None:
    is_number = isinstance(value, float | np.floating) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_number else None
