"""What do the old classes lose to the new ones?"""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from .. import metrics
from ..analysis.cannibalisation import CannibalisationResult
from ..analysis.route import Reading
from ..errors import ExtendError
from ..metrics.scores import classes_last, without_padding
from ..modules.add_classes import AddClasses
from .collector import Wants
from .comparing import ComparingMonitor

ALL_LOADERS = "all"


class Cannibalisation(ComparingMonitor):
    """Counts the old-class examples that go to a new class, over all validation or test loaders together.

    Logs ``cannibalisation/rate``, ``/worst``, ``/negative_flip_rate``, ``/mass`` and ``/class/<name>``, and for
    AddClasses with old traffic ``/traffic``. The table has every class's precision and recall. On your own module,
    the first ``num_old`` scores must be the old classes.
    """

    def wants(self, pl_module: LightningModule) -> Wants:
        return Wants(old_model=self.old_model)

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.setting("num_old", pl_module) is None and self.reference is None:
            raise ExtendError(
                f"Cannibalisation cannot tell which classes of {type(pl_module).__name__} are new. "
                "Give num_old=, the number of scores that the old model had, or that model as reference=."
            )
        if self.setting("num_old", pl_module) == 0:
            raise ExtendError("The base is a bare encoder, so there is no old class to lose. Remove Cannibalisation.")
        super().start(trainer, pl_module)

    def update(self, loader: str, new: Reading, old: Reading | None, pl_module: LightningModule) -> None:
        if new.target is None:  # This is a loader of unlabelled traffic.
            return
        scores = new.scores
        assert scores is not None
        if not self._metrics:
            num_old = self.setting("num_old", pl_module)
            if num_old is None:
                assert old is not None and old.scores is not None
                num_old = classes_last(old.scores).shape[-1]
            width = classes_last(scores).shape[-1]
            if width <= num_old:
                raise ExtendError(
                    f"The model gives {width} scores and num_old is {num_old}, so no class is new. "
                    "Set num_old to the old model's number of classes, or io=ModelIO(scores=...) to the joined scores."
                )
            task = self.setting("task", pl_module) or "multiclass"
            self._metrics[ALL_LOADERS] = metrics.Cannibalisation(num_old, width - num_old, task, sync_on_compute=False)
        target = without_padding(new.target, scores, new.mask)
        self._metrics[ALL_LOADERS].update(scores, target, None if old is None else old.scores)

    def conclude(self, found: dict[Any, Any], trainer: Trainer, pl_module: LightningModule) -> CannibalisationResult:
        metric = found.get(ALL_LOADERS)
        # AddClasses may have no old data at all. Its result then says that the old classes are untested.
        if metric is None or not (isinstance(pl_module, AddClasses) or metric.support[: metric.num_old].any()):
            raise ExtendError(
                "Cannibalisation saw no example of an old class, so it cannot tell what they lose. "
                "Add labelled examples of the old classes to the validation or test data."
            )
        names = self.names(pl_module, metric.num_old, metric.num_old + metric.num_new)
        return CannibalisationResult(
            metric, names, pl_module.traffic_taken if isinstance(pl_module, AddClasses) else None
        )
