"""Any two models on one test set."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..batches import ModelIO, one_loader
from ..errors import ExtendError, listing
from ..graph.classifier import class_axis
from ..graph.digest import example_keys
from ..graph.modes import device_of, evaluating, unwrapped
from ..graph.pooling import token_mask
from ..metrics import Cannibalisation, LogitDrift
from ..metrics.scores import check_labels, classes_last, drift_target, is_multilabel, without_padding
from ..model.names import class_names_of
from ..reporting.result import Result, Status, Table, plain
from ..reporting.terminal import progress
from ..tasks import MISSING
from .cannibalisation import CannibalisationResult
from .drift import DriftResult
from .limits import Limit, LimitError, breaches
from .margins import Margins
from .traffic import KEY, TrafficTaken, traffic_batches

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    """Drift, flips, and each class's precision and recall, from one pass of each model in eval mode.

    Args:
        loader: Batches for both models, labelled with the new model's class ids. Without labels, only drift counts.
        traffic: Inputs that belong to no new class and that no fit has seen, as a loader, a tensor or a mapping of
            tensors. Any labels are ignored.
        class_names: The new model's (default: its own). If both models name their classes they are matched by name.
            Otherwise the old classes are the new model's first.
        task: "multiclass" or "multilabel".
    """
    io, multilabel = io or ModelIO(), is_multilabel(task)
    old_names, names = class_names_of(unwrapped(old)), class_names or class_names_of(unwrapped(new))
    order = old_first(old_names, names)
    if multilabel and traffic is not None:
        raise ExtendError("Labels do not compete, so none takes traffic from another. Drop traffic=.")
    drift, classes = None, None
    for batch in progress(one_loader(loader), "Comparing"):
        (before, _), (after, mask) = scores_of(old, batch, io), scores_of(new, batch, io)
        if classes_last(after).shape[-1] == 1:  # one score has no softmax: it is a label's logit, or a number
            task, multilabel = "multilabel", True
        before, target = before.to(after.device), _target(batch, io, multilabel, after)
        if order is not None:
            after, target = reordered(after, target, order, multilabel)
        if drift is None:
            k, width = (classes_last(scores).shape[-1] for scores in (before, after))
            if width < k:
                raise ExtendError(f"The new model has {width} scores and the old one {k}. Give the old model first.")
            drift = LogitDrift(k, task, sync_on_compute=False)
            classes = None if target is None else Cannibalisation(k, width - k, task, sync_on_compute=False)
        drift.update(after, before, drift_target(target, before, mask))
        if classes is not None and (labels := without_padding(target, after, mask)) is not None:
            classes.update(after, labels, before)
    if drift is None or not drift.count:
        raise ExtendError("The loader gave no examples to compare the models on.")
    names = [names[index] for index in order] if names and order is not None else names or old_names
    taken = None if traffic is None else _traffic_taken(new, traffic, drift.num_old, order, io)
    found = None if classes is None else CannibalisationResult(classes, names, taken)
    return Comparison(DriftResult({"": drift}, names and names[: drift.num_old]), found, taken)


def _traffic_taken(new: nn.Module, traffic: Any, num_old: int, order: list[int] | None, io: ModelIO) -> TrafficTaken:
    parts = []
    for batch in progress(traffic_batches(one_loader(traffic), io.get_model(new)), "Reading old traffic"):
        scores, mask = scores_of(new, batch, io)
        if classes_last(scores).shape[-1] == num_old:
            raise ExtendError("The new model has no new class, so nothing can take traffic. Drop traffic=.")
        scores = scores if order is None else reordered(scores, None, order, False)[0]
        keys = example_keys(io.get_inputs(batch, io.get_model(new)))
        parts.append(Margins.of(scores, num_old, keys, real=token_mask(scores, mask)))
    if (taken := TrafficTaken.of(Margins.joined(parts))) is None:
        raise ExtendError("traffic= gave no examples. Give some, or leave it out.")
    return taken


def scores_of(module: nn.Module, batch: Any, io: ModelIO) -> tuple[Tensor, Tensor | None]:
    model = io.get_model(module)
    device = device_of(model)
    # A copy, because a model may write to its input.
    inputs = io.get_inputs(batch, model).map(lambda x: x.to(device, copy=True))
    with evaluating(model):
        return io.get_scores(inputs.run(model)), inputs.mask


def _target(batch: Any, io: ModelIO, multilabel: bool, scores: Tensor) -> Tensor | None:
    """The class labels. None if the batch has no target, or a regression's."""
    if io.target is None and not io.has_target(batch):
        return None
    target = io.get_target(batch).to(scores.device)
    if classes_last(scores).shape[-1] == 1:
        return target if ((target == 0) | (target == 1) | (target == MISSING) | target.isnan()).all() else None
    return None if target.is_floating_point() and not multilabel and target.frac().any() else target


def old_first(old: Sequence[str] | None, new: Sequence[str] | None) -> list[int] | None:
    """The new model's class ids with the old classes first, or None if they are in that order."""
    if not old or not new or len(new) < len(old) or list(old) == list(new)[: len(old)] or not set(old) & set(new):
        return None
    ids = {name: index for index, name in enumerate(new)}
    if unclear := [name for name in old if list(new).count(name) != 1 or list(old).count(name) != 1]:
        raise ExtendError(
            f"The models' classes differ in name or order, and {listing(unclear)} must then be in each exactly once. "
            "Give class_names= with the new model's classes, spelled as the old model spells them."
        )
    first = [ids[name] for name in old]
    return first + sorted(set(range(len(new))) - set(first))


def reordered(
    scores: Tensor, target: Tensor | None, order: list[int], multilabel: bool
) -> tuple[Tensor, Tensor | None]:
    index, axis = torch.tensor(order, device=scores.device), class_axis(scores)
    if scores.shape[axis] != len(order):
        raise ExtendError(f"The new model has {scores.shape[axis]} scores but {len(order)} class names.")
    if target is not None and multilabel:
        target = target.index_select(axis, index)
    elif target is not None:
        check_labels(target[target != MISSING], len(order))
        target = index.argsort()[target.long().clamp(min=0)].masked_fill(target == MISSING, MISSING)
    return scores.index_select(axis, index), target
