"""The optimizer and schedule that need no tuning."""

import math
from collections.abc import Callable, Iterable
from operator import length_hint
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from ..runtime.fit_loop import share_done
from ..runtime.loaders import train_loader, val_loaders

# LightningCLI's own aliases, without importing its parser.
OptimizerCallable = Callable[[Iterable], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], LRScheduler | ReduceLROnPlateau]

BASE_LR = 5e-5  # For trained weights, which a new part's rate would wreck.
CLASSIFIER_LR = 1e-3  # For the old rows of the final layer.
FIRST_FACTOR = 0.1
WARM_UP = 0.05  # Of the run.
LONGEST_WARM_UP, UNKNOWN_WARM_UP = 100, 10  # In steps. The second serves while the run's length is not known.
BETAS = (0.9, 0.95)  # a short memory, so that large early gradients do not stall a short run


def configure(
    trainer: Trainer,
    groups: list[tuple[list[nn.Parameter], float]],
    optimizer: OptimizerCallable | None,
    lr_scheduler: LRSchedulerCallable | None,
    lr: float | None = None,
) -> Any:
    """The user's optimizer and scheduler, or else AdamW at each group's rate with a warm-up and a cosine to zero.

    ``lr`` takes the place of every group's rate, as it does in the sweep of Lightning's ``lr_find``.
    """
    if optimizer is None:
        rated = [{"params": parameters, "lr": rate} for parameters, rate in groups if parameters]
        built: Optimizer = AdamW(rated, betas=BETAS, weight_decay=0.0, fused=not trainer.gradient_clip_val)
    else:
        built = optimizer([parameter for parameters, _ in groups for parameter in parameters])
    if lr is not None:
        for group in built.param_groups:
            group["lr"] = lr
    if lr_scheduler is not None:
        scheduler = lr_scheduler(built)
        config: dict[str, Any] = {
            "scheduler": scheduler,
            "interval": "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch",
        }
        if isinstance(scheduler, ReduceLROnPlateau):
            config |= {"monitor": "val/loss" if len(val_loaders(trainer)) == 1 else "train/loss", "strict": False}
        return {"optimizer": built, "lr_scheduler": config}
    if optimizer is not None:
        return built
    return {"optimizer": built, "lr_scheduler": {"scheduler": LambdaLR(built, _cosine(trainer)), "interval": "step"}}


def weight_decay(trainer: Trainer, lr: float) -> float:
    """AdamW's decay for a memory of two epochs: strong on little data, and negligible on much or on a stream."""
    steps = length_hint(train_loader(trainer)) / (trainer.world_size * trainer.accumulate_grad_batches)
    return min(1.0, 1 / (2 * steps * lr)) if steps else 0.0


def _cosine(trainer: Trainer) -> Callable[[int], float]:
    def factor(step: int) -> float:
        if step == 0:
            return FIRST_FACTOR
        done = share_done(trainer)
        warm_up = min(WARM_UP * step / done, LONGEST_WARM_UP) if done else UNKNOWN_WARM_UP
        return min(FIRST_FACTOR + step / warm_up, 1) * (1 + math.cos(math.pi * done)) / 2

    return factor
