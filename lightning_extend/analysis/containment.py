"""The finding of how a fit kept its new classes to what looks like them."""

from dataclasses import dataclass
from typing import NamedTuple

from ..errors import listing
from ..reporting.result import Result, Status, Table
from ..reporting.text import shorten
from .traffic import KEY, TrafficTaken

LITTLE = 0.25


class NewClass(NamedTuple):
    name: str
    examples: int
    views: int
    lowered: float
    inseparable: str | None  # An old class that the extension could not tell it from.
    finds: float | None  # Of its own training rows, at most.


@dataclass(repr=False)
class ContainmentResult(Result):
    """``regions`` says whether the classes are held to regions, and ``unseen`` names the old classes without data."""

    title = "Containment of the new classes"
    key = "containment"

    classes: list[NewClass]
    regions: bool
    unseen: list[str]
    traffic: TrafficTaken | None = None

    @property
    def matters(self) -> bool:
        """Whether there is more to say than that the rows are plain."""
        changed = any(new.lowered or new.views > 1 for new in self.classes)
        return self.regions or changed or self.traffic is not None or bool(self.faint())

    def warnings(self) -> list[str]:
        return [
            f"The extension cannot tell {shorten(new.name, 40)!r} from {shorten(new.inseparable, 40)!r}, so that new "
            "class was lowered until it takes little, and it finds little. Check the labels, give gradient steps "
            "more epochs, or read an earlier layer with extension=lx.Head(tap=...)."
            for new in self.classes
            if new.inseparable is not None
        ]

    def faint(self) -> list[str]:
        return [
            f"{shorten(new.name, 40)!r} finds only about {new.finds:.0%} of its own training examples. Gradient steps "
            "may need more epochs, a budget or share= may be too tight, or the old data may hold examples of it."
            for new in self.classes
            if new.inseparable is None and new.finds is not None and new.finds < LITTLE
        ]

    def status(self) -> Status:
        return "warn" if self.warnings() or self.faint() else "info"

    def verdict(self) -> str:
        sentences = (self.warnings() + self.faint())[:3]
        if self.regions:
            sentences.append("Each new class is held to a region around its own examples.")
        else:
            sentences.append("The data cover the old classes, so the new ones are plain linear rows.")
        if self.traffic is not None:
            sentences.append(self.traffic.sentence())
        if self.unseen:
            names = listing((shorten(name, 40) for name in self.unseen), 3)
            sentences.append(f"Old classes with too few examples to defend themselves: {len(self.unseen):,} ({names}).")
        return " ".join(sentences)

    def scalars(self) -> dict[str, float]:
        return {} if self.traffic is None else {KEY: self.traffic.rate}

    def table(self) -> Table:
        classes = sorted(self.classes, key=lambda new: new.inseparable is None)
        moves = {"lowered by": 1}
        if any(new.lowered < 0 for new in classes):  # A large share= raises a class.
            moves = (moves if any(new.lowered > 0 for new in classes) else {}) | {"raised by": -1}
        columns = ["class", "examples", "views of each", *moves, "inseparable from"]
        rows = [
            (
                new.name,
                new.examples,
                new.views,
                *(max(0.0, sign * new.lowered) for sign in moves.values()),
                new.inseparable,
            )
            for new in classes
        ]
        return Table(columns, rows, brief=12, detail=[] if self.warnings() else columns[-1:])
