"""Whether a grown network beats the previous one on held-out data."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..graph.classifier import class_axis
from ..reporting.result import Result, Status, Table
from ..tasks import Task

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


def tally(previous: Tensor, grown: Tensor, target: Tensor, task: Task) -> Tensor:
    """A batch's sums, which add up over batches and ranks to the argument of ``contest``."""
    task.check(target, grown.shape[class_axis(grown)])
    labels = int(task.present(target).sum())
    sums: list[float] = []
    for scores in (previous, grown):
        sums += [int(task.mistakes(scores, target).sum()), labels * float(task.loss(scores, target))]
    return torch.tensor([*sums, labels], dtype=torch.float64)


def contest(sums: Tensor) -> Contest:
    labels = sums[4]
    previous_error, previous_loss, grown_error, grown_loss = (sums[:4] / labels).tolist()
    return Contest(_score(previous_error, previous_loss), _score(grown_error, grown_loss), int(labels))


def _score(error: float, loss: float) -> Score:
    """A network whose loss is not finite loses to any other, whatever its decisions."""
    return Score(error, loss) if math.isfinite(loss) else Score(math.inf, math.inf)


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
        regression: Whether the task makes no decisions, so that the loss alone judges.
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
            what = "the trained weights are kept unchecked" if kept else "the previous network's function is kept"
            return f"No validation ran after training began, so {what}."
        rows = "fresh development data" if self.data == "development" else "the validation data that chose its epoch"
        if not kept:
            return f"The grown network did not beat the previous one on {rows}, so the previous function is kept."
        lost = [i for i, step in enumerate(self.steps, 1) if not (step.contest and step.contest.won)]
        ending = f"The grown network beat the previous one on {rows}."
        if lost:
            outcome = "it was forced" if self.steps[lost[0] - 1].kept else "growth stopped"
            ending = f"Step {lost[0]} did not beat the previous network on {rows}, and {outcome}."
        layers = "layers" if tried > 1 else "layer"
        return f"Kept {kept} of {tried} new {layers}. {ending}"

    def scalars(self) -> dict[str, float]:
        last = self.steps[-1]
        found = {"growth/kept": float(last.kept)}
        if last.contest is not None:
            before, after = self._pair(last.contest)
            found[f"growth/{self.data}_gain"] = before - after
        return found

    def table(self) -> Table:
        errors = [] if self.regression else ["previous error", "grown error"]
        measured = [*errors, "previous loss", "grown loss", "labels"]
        rows = []
        for number, step in enumerate(self.steps, 1):
            figures = {} if step.contest is None else _figures(step.contest)
            rows.append([number, ", ".join(step.layers), step.epochs, *map(figures.get, measured), step.kept])
        return Table(["step", "layer", "epochs", *measured, "kept"], rows, errors)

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
        """The figure that judges: the previous network's, and the grown one's."""
        if self.regression:
            return found.previous.loss, found.grown.loss
        return found.previous.error, found.grown.error


def _figures(found: Contest) -> dict[str, float]:
    return {
        "previous error": found.previous.error,
        "grown error": found.grown.error,
        "previous loss": found.previous.loss,
        "grown loss": found.grown.loss,
        "labels": found.labels,
    }
