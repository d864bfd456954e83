"""A fit in closed form: one pass over the data, and a solver."""

from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder
from torch import Tensor

from ..errors import ExtendError
from ..runtime.fit_loop import room_for_one_step, save_checkpoints, shorten_epoch_to_one_batch, temporarily
from ..runtime.internals import callbacks_of
from .addition_fit import AdditionFit


class SolvedFit(AdditionFit):
    """Solves when the fit starts, on the data that it is given now, whatever a checkpoint holds.

    The Trainer then takes one step that changes nothing, so that it validates, logs and saves as usual.
    """

    takes_steps = False

    def plan(self) -> None:
        super().plan()
        goal, extension = self.goal, self.addition.extension
        if extension.solves_itself and not (goal.is_exact and goal.task.competes):
            raise ExtendError(
                f"{type(extension).__name__} tells classes apart, and takes no gradient steps. "
                "Use task='multiclass' and trainable='extension', or another extension."
            )
        if any(isinstance(callback, LearningRateFinder) for callback in callbacks_of(self.trainer)):
            raise ExtendError(
                "This module is solved in closed form, so it has no learning rate to find. "
                "Just fit it, or ask for gradient steps with solver='gradient'."
            )
        # DDP and a gradient scaler both need the one step's optimizer to get a gradient.
        self.undo.enter_context(temporarily(self.addition.calibration.shift, "requires_grad", True))

    def optimizers(self, lr: float | None) -> Any:
        return torch.optim.SGD([self.addition.calibration.shift], lr=0.0)

    def meet_data(self) -> None:
        self.trainer.should_stop = False  # A tuner's trial run may have been this fit's one step.
        self.learner.check_settings(solved=True)
        self.forward.speed_up(self.data.first, keep_rows=False)
        self.addition.calibration.reset()
        self.learner.solve(self.data.scan("Extracting features"))
        self.data.check_rereadable()
        self.state.fitted = self.state.solved = True
        self.calibrate()
        self.undo.enter_context(room_for_one_step(self.trainer, self.checkpoint))

    def start_training(self) -> None:
        super().start_training()
        shorten_epoch_to_one_batch(self.trainer)

    def loss(self, raw: Any) -> Tensor:
        if self.data.reader.host_copies.was_edited(raw):
            raise ExtendError(
                "A callback edits the training batches, and a solved fit reads them before any callback does. Make "
                "the edit in the data set or in on_after_batch_transfer, or use solver='gradient'."
            )
        self.trainer.should_stop = True
        sums = [parameter.sum() for parameter in self.state.learned.parameters() if parameter.requires_grad]
        return 0 * torch.stack(sums).sum()

    def end_training(self) -> None:
        super().end_training()
        save_checkpoints(self.trainer)
