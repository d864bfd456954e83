"""A cap on cannibalisation that holds on unseen data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtendError
from ..reporting.result import Result, Status, Table, class_labels, shorten

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        binds: Whether the budget is what holds recall back.
        chosen: The figures at ``shift``, on the rows that chose it.
        curve: The same over the whole range of shifts, zero included.
        examples: The number of old-class calibration rows.
        untested: The old classes that have none.
    """

    title = "Cannibalisation budget"
    key = "budget"

    limit: float
    confidence: float
    binds: bool
    chosen: TradeOff
    curve: list[TradeOff]
    examples: int
    untested: list[str]

    @property
    def shift(self) -> float:
        return self.chosen.shift

    @property
    def unshifted(self) -> TradeOff:
        return next(point for point in self.curve if point.shift == 0)

    def status(self) -> Status:
        now, before = self.chosen, self.unshifted
        costly = now.recall < 0.75 * before.recall or now.precision < 0.75 * before.precision
        return "warn" if costly or self.untested else "ok"

    def verdict(self) -> str:
        now, before = self.chosen, self.unshifted
        moved = f"{'lowered' if self.shift > 0 else 'raised'} by {abs(self.shift):.3g}" if self.shift else "unchanged"
        text = (
            f"With the new logits {moved}, at most {100 * self.limit:g}% of unseen old examples go to a new class, "
            f"with {100 * self.confidence:g}% confidence. Measured on the rows that chose the shift: "
            f"{now.rate:.2%} of {self.examples:,} old examples are taken"
        )
        if now.worst_class is not None:
            text += f", and {shorten(now.worst_class)} is hit worst ({now.worst_rate:.1%})"
        if not math.isnan(now.recall):
            text += f"; new-class recall is {now.recall:.1%} at a precision of {now.precision:.1%}"
            text += f" ({before.recall:.1%} at {before.precision:.1%} with no shift)" if self.shift else ""
        return text + (f". Old classes untested: {len(self.untested):,}." if self.untested else ".")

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
) -> Budget:
    """The shift of the new logits that gives the highest new-class recall within a limit on cannibalisation.

    Spare budget raises the new logits, but only if that gains recall on these rows.

    Args:
        scores: Joined logits, (examples, classes), of rows that no fit has seen, drawn like the traffic to come.
        labels: Their classes. Negative ones are ignored.
        num_old: The number of old classes, which come first.
        limit: The largest share of old-class examples that may go to a new class.
        class_names: For the result.
        confidence: The chance, over calibration sets, that the limit holds.
    """
    needed = examples_needed(limit, confidence)
    if scores.ndim != 2 or labels.shape != scores.shape[:1] or not 0 < num_old < scores.shape[1]:
        raise ExtendError(
            f"A budget needs one label for each row of old and new logits. The scores are {tuple(scores.shape)}, "
            f"the labels {tuple(labels.shape)}, and num_old is {num_old}."
        )
    top_old, (top_new, winner) = scores.detach()[:, :num_old].amax(1), scores.detach()[:, num_old:].max(1)
    # A row goes to a new class when its margin exceeds the shift. A tie goes to the old class, as in argmax.
    margin, labels = (top_new.double() - top_old.double()).cpu(), labels.cpu().long()
    if not margin.isfinite().all() or (labels >= scores.shape[1]).any():
        raise ExtendError(f"A calibration score is NaN or infinite, or a label is above {scores.shape[1] - 1}.")
    old = (labels >= 0) & (labels < num_old)
    taken, order = margin[old].sort(descending=True)
    if len(taken) < needed:
        raise ExtendError(
            f"A budget of {100 * limit:g}% at {100 * confidence:g}% confidence needs at least {needed:,} old-class "
            f"validation examples, and there are {len(taken):,}. Add some, or raise max_cannibalisation."
        )
    is_new = labels >= num_old
    recalled = margin[labels == winner.cpu() + num_old]

    # The row at the bound must stay old however the subtraction rounds.
    rounding = max(torch.finfo(scores.dtype).eps, 1e-6) * float(top_old.abs().max() + top_new.abs().max()) + 1e-12
    shift = bound = float(taken[_allowed(len(taken), limit, confidence)]) + rounding
    gains = recalled[(recalled > bound) & (recalled <= 0)]
    if bound < 0 and not len(gains):
        shift = 0.0
    elif bound < 0 and recalled.min() > bound:  # all that can be recalled is, with budget to spare
        shift = max(bound, float(gains.min() + taken[taken < gains.min()][0]) / 2)

    names = class_labels(class_names, scores.shape[1])
    victims, sizes = labels[old][order], labels[old].bincount(minlength=num_old)

    def at(shift: float) -> TradeOff:
        lost, found = int((taken > shift).sum()), (recalled > shift).sum()
        worst = (victims[:lost].bincount(minlength=num_old) / sizes.clamp(min=1)).max(0)
        recall, precision = found / is_new.sum(), found / (lost + (margin[is_new] > shift).sum())
        name = names[int(worst.indices)] if lost else None
        return TradeOff(shift, lost / len(taken), float(recall), float(precision), name, float(worst.values))

    ranks = torch.logspace(0, math.log10(len(taken)), 60).round().long().clamp(max=len(taken)) - 1
    curve = [at(value) for value in sorted({0.0, shift, *taken[ranks].tolist()}, reverse=True)]
    untested = [name for name, size in zip(names, sizes.tolist(), strict=False) if not size]
    return Budget(limit, confidence, shift == bound, at(shift), curve, len(taken), untested)


def _allowed(examples: int, limit: float, confidence: float) -> int:
    """The most calibration rows that may be taken: at the limit itself, so few would be seen only rarely.

    This is the order-statistic bound of Neyman-Pearson classification. It assumes nothing about the scores.
    """
    total, rate = torch.tensor([examples, limit], dtype=torch.float64)
    chance = torch.distributions.Binomial(total, rate).log_prob(torch.arange(examples, dtype=torch.float64)).exp()
    return max(0, int((chance.cumsum(0) <= 1 - confidence).sum()) - 1)
