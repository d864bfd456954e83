"""The random numbers of a run, in its checkpoints, so that a resumed run repeats the unbroken one."""

from typing import Any

import torch
from lightning.pytorch import Trainer


def save_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if trainer.world_size == 1:
        checkpoint["rng"] = torch.get_rng_state()


def restore_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if "rng" in checkpoint:
        torch.set_rng_state(checkpoint["rng"].cpu())
