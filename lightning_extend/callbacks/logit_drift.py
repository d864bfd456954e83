"""Did the old outputs move?"""

from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from .. import metrics
from ..analysis.drift import DriftResult
from ..analysis.outputs import DriftOfOutputs, output_metric, shared_outputs, update_output
from ..analysis.route import Reading
from ..errors import ExtendError, listing
from ..metrics.scores import as_labelled, classes_last, drift_target
from ..modules.base import ExtendModule
from ..runtime.internals import callbacks_of
from .collector import Wants
from .comparing import ComparingMonitor
from .graph_freeze import GraphFreeze


class _Part(NamedTuple):
    """What one metric counts: the scores or a protected layer, on one loader."""

    loader: str
    layer: str | None


class LogitDrift(ComparingMonitor):
    """Compares the old outputs with the old model's on every validation and test batch.

    Logs ``drift/max``, ``drift/mean``, ``drift/kl``, ``drift/flip_rate`` and ``drift/class/<name>``; with several
    loaders also ``drift/<loader>/...``. With a ``GraphFreeze`` it watches the outputs that are protected.
    """

    _width = 0  # The number of new scores.
    _scores_name: str | None = None

    def _protected(self, pl_module: LightningModule) -> list[str]:
        if isinstance(pl_module, ExtendModule) or (self.io is not None and self.io.scores is not None):
            return []
        freezes = [callback for callback in callbacks_of(pl_module.trainer) if isinstance(callback, GraphFreeze)]
        return list(dict.fromkeys(name for freeze in freezes for name in freeze.protect))

    def wants(self, pl_module: LightningModule) -> Wants:
        layers = self._protected(pl_module)
        return Wants(not layers, target=False, other_outputs=not layers, layers=layers, old_model=self.old_model)

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().start(trainer, pl_module)
        self._layers = self._protected(pl_module)
        self._is_ours = isinstance(pl_module, ExtendModule)
        self._watches_other_outputs = self._is_ours or self.io_of(pl_module).scores is None
        if self.setting("num_old", pl_module) == 0:
            raise ExtendError("The base is a bare encoder, so there are no old scores to watch. Remove LogitDrift.")
        if self.old_model is None:
            raise ExtendError(
                "LogitDrift has no old model to compare with, as it has seen no fit of this module. "
                "Give the old model as reference=, or a checkpoint of a fit with LogitDrift as ckpt_path=."
            )

    def update(self, loader: str, new: Reading, old: Reading | None, pl_module: LightningModule) -> None:
        assert old is not None
        if self._layers:
            for layer, output in new.layers.items():
                self._count(_Part(loader, layer), output, self._old_layer(layer, output, old), new, pl_module)
            return
        # Only a reference that returns the same heads shows that all of them are old.
        if new.several_heads and not self._is_ours and not (self.reference is not None and old.several_heads):
            raise ExtendError(
                "The model returns several tensors, and LogitDrift does not guess which is the old output. "
                "Set io=ModelIO(scores=...) to its position, or add GraphFreeze(protect=...)."
            )
        assert new.scores is not None and old.scores is not None
        self._count(_Part(loader, None), new.scores, old.scores, new, pl_module)
        self._scores_name = old.path
        if self._watches_other_outputs:
            self._count_other_outputs(new, old)

    def _old_layer(self, layer: str, new: Tensor, old: Reading) -> Tensor:
        """A reference without the one protected layer gives that layer's output as its own."""
        output = old.layers.get(layer, old.scores if len(self._layers) == 1 else None)
        if output is None:
            missing = [name for name in self._layers if name not in old.layers] or [layer]
            raise ExtendError(f"reference= lacks the protected layers {listing(missing)}. Leave reference= out.")
        if new.shape != output.shape:
            raise ExtendError(
                f"The protected output {layer!r} has the shape {tuple(new.shape)}, and the old model's "
                f"{tuple(output.shape)}. Leave reference= out, or set io=ModelIO(scores=...)."
            )
        return output

    def _count(self, part: _Part, new: Tensor, old: Tensor, reading: Reading, pl_module: LightningModule) -> None:
        if part not in self._metrics:
            num_old = self.setting("num_old", pl_module) if part.layer is None else None
            task = self.setting("task", pl_module) or "multiclass"
            self._metrics[part] = metrics.LogitDrift(
                num_old or classes_last(old).shape[-1], task, sync_on_compute=False
            )
            self._width = classes_last(new).shape[-1]
        target = drift_target(reading.target, old, reading.mask)
        for scored in as_labelled(new, old, target) if part.layer is None else [(new, old, target)]:
            self._metrics[part].update(*scored)

    def _count_other_outputs(self, new: Reading, old: Reading) -> None:
        for name in shared_outputs(new, old):
            # A module with a head for each task returns the one that is learning as "new".
            if name.partition(".")[0] == "new" and not self._is_ours:
                continue
            if name not in self._metrics:
                self._metrics[name] = output_metric()
            update_output(self._metrics[name], new.outputs[name], old.outputs[name], new.mask)

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> DriftResult:
        others = {key: metric for key, metric in found.items() if not isinstance(key, _Part)}
        parts = {key: metric for key, metric in found.items() if isinstance(key, _Part)}
        if not any(metric.count for metric in parts.values()):
            raise ExtendError("LogitDrift saw no scores: the data are empty, or every token is labelled -100.")
        num_old = next(iter(parts.values())).num_old
        names = self.names(pl_module, num_old, self._width)
        names = names and names[:num_old]
        named = {_name_of(part, list(parts)): metric for part, metric in parts.items()}
        if others:
            return DriftOfOutputs(named, names, self._scores_name, others)
        return DriftResult(named, names, watched=self._layers)


def _name_of(part: _Part, parts: list[_Part]) -> str:
    """A part is named by its loader and its layer, each only if there are several."""
    names = []
    if any(other.loader != part.loader for other in parts):
        names.append(part.loader)
    if part.layer is not None and any(other.layer != part.layer for other in parts):
        names.append(part.layer)
    return "/".join(names)
