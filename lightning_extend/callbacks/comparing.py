"""The monitors that compare with an old model."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ..analysis.route import plain_model
from ..batches import ModelIO
from ..errors import ExtendError
from ..graph.modes import private_copy
from ..model.names import class_names_of
from ..modules.add_classes import AddClasses
from ..modules.base import ExtendModule
from ..runtime.internals import callbacks_of
from ..tasks import class_task_named
from .monitor import Monitor
from .old_model import ModuleBeforeFit, OldModel, SeparateModel


class ComparingMonitor(Monitor):
    """The old model is ``reference``, else our module's base, else the module as ``fit`` found it.

    Monitors with the same ``reference`` share one, which the first of them keeps.
    """

    def __init__(
        self,
        num_old: int | None = None,
        reference: nn.Module | None = None,
        class_names: list[str] | None = None,
        task: str | None = None,
        io: ModelIO | None = None,
        loader: Any = None,
    ) -> None:
        """
        Args:
            num_old: How many of the scores are old classes. By default all that the old model gives.
            reference: The old model. It is copied, and stays as it is.
            class_names: Old and new, in the order of the scores. By default the module's or its model's.
            task: "multiclass" (the default, unless AddClasses says otherwise) or "multilabel".
            loader: Batches, or a dict of loaders, to measure on in place of the validation data.
        """
        super().__init__(io, loader)
        if num_old is not None and (not isinstance(num_old, int) or num_old < 1):
            raise ExtendError(f"num_old is the number of old classes, at least 1, not {num_old!r}.")
        class_task_named(task or "multiclass")
        self.num_old, self.reference, self.class_names, self.task = num_old, reference, class_names, task
        self._kept: OldModel | None = None
        self._restored: dict[str, Tensor] | None = None
        self._peers: list[ComparingMonitor] = []
        self._keeper = self

    @property
    def old_model(self) -> OldModel | None:
        return self._keeper._kept

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._peers = [callback for callback in callbacks_of(trainer) if isinstance(callback, ComparingMonitor)]
        sharing = [peer for peer in self._peers if peer.reference is self.reference]
        self._keeper = sharing[0]
        if self is not self._keeper:
            return
        if self.reference is not None:
            # Before a checkpoint is restored, because the reference may be a part of the module.
            self._kept = self._kept or SeparateModel(private_copy(plain_model(self.reference)))
        elif isinstance(pl_module, ExtendModule):
            self._kept = SeparateModel(None)
        else:
            earlier = [peer.old_model for peer in sharing if isinstance(peer.old_model, ModuleBeforeFit)]
            self._kept = next((state for state in earlier if state.module is pl_module), None)

    def setting(self, name: str, pl_module: LightningModule) -> Any:
        """``num_old``, ``task`` or ``class_names``: this callback's, else the other monitor's, else AddClasses's."""
        holders: list[Any] = [self, *self._peers]
        if isinstance(pl_module, AddClasses):
            holders.append(pl_module)
        values = (getattr(holder, name) for holder in holders)
        return next((value for value in values if value is not None), None)

    def names(self, pl_module: LightningModule, *counts: int) -> Sequence[str] | None:
        """The class names. A model's own are taken only if they are as many as one of ``counts``."""
        given = self.setting("class_names", pl_module)
        if given is not None:
            return given
        models = [pl_module, *pl_module.children()]
        if self.reference is not None:
            models.append(self.reference)
        return next((names for names in map(class_names_of, models) if names and len(names) in counts), None)

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self is not self._keeper:
            return
        saved = [peer._restored for peer in self._peers if peer._keeper is self and peer._restored is not None]
        for peer in self._peers:
            if peer._keeper is self:
                peer._restored = None
        with torch.inference_mode(False):
            is_own = not isinstance(self._kept, SeparateModel)
            if is_own and (saved or (self._kept is None and trainer.state.fn == "fit")):
                self._kept = ModuleBeforeFit(pl_module, saved[0] if saved else {}, self.io_of(pl_module))
            if self._kept is not None:
                self._kept.start(pl_module)

    def leave_device(self) -> None:
        super().leave_device()
        if self._kept is not None:
            with torch.inference_mode(False):
                self._kept.leave_device()

    def state_dict(self) -> dict[str, Any]:
        # Both monitors give the same tensors, which torch.save writes once.
        return {"before": self.old_model.changed()} if isinstance(self.old_model, ModuleBeforeFit) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["before"]
