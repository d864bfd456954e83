"""What the data modules share: splits, labels joined by name, corrections and loaders."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..analysis.route import find_route
from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..model.names import class_names_of
from ..modules.add_classes import AddClasses
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..tasks import MULTICLASS, TASKS, Task
from ..tasks.task import RowTarget
from .containers import read_table
from .labels import Classes, LabelReader
from .reviews import Review
from .rows import MAX_PROBLEMS, Row, held_out, refuse
from .sources import Source, sources_of
from .tables import Columns, TableReader, inert

if TYPE_CHECKING:  # Python may also pass a DataFrame or a Dataset, whose libraries are optional.
    Sources = Any
else:  # The command's parser reads this.
    Sources = list[dict[str, str | list[str]] | str] | str | Path | dict[str, str | list[str]] | None
Example = tuple[Row, RowTarget | None]
Encoder = Callable[[Sequence[Row]], dict[str, Tensor]]
LABELLED = ("train", "val", "test")


class FileData(LightningDataModule):
    """The base of ``ImageFolder`` and ``TextTable``. A batch maps the model's inputs, ``labels`` and ``id``."""

    content_columns: list[str]
    holds_texts = False

    def __init__(
        self,
        train: Sources = None,
        val: Sources = None,
        test: Sources = None,
        predict: Sources = None,
        *,
        old_traffic: Sources = None,
        corrections: Sources = None,
        label_column: list[str | int] | str | int = "label",
        id_column: str | int | None = None,
        label_map: dict[Any, str | int | None] | None = None,
        class_names: list[str] | None = None,
        val_fraction: float = 0.2,
        seed: int = 0,
        batch_size: int = 32,
        num_workers: int = 0,
        encoding: str = "utf-8-sig",
        quoted: bool = True,
        header: bool = True,
    ) -> None:
        """Each split is a source or a list of them. In a list, ``{path: ..., label: ...}`` labels all of one source.

        Args:
            train: Labelled examples of the old and the new classes.
            val: Held-out examples. Without it, val_fraction of each class in train is held out, which serves
                for watching a fit, but not for a budget or a threshold.
            test: Examples for test and compare.
            predict: Unlabelled inputs for predict.
            old_traffic: Unlabelled inputs that belong to no new class.
            corrections: Reviewed audit tables, whose corrected_label replaces a row's label.
            label_column: A table's column of labels, or one column for each output.
            id_column: A table's column of unique row ids. Without it, an id is the file and line.
            label_map: Labels to read as another class name or id. Rows whose label maps to null are old traffic.
            class_names: The classes in the order of the scores, for a module that does not name them.
            val_fraction: The share of train to hold out when there is no val.
            seed: The seed of that split.
            batch_size: Examples in a batch.
            num_workers: Processes that prepare batches.
            encoding: The tables' text encoding.
            quoted: False if double quotes are plain text in the tables, as in many TSV files.
            header: False if the tables have none. The *_column options are then positions, from 0.
        """
        super().__init__()
        if not 0 <= val_fraction < 1 or batch_size < 1 or num_workers < 0:
            raise ExtendError("val_fraction must be from 0 to below 1, batch_size 1 or more, num_workers 0 or more.")
        given = {"train": train, "val": val, "test": test, "predict": predict}
        given |= {"old_traffic": old_traffic, "corrections": corrections}
        self.sources = {split: sources_of(split, sources, self.holds_texts) for split, sources in given.items()}
        self.label_columns = column_names(label_column)
        self.id_column = None if id_column is None else str(id_column)
        self.label_map, self.class_names = label_map or {}, class_names
        self.val_fraction, self.seed, self.batch_size, self.num_workers = val_fraction, seed, batch_size, num_workers
        self.reader = TableReader(encoding, quoted, header)
        self._rows: dict[str, list[Row]] = {}
        self._relabelled: dict[str, set[str]] = {}
        self._content_keys: dict[str, set[int]] = {}
        self._examples: dict[str, list[Example]] = {}

    def encoder(self, model: nn.Module) -> Encoder:
        """What turns rows into the inputs of that model."""
        raise NotImplementedError

    def check(self, rows: Sequence[Row]) -> None:
        """Raises if a row's content cannot be read."""

    def ordered(self, examples: list[Example]) -> list[Example]:
        """The order that is quickest to run in."""
        return examples

    def read(self, source: Source, labelled: bool) -> list[Row]:
        contents, labels = self.content_columns, self.label_columns if labelled else []
        # A bare list of texts has no column of ids, so its rows go by their positions.
        ids = [self.id_column] if self.id_column and not isinstance(source.data, list) else []
        names = [*contents, *labels, *ids]
        if not self.reader.header and (named := [name for name in names if not name.isdecimal()]):
            raise ExtendError(
                f"With header=False no column is named {listing(named)}. Give *_column positions, from 0."
            )
        columns = Columns(names, labels=labels, is_one_text=self.holds_texts and len(names) == 1)
        table = read_table(source, columns, self.reader)
        rows, empty = [], []
        for number, cells in table.rows:
            row_id = cells[-1] if ids else f"{source.name}:{number}"
            row_labels = tuple(cells[len(contents) :][: len(labels)])
            row = Row(row_id, table.place(number), cells[0], row_labels, pair=cells[1] if len(contents) > 1 else None)
            rows.append(row)
            empty += [(row, column) for column, cell in zip(contents, cells, strict=False) if not cell]
            if not row.id:
                empty.append((row, ids[0]))
        refuse([f"{row.where}: {column!r} is empty. Fill it in, or delete the row." for row, column in empty])
        return rows

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.attach(self.trainer.lightning_module)
        # Reading now stops a run on bad input before any work is done.
        for split in {"fit": ["train", "val"], "validate": ["val"]}.get(stage, [stage]):
            self.examples(split)
        if stage == "fit" and self.sources["old_traffic"]:
            self.examples("old_traffic")

    def attach(self, module: nn.Module) -> None:
        """Takes the preprocessing, task and class names from a module or model. A Trainer does this by itself."""
        self.encode = self.encoder(module.network if isinstance(module, ExtendModule) else module)
        self.module = module
        self._examples = {}

    def rows(self, split: str) -> list[Row]:
        """A split's rows as its files hold them."""
        if split not in self._rows:
            if not self.sources[split]:
                raise ExtendError(f"There is no {split} data. Set {split}= on the data module.")
            rows: list[Row] = []
            for source in self.sources[split]:
                found = self.read(source, split in LABELLED and source.label is None)
                rows += found if source.label is None else [row._replace(labels=(source.label,)) for row in found]
            if repeated := [name for name, count in Counter(row.id for row in rows).items() if count > 1]:
                raise ExtendError(f"{split}= holds {listing(repeated, 3)} twice. List a file once; keep ids unique.")
            self.check(rows)
            self._rows[split] = rows
        return self._rows[split]

    def examples(self, split: str) -> list[Example]:
        """A split's rows with their targets, after corrections."""
        if split in self._examples:
            return self._examples[split]
        if split not in LABELLED:
            self._examples[split] = [(row, None) for row in self.rows(split)]
        elif split == "test" or self.sources["val"]:
            self._examples[split] = self.labelled(split)
        else:
            examples = self.labelled("train")
            rows, targets = zip(*examples, strict=True)
            held = held_out(rows, targets, self.task, self.val_fraction, self.seed)
            self._examples["train"] = [example for example, out in zip(examples, held, strict=True) if not out]
            self._examples["val"] = [example for example, out in zip(examples, held, strict=True) if out]
        return self._examples[split]

    @property
    def val_is_given(self) -> bool:
        """False if validation rows are cut from train, on which the base itself may have been trained."""
        return bool(self.sources["val"])

    def labelled(self, split: str) -> list[Example]:
        """Every row in a split's files that belongs to a class, corrected, with its target."""
        classes = self.classes()
        # A position must not be taken for the name of an output, which may be a number too.
        columns = self.label_columns if self.reader.header else [f"column {name}" for name in self.label_columns]
        readers = {ids: LabelReader(self.task, columns, classes, ids) for ids in (True, False)}
        examples: list[Example] = []
        problems: dict[tuple[str, ...], str] = {}  # One for each wrong label, however many rows have it.
        for row in self._corrected(split):
            if row.labels in problems or self._has_no_class(row, classes):
                continue
            try:
                examples.append((row, readers[row.takes_ids].read(row.labels)))
            except ExtendError as error:
                problems[row.labels] = f"{row.where}: {error}"
            if len(problems) == MAX_PROBLEMS:
                break
        refuse(list(problems.values()))
        if not examples and split != "val":
            raise ExtendError(f"Every row of {split}= belongs to no class. Add labelled rows, or correct label_map=.")
        return examples

    def classless(self, split: str) -> list[Example]:
        """A split's rows whose label ``label_map`` sends to old traffic."""
        if not self.sources[split] or None not in self.label_map.values():
            return []
        classes = self.classes()
        return [(row, None) for row in self._corrected(split) if self._has_no_class(row, classes)]

    def _has_no_class(self, row: Row, classes: Classes) -> bool:
        takes_old_traffic = self.task.competes and not isinstance(self.module, AddOutput)
        return takes_old_traffic and classes.is_none(row.labels[0])

    def corrected_count(self, split: str) -> int:
        """How many of the rows that serve as train, val or test have another label than their files give them."""
        if not self.sources["corrections"]:
            return 0
        ids = {row.id for row, _ in self.examples(split) + self.classless(split)}
        return len(ids & self._relabelled[split if self.sources[split] else "train"])

    def _corrected(self, split: str) -> list[Row]:
        review, classes = Review(self.sources["corrections"]), self.classes()
        given = self.rows(split)
        rows = [review.corrected(row) for row in given]
        review.check_label_column(given, classes)
        if split == "train":
            self._check_ids(review.corrections())
        if self.sources["corrections"] and split not in self._relabelled:
            edits = [(old, new) for old, new in zip(given, rows, strict=True) if old.labels != new.labels]
            self._relabelled[split] = {old.id for old, new in edits if not classes.same(old.labels[0], new.labels[0])}
            count = len(self._relabelled[split])
            rank_zero_only(print)(f"Corrections changed the label of {count:,} of the {len(rows):,} rows of {split}.")
        return rows

    @property
    def task(self) -> Task:
        name = getattr(self.module, "task", None)  # A module of the user's may mean something else by it.
        return TASKS[name] if isinstance(name, str) and name in TASKS else MULTICLASS

    def require_own_ids(self, only: Collection[str] | None = None) -> None:
        """Corrections go by id, so one must not name different rows in two splits. ``only`` limits the check."""
        checksums: dict[str, str] = {}
        for split in (split for split in LABELLED if self.sources[split]):
            for row in self.rows(split):
                counts = only is None or str(inert(row.id)) in only
                if counts and checksums.setdefault(row.id, row.checksum) != row.checksum:
                    raise ExtendError(
                        f"{row.where}: the id {row.id!r} also names another row in an earlier split, so a correction "
                        "could not tell them apart. Keep ids unique over all splits, or leave id_column out."
                    )

    def _check_ids(self, corrections: dict[str, Any]) -> None:
        train = {row.id for row in self.rows("train")}
        if self.sources["val"] and (shared := train & {row.id for row in self.rows("val")}):
            raise ExtendError(
                f"{listing(sorted(shared), 3)} are in both train and val, so val is not held out. "
                "Leave val out to have train split, or keep ids unique."
            )
        if corrections:
            self.require_own_ids(corrections)
        unknown = dict(corrections)
        for split in LABELLED:
            if unknown and self.sources[split]:
                for row in self.rows(split):
                    unknown.pop(str(inert(row.id)), None)
        refuse([f"{c.where}: no row has the id {i!r}. Name the files as the audit did." for i, c in unknown.items()])

    def classes(self) -> Classes:
        """What the labels name: a new output's values, or else the old and the new classes."""
        module = self.module
        new = list(module.new_classes) if isinstance(module, AddClasses) else []
        if isinstance(module, AddOutput):
            names = module.output_names or self.class_names or _numbered(module.outputs)
        else:
            known = getattr(module, "class_names", None) or self.class_names or class_names_of(module)
            names = known or [*_numbered(self._width()), *new]
        return Classes(names, len(names) - len(new), self.label_map)

    def _width(self) -> int:
        """The number of scores of a model that does not name them."""
        module: Any = self.module
        rows = self.rows(next(split for split in LABELLED if self.sources[split]))[:1]
        batch = {**self.encode(rows), "id": [row.id for row in rows]}
        io = getattr(module, "io", None) or ModelIO()
        if isinstance(module, ExtendModule):
            route = find_route(module.original, batch, replace(io, model=None), steps=())
        else:
            route = find_route(module, batch, io)
        scores = route.read(batch).scores
        assert scores is not None
        return scores.shape[-1]

    def loader(self, examples: Any, shuffle: bool = False) -> DataLoader[Any]:
        options: dict[str, Any] = {"batch_size": self.batch_size, "num_workers": self.num_workers}
        return DataLoader(examples, shuffle=shuffle, collate_fn=partial(_collate, self.encode), **options)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.ordered(self.examples("train")), shuffle=True)

    def val_dataloader(self) -> Any:
        examples = self.examples("val")
        return self.loader(self.ordered(examples)) if examples else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.ordered(self.examples("test")))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.examples("predict"))

    def old_traffic_dataloader(self) -> DataLoader[Any] | None:
        """Old traffic, and the rows of train that belong to no class."""
        examples = (self.examples("old_traffic") if self.sources["old_traffic"] else []) + self.classless("train")
        return self.loader(self.ordered(examples)) if examples else None

    def held_out_traffic_dataloader(self, split: str) -> DataLoader[Any] | None:
        """The rows of val or test that belong to no class, without those that a fit may have been given."""
        examples = self.without_rows_of(["train", "old_traffic"], self.classless(split))
        return self.loader(self.ordered(examples)) if examples else None

    def without_rows_of(self, splits: Sequence[str], examples: list[Example]) -> list[Example]:
        """The examples whose content is in none of those splits' files."""
        for split in splits:
            if examples and self.sources[split]:
                # An image's key takes a read of its file, and every validation asks again.
                if split not in self._content_keys:
                    self._content_keys[split] = {row.content_key for row in self.rows(split)}
                examples = [example for example in examples if example[0].content_key not in self._content_keys[split]]
        return examples


def column_names(given: Sequence[str | int] | str | int) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else [str(name) for name in given]


def _numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _collate(encode: Encoder, examples: Sequence[Example]) -> dict[str, Any]:
    rows, targets = zip(*examples, strict=True)
    labels = {} if targets[0] is None else {"labels": torch.tensor(targets)}
    return {**encode(rows), **labels, "id": [row.id for row in rows]}
