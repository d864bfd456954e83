"""A run's random numbers: kept apart from those of an extra pass, and kept in its checkpoints."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from ..graph.random_state import RandomState, has_generator
from .internals import before_first_draw, running_training_loaders, wrapped_sampler
from .ranks import gather

RANDOM_STATES = "random_states"  # The key in a checkpoint, with an entry for each rank.


class OwnRandomNumbers:
    """Inside this context the global generators give numbers of its own, which go on each time that it is entered.

    Without a seed they start from the run's. The run's own numbers are as they were once the context is left.
    """

    def __init__(self, trainer: Trainer, seed: int | None = None) -> None:
        self._device = trainer.strategy.root_device
        self._seed = seed
        self._own: RandomState | None = None

    def __enter__(self) -> None:
        self._outside = RandomState.now(self._device)
        if self._own is not None:
            self._own.restore(self._device)
        elif self._seed is not None:
            self._start_from(self._seed)

    def __exit__(self, *error: object) -> None:
        self._own = RandomState.now(self._device)
        self._outside.restore(self._device)

    def _start_from(self, seed: int) -> None:
        reseed(seed)
        if has_generator(self._device):
            torch.get_device_module(self._device).manual_seed(seed)  # Lightning has made it the current one.


def reseed(seed: int) -> None:
    """Seeds the host's generators. ``torch.manual_seed`` would also seed devices whose state is not put back."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def save_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """So that a run resumed at an epoch's end repeats the unbroken one. Call it on every rank."""
    device = trainer.strategy.root_device
    own = {
        "global": RandomState.now(device)._asdict(),
        "device": device.type,
        "loaders": [generator.get_state() for generator in _loader_generators(trainer)],
    }
    # Once the processes that ran the fit have ended, there is nobody to ask.
    if trainer.world_size == 1 or torch.distributed.is_initialized():
        checkpoint[RANDOM_STATES] = gather(own, trainer)


def restore_random_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """A checkpoint from another number of processes restores nothing, as its run cannot be repeated anyway."""
    if "rng" in checkpoint:  # Earlier releases kept torch's generator alone.
        torch.set_rng_state(checkpoint["rng"].cpu())
    ranks = checkpoint.get(RANDOM_STATES, [])
    if len(ranks) != trainer.world_size:
        return
    own = ranks[trainer.global_rank]
    device = trainer.strategy.root_device
    state = RandomState(**own["global"])
    if own["device"] != device.type:
        state = state._replace(on_device=None)
    state.restore(device)

    resumed_from = trainer.ckpt_path

    def restore_loaders() -> None:
        if trainer.ckpt_path != resumed_from:  # That fit failed before it read any data, and this is another.
            return
        generators = _loader_generators(trainer)
        if len(generators) != len(own["loaders"]):
            return  # The run goes on with another kind of loader.
        for generator, saved in zip(generators, own["loaders"], strict=True):
            generator.set_state(saved.cpu())

    if own["loaders"]:
        before_first_draw(trainer, restore_loaders)


def _loader_generators(trainer: Trainer) -> list[torch.Generator]:
    """Each ``generator=`` of the training loaders and their samplers."""
    generators = []
    for loader in running_training_loaders(trainer):
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
        for owner in (loader, batch_sampler, *map(wrapped_sampler, samplers)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                generators.append(generator)
    return generators
