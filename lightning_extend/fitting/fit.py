"""What every fit has: a draft to work on, a guard, and a stack of changes to undo."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from ..errors import ExtendError
from ..graph.batch_norm import keeping_batch_norms, refuse_lossy_swaps
from ..graph.guard import Guard, named_tensors
from ..graph.modes import evaluating
from ..reporting.result import Result
from ..runtime.fit_loop import has_ended
from ..runtime.internals import syncs_batch_norm
from ..runtime.loaders import precision
from .data import TrainingData
from .evaluation import Evaluation, MeanLosses
from .state import ModelState

GUARD_SHARE = 0.02  # The guard's checks between epochs take at most this share of the run's time.


class Fit(ABC):
    """One fit, from before the optimizer is made until the Trainer tears down. Methods are in the order of a run.

    It changes only ``state``, which is its own, and what ``close`` changes back.

    Attributes:
        checkpoint: The one that it resumes from.
        is_ready: Whether it has met the data, and the training that follows has not ended.
    """

    takes_steps = True

    def __init__(self, state: ModelState, data: TrainingData) -> None:
        self.state, self.data, self.trainer = state, data, data.trainer
        self.checkpoint: dict[str, Any] | None = None
        self.is_ready = False
        self.losses = MeanLosses()
        self.undo = ExitStack()
        self._guard: Guard | None = None
        self._next_check = 0.0
        self._was_fitted = state.fitted

    def plan(self) -> None:
        """Decides which parameters learn, as DDP and the optimizer take them next."""
        self.undo.enter_context(self.data.reader.host_copies.watching(self.trainer))
        if syncs_batch_norm(self.trainer):  # It reaches only what the module registers.
            refuse_lossy_swaps(self.state.model, set(self.state.learned.modules()))
            self.undo.enter_context(keeping_batch_norms(self.state.learned))

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """Takes what it needs of a checkpoint, whose weights are loaded next."""
        self.checkpoint = {key: checkpoint[key] for key in ("epoch", "global_step")}

    @abstractmethod
    def optimizers(self, lr: float | None) -> Any:
        """What ``configure_optimizers`` returns."""

    def start(self) -> None:
        """Meets the data, on the Trainer's device and at its precision."""
        if self.takes_steps and self.checkpoint is None:
            self._refuse_used_trainer()
        with self.aside():
            self._guard = Guard(self.state.model, self._frozen_tensors, self._guarded_outputs)
            self.check_guard()
            with self.data.blaming_limits():
                self.meet_data()
        self.is_ready = True

    def _refuse_used_trainer(self) -> None:
        """A Trainer goes on counting from its last fit, which suits only the weights that this fit ended on."""
        step = self.trainer.global_step
        if step and (has_ended(self.trainer) or step != self.state.last_step):
            raise ExtendError(
                f"This Trainer has taken {step:,} steps in an earlier fit, and they count towards its max_epochs and "
                "max_steps, so this fit would be cut short. Make a new Trainer."
            )

    @abstractmethod
    def meet_data(self) -> None: ...

    def start_training(self) -> None:
        """The Trainer has made its optimizers, and counted its batches."""
        held = {p for optimizer in self.trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
        if held.isdisjoint(self.state.learned.parameters()):
            raise ExtendError(
                "The optimizer holds none of the new parameters: it was built before them. "
                "Give it to the module as optimizer=, a function of the parameters."
            )

    def start_epoch(self) -> None:  # noqa: B027
        """Before each training epoch."""

    @abstractmethod
    def loss(self, raw: Any) -> Tensor | None:
        """Of a training batch. None skips it."""

    def backward_kernels(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def start_evaluation(self) -> Evaluation: ...

    @abstractmethod
    def end_evaluation(self, evaluation: Any) -> None:
        """After a validation that is not the sanity check."""

    def end_epoch(self) -> dict[str, float]:
        """Returns the epoch's losses."""
        if time.perf_counter() >= self._next_check:
            self.check_guard()
        return self.losses.pop(self.trainer)

    @abstractmethod
    def settle(self) -> bool:
        """Gives the model its final values. True if they may not be the last validated. It may be called twice."""

    def end_training(self) -> None:
        self.settle()
        self.check_guard()
        self.state.fitted, self.state.last_step = True, self.trainer.global_step
        self.is_ready = False

    def end(self) -> None:
        """The Trainer has finished, and the model is back on the CPU."""
        took_no_step = self.is_ready and self.takes_steps
        if took_no_step and self.checkpoint is not None:  # It resumed a run that had no epoch left.
            self.settle()
        elif took_no_step:
            self.state.fitted = self._was_fitted

    def summary(self) -> list[Result]:
        """What to print when it has ended."""
        return self.state.findings

    def amend_saved(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Takes out of a save in mid-fit what is not true of its tensors."""

    def add_to_checkpoint(self, checkpoint: dict[str, Any]) -> None:  # noqa: B027
        """Adds what ``resume`` takes."""

    def close(self) -> None:
        self.undo.close()

    def aside(self) -> AbstractContextManager[object]:
        """For passes outside the Trainer's steps: eval mode, no gradients, and the steps' precision."""
        context = ExitStack()
        context.enter_context(evaluating(self.state.model))
        context.enter_context(precision(self.trainer))
        return context

    # The guard.

    def protected_outputs(self) -> Mapping[str, Tensor]:
        """Outputs on a fixed input that must stay the same, as every tensor must that is not learned."""
        return {}

    def check_guard(self) -> None:
        if self._guard is not None:
            start = time.perf_counter()
            self._guard.check()
            self._next_check = start + (time.perf_counter() - start) / GUARD_SHARE

    def _frozen_tensors(self) -> dict[str, Tensor]:
        learned = set(map(id, named_tensors(self.state.learned).values()))
        return {name: x for name, x in named_tensors(self.state.model).items() if id(x) not in learned}

    def _guarded_outputs(self) -> Mapping[str, Tensor]:
        with self.aside():
            return self.protected_outputs()
