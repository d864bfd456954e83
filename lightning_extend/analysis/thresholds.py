"""Carrying "act if the top class's probability is above t" rules over to a model with more classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..batches import ModelIO
from ..errors import ExtendError, check_choice, nearest
from ..metrics.scores import ScoreKind, labelled_rows, without_padding
from ..reporting.result import Result, Status, Table
from ..reporting.text import class_labels, shorten
from ..tasks import MULTICLASS
from .pair import Pair

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Keep = Literal["precision", "recall", "coverage"]
Thresholds = float | Sequence[float] | Tensor | Mapping[Any, float]


class Rule(NamedTuple):
    """One threshold, carried. An action is a row and the class that it is acted on as."""

    name: str
    status: Literal["kept", "exceeded", "unreachable", "untested"]
    old_threshold: float
    threshold: float
    old: float  # the kept quantity under the old model,
    untouched: float  # under the new model at the old threshold,
    carried: float  # and at the new threshold
    actions: int  # of the old model
    lost: int
    gained: int
    lost_untouched: int
    gained_untouched: int


@dataclass(repr=False)
class CarriedThresholds(Result):
    """``thresholds`` has the form in which they were given. ``rules`` has the figures behind each."""

    title = "Carried thresholds"
    key = "thresholds"

    thresholds: Any
    keep: Keep
    rules: list[Rule]

    @property
    def lost(self) -> int:
        return sum(rule.lost for rule in self.rules)

    @property
    def gained(self) -> int:
        return sum(rule.gained for rule in self.rules)

    @property
    def untested(self) -> list[str]:
        return [rule.name for rule in self.rules if rule.status == "untested"]

    def status(self) -> Status:
        return "ok" if all(rule.status in ("kept", "exceeded") for rule in self.rules) else "warn"

    def verdict(self) -> str:
        kept, untested = sum(rule.status in ("kept", "exceeded") for rule in self.rules), len(self.untested)
        lost, gained = sum(r.lost_untouched for r in self.rules), sum(r.gained_untouched for r in self.rules)
        return (
            f"Thresholds that keep their {self.keep}: {kept} of {len(self.rules)}"
            + (f"; untested, and so unchanged: {untested}" if untested else "")
            + f". Of {sum(rule.actions for rule in self.rules):,} old actions {self.lost:,} are lost and "
            f"{self.gained:,} gained ({lost:,} and {gained:,} if untouched), on the rows that chose the thresholds."
        )

    def scalars(self) -> dict[str, float]:
        return {"thresholds/lost": self.lost, "thresholds/gained": self.gained}

    def table(self) -> Table:
        figures = [f"{self.keep} {when}" for when in ("before", "untouched", "carried")]
        detail = ["lost untouched", "gained untouched"]
        columns = ["class", "status", "old threshold", "threshold", *figures, "actions", "lost", "gained", *detail]
        rules = sorted(self.rules, key=lambda rule: (rule.status != "unreachable", -rule.lost - rule.gained))
        return Table(columns, rules, percent=figures, detail=["actions", *detail])

    def draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        rules = sorted(self.rules, key=lambda rule: -rule.lost_untouched - rule.gained_untouched)[:15]
        for field, marker in (("old", "k|"), ("untouched", "x"), ("carried", ".")):
            axes.plot([100 * getattr(rule, field) for rule in rules], range(len(rules)), marker, ms=10, label=field)
        axes.set_yticks(range(len(rules)), [shorten(rule.name) for rule in rules])
        axes.set(xlabel=f"{self.keep} (%)", ylim=(len(rules) - 0.5, -0.5))
        figure.legend(loc="outside upper center", ncols=3)


def carry_thresholds(
    old: nn.Module,
    new: nn.Module,
    loader: Iterable[Any],
    thresholds: Thresholds,
    keep: Keep = "precision",
    *,
    class_names: Sequence[str] | None = None,
    min_examples: int = 10,
    io: ModelIO | None = None,
) -> CarriedThresholds:
    """Thresholds on the new model's top probability that keep the old model's precision, recall or coverage.

    Of the thresholds that do, each is the one that changes the fewest actions.

    Args:
        old: The model that the thresholds were set for. Its classes are matched as ``compare`` matches them.
        new: The model with more classes.
        loader: Held-out batches, labelled with the new model's class ids and drawn like the traffic to come.
        thresholds: One for whichever class is on top; one for each old class; or a mapping from class names or ids.
        keep: "precision" is right actions / actions, "recall" is right actions on old classes / their rows,
            and "coverage" is actions / rows.
        class_names: By default the models' own.
        min_examples: A rule with fewer old actions than this, or fewer rows of its class, is untested.
    """
    check_choice("keep", keep, Keep)
    pair = Pair(old, new, class_names, io or ModelIO())
    rows = _read(pair, loader)
    names = class_labels(pair.names, rows.num_old)

    given = thresholds.tolist() if hasattr(thresholds, "tolist") else thresholds
    rules = [
        _carry(rows, index, "all" if index is None else names[index], value, keep, min_examples)
        for index, value in _by_class(given, names)
    ]
    found: Any = [rule.threshold for rule in rules]
    if isinstance(given, Mapping):
        found = dict(zip(given, found, strict=True))
    elif not isinstance(given, Sequence):
        found = found[0]
    return CarriedThresholds(thresholds.new_tensor(found) if isinstance(thresholds, Tensor) else found, keep, rules)


class _Predictions(NamedTuple):
    """Each model's top probability and class, for every labelled row."""

    num_old: int
    old_p: Tensor
    old_class: Tensor
    new_p: Tensor
    new_class: Tensor
    labels: Tensor


class _Tops:
    """One model's top probabilities and classes. Whether it gives logits is decided when all rows have been seen."""

    def __init__(self) -> None:
        self._kind = ScoreKind()
        self._classes: list[Tensor] = []
        self._readings: list[list[Tensor]] = []

    def add(self, rows: Tensor) -> None:
        rows = rows.cpu().double()
        self._classes.append(rows.argmax(1))
        self._readings.append([reading.amax(1).exp() for reading in self._kind.readings(rows)])

    def joined(self) -> tuple[Tensor, Tensor]:
        true = ScoreKind.AS_PROBABILITIES if self._kind.probabilities else ScoreKind.AS_LOGITS
        probabilities = torch.cat([readings[true] for readings in self._readings])
        if probabilities.isnan().any():
            raise ExtendError("A model gave NaN scores. Check the loader's inputs.")
        return probabilities, torch.cat(self._classes)


def _read(pair: Pair, loader: Iterable[Any]) -> _Predictions:
    old_tops, new_tops = _Tops(), _Tops()
    all_labels = []
    for old, new in pair.read(loader, MULTICLASS, "Carrying thresholds"):
        assert old.scores is not None and new.scores is not None
        target = without_padding(new.target, new.scores, new.mask)
        if target is None:
            raise ExtendError(
                "Found no target tensor in a batch, and thresholds are carried on labelled rows. "
                "Give (inputs, target) or a mapping with 'labels', or set io=ModelIO(target=...)."
            )
        before, labels = labelled_rows(old.scores, target)
        after, _ = labelled_rows(new.scores, target)
        if not 2 <= before.shape[1] <= after.shape[1]:
            raise ExtendError(f"The old model has {before.shape[1]} classes, the new {after.shape[1]}. Give old first.")
        MULTICLASS.check(labels, after.shape[1])
        old_tops.add(before)
        new_tops.add(after)
        all_labels.append(labels.cpu())
    if not all_labels:
        raise ExtendError("The loader gave no examples to carry the thresholds on.")
    return _Predictions(before.shape[1], *old_tops.joined(), *new_tops.joined(), torch.cat(all_labels))


def _by_class(given: Any, names: list[str]) -> list[tuple[int | None, float]]:
    """Class ids, or None for every class, and their thresholds."""
    pairs: list[tuple[Any, Any]] = [(None, given)]
    if isinstance(given, Mapping):
        for key in given:
            if key not in names and key not in range(len(names)):
                raise ExtendError(f"thresholds names {key!r}, which is no old class. Try {nearest(str(key), names)}.")
        pairs = [(names.index(key) if key in names else key, value) for key, value in given.items()]
    elif isinstance(given, list | tuple):
        if len(given) != len(names):
            raise ExtendError(f"There are {len(given)} thresholds for {len(names)} old classes. Give one for each.")
        pairs = list(enumerate(given))
    if not pairs or not all(isinstance(value, int | float) and 0 <= value <= 1 for _, value in pairs):
        raise ExtendError(f"Thresholds are probabilities from 0 to 1, such as 0.9, not {given!r}.")
    return [(index, float(value)) for index, value in pairs]


def _carry(rows: _Predictions, index: int | None, name: str, threshold: float, keep: Keep, min_examples: int) -> Rule:
    everything = torch.ones_like(rows.labels, dtype=torch.bool)
    relevant = rows.labels < rows.num_old if index is None else rows.labels == index
    acted = (rows.old_p > threshold) & (everything if index is None else rows.old_class == index)

    def measure(actions: Tensor, right: Tensor) -> Tensor:
        total = {"precision": actions, "recall": relevant.sum(), "coverage": everything.sum()}[keep]
        return (actions if keep == "coverage" else right).double() / total

    counts = relevant if keep == "recall" else everything
    target = measure(acted.sum(), (acted & counts & (rows.old_class == rows.labels)).sum())

    # Every threshold acts on the first k candidates. These are the figures for each k from 0.
    candidates = (everything if index is None else rows.new_class == index).nonzero()[:, 0]
    p, order = rows.new_p[candidates].sort(descending=True)
    flags = torch.stack(
        [everything, counts & (rows.new_class == rows.labels), acted & (rows.new_class == rows.old_class)]
    )
    actions, right, same = nn.functional.pad(flags[:, candidates[order]].cumsum(1), (1, 0))
    value, lost, gained = measure(actions, right), acted.sum() - same, actions - same
    above, below = torch.cat([p.new_ones(1), p]), torch.cat([p, p.new_zeros(1)])
    untouched = chosen = int((p > threshold).sum())

    status: Any = "untested"
    if min(acted.sum(), relevant.sum()) >= min_examples:
        cuts = ((above > below + 1e-12) | (actions == 0)).nonzero()[:, 0]
        gap = (value[cuts] - target).nan_to_num(-2)
        if not (gap >= 0).any():
            best = gap == gap.max()
        elif keep == "precision":  # it rises and falls: take any cut after which it falls short
            best = (gap == 0) | ((gap >= 0) & nn.functional.pad(gap[1:] < 0, (0, 1), value=True))
        else:
            best = gap == gap[gap >= 0].min()
        chosen = int(cuts[best][(lost + gained)[cuts[best]].argmin()])
        status = "kept" if value[chosen] >= target else "unreachable"
        if keep == "precision" and chosen == len(p) and value[chosen] > target + 1 / actions[chosen]:
            status = "exceeded"  # however low the threshold goes
    carried = threshold
    if chosen != untouched:  # with every candidate taken, go no lower than the evidence does
        carried = float((above[chosen] + below[chosen]) / 2 if chosen < len(p) else 0.999 * above[chosen])
    figures = (float(target), float(value[untouched]), float(value[chosen]))
    changes = (int(count[cut]) for cut in (chosen, untouched) for count in (lost, gained))
    return Rule(name, status, threshold, carried, *figures, int(acted.sum()), *changes)
