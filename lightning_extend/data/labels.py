"""From the labels in a file to the targets of a model."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from ..errors import ExtendError, listing, nearest
from .tables import plain

if TYPE_CHECKING:  # Tables are read without torch, which the tasks would import.
    from ..tasks import Task
    from ..tasks.task import RowTarget


class Classes:
    """Finds a label's class: by its exact name, then whatever its case and spacing, then by a synonym.

    Args:
        names: The class names, in the order of the scores.
        numbered: The first so many classes may also be given by id. New classes may not: a file that numbers its own
            classes, or counts from 1, would then be read as something else without a sign.
        label_map: Labels to read as another name, as an id, or with None as belonging to no class.
    """

    def __init__(self, names: Sequence[str], numbered: int, label_map: Mapping[str, str | int | None]) -> None:
        self.names, self.first_new = list(names), numbered
        # Where a name is itself a number, an id could be taken for it.
        ids_are_ambiguous = any(name.isdecimal() and int(name) != i for i, name in enumerate(map(_spelling, names)))
        self.numbered = 0 if ids_are_ambiguous else numbered
        self.label_map = _by_plain_label(label_map)
        self.exact: dict[str, list[int]] = defaultdict(list)
        self.loose: dict[str, list[int]] = defaultdict(list)
        self.synonyms: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self.exact[name].append(index)
            self.loose[_spelling(name)].append(index)
            for synonym in {plain(part) for part in name.split(",")}:
                self.synonyms[synonym].append(index)

    def is_none(self, label: str) -> bool:
        """Whether rows with this label belong to no class."""
        return self.label_map.get(_spelling(label), label) is None

    def is_new(self, label: str) -> bool:
        found = self._meaning(label)
        return isinstance(found, int) and found >= self.first_new

    def same(self, label: str, other: str) -> bool:
        """Whether two labels are spellings of one class."""
        return self._meaning(label) == self._meaning(other)

    def _meaning(self, label: str) -> int | str:
        """A label's class id. One that names no class stands for itself, and is refused when its row is read."""
        try:
            return self.find(label)
        except ExtendError:
            return plain(label)

    def find(self, label: str, ids: bool = True) -> int:
        meant = self.label_map.get(_spelling(label), label)
        if meant is None:
            raise ExtendError(
                f"label_map sends {label!r} to old traffic, which only a multiclass AddClasses has. "
                "Give it a class, or delete those rows."
            )
        if isinstance(meant, int):
            if not 0 <= meant < len(self.names):
                raise ExtendError(f"label_map gives {label!r} the id {meant}; use 0 to {len(self.names) - 1}.")
            return meant
        found = self.exact.get(meant) or self.loose.get(_spelling(meant)) or self.synonyms.get(plain(meant))
        if found and len(found) > 1:
            raise ExtendError(
                f"{meant!r} could be the class {' or '.join(f'{i} ({self.names[i]!r})' for i in found)}. "
                f"Say which with label_map={{{label!r}: {found[0]}}}."
            )
        if found:
            return found[0]
        if re.fullmatch(r"[+-]?\d{1,18}(\.0+)?", meant):
            return self._by_id(int(meant.partition(".")[0]), self.numbered if ids else 0)
        if re.fullmatch(r"n\d{8}", meant) and meant in _imagenet():
            index, name = _imagenet()[meant]
            if index in self.synonyms.get(name, []):
                return index
        raise ExtendError(
            f"{meant!r} is not a class; the nearest are {nearest(meant, self.names)}. Correct it, translate it with "
            f"label_map=, or name it among the model's new classes or outputs. If such rows belong to no class, set "
            f"label_map={{{label!r}: None}}, which is null in YAML."
        )

    def _by_id(self, index: int, count: int) -> int:
        if 0 <= index < count:
            return index
        cause = f"is out of range: only 0 to {count - 1} may be ids" if count else "could be another source's id"
        raise ExtendError(
            f"the label {index} {cause}. Use the class's name ({listing(self.names[count:] or self.names, 5)}), "
            "or translate it with label_map=."
        )


class LabelReader:
    """A table's label columns, from whose cells a task reads its targets.

    Args:
        ids: Whether a number may stand for the class with that id.
    """

    def __init__(self, task: "Task", columns: Sequence[str], classes: Classes, ids: bool = True) -> None:
        self.outputs = len(classes.names)
        task.check_columns(columns, self.outputs)
        self.task, self.columns, self.classes, self.ids = task, columns, classes, ids
        self.named = any(_spelling(column) in classes.loose for column in columns)
        self._find = cache(classes.find)

    def read(self, cells: Sequence[str]) -> "RowTarget":
        return self.task.read(cells, self)

    def class_id(self, label: str) -> int:
        return self._find(label, self.ids)

    def translate(self, cell: str) -> str:
        return plain(str(self.classes.label_map.get(_spelling(cell), cell)))

    def by_output(self, values: list[float]) -> list[float]:
        if len(values) == self.outputs and not self.named:
            return values
        by_id = {self._find(column, False): value for column, value in zip(self.columns, values, strict=True)}
        return [by_id.get(index, math.nan) for index in range(self.outputs)]


def _spelling(label: str) -> str:
    """A plain label, in which 1.0 is 1, since a typed table does not keep the two apart."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", plain(label))


def _by_plain_label(label_map: Mapping[str, str | int | None]) -> dict[str, str | int | None]:
    found: dict[str, str | int | None] = {}
    for label, meant in label_map.items():
        key = _spelling(str(label))
        if found.setdefault(key, meant) != meant:
            raise ExtendError(
                f"label_map reads {label!r} as both {found[key]!r} and {meant!r}, since letter case and spacing do not "
                "count. Keep one of them, or give those rows labels that differ by more."
            )
    return found


@cache
def _imagenet() -> dict[str, tuple[int, str]]:
    """The id and name of each WordNet code, by which ImageNet's own folders go."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {code: (i, plain(info.index_to_description(i).split(",")[0])) for i, code in enumerate(info.label_names())}
