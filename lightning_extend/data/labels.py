"""From the labels in a file to the targets of a model."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from ..errors import ExtendError, listing, nearest
from .tables import plain

Target = int | list[float]
TRUTH = {"1": 1.0, "1.0": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "0.0": 0.0, "false": 0.0, "no": 0.0, "": math.nan}


class Classes:
    """Finds a label's class: by its exact name, then whatever its case and spacing, then by a synonym.

    Args:
        names: The class names, in the order of the scores.
        numbered: The first so many classes may also be given by id. New classes may not: a file that numbers its own
            classes, or counts from 1, would then be read as something else without a sign.
        label_map: Labels to read as another name, as an id, or with None as belonging to no class.
    """

    def __init__(self, names: Sequence[str], numbered: int, label_map: Mapping[str, str | int | None]) -> None:
        self.names = list(names)
        # Where a name is itself a number, an id could be taken for it.
        self.numbered = 0 if any(name.isdecimal() and int(name) != i for i, name in enumerate(names)) else numbered
        self.label_map = {plain(str(label)): meant for label, meant in label_map.items()}
        self.exact, self.loose, self.synonyms = (defaultdict[str, list[int]](list) for _ in range(3))
        for index, name in enumerate(names):
            self.exact[name].append(index)
            self.loose[plain(name)].append(index)
            for synonym in {plain(part) for part in name.split(",")}:
                self.synonyms[synonym].append(index)

    def is_none(self, label: str) -> bool:
        """Whether rows with this label belong to no class."""
        return self.label_map.get(plain(label), label) is None

    def find(self, label: str, ids: bool = True) -> int:
        meant = self.label_map.get(plain(label), label)
        if meant is None:
            raise ExtendError(
                f"label_map sends {label!r} to old traffic, which only a multiclass AddClasses has. "
                "Give it a class, or delete those rows."
            )
        if isinstance(meant, int):
            if not 0 <= meant < len(self.names):
                raise ExtendError(f"label_map gives {label!r} the id {meant}; use 0 to {len(self.names) - 1}.")
            return meant
        found = self.exact.get(meant) or self.loose.get(plain(meant)) or self.synonyms.get(plain(meant))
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


class Targets:
    """Reads a row's label cells as the target of a task.

    One column holds a class, or for ``multilabel`` classes with ``|`` between them. Otherwise each column is one
    output, and a blank cell is a missing value.
    """

    def __init__(self, task: str, columns: Sequence[str], classes: Classes) -> None:
        self.task, self.columns, self.classes = task, columns, classes
        self.find = cache(classes.find)
        self.named = any(plain(column) in classes.loose for column in columns)
        self.listed = task == "multilabel" and len(columns) == 1 and len(classes.names) > 1 and not self.named
        if task == "multiclass" and len(columns) > 1:
            raise ExtendError(f"A multiclass task takes one label_column, not {listing(columns)}.")
        if task in ("regression", "binary") and len(columns) != len(classes.names):
            raise ExtendError(
                f"The model has {len(classes.names)} outputs, and label_column is {listing(columns)}. "
                "Name one column for each output."
            )

    def read(self, cells: Sequence[str], ids: bool = True) -> Target:
        if self.task == "multiclass":
            if not cells[0]:
                raise ExtendError("the label is empty. Fill it in, or move the row to old_traffic.")
            return self.find(cells[0], ids)
        if self.listed:
            present = {self.find(name.strip(), ids) for name in cells[0].split("|") if name.strip()}
            return [float(index in present) for index in range(len(self.classes.names))]
        values = [_number(cell) if self.task == "regression" else self._truth(cell) for cell in cells]
        if len(cells) == len(self.classes.names) and not self.named:
            return values
        by_class = {self.find(column, False): value for column, value in zip(self.columns, values, strict=True)}
        return [by_class.get(index, math.nan) for index in range(len(self.classes.names))]

    def _truth(self, cell: str) -> float:
        meant = plain(str(self.classes.label_map.get(plain(cell), cell)))
        if meant not in TRUTH:
            raise ExtendError(f"{cell!r} is not 1 or 0, true or false, yes or no. Translate it with label_map=.")
        return TRUTH[meant]


def _number(cell: str) -> float:
    try:
        value = float(cell or "nan")
    except ValueError:
        value = math.inf
    if math.isinf(value):
        raise ExtendError(f"{cell!r} is not a plain number. Write it as 1234.5, or leave a missing value blank.")
    return value


@cache
def _imagenet() -> dict[str, tuple[int, str]]:
    """The id and name of each WordNet code, by which ImageNet's own folders go."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {code: (i, plain(info.index_to_description(i).split(",")[0])) for i, code in enumerate(info.label_names())}
