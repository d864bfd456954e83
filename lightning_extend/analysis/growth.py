"""Whether a grown network beats the previous one on held-out data."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..graph.classifier import class_axis
from ..model.losses import Task, check_labels, task_loss
from ..reporting.result import Result, Status, Table
from ..tasks import MISSING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Score(NamedTuple):
    """Lower is better: fewer errors, or as many with a lower loss. A regression has a loss only, and an error of 0."""

    error: float
    loss: float


class Contest(NamedTuple):
    """Two networks on the same labels."""

    previous: Score
    grown: Score
    labels: int

    @property
    def won(self) -> bool:
        return self.grown < self.previous


def mistakes(scores: Tensor, target: Tensor, task: Task) -> Tensor:
    """Where a label is present and the decision is wrong. ``target`` comes from ``as_target``."""
    if task == "multiclass":
        return (scores.argmax(class_axis(scores)) != target) & (target != MISSING)
    return ((scores > 0) != (target > 0.5)) & ~target.isnan() & (task != "regression")


def tally(previous: Tensor, grown: Tensor, target: Tensor, task: Task) -> Tensor:
    """A batch's sums, which add up over batches and ranks to the argument of ``contest``."""
    present = target != MISSING if task == "multiclass" else ~target.isnan()
    check_labels(target, task, grown.shape[class_axis(grown)])
    count = int(present.sum())
    sums = [
        [int(mistakes(x, target, task).sum()), count * float(task_loss(x, target, task))] for x in (previous, grown)
    ]
    return torch.tensor([*sums[0], *sums[1], count], dtype=torch.float64)


def contest(sums: Tensor) -> Contest:
    means = (sums[:4] / sums[4]).tolist()
    scores = (Score(*pair) if math.isfinite(pair[1]) else Score(math.inf, math.inf) for pair in (means[:2], means[2:]))
    return Contest(next(scores), next(scores), int(sums[4]))


@dataclass
class Step:
    """One training of new layers. ``contest`` is None if no held-out data judged it."""

    layers: list[str]
    epochs: int
    contest: Contest | None
    kept: bool


@dataclass(repr=False)
class Growth(Result):
    """Each step's grown network beside the previous one.

    Attributes:
        data: What judged the steps: "validation" rows, which also chose the epoch, or fresh "development" rows.
    """

    steps: list[Step]
    data: str
    regression: bool

    title = "Growth"
    key = "growth"

    def status(self) -> Status:
        return "ok" if any(step.kept and step.contest and step.contest.won for step in self.steps) else "warn"

    def verdict(self) -> str:
        kept = sum(len(step.layers) for step in self.steps if step.kept)
        tried = sum(len(step.layers) for step in self.steps)
        if all(step.contest is None for step in self.steps):
            return "No validation ran after training began, so " + (
                "the trained weights are kept unchecked." if kept else "the previous network's function is kept."
            )
        rows = "fresh development data" if self.data == "development" else "the validation data that chose its epoch"
        if not kept:
            return f"The grown network did not beat the previous one on {rows}, so the previous function is kept."
        lost = [i for i, step in enumerate(self.steps, 1) if not (step.contest and step.contest.won)]
        ending = f"The grown network beat the previous one on {rows}."
        if lost:
            outcome = "it was forced" if self.steps[lost[0] - 1].kept else "growth stopped"
            ending = f"Step {lost[0]} did not beat the previous network on {rows}, and {outcome}."
        return f"Kept {kept} of {tried} new layer{'s' * (tried > 1)}. {ending}"

    def scalars(self) -> dict[str, float]:
        last = self.steps[-1]
        found = {"growth/kept": float(last.kept)}
        if last.contest is not None:
            before, after = self._pair(last.contest)
            found[f"growth/{self.data}_gain"] = before - after
        return found

    def table(self) -> Table:
        errors = [] if self.regression else ["previous error", "grown error"]
        rows = []
        for number, step in enumerate(self.steps, 1):
            figures: list[float | None] = [None] * (len(errors) + 3)
            if (found := step.contest) is not None:
                figures = [*self._pair(found)[: len(errors)], found.previous.loss, found.grown.loss, found.labels]
            rows.append([number, ", ".join(step.layers), step.epochs, *figures, step.kept])
        return Table(
            ["step", "layer", "epochs", *errors, "previous loss", "grown loss", "labels", "kept"], rows, errors
        )

    def draw(self, figure: "Figure") -> None:
        pairs = {i: self._pair(step.contest) for i, step in enumerate(self.steps, 1) if step.contest is not None}
        if pairs:
            axes = figure.subplots()
            for side, (name, colour) in enumerate([("previous", "0.7"), ("grown", "C0")]):
                heights = [pair[side] if math.isfinite(pair[side]) else math.nan for pair in pairs.values()]
                axes.bar([i + 0.4 * side - 0.2 for i in pairs], heights, 0.4, label=name, color=colour)
            axes.set(xlabel="step", xticks=list(pairs), ylabel=f"{self.data} {'loss' if self.regression else 'error'}")
            axes.legend(frameon=False)

    def _pair(self, found: Contest) -> tuple[float, float]:
        return found.previous[self.regression], found.grown[self.regression]
