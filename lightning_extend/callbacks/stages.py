"""Where a learning-rate schedule passes from one stage to the next."""

import math
from dataclasses import dataclass

from lightning.pytorch import Trainer

from ..runtime.internals import can_stop_early

LEVELS = (0.5, 0.1)  # of a smooth cycle's peak; the end of the cycle is its third boundary
SLIGHT = 0.97  # a smaller drop is part of a smooth schedule, even after a rest


@dataclass
class Stages:
    """Reads boundaries from the rates alone, so any scheduler serves, and so does a rate set by hand."""

    rate: float = 0.0
    peak: float = 0.0
    falling: bool = False
    smooth: bool = False  # whether the last change was part of a smooth schedule
    steady: int = 0  # steps since then
    changed_at: tuple[int, int] = (-1, -1)

    def passes(self, rate: float, epoch: int, position: int) -> bool:
        """Whether the rate after this step ends a stage. ``position`` is the batch's, or -1 for an epoch's last."""
        self.steady += 1
        if rate == self.rate:
            return False
        # A rate that changes at every step, or once in every epoch, has not rested.
        rested = self.steady > 1 and self.changed_at != (epoch - 1, position)
        before = self.rate
        self.rate = rate
        self.steady = 0
        self.changed_at = (epoch, position)
        if rate > before:
            restarts = self.falling
            self.falling = self.smooth = False
            self.peak = rate
            return restarts
        sudden = (rested and rate < SLIGHT * before) or (rate <= before / 2 and not self.smooth)
        self.peak = max(self.peak, before)
        self.falling = True
        self.smooth = not sudden
        return sudden or any(rate <= level * self.peak < before for level in LEVELS)


def is_last_validation(trainer: Trainer, epoch_length: float) -> bool:
    """Whether the run will end before it validates again. ``epoch_length`` is in batches, infinite if unknown."""
    done = trainer.fit_loop.epoch_loop.batch_idx + 1
    interval = trainer.val_check_batch or 1  # A validation by the clock may follow any batch.
    if interval == math.inf:
        interval = epoch_length

    # The next validation comes so many epochs on, after so many batches of its epoch.
    if trainer.check_val_every_n_epoch is None or done + interval <= epoch_length:
        epochs, batch = divmod(done + interval - 1, epoch_length)
        batch += 1
    else:
        epochs, batch = trainer.check_val_every_n_epoch, interval

    def steps(batches: float) -> float:
        return -(-batches // trainer.accumulate_grad_batches)

    steps_ahead = steps(batch) - steps(done)
    if epochs:
        steps_ahead += epochs * steps(epoch_length)
    out_of_steps = 0 <= trainer.max_steps < trainer.global_step + steps_ahead
    out_of_epochs = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + epochs
    stopping = trainer.should_stop and can_stop_early(trainer)
    return stopping or out_of_steps or out_of_epochs
