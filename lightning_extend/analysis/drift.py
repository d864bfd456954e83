"""The finding of how far the old outputs moved."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import listing
from ..metrics import LogitDrift
from ..reporting.result import MAX_CLASS_SCALARS, Result, Status, Table
from ..reporting.text import class_labels, shorten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADLINE = ("max", "mean", "kl", "flip_rate")
_MAX_BARS = 15


class _Change(NamedTuple):
    """How far one score of one part moved."""

    part: str
    label: str
    largest: float
    mean: float


class DriftResult(Result):
    """``max``, ``mean``, ``kl`` and ``flip_rate`` of the old outputs, over all that was watched.

    ``parts`` has what ``metrics.LogitDrift`` computed for each loader or output, or under '' if there is only one.
    ``watched`` names the layers or outputs that were compared, if those are not simply the model's scores.
    """

    title, key = "Drift of the old outputs", "drift"

    def __init__(
        self, metrics: Mapping[str, LogitDrift], class_names: Sequence[str] | None = None, watched: Sequence[str] = ()
    ) -> None:
        self.watched = list(watched)
        self.parts = {name: metric.compute() for name, metric in metrics.items() if metric.count}
        # Several outputs may differ in width, and then the names fit only some.
        self.labels = {
            name: class_labels(class_names if len(class_names or ()) == metric.num_old else None, metric.num_old)
            for name, metric in metrics.items()
        }
        self.count = sum(int(part["count"]) for part in self.parts.values())
        self.max = max((float(part["max"]) for part in self.parts.values()), default=math.nan)
        self.mean = self._mean_over_parts("mean")
        self.kl = self._mean_over_parts("kl")
        self.flip_rate = self._mean_over_parts("flip_rate")

    def _mean_over_parts(self, key: str) -> float:
        if not self.count:
            return math.nan
        return sum(float(part[key]) * int(part["count"]) for part in self.parts.values()) / self.count

    def status(self) -> Status:
        if self.max == 0:
            return "ok"
        return "warn" if math.isfinite(self.max) else "fail"

    def verdict(self) -> str:
        subject = f"The watched outputs ({_named(self.watched)})" if self.watched else "The old outputs"
        if not self.count:
            return f"{subject} are untested: there were no rows of scores."
        if self.max == 0:
            return f"{subject} are bit for bit the same on all {self.count:,} rows of scores."
        if math.isfinite(self.max):
            sentences = [
                f"{subject} moved, by up to {self.max:.3g} and by {self.mean:.3g} on average.",
                f"The decision among the old classes changed in {self.flip_rate:.2%} of {self.count:,} rows of scores.",
            ]
        else:
            sentences = [f"{subject} moved: some are now NaN or infinite."]
        if len(self.parts) > 1:
            moved = [name for name, part in self.parts.items() if part["max"] != 0]
            sentences.append(f"What moved: {_named(moved)} ({len(moved)} of {len(self.parts)} parts).")
        return " ".join(sentences)

    def scalars(self) -> dict[str, float]:
        scalars = {f"drift/{key}": getattr(self, key) for key in _HEADLINE}
        for name, part in self.parts.items():
            prefix = f"drift/{name}/" if name else "drift/"
            labels = self.labels[name]
            scalars |= {prefix + key: float(part[key]) for key in _HEADLINE}
            if len(labels) <= MAX_CLASS_SCALARS:
                means = zip(labels, part["class_mean"].reshape(-1).tolist(), strict=True)
                scalars |= {f"{prefix}class/{label}": mean for label, mean in means}
        return scalars

    def _changes(self) -> list[_Change]:
        """The largest comes first."""
        changes = []
        for name, part in self.parts.items():
            largest, means = part["class_max"].reshape(-1).tolist(), part["class_mean"].reshape(-1).tolist()
            changes += [_Change(name, *row) for row in zip(self.labels[name], largest, means, strict=True)]
        return sorted(changes, key=lambda change: -change.largest)

    def table(self) -> Table:
        columns = ["where", "class", "largest change", "mean change"]
        first = 0 if any(self.parts) else 1  # A lone part has no name, and needs no column.
        return Table(columns[first:], [change[first:] for change in self._changes()], brief=5 if self.max else 0)

    def draw(self, figure: "Figure") -> None:
        if not 0 < self.max < math.inf:
            return
        changes = self._changes()
        shown = changes[:_MAX_BARS]
        axes = figure.subplots()
        figure.set_figheight(1.6 + 0.22 * len(shown))
        axes.barh(range(len(shown)), [change.largest for change in shown], color="#9ecae1", label="largest")
        axes.barh(range(len(shown)), [change.mean for change in shown], color="#08519c", label="mean")
        axes.set_yticks(range(len(shown)), [_tick(change) for change in shown])
        axes.invert_yaxis()
        axes.margins(y=0.01)
        title = "Change of each old score"
        if len(changes) > len(shown):
            title = f"The {len(shown)} that moved most, of {len(changes):,}"
        axes.set(xlabel="absolute change", title=title)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _tick(change: _Change) -> str:
    return f"{shorten(change.label)} (on {shorten(change.part, 16)})" if change.part else shorten(change.label)


def _named(names: Sequence[str]) -> str:
    return listing((shorten(name, 60) for name in names), 5)
