"""Examples as the files hold them, and the validation split."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_intdigest

from ..errors import ExtendError

if TYPE_CHECKING:  # Tables are read without torch, which the tasks would import.
    from ..tasks import Task
    from ..tasks.task import RowTarget

MAX_PROBLEMS = 10  # One error names at most this many.


class Row(NamedTuple):
    """One example. ``content`` is a text, or an image's path from ``root``; ``where`` names it in a message."""

    id: str
    where: str
    content: str
    labels: tuple[str, ...] = ()
    root: Path | None = None
    takes_ids: bool = True
    pair: str | None = None  # The second text of a pair.

    @property
    def encoded(self) -> bytes:
        """The text, the path or the pair of texts. No UTF-8 holds the byte between a pair."""
        texts = [self.content] if self.pair is None else [self.content, self.pair]
        return b"\xff".join(text.encode(errors="replace") for text in texts)

    @property
    def content_key(self) -> int:
        """A hash of the text, or of the image's file."""
        return xxh3_64_intdigest(self.encoded if self.root is None else (self.root / self.content).read_bytes())

    @property
    def checksum(self) -> str:
        # The letter keeps a spreadsheet from reading it as a number.
        return f"x{xxh3_64_intdigest(self.encoded) % 2**32:08x}"


def refuse(problems: Sequence[str], limit: int = MAX_PROBLEMS) -> None:
    """Names many faults at once, so that fixing a file does not take a run for each."""
    if problems:
        more = [f"... and {len(problems) - limit} more."] if len(problems) > limit else []
        raise ExtendError("\n".join([*problems[:limit], *more]))


def held_out(
    rows: Sequence[Row], targets: Sequence["RowTarget"], task: "Task", fraction: float, seed: int
) -> list[bool]:
    """Which rows to validate on: that fraction of each class, whatever their order. Repeats stay on one side."""
    keys = [xxh3_64_intdigest(row.encoded, seed) for row in rows]
    strata: dict[int, set[int]] = defaultdict(set)
    for key, target in zip(keys, targets, strict=True):
        strata[task.stratum(target)].add(key)
    chosen: set[int] = set()
    for members in strata.values():
        count = int(len(members) * fraction + 1e-9)  # In floating point, 0.29 of 100 is a little under 29.
        chosen.update(sorted(members)[:count])
    return [key in chosen for key in keys]
