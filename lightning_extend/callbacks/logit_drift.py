"""Did the old outputs move?"""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from .. import metrics
from ..analysis.calling import Call, find_call
from ..analysis.drift import DriftResult
from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..metrics.scores import classes_last, drift_target
from .base import is_ours
from .comparing import ComparingMonitor
from .graph_freeze import GraphFreeze
from .monitor import Seen
from .watch import SCORES, Outputs, has_several_heads


class LogitDrift(ComparingMonitor):
    """Compares the old scores with the old model's on every validation and test batch.

    Logs ``drift/max``, ``drift/mean``, ``drift/kl``, ``drift/flip_rate`` and ``drift/class/<name>``; with several
    loaders also ``drift/<loader>/...``. With a ``GraphFreeze`` it watches the outputs that are protected.
    """

    labelled = False
    _width = 0  # of the new scores
    _call: Call | None = None  # how to reach the protected layers

    def layers(self, pl_module: LightningModule) -> list[str]:
        if is_ours(pl_module) or (self.io is not None and self.io.scores is not None):
            return []
        callbacks = pl_module.trainer.callbacks  # type: ignore[attr-defined]
        return list(dict.fromkeys(name for c in callbacks if isinstance(c, GraphFreeze) for name in c.protect))

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._call = None
        super().start(trainer, pl_module)
        self._protected = self.layers(pl_module)
        if self.setting("num_old", pl_module) == 0:
            raise ExtendError("The base is a bare encoder, so there are no old scores to watch. Remove LogitDrift.")
        if not self.has_reference(pl_module):
            raise ExtendError(
                "LogitDrift has no old model to compare with, as it has seen no fit of this module. "
                "Give the old model as reference=, or a checkpoint of a fit with LogitDrift as ckpt_path=."
            )

    def _unpack(self, batch: Any, pl_module: LightningModule, loaders: int) -> tuple[Inputs, Tensor | None]:
        if self._call is None and self._protected and self._team == [self] and self.reference is None:
            # As for GraphFreeze, a step stands in for a forward that is missing or leaves them out.
            self._call = find_call(pl_module, self.io_of(pl_module), batch, self._protected)
        return super()._unpack(batch, pl_module, loaders)

    def io_of(self, pl_module: LightningModule) -> ModelIO:
        return super().io_of(pl_module) if self._call is None else self._call.io

    def model_of(self, pl_module: LightningModule) -> nn.Module:
        if self._call is not None and self._call.io != super().io_of(pl_module):  # it takes whole batches
            return self._call.model
        return super().model_of(pl_module)

    def read(self, output: Any, pl_module: LightningModule) -> Outputs:
        if self._protected:
            return {}
        if has_several_heads(output, self.io_of(pl_module)) and not is_ours(pl_module):
            raise ExtendError(
                "The model returns several tensors, and LogitDrift does not guess which is the old output. "
                "Set io=ModelIO(scores=...) to its position, or add GraphFreeze(protect=...)."
            )
        return super().read(output, pl_module)

    def update(self, loader: str, seen: Seen, pl_module: LightningModule) -> None:
        for key in self._protected or [SCORES]:
            new, old = seen.new[key], seen.old[key]
            if key != SCORES and new.shape != old.shape:
                raise ExtendError(
                    f"The protected output {key!r} has the shape {tuple(new.shape)}, and the old model's "
                    f"{tuple(old.shape)}. Leave reference= out, or set io=ModelIO(scores=...)."
                )
            if (loader, key) not in self._metrics:
                num_old = (key == SCORES and self.setting("num_old", pl_module)) or classes_last(old).shape[-1]
                self._width = classes_last(new).shape[-1]
                task = self.setting("task", pl_module) or "multiclass"
                self._metrics[loader, key] = metrics.LogitDrift(num_old, task, sync_on_compute=False)
            self._metrics[loader, key].update(new, old, drift_target(seen.target, old, seen.mask))

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> DriftResult:
        if not any(metric.count for metric in found.values()):
            raise ExtendError("LogitDrift saw no scores: the data are empty, or every token is labelled -100.")
        # A part is named by its loader and its output, each only if there are several.
        several = [len(set(names)) > 1 for names in zip(*found, strict=True)]
        parts = {"/".join(name for name, on in zip(key, several, strict=True) if on): found[key] for key in found}
        num_old = next(iter(found.values())).num_old
        names = self.names(pl_module, num_old, self._width)
        return DriftResult(parts, names and names[:num_old])
