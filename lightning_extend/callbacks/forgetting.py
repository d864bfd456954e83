"""How much of the old task is lost while the new one is learned?"""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..analysis.forgetting import Errors, ForgettingResult
from ..analysis.route import Reading
from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..metrics import ErrorRate
from ..metrics.scores import without_padding
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..runtime.loaders import val_loaders
from ..tasks import task_named
from .monitor import Monitor

TASKS = ("old", "new")


class Forgetting(Monitor):
    """The error rates on the validation loaders named ``old`` and ``new``.

    Logs ``forgetting/old_error``, ``forgetting/new_error`` and their mean, ``forgetting/combined_error``, which
    ``EarlyStopping`` and ``ModelCheckpoint`` can monitor. A model with a head per task returns ``{"old": , "new": }``.

    Args:
        loader: ``{"old": , "new": }``, to measure on in place of the validation data.
    """

    def __init__(self, io: ModelIO | None = None, loader: Any = None) -> None:
        super().__init__(io, loader)
        if loader is not None:
            _check_names(loader if isinstance(loader, Mapping) else ["0"])
        self._history: list[Errors] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A checkpoint is restored after this.
        if not self.is_about(pl_module) or (stage == "fit" and trainer.global_step == 0):
            self._history = []
        super().setup(trainer, pl_module, stage)

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, AddOutput) and not task_named(pl_module.task).decides:
            raise ExtendError("Forgetting counts wrong decisions, and a regression makes none. Use LogitDrift.")
        if trainer.state.fn == "fit" and not self._history:
            _check_names(self.loader or val_loaders(trainer))
            self._measure([self])
            self._history = [_errors(self.gathered(trainer), trainer.global_step)]

    def update(self, loader: str, new: Reading, old: Reading | None, pl_module: LightningModule) -> None:
        if new.several_heads and not isinstance(pl_module, ExtendModule):
            raise ExtendError(
                "The model returns several tensors. For a head per task return {'old': ..., 'new': ...}; "
                "for one shared head set io=ModelIO(scores=...)."
            )
        if loader not in TASKS or new.target is None:
            return
        scores = _new_head(new, pl_module) if loader == "new" else new.scores
        assert scores is not None
        if loader not in self._metrics:
            self._metrics[loader] = ErrorRate(sync_on_compute=False)
        self._metrics[loader].update(scores, without_padding(new.target, scores, new.mask))

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> ForgettingResult:
        if not self._reads_own_loader(trainer) and trainer.state.fn != "fit":
            _check_names(self._collector.loaders)
        errors = _errors(found, trainer.global_step)
        if trainer.state.fn == "fit":
            self._history.append(errors)
        return ForgettingResult(errors, list(self._history))

    def state_dict(self) -> dict[str, Any]:
        return {"history": [tuple(errors) for errors in self._history]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = [Errors(*errors) for errors in state_dict["history"]]


def _new_head(reading: Reading, pl_module: LightningModule) -> Tensor | None:
    """The scores of the new task: those of its own head if it has one, and else the model's."""
    if isinstance(pl_module, AddOutput):
        return reading.outputs[pl_module.name]
    paths = () if isinstance(pl_module, ExtendModule) else ("new", "new.logits", "new.out", "new.0")
    return next((reading.outputs[path] for path in paths if path in reading.outputs), reading.scores)


def _check_names(names: Iterable[str]) -> None:
    if not set(TASKS) <= set(names):
        raise ExtendError(
            f"Forgetting needs loaders named 'old' and 'new', and found {listing(names) or 'none'}. "
            "Give them as a dict: {'old': ..., 'new': ...}."
        )


def _errors(found: Mapping[str, ErrorRate], step: int) -> Errors:
    for task in TASKS:
        if task not in found or not found[task].count:
            raise ExtendError(f"Forgetting saw no labelled example in the loader {task!r}. Give it some.")
    return Errors(step, *(float(found[task].compute()) for task in TASKS))
