"""Any two models on one test set."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..batches import ModelIO, one_loader
from ..errors import ExtendError
from ..graph.digest import example_keys
from ..graph.pooling import token_mask
from ..metrics import Cannibalisation, LogitDrift
from ..metrics.scores import as_labelled, classes_last, drift_target, without_padding
from ..reporting.result import Result, Status, Table
from ..reporting.table import plain
from ..reporting.terminal import progress
from ..tasks import ClassTask, class_task_named, is_missing
from .cannibalisation import CannibalisationResult
from .drift import DriftResult
from .limits import Limit, LimitError, breaches
from .margins import Margins
from .outputs import DriftOfOutputs, output_metric, shared_outputs, update_output
from .pair import Pair
from .route import Reading, model_in
from .traffic import KEY, TrafficTaken, traffic_batches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ENOUGH_SCORES = 100  # So many labels' logits do not all lie between 0 and 1 by chance.


class Comparison(Result):
    """``drift`` of the old outputs, ``classes``: what each class gained or lost, and the ``traffic`` that is taken.

    ``classes`` is None without class labels, and ``traffic`` without traffic.
    """

    title, key = "New model against old", "compare"

    def __init__(
        self, drift: DriftResult, classes: CannibalisationResult | None, traffic: TrafficTaken | None = None
    ) -> None:
        self.drift, self.classes, self.traffic = drift, classes, traffic

    def failures(self, **limits: Limit) -> list[str]:
        """A sentence for each limit that ``check`` would raise for."""
        return list(breaches(self.drift, self.classes, self.traffic, limits))

    def check(self, **limits: Limit) -> None:
        """Raises ``LimitError`` if a limit is passed, or is on something that the data could not test.

        Overall: ``max_drift``, ``max_mean_drift``, ``max_kl``, ``max_flip_rate``, ``max_cannibalisation``,
        ``max_negative_flip_rate`` and ``max_traffic_taken``. Per class, as one number or a mapping from class names:
        ``min_recall``, ``min_precision``, ``min_new_recall``, ``min_new_precision``, ``max_recall_drop``,
        ``max_precision_drop`` and ``max_class_cannibalisation``.
        """
        if failures := self.failures(**limits):
            raise LimitError("The new model does not pass.\n" + "\n".join(f"- {failure}" for failure in failures))

    def status(self) -> Status:
        drift = self.drift.status()
        return (self.classes.status() if self.classes else "warn") if drift == "ok" else drift

    def verdict(self) -> str:
        if self.classes is None:
            found = [] if self.traffic is None else [self.traffic.sentence()]
            untested = ["Every class is untested: the data have no class labels."]
        else:
            found = [*self.classes.how_well(), *self.classes.what_was_taken()]
            untested = self.classes.what_was_not_tested()
        return " ".join([*found, self.drift.verdict(), *untested])

    def scalars(self) -> dict[str, float]:
        traffic = {} if self.traffic is None else {KEY: self.traffic.rate}
        return self.drift.scalars() | (self.classes.scalars() if self.classes else {}) | traffic

    def table(self) -> Table:
        return (self.classes or self.drift).table()

    def draw(self, figure: "Figure") -> None:
        (self.classes or self.drift).draw(figure)

    def to_dict(self) -> dict[str, Any]:
        untested = self.classes.untested if self.classes else self.drift.labels[""]
        return super().to_dict() | plain({"untested": untested, "drift": self.drift.to_dict()["table"]})


def compare(
    old: nn.Module,
    new: nn.Module,
    loader: Iterable[Any],
    *,
    traffic: Any = None,
    class_names: Sequence[str] | None = None,
    task: str = "multiclass",
    io: ModelIO | None = None,
) -> Comparison:
    """The drift of every output that both models have, and each class's precision and recall, in one pass.

    A LightningModule is run through its own validation step.

    Args:
        loader: Batches for both models, labelled with the new model's class ids. Without labels, only drift counts.
        traffic: Inputs that belong to no new class and that no fit has seen, as a loader, a tensor or a mapping of
            tensors. Any labels are ignored.
        class_names: The new model's (default: its own). If both models name their classes they are matched by name.
            Otherwise the old classes are the new model's first.
        task: "multiclass" or "multilabel".
    """
    counts = _Counts(class_task_named(task))
    if traffic is not None and not counts.task.competes:
        raise ExtendError("Labels do not compete, so none takes traffic from another. Drop traffic=.")
    pair = Pair(old, new, class_names, io or ModelIO())
    for before, after in pair.read(loader, counts.task, "Comparing"):
        counts.add(before, after)
    if counts.drift is None or not counts.drift.count:
        raise ExtendError("The loader gave no examples to compare the models on.")
    counts.check_logits()
    taken = None if traffic is None else _traffic_taken(pair, traffic, counts.drift.num_old, counts.task)
    classes = None if counts.classes is None else CannibalisationResult(counts.classes, pair.names, taken)
    return Comparison(counts.drift_result(pair.names), classes, taken)


class _Counts:
    """The metrics of a comparison. The first batch sets their sizes."""

    def __init__(self, task: ClassTask) -> None:
        self.task = task
        self.drift: LogitDrift | None = None
        self.classes: Cannibalisation | None = None
        self.others: dict[str, LogitDrift] = {}
        self.lacking: list[str] = []
        self.scores_name: str | None = None
        self._are_shares = {"old": True, "new": True}
        self._positive = {"old": 0, "new": 0}

    def add(self, old: Reading, new: Reading) -> None:
        assert old.scores is not None and new.scores is not None
        num_old, width = classes_last(old.scores).shape[-1], classes_last(new.scores).shape[-1]
        if width < num_old:
            raise ExtendError(f"The new model has {width} scores and the old one {num_old}. Give the old model first.")
        if width == 1:  # One score has no softmax: it is a label's logit, or a number.
            self.task = class_task_named("multilabel")
        labels = self._labels(new.target, width)
        if self.drift is None:
            self.drift = LogitDrift(num_old, self.task.name, sync_on_compute=False)
            if labels is not None:
                self.classes = Cannibalisation(num_old, width - num_old, self.task.name, sync_on_compute=False)
            self.lacking = [name for name in old.outputs if name not in new.outputs and name != old.path]
            self.scores_name = old.path

        for scored in as_labelled(new.scores, old.scores, drift_target(labels, old.scores, new.mask)):
            self.drift.update(*scored)
        labels = without_padding(labels, new.scores, new.mask)
        if self.classes is not None and labels is not None:
            self.classes.update(new.scores, labels, old.scores)
        if self.classes is not None and not self.task.competes:
            for model, scores in (("old", old.scores), ("new", new.scores)):
                self._are_shares[model] &= bool(((scores >= 0) & (scores <= 1)).all())
                self._positive[model] += int((scores > 0).sum())
        for name in shared_outputs(new, old):
            if name not in self.others:
                self.others[name] = output_metric()
            update_output(self.others[name], new.outputs[name], old.outputs[name], new.mask)

    def check_logits(self) -> None:
        """A label's probability, read as a logit, would always say that the label is present."""
        for model, are_shares in self._are_shares.items():
            if are_shares and self._positive[model] >= ENOUGH_SCORES:
                raise ExtendError(
                    f"All of the {model} model's scores lie between 0 and 1, as probabilities do, and each label needs "
                    "a logit. Give the model without its sigmoid."
                )

    def _labels(self, target: Tensor | None, width: int) -> Tensor | None:
        """The target if it holds class labels, and None if it is a regression's."""
        if target is None:
            return None
        if width == 1:
            return target if ((target == 0) | (target == 1) | is_missing(target)).all() else None
        is_fractional = target.is_floating_point() and bool(target.frac().any())
        return None if is_fractional and self.task.competes else target

    def drift_result(self, names: Sequence[str] | None) -> DriftResult:
        assert self.drift is not None
        names = names and names[: self.drift.num_old]
        if not self.others and not self.lacking:
            return DriftResult({"": self.drift}, names)
        return DriftOfOutputs({"": self.drift}, names, self.scores_name, self.others, self.lacking)


def _traffic_taken(pair: Pair, traffic: Any, num_old: int, task: ClassTask) -> TrafficTaken:
    route = pair.route
    batches = traffic_batches(one_loader(traffic), model_in(route.module, route.io))
    parts = []
    with route.aside():
        for batch in progress(batches, "Reading old traffic"):
            recording = route.record(batch)
            reading = pair.reordered(replace(recording.reading, target=None), task)
            scores = reading.scores
            assert scores is not None and recording.fed is not None
            if classes_last(scores).shape[-1] == num_old:
                raise ExtendError("The new model has no new class, so nothing can take traffic. Drop traffic=.")
            keys = example_keys(recording.fed)
            parts.append(Margins.of(scores, num_old, keys, real=token_mask(scores, reading.mask)))
    taken = TrafficTaken.of(Margins.joined(parts))
    if taken is None:
        raise ExtendError("traffic= gave no examples. Give some, or leave it out.")
    return taken
