"""Reviewed audit tables, and the labels that they correct."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import ExtendError
from .containers import read_table
from .labels import Classes
from .rows import Row, refuse
from .sources import Source
from .tables import Columns, TableReader, inert

AUDIT_COLUMNS = ("id", "score", "label", "corrected_label", "content", "checksum")


class Entry(NamedTuple):
    """A row of an audit table."""

    where: str
    corrected_label: str
    label: str
    checksum: str


class Review:
    """The entries of audit tables. A later table's correction overrides an earlier one's."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for source in sources:
            table = read_table(source, Columns(["id", "corrected_label"], ["label", "checksum"]), TableReader())
            for number, (row_id, *cells) in table.rows:
                self._entries[_as_written(row_id)].append(Entry(table.place(number), *cells))

    def _entries_of(self, row: Row) -> list[Entry]:
        return self._entries.get(_as_written(row.id), []) if self._entries else []

    def corrections(self) -> dict[str, Entry]:
        """Each corrected id, as an audit table writes it, with the entry that counts."""
        return {key: entry for key, entries in self._entries.items() for entry in entries if entry.corrected_label}

    def corrected(self, row: Row) -> Row:
        filled = [entry for entry in self._entries_of(row) if entry.corrected_label]
        if not filled:
            return row
        entry = filled[-1]
        if entry.checksum not in ("", row.checksum):
            raise ExtendError(
                f"{entry.where}: the row {row.id!r} is not the one that was audited, so its file has changed since. "
                "Restore the file, or audit it again; with id_column=, corrections outlast such edits."
            )
        return row._replace(labels=(entry.corrected_label,), where=entry.where, takes_ids=True)

    def check_label_column(self, rows: Sequence[Row], classes: Classes) -> None:
        """Refuses a correction that was typed over the audit's ``label``, where it would have no effect.

        It is not applied, because a label that a spreadsheet rewrote, or that the data has since lost, looks the same.
        """
        problems = []
        for row in rows:
            entries = self._entries_of(row)
            # An audit lists only old rows, so it is out of date on one that has been moved to a new class.
            if not entries or classes.is_new(self.corrected(row).labels[0]):
                continue
            audited = [row.labels[0], *(entry.corrected_label for entry in entries)]
            for entry in entries:
                if entry.corrected_label or not entry.label or entry.checksum not in ("", row.checksum):
                    continue
                if not any(entry.label == inert(label) or classes.same(entry.label, label) for label in audited):
                    problems.append(
                        f"{entry.where}: label is {entry.label!r}, but the data has {row.labels[0]!r} for {row.id!r}. "
                        "To correct the row, type its class under corrected_label. If the data is right, clear label."
                    )
        refuse(problems)


def _as_written(row_id: str) -> str:
    return str(inert(row_id))
