"""The finding of how the error on an old task moved while a new one was learned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..reporting.result import Result, Status, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Errors(NamedTuple):
    """The two error rates after ``step`` optimizer steps."""

    step: int
    old: float
    new: float

    @property
    def combined(self) -> float:
        """Their mean, so that the larger data set does not drown the other."""
        return (self.old + self.new) / 2


@dataclass(repr=False)
class ForgettingResult(Result):
    """The ``latest`` errors, and their ``history`` during ``fit``, which starts before training."""

    latest: Errors
    history: Sequence[Errors]

    title, key = "Forgetting", "forgetting"

    @property
    def best(self) -> Errors:
        """Where the combined error was lowest."""
        return min(self.history or [self.latest], key=lambda errors: errors.combined)

    def status(self) -> Status:
        if self.latest not in self.history:
            return "info"
        return "warn" if self.latest.old > self.history[0].old else "ok"

    def verdict(self) -> str:
        now = self.latest
        if now not in self.history:  # other data than the history's
            return f"The error is {now.old:.1%} on the old task and {now.new:.1%} on the new one."
        first, best = self.history[0], self.best
        return (
            f"The error went from {first.old:.1%} to {now.old:.1%} on the old task, and from {first.new:.1%} to "
            f"{now.new:.1%} on the new one. Their mean was lowest at step {best.step:,}: {best.combined:.1%}."
        )

    def scalars(self) -> dict[str, float]:
        return {f"forgetting/{key}_error": getattr(self.latest, key) for key in ("old", "new", "combined")}

    def table(self) -> Table:
        marked = {"latest": self.latest}
        if self.latest in self.history:
            marked = {"start": self.history[0], "best": self.best} | marked
        rest = [("", errors) for errors in self.history if errors not in marked.values()]
        rows = [(when, *errors, errors.combined) for when, errors in [*marked.items(), *rest]]
        columns = ["when", "step", "old error", "new error", "combined error"]
        return Table(columns, rows, percent=columns[2:], brief=len(marked))

    def draw(self, figure: "Figure") -> None:
        if not self.history:
            return
        axes = figure.subplots()
        steps, old, new = zip(*((e.step, 100 * e.old, 100 * e.new) for e in self.history), strict=True)
        axes.plot(old, new, color="0.75", linewidth=1, zorder=0)
        figure.colorbar(axes.scatter(old, new, c=steps, s=22), label="step")
        for label, errors, marker in [("start", self.history[0], "s"), ("lowest combined error", self.best, "o")]:
            axes.plot(100 * errors.old, 100 * errors.new, marker, ms=12, mfc="none", color="0.1", label=label)
        axes.set(xlabel="error on the old task (%)", ylabel="error on the new task (%)")
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
