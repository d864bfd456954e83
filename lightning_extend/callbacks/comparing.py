"""The monitors that compare with an old model."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ..batches import Inputs, ModelIO, bind
from ..errors import ExtendError, listing
from ..graph.modes import private_copy
from ..metrics.scores import is_multilabel
from ..model.names import class_names_of
from ..runtime.settings import refuse_sharding
from .base import is_ours
from .monitor import Monitor
from .reference import Memo, Snapshot
from .watch import Outputs, run


class ComparingMonitor(Monitor):
    """The old model is ``reference``, else our module's ``original``, else the module as ``fit`` found it."""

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
            num_old: How many of the scores are old classes. AddClasses knows it.
            reference: The old model. It is copied, and stays as it is.
            class_names: Old and new, in the order of the scores. By default the module's or its model's.
            task: "multiclass" (the default, unless AddClasses says otherwise) or "multilabel".
            loader: Batches, or a dict of loaders, to measure on in place of the validation data.
        """
        super().__init__(io, loader)
        if num_old is not None and (not isinstance(num_old, int) or num_old < 1):
            raise ExtendError(f"num_old is the number of old classes, at least 1, not {num_old!r}.")
        is_multilabel(task or "multiclass")
        self.num_old, self.reference, self.class_names, self.task = num_old, reference, class_names, task
        self._copy: nn.Module | None = None
        self._snapshot: Snapshot | None = None
        self._restored: dict[str, Tensor] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_sharding(trainer)
        self._peers = [c for c in trainer.callbacks if isinstance(c, ComparingMonitor)]  # type: ignore[attr-defined]
        self._team = [
            peer
            for peer in self._peers
            if peer.reference is self.reference and peer.loader is self.loader
            if peer.io == self.io
        ]
        # Before a checkpoint is restored, because the reference may be a part of the module.
        if self is self._team[0] and self.reference is not None and self._copy is None:
            self._copy = private_copy(self._plain(self.reference, pl_module))

    def _plain(self, reference: Any, pl_module: LightningModule) -> nn.Module:
        if is_ours(reference):
            return reference.model
        return self.model_of(reference) if isinstance(reference, type(pl_module)) else ModelIO().get_model(reference)

    def setting(self, name: str, pl_module: LightningModule) -> Any:
        """``num_old``, ``task`` or ``class_names``: this callback's, else the other monitor's, else AddClasses's."""
        holders = [self, *self._peers, *([pl_module] if is_ours(pl_module) and hasattr(pl_module, "num_old") else [])]
        return next((value for holder in holders if (value := getattr(holder, name)) is not None), None)

    def names(self, pl_module: LightningModule, *counts: int) -> Sequence[str] | None:
        """The class names. A model's own are taken only if they are as many as one of ``counts``."""
        if (names := self.setting("class_names", pl_module)) is not None:
            return names
        models = [pl_module, *pl_module.children(), *([] if self.reference is None else [self.reference])]
        return next((names for model in models if (names := class_names_of(model)) and len(names) in counts), None)

    def has_reference(self, pl_module: LightningModule) -> bool:
        return self.reference is not None or is_ours(pl_module) or self._snapshot is not None

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._memo = Memo()
        leader: Any = self._team[0]
        if self is not leader:
            self._snapshot = leader._snapshot
            return
        with torch.inference_mode(False):
            if self._copy is not None:
                trainer.precision_plugin.convert_module(self._copy).to(pl_module.device)
            elif not is_ours(pl_module):
                model = pl_module if self._all_layers(pl_module) else self.model_of(pl_module)
                self._keep_snapshot(model, pl_module.device, trainer.state.fn == "fit")

    def _keep_snapshot(self, model: nn.Module, device: torch.device, fitting: bool) -> None:
        members: list[Any] = self._team
        restored = next((member._restored for member in members if member._restored is not None), None)
        kept = (member._snapshot for member in members if member._snapshot and member._snapshot.model is model)
        self._snapshot = next(kept, None)
        if restored is not None or (fitting and self._snapshot is None):
            self._snapshot = Snapshot(model, restored or {})
        elif self._snapshot is not None:
            with self._snapshot.restored():
                model.to(device)
        for member in members:
            member._restored = None

    def old_outputs(self, inputs: Inputs, pl_module: Any) -> Outputs:
        return self._memo.get(inputs, lambda: self._run_old(inputs, pl_module)) if self.has_reference(pl_module) else {}

    def _run_old(self, inputs: Inputs, pl_module: Any) -> Outputs:
        layers, alias = self._all_layers(pl_module), None
        if self._copy is None:
            model, root = pl_module.original if is_ours(pl_module) else self.model_of(pl_module), pl_module
        else:
            model = root = self._copy
            if not (inputs.args and inputs.kwargs):  # its forward may name its arguments differently
                inputs = bind(model, inputs.kwargs or (inputs.args[0] if len(inputs.args) == 1 else inputs.args))
            if missing := set(layers) - set(dict(model.named_modules())):
                if len(layers) > 1:
                    raise ExtendError(
                        f"reference= lacks the protected layers {listing(missing)}. Leave reference= out."
                    )
                alias, layers = layers[0], []  # then the old model's scores are the protected output

        def read(output: Any) -> Outputs:
            scores = {} if alias is None else {alias: self.io_of(pl_module).get_scores(output)}
            return scores | self._read_all(output, pl_module)

        with self._snapshot.restored() if self._snapshot else nullcontext():
            return run(model, inputs, read, root, layers)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._memo.sweep()
        super()._finish(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        # Both monitors give the same tensors, which torch.save writes once.
        return {} if self._snapshot is None else {"before": self._snapshot.changed()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["before"]
