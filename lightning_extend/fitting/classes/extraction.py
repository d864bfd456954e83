"""Collecting the rows on which new classes are solved."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...extensions.head import Head
from ...tasks import MISSING
from ..data import Batch, TrainingData
from ..features import Features
from ..views import later_views, views_wanted
from . import replay
from .problem import ClassProblem
from .sampling import LabelledRows, draw_order, rows_with_labels


class ClassExtraction:
    """Fills ``features`` and ``counts`` from labelled examples, old traffic, stored features, and further views."""

    def __init__(self, problem: ClassProblem, data: TrainingData) -> None:
        self.problem, self.data = problem, data
        self.counts, self.features = problem.blank_counts(), Features(problem.forward, problem.trainer)
        self.is_linear = isinstance(problem.addition.extension, Head)

    def read(self, batches: Iterator[Batch], traffic: Iterator[Batch]) -> None:
        first_keys = []
        for batch in batches:
            first_keys.append(batch.keys)
            self._add_labelled(batch)
        for batch in traffic:
            self._add_traffic(batch)
        if self.is_linear:
            self._add_stored()
        self.counts.check(self.problem.trainer)
        if self.is_linear:
            self._add_views(first_keys)
        self.counts.sum_views(self.problem.trainer)

    def _add_labelled(self, batch: Batch) -> None:
        rows, counts = self._rows_of(batch), self.counts
        keys, weights = batch.keys[rows.examples], batch.example_weights()[rows.examples]
        counts.count(rows.y, weights, rows.examples if self.problem.dense else None)
        counts.tell_apart(rows.y, keys)
        counts.follow(rows.y, rows.old)
        self._append(rows, batch.keys, weights)

    def _add_traffic(self, batch: Batch) -> None:
        rows = self._rows_of(batch)
        self.counts.label_traffic(rows.old, batch.keys[rows.examples])
        self._append(rows, batch.keys, torch.ones(len(rows.y), dtype=torch.float32), traffic=True)

    def _add_stored(self) -> None:
        problem = self.problem
        stored = replay.replayed(problem.state.original, problem.addition.layout.taps)
        if stored is None or not problem.trainer.is_global_zero:
            return
        x, old, y = stored
        places, weights = torch.arange(len(y)), torch.ones(len(y), dtype=torch.float32)
        self.counts.count(y, weights)
        self.counts.tell_apart(y, places)
        self._append(LabelledRows([x], old, y, places), places, weights)

    def _add_views(self, first_keys: list[Tensor]) -> None:
        """Only examples of the classes that have few meet the base again."""
        problem, task = self.problem, self.problem.goal.task
        wanted = torch.tensor([views_wanted(self.data, count) for count in self.counts.examples.tolist()])
        for view, batch, keys in later_views(self.data, int(wanted[problem.num_old :].max()), first_keys):
            labels = task.convert(batch.labels).cpu().reshape(batch.inputs.size, -1)
            task.check(labels, len(problem.names))
            kept = ((wanted[labels.clamp(min=0)] > view) & (labels != MISSING)).any(1)
            for part in batch.only(kept):
                rows = self._rows_of(part)
                self._append(rows, keys[kept], part.example_weights()[rows.examples], view)

    def _rows_of(self, batch: Batch) -> LabelledRows:
        problem, frozen = self.problem, self.features.extract(batch)
        assert frozen.old is not None
        labels = problem.labels_of(batch, frozen.old)
        features = frozen.features[:1]
        if problem.forward.train_halves.keeps_classifier_input:
            assert frozen.classifier_input is not None
            features.append(frozen.classifier_input)
        return rows_with_labels(features, frozen.old, labels)

    def _append(self, rows: LabelledRows, keys: Tensor, weights: Tensor, view: int = 0, traffic: bool = False) -> None:
        """``keys`` has one for each example, and ``weights`` one for each row."""
        problem, old = self.problem, rows.old.to(rows.features[0].dtype)
        columns = dict(zip(("x", "classifier_input"), rows.features, strict=False))
        if problem.needs_containment:
            columns |= {"top": old.amax(1), "order": draw_order(keys, rows.examples, view)}
        if not traffic:
            self.counts.count_views(rows.y, weights)
        if problem.goal.trainable == "classifier":  # The base's own rows are solved again.
            old = old[:, problem.base_classes :]
        elif self.is_linear:  # Frozen rows affect the fit only through this one number, however many there are.
            old = old.logsumexp(1, keepdim=True)
        columns |= {"old": old, "y": rows.y, "keys": keys[rows.examples], "weight": weights}
        self.features.append(**columns, traffic=torch.full((len(rows.y),), traffic))
