"""What a fit changes in its Trainer and its parameters, and then changes back."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..errors import ExtendError
from ..extensions.adapted import Adapted
from ..graph.modes import evaluating
from ..runtime.loaders import precision

if TYPE_CHECKING:
    from .adder import Adder


class Changes:
    def __init__(self) -> None:
        self._before: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._before.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._before:
            setattr(*self._before.pop())


def hurry(trainer: Trainer, changes: Changes) -> None:
    """A solved fit has one step, which must be validated, logged and saved."""
    intervals: list[tuple[Any, str]] = [
        (trainer, "check_val_every_n_epoch"),
        (trainer, "log_every_n_steps"),
    ]
    for saver in trainer.checkpoint_callbacks:
        intervals += [(saver, "_every_n_epochs"), (saver, "_every_n_train_steps")]
    for owner, name in intervals:
        if getattr(owner, name, None):
            changes.set(owner, name, 1)


def trim_gradients(module: "Adder", changes: Changes) -> None:
    """Leaves gradients on only where the loss reaches a learned parameter. DDP fails on any that it misses."""
    learned = set(module.parameters())
    if isinstance(module.extension, Adapted) or not module.freezes:
        for parameter in set(module.model.parameters()) - learned:
            changes.set(parameter, "requires_grad", False)
    split = module.feed.training
    with evaluating(module), torch.enable_grad(), precision(module.trainer):
        scores = split.live(module.example, split.frozen(module.example), module.scored)
        total = sum(x.sum() for x in (scores.new, scores.old if split.old else None) if x is not None)
    if isinstance(total, Tensor) and total.requires_grad:
        total.backward()
    if all(parameter.grad is None for parameter in module.learned["extension"].parameters()):
        raise ExtendError("No gradient reaches the extension. Its forward must use its parameters, undetached.")
    if isinstance(module.extension, Adapted) and all(
        p.grad is None for p in module.extension.parts.adapters.parameters()
    ):
        raise ExtendError(
            "No gradient reaches the adapters: the base detaches above them, or uses reentrant gradient "
            "checkpointing. Switch that off, or adapt other layers."
        )
    for parameter in learned:
        changes.set(parameter, "requires_grad", parameter.grad is not None)
    module.model.zero_grad()
