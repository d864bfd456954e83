"""How much of the old task is lost while the new one is learned?"""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..analysis.forgetting import Errors, ForgettingResult
from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..metrics import ErrorRate
from ..metrics.scores import without_padding
from ..model.extended import ExtendedModel
from ..runtime.loaders import val_loaders
from ..runtime.settings import refuse_sharding
from .monitor import Monitor, Seen
from .watch import SCORES, Outputs, has_several_heads

TASKS = ("old", "new")
NEW_HEAD = ":new"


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
        refuse_sharding(trainer)
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is restored after this
            self._history = []

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _added_output(pl_module) and pl_module.task == "regression":
            raise ExtendError("Forgetting counts wrong decisions, and a regression makes none. Use LogitDrift.")
        if trainer.state.fn == "fit" and not self._history:
            _check_names(self.loader or val_loaders(trainer))
            self.measure(trainer, pl_module)
            self._history = [_errors(self.gathered(trainer), 0)]

    def read(self, output: Any, pl_module: LightningModule) -> Outputs:
        io = self.io_of(pl_module)
        if has_several_heads(output, io):
            raise ExtendError(
                "The model returns several tensors. For a head per task return {'old': ..., 'new': ...}; "
                "for one shared head set io=ModelIO(scores=...)."
            )
        head = _added_output(pl_module) or "new"
        if isinstance(output, Mapping) and "old" in output and head in output:
            return {SCORES: io.get_scores(output), NEW_HEAD: io.get_scores(output[head])}
        return {SCORES: io.get_scores(output)}

    def step_suffices(self, pl_module: LightningModule) -> bool:
        return not _added_output(pl_module)  # its step returns the old scores only

    def update(self, loader: str, seen: Seen, pl_module: LightningModule) -> None:
        scores = seen.new[NEW_HEAD if loader == "new" and NEW_HEAD in seen.new else SCORES]
        if loader in TASKS and (target := without_padding(seen.target, scores, seen.mask)) is not None:
            if loader not in self._metrics:
                self._metrics[loader] = ErrorRate(sync_on_compute=False)
            self._metrics[loader].update(scores, target)

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> ForgettingResult:
        if not self._uses_own_loader(trainer) and trainer.state.fn != "fit":
            _check_names(self._loaders)
        errors = _errors(found, trainer.global_step)
        if trainer.state.fn == "fit":
            self._history.append(errors)
        return ForgettingResult(errors, list(self._history))

    def state_dict(self) -> dict[str, Any]:
        return {"history": [tuple(errors) for errors in self._history]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = [Errors(*errors) for errors in state_dict["history"]]


def _added_output(pl_module: LightningModule) -> str | None:
    """The name of the output that AddOutput is learning."""
    model = getattr(pl_module, "model", None)
    if isinstance(model, ExtendedModel) and model.additions and model.additions[-1].layout.classes is None:
        return model.additions[-1].layout.name
    return None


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
