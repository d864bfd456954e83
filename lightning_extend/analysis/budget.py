"""A cap on cannibalisation that holds on unseen data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtendError
from ..reporting.result import Result, Status, Table
from ..reporting.text import class_labels, shorten
from .margins import NO_CLASS, Margins

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COSTLY = 0.75  # A budget is flagged if it leaves less than this share of the recall or the precision.
CURVE_POINTS = 60


class TradeOff(NamedTuple):
    """What one shift does to the calibration rows. Recall and precision are those of the new classes together."""

    shift: float
    rate: float
    recall: float
    precision: float
    worst_class: str | None
    worst_rate: float


@dataclass(repr=False)
class Budget(Result):
    """The shift that keeps cannibalisation within a limit, and what it costs.

    Attributes:
        shift: Subtract it from every new logit.
        chosen: The figures at ``shift``, on the rows that chose it.
        curve: The same over the whole range of shifts, zero included.
        examples: The number of old examples that it was calibrated on.
        source: What those were: labelled old examples, old traffic, or both.
        untested: The old classes that have no example among them.
    """

    title = "Cannibalisation budget"
    key = "budget"

    limit: float
    confidence: float
    chosen: TradeOff
    curve: list[TradeOff]
    examples: int
    untested: list[str]
    source: str

    @property
    def shift(self) -> float:
        return self.chosen.shift

    @property
    def binds(self) -> bool:
        """Whether the new logits had to be lowered."""
        return self.shift > 0

    @property
    def unshifted(self) -> TradeOff:
        return next(point for point in self.curve if point.shift == 0)

    def status(self) -> Status:
        now, before = self.chosen, self.unshifted
        costly = now.recall < COSTLY * before.recall or now.precision < COSTLY * before.precision
        return "warn" if costly or self.untested else "ok"

    def verdict(self) -> str:
        now, before = self.chosen, self.unshifted
        moved = f"lowered by {self.shift:.3g}" if self.shift else "unchanged"
        sentences = []
        if not math.isnan(now.recall):
            cost = f" ({_quality(before)} with no shift)" if self.shift else ""
            sentences.append(f"New-class recall is {_quality(now)}{cost}.")
        sentences.append(
            f"With the new logits {moved}, at most {100 * self.limit:g}% of unseen {self.source} go to a new class, "
            f"with {100 * self.confidence:g}% confidence."
        )
        worst = f", and {shorten(now.worst_class)} is hit worst ({now.worst_rate:.1%})" if now.worst_class else ""
        sentences.append(
            f"Measured on the {self.examples:,} old rows that chose the shift, {now.rate:.2%} are taken{worst}."
        )
        if now.recall < COSTLY * before.recall:
            sentences.append("The budget costs more than a quarter of the recall.")
        if self.untested:
            sentences.append(f"Old classes untested: {len(self.untested):,}.")
        return " ".join(sentences)

    def scalars(self) -> dict[str, float]:
        now = self.chosen
        figures = {"shift": now.shift, "rate": now.rate, "recall": now.recall, "worst": now.worst_rate}
        return {f"budget/{name}": value for name, value in figures.items()}

    def table(self) -> Table:
        columns = ["", "lowered by", "cannibalisation", "new recall", "new precision", "worst-hit class", "its loss"]
        marks = {0: "no shift", self.shift: "chosen"}
        points = sorted(self.curve, key=lambda point: (point.shift != self.shift, point.shift != 0))
        rows = [(marks.get(point.shift, ""), *point) for point in points]
        return Table(columns, rows, percent=[*columns[2:5], "its loss"], brief=len(marks))

    def draw(self, figure: "Figure") -> None:
        axes = figure.subplots()
        rates = [100 * point.rate for point in self.curve]
        axes.plot(rates, [100 * point.recall for point in self.curve], label="new-class recall")
        axes.plot(rates, [100 * point.precision for point in self.curve], label="new-class precision")
        axes.plot(rates, [100 * point.worst_rate for point in self.curve], label="loss of the worst-hit class")
        axes.axvline(100 * self.limit, color="grey", linestyle="--", label="budget")
        axes.plot(100 * self.chosen.rate, 100 * self.chosen.recall, "ko", label="chosen")
        axes.plot(100 * self.unshifted.rate, 100 * self.unshifted.recall, "kx", label="no shift")
        axes.set_xscale("symlog", linthresh=10 ** math.ceil(math.log10(100 / self.examples)), linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="old examples taken (%), on the calibration rows", ylabel="%", xlim=(0, 100))
        figure.legend(loc="outside upper center", ncols=3)


def _quality(point: TradeOff) -> str:
    if math.isnan(point.precision):
        return f"{point.recall:.1%}"
    return f"{point.recall:.1%} at a precision of {point.precision:.1%}"


def examples_needed(limit: float, confidence: float = 0.95) -> int:
    """The fewest old examples that can show a rate to be within ``limit``."""
    if not (0 < limit < 1 and 0 < confidence < 1):
        raise ExtendError(
            f"The budget is {limit} at a confidence of {confidence}. Both are fractions above 0 and below 1: "
            "max_cannibalisation=0.01 is 1%."
        )
    return math.ceil(math.log1p(-confidence) / math.log1p(-limit))


def calibrate_budget(
    scores: Tensor,
    labels: Tensor,
    num_old: int,
    limit: float,
    class_names: Sequence[str] | None = None,
    confidence: float = 0.95,
    *,
    traffic: Tensor | None = None,
) -> Budget:
    """The least lowering of the new logits that keeps cannibalisation within a limit. It never raises them.

    Args:
        scores: Joined logits of examples that no fit has seen, drawn like the traffic to come. For tokens or pixels
            the limit is on the share of an example's positions.
        labels: Their classes. -100 marks a row to ignore.
        num_old: The number of old classes, which come first.
        limit: The largest share of old-class examples that may go to a new class.
        class_names: For the result.
        confidence: The chance, over calibration sets, that the limit holds.
        traffic: Joined logits of unseen inputs that belong to no new class.
    """
    labelled = Margins.of(scores, num_old, torch.arange(len(scores)), labels)
    unlabelled = Margins.joined([])
    if traffic is not None:  # Its examples get negative numbers, so that none is taken for a labelled one.
        unlabelled = Margins.of(traffic, num_old, -1 - torch.arange(len(traffic)))
    return budget_for(labelled, unlabelled, num_old, limit, class_names, confidence)


def budget_for(
    labelled: Margins,
    traffic: Margins,
    num_old: int,
    limit: float,
    class_names: Sequence[str] | None = None,
    confidence: float = 0.95,
) -> Budget:
    """The limit holds for labelled old examples and for traffic apart, so that easy rows cannot hide hard ones."""
    old = labelled.where(labelled.labels < num_old)
    new = labelled.where(labelled.labels >= num_old)
    sources = _sources(old, traffic, limit, confidence)
    shift = max(0.0, *(_bound(rows, limit, confidence) for rows in sources.values()))

    counted = Margins.joined(list(sources.values()))
    names = class_labels(class_names, num_old)
    class_sizes = old.labels.bincount(minlength=num_old)
    recalled_leads = new.lead[new.winner == new.labels]

    def trade_off(shift: float) -> TradeOff:
        taken_labels = old.labels[old.lead > shift]
        recalled = (recalled_leads > shift).sum()
        claimed = len(taken_labels) + (new.lead > shift).sum()
        worst_rate, worst_class = (taken_labels.bincount(minlength=num_old) / class_sizes.clamp(min=1)).max(0)
        return TradeOff(
            shift=shift,
            rate=int((counted.lead > shift).sum()) / len(counted.lead),
            recall=float(recalled / len(new.lead)),
            # Traffic comes in any amount, so only labelled rows say how precise the new classes are.
            precision=float(recalled / claimed) if len(old.lead) else math.nan,
            worst_class=names[int(worst_class)] if len(taken_labels) else None,
            worst_rate=float(worst_rate),
        )

    curve = [trade_off(value) for value in sorted({0.0, shift, *_curve_shifts(counted.lead)}, reverse=True)]
    untested = []
    if (counted.labels != NO_CLASS).any():  # A budget on traffic alone makes no claim about the classes.
        untested = [name for name, size in zip(names, class_sizes.tolist(), strict=True) if not size]
    source = " and of ".join(sources)
    return Budget(limit, confidence, trade_off(shift), curve, counted.count_examples, untested, source)


def _curve_shifts(leads: Tensor) -> list[float]:
    """Shifts at which the number of rows taken runs from none to nearly all, evenly on a logarithmic axis."""
    ranks = torch.logspace(0, math.log10(len(leads)), CURVE_POINTS).round().long().clamp(max=len(leads)) - 1
    return leads.sort(descending=True).values[ranks].tolist()


def _sources(old: Margins, traffic: Margins, limit: float, confidence: float) -> dict[str, Margins]:
    """The kinds of rows of which there are enough, by name. If neither kind suffices alone, both together may."""
    needed = examples_needed(limit, confidence)
    both = Margins.joined([old, traffic])
    if both.count_examples < needed:
        raise ExtendError(
            f"A budget of {100 * limit:g}% at {100 * confidence:g}% confidence needs at least {needed:,} old "
            f"examples that are held out, as validation rows or old traffic, and there are {both.count_examples:,}. "
            "Copies count once. Add some, or raise max_cannibalisation."
        )
    kinds = {"old examples": old, "inputs like the old traffic": traffic}
    enough = {name: rows for name, rows in kinds.items() if rows.count_examples >= needed}
    return enough or {"old examples and old traffic together": both}


def _bound(rows: Margins, limit: float, confidence: float) -> float:
    """The lowest shift at which so few of these rows are taken that the true rate is within the limit."""
    leads, order = rows.lead.sort(descending=True)
    _, example, sizes = rows.examples.unique(return_inverse=True, return_counts=True)
    # Copies of an example rise and fall together, as do its positions, so only whole examples count as draws.
    if rows.dense:
        share = _allowed_share(len(sizes), limit, confidence)
    else:
        share = _allowed(len(sizes), limit, confidence) / len(sizes)
    by_example = (1 / sizes[example[order]].double()).cumsum(0) / len(sizes)
    allowed_by_examples = int((by_example <= share + 1e-9).sum())
    allowed_by_rows = int(share * len(leads) + 1e-6)
    allowed = min(allowed_by_examples, allowed_by_rows)
    # The row at the bound must stay old however the subtraction rounds. A tie goes to the old class, as in argmax.
    return float(leads[allowed]) + rows.rounding


def _allowed_share(examples: int, limit: float, confidence: float) -> float:
    """As ``_allowed``, for the mean of each example's share, by Hoeffding's bound on a mean of values in 0 to 1."""
    shares = torch.linspace(0, limit, 1001, dtype=torch.float64)
    divergence = torch.xlogy(shares, shares / limit) + torch.xlogy(1 - shares, (1 - shares) / (1 - limit))
    convincing = examples * divergence >= -math.log1p(-confidence)  # True of the smallest shares, up to some point.
    return float(shares[max(0, int(convincing.sum()) - 1)])


def _allowed(examples: int, limit: float, confidence: float) -> int:
    """The most calibration rows that may be taken: at the limit itself, so few would be seen only rarely.

    This is the order-statistic bound of Neyman-Pearson classification. It assumes nothing about the scores.
    """
    total, rate = torch.tensor([examples, limit], dtype=torch.float64)
    chance = torch.distributions.Binomial(total, rate).log_prob(torch.arange(examples, dtype=torch.float64)).exp()
    return max(0, int((chance.cumsum(0) <= 1 - confidence).sum()) - 1)
