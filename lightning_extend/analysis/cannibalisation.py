"""The finding of what each old class loses to the new ones."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import listing
from ..metrics import Cannibalisation
from ..reporting.result import MAX_CLASS_SCALARS, Result, Status, Table
from ..reporting.text import class_labels, shorten
from .traffic import KEY, TrafficTaken

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEADLINE = ("rate", "worst", "negative_flip_rate", "mass")
_MAX_TAKERS = 20  # The table has a column for each of this many new classes.
_MAX_NAMED = 5  # Up to this many new classes are named in the verdict, and come first in the table.
_MAX_BARS = 15


class CannibalisationResult(Result):
    """``rate``, ``worst``, ``mass`` and ``negative_flip_rate``, and the ``untested`` classes, which have no examples.

    ``per_class`` maps each per-class quantity of ``metrics.Cannibalisation`` to its values by class name.
    ``taken`` counts the examples of each old class (rows) that went to each new class (columns).
    ``traffic`` is what is taken of inputs of no class, or None if there were none.
    """

    title, key = "What the old classes lose", "cannibalisation"

    def __init__(
        self, metric: Cannibalisation, class_names: Sequence[str] | None = None, traffic: TrafficTaken | None = None
    ) -> None:
        self.traffic = traffic
        self._can_take_traffic = metric.task.competes
        values = dict(metric.compute())
        self.names = class_labels(class_names, metric.num_old + metric.num_new)
        self.old, self.new = self.names[: metric.num_old], self.names[metric.num_old :]
        self.rate, self.worst, self.negative_flip_rate, self.mass = (float(values.pop(key)) for key in _HEADLINE)
        self.taken: Tensor = values.pop("taken").reshape(len(self.old), len(self.new)).cpu()
        # A quantity of the old classes alone is shorter than the names.
        self.per_class: dict[str, dict[str, float]] = {
            key: dict(zip(self.names, value.reshape(-1).tolist(), strict=False)) for key, value in values.items()
        }
        self.untested = [name for name, support in self.per_class["support"].items() if not support]

    def status(self) -> Status:
        lost = self.rate > 0 or self.negative_flip_rate > 0 or (self.traffic is not None and self.traffic.rate > 0)
        return "warn" if lost or self.untested else "ok"

    def verdict(self) -> str:
        return " ".join([*self.how_well(), *self.what_was_taken(), *self.what_was_not_tested()])

    def how_well(self) -> list[str]:
        """Of many new classes, those with the lowest recall."""
        support, recall, precision = (self.per_class[key] for key in ("support", "recall", "precision"))
        tested = [name for name in self.new if support[name]]
        opening = "Recall of new classes:"
        if len(tested) > _MAX_NAMED:
            mean = sum(recall[name] for name in tested) / len(tested)
            opening = f"Mean recall of the {len(tested):,} new classes is {mean:.1%}. The weakest:"
            tested = sorted(tested, key=recall.__getitem__)[:3]
        # Without old examples a precision would count none of the mistakes that matter.
        has_old = any(support[name] for name in self.old)
        figures = []
        for name in tested:
            precise = f" at a precision of {precision[name]:.1%}" if has_old else ""
            figures.append(f"'{shorten(name, 40)}' {recall[name]:.1%} of {support[name]:,}{precise}")
        return [f"{opening} {'; '.join(figures)}."] if figures else []

    def what_was_taken(self) -> list[str]:
        support, lost = self.per_class["support"], self.per_class["lost"]
        total = sum(support[name] for name in self.old)
        sentences = []
        if self.rate > 0:
            worst = self.old[self._ranked()[0]]
            sentences += [
                f"{sum(lost.values()):,} of {total:,} old-class examples ({self.rate:.2%}) go to a new class.",
                f"'{shorten(worst, 40)}' loses most: {lost[worst]:,} of {support[worst]:,} ({self.worst:.1%}).",
            ]
        elif self.new and total:
            sentences.append(f"None of {total:,} old-class examples goes to a new class.")
        if not math.isnan(self.negative_flip_rate):
            flips = sum(self.per_class["negative_flips"].values())
            sentences.append(f"Right before and wrong now: {flips:,} ({self.negative_flip_rate:.2%}).")
        if self.traffic is not None:
            sentences.append(self.traffic.sentence())
        return sentences

    def what_was_not_tested(self) -> list[str]:
        sentences = []
        if self.untested:
            names = listing((shorten(name, 40) for name in self.untested), 3)
            sentences.append(
                f"Untested, with no examples: {len(self.untested):,} of {len(self.names):,} classes ({names})."
            )
        if self.new and self.traffic is None and self._can_take_traffic:
            sentences.append("Inputs of no class are untested, as no old traffic was held out.")
        return sentences

    def scalars(self) -> dict[str, float]:
        scalars = {f"cannibalisation/{key}": getattr(self, key) for key in _HEADLINE}
        if self.traffic is not None:
            scalars[KEY] = self.traffic.rate
        if len(self.old) <= MAX_CLASS_SCALARS:
            scalars |= {f"cannibalisation/class/{name}": rate for name, rate in self.per_class["class_rate"].items()}
        return scalars

    def _ranked(self) -> list[int]:
        """The old classes: worst loss first, untested last."""
        rate, flips, support = (self.per_class[key] for key in ("class_rate", "negative_flips", "support"))
        tested = [index for index, name in enumerate(self.old) if support[name]]
        untested = [index for index, name in enumerate(self.old) if not support[name]]
        tested.sort(key=lambda index: (rate[self.old[index]], flips[self.old[index]]), reverse=True)
        return tested + untested

    def _takers(self, limit: int) -> list[int]:
        """The new classes that took most, in their own order."""
        return sorted(self.taken.sum(0).argsort(descending=True, stable=True)[:limit].tolist())

    def table(self) -> Table:
        takers = self._takers(_MAX_TAKERS)
        old = self._ranked()
        new = list(range(len(self.old), len(self.names)))
        order = new + old if len(new) <= _MAX_NAMED else old + new
        rows = [self._row(index, takers) for index in order]
        to_each = [f"to {self.new[taker]}" for taker in takers]
        percent = ["lost", "recall", "recall before", "precision", "precision before", *to_each]
        detail = ["negative flips", "precision before", *to_each]
        return Table(list(rows[0]), [list(cells.values()) for cells in rows], percent, brief=12, detail=detail)

    def _row(self, index: int, takers: list[int]) -> dict[str, Any]:
        """One class's cells, by column."""
        name = self.names[index]
        figures = {key: by_name.get(name) for key, by_name in self.per_class.items()}
        support = self.per_class["support"][name]
        is_old = index < len(self.old)
        can_lose = is_old and support > 0
        has_old_model = not math.isnan(self.negative_flip_rate)

        kind = "old" if is_old else "new"
        cells: dict[str, Any] = {"class": name, "kind": kind if support else f"{kind}, untested", "examples": support}
        if self.new:
            cells["lost"] = figures["class_rate"]
        if len(self.new) > 1:
            cells["mostly to"] = self.new[int(self.taken[index].argmax())] if figures["lost"] else None
        if has_old_model:
            cells["negative flips"] = figures["negative_flips"] if can_lose else None
        for key in ("recall", "precision"):
            if has_old_model:
                cells[f"{key} before"] = figures[f"old_{key}"]
            cells[key] = figures[key]
        losses = self.taken[index, takers].tolist() if figures["lost"] else [0] * len(takers)
        for taker, loss in zip(takers, losses, strict=True):
            cells[f"to {self.new[taker]}"] = loss / support if can_lose else None
        return cells

    def draw(self, figure: "Figure") -> None:
        panels = []
        if self.rate > 0:
            panels.append(self._draw_losses)
        if not math.isnan(self.negative_flip_rate):
            panels.append(self._draw_recall)
        if len(panels) == 1:
            panels[0](figure.subplots())
        elif panels:
            figure.set_figwidth(10)
            for panel, axes in zip(panels, figure.subplots(1, 2, width_ratios=[3, 2]), strict=True):
                panel(axes)

    def _draw_losses(self, axes: "Axes") -> None:
        lost, support = (list(self.per_class[key].values()) for key in ("lost", "support"))
        losers = [index for index in self._ranked() if lost[index]]
        shown = losers[:_MAX_BARS]
        takers = self._takers(6)
        shares = 100 * self.taken[shown] / self.taken.new_tensor([support[index] for index in shown])[:, None]
        series = [(shorten(self.new[j], 18), shares[:, j], f"C{order}") for order, j in enumerate(takers)]
        series.append(("others", shares.sum(1) - shares[:, takers].sum(1), "0.7"))
        left = shares.new_zeros(len(shown))
        bars: list[Any] = []
        names = []
        for name, share, colour in series:
            if share.max() > 1e-3:
                bars.append(axes.barh(range(len(shown)), share.tolist(), left=left.tolist(), color=colour))
                names.append(name)
                left = left + share
        for place, index in enumerate(shown):
            axes.text(float(left[place]), place, f" {lost[index]:,} of {support[index]:,}", va="center", size=8)
        axes.set_yticks(range(len(shown)), [shorten(self.old[index]) for index in shown])
        title = "Old classes that lose"
        if len(losers) > len(shown):
            title = f"The worst {len(shown)} of {len(losers):,} classes that lose"
        axes.set(xlim=(0, 1.25 * float(left.max())), ylim=(max(len(shown), 4) - 0.5, -0.5), title=title)
        axes.set_xlabel("examples that go to a new class (%)")
        axes.figure.legend(bars, names, loc="outside lower center", ncols=min(len(bars), 4), frameon=False)

    def _draw_recall(self, axes: "Axes") -> None:
        tested = [name for name in self.old if self.per_class["support"][name]]
        before, after = ([100 * self.per_class[key][name] for name in tested] for key in ("old_recall", "recall"))
        limits = (min(before + after) - 4, 102)
        axes.plot(limits, limits, color="0.75", linewidth=1, zorder=0)
        size, alpha = (30, 0.6) if len(tested) < 200 else (14, 0.25)
        axes.scatter(before, after, s=size, color="0.2", alpha=alpha, linewidths=0)
        axes.set(xlim=limits, ylim=limits, xlabel="before (%)", ylabel="now (%)", title="Recall of each old class")
