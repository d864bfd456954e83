"""What new classes do on rows that their fit never saw: the budget, and the traffic that is taken."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...analysis.budget import Budget, budget_for
from ...analysis.margins import Margins
from ...analysis.traffic import TrafficTaken
from ...errors import ExtendError
from ...graph.classifier import class_axis
from ...graph.modes import evaluating
from ...graph.pooling import token_mask
from ...model.extended import join
from ...model.halves import Served
from ...runtime.internals import datamodule_of
from ...runtime.loaders import Stage, precision, val_loaders
from ...runtime.ranks import gather
from ..data import Batch
from .problem import ClassProblem
from .traffic import OldTraffic


class Measured(NamedTuple):
    served: Margins
    native: Margins  # Of the linear rows that stand for contained classes. Empty if there are none.
    repeats: int  # Examples that were left out, because the fit had them too.


class HeldOut:
    """The held-out rows of one run of a Trainer."""

    def __init__(self, problem: ClassProblem) -> None:
        self.problem, self.trainer = problem, problem.trainer
        self._noted: list[Tensor] = []
        self._trained_on = torch.empty(0, dtype=torch.long)

    @cached_property
    def traffic(self) -> OldTraffic:
        return OldTraffic(self.problem)

    @property
    def val_loaders(self) -> list[Any]:
        """None of them if a data module cut them from ``train``, on which the base itself may have been trained."""
        is_given = getattr(datamodule_of(self.trainer), "val_is_given", True)
        return list(val_loaders(self.trainer).values()) if is_given else []

    def require_rows(self) -> None:
        if not self.val_loaders and not self.traffic.exists:
            raise ExtendError(
                "max_cannibalisation= is calibrated on rows that neither the base nor this fit was trained on. Give "
                "fit a validation loader, or give old_traffic=. A data module needs val=: a slice of train will not do."
            )

    def noting(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Notes the content of training batches, so that their examples never count as held out."""
        is_needed = self.problem.goal.max_cannibalisation or self.traffic.exists
        for batch in batches:
            if is_needed:
                self._noted.append(batch.keys)
            yield batch

    def traffic_to_fit(self) -> Iterator[Batch]:
        return self.noting(self.traffic.to_fit())

    def hold_budget(self, limit: float) -> tuple[Budget, TrafficTaken | None]:
        """Shifts the new logits by what the held-out rows of all ranks call for."""
        problem = self.problem
        calibration, containment = problem.addition.calibration, problem.addition.containment
        has_native_rows = containment is not None and containment.native
        calibration.shift.data.zero_()
        if containment is not None and has_native_rows:
            containment.row_shift.zero_()
        labelled = self._measure(self._labelled(), has_native_rows)
        traffic = self._measure(self.traffic.held_out("val"), has_native_rows)
        try:
            budget = budget_for(labelled.served, traffic.served, problem.num_old, limit, problem.names)
        except ExtendError as error:
            raise ExtendError(f"{error}{self._why_so_few(labelled.repeats + traffic.repeats)}") from None
        calibration.shift.data.fill_(budget.shift)
        calibration.budget.fill_(limit)
        if containment is not None and has_native_rows:
            containment.row_shift.fill_(budget_for(labelled.native, traffic.native, problem.num_old, limit).shift)
        return budget, TrafficTaken.of(traffic.served, budget.shift)

    def _why_so_few(self, repeats: int) -> str:
        reasons = ""
        if repeats:
            reasons += f" {repeats:,} more are also in the training data, so they do not count."
        if self.traffic.loader is not None:
            reasons += " Half of old_traffic= is held out."
        return reasons

    def traffic_taken(self, stage: Stage) -> TrafficTaken | None:
        if not self.problem.num_old:
            return None
        return TrafficTaken.of(self._measure(self.traffic.held_out(stage), native=False).served)

    def _labelled(self) -> Iterator[Batch]:
        for index, loader in enumerate(self.val_loaders):
            for batch in self.problem.reader.scan(loader, "Calibrating the budget", "val", index, labelled=None):
                if batch.target is not None:
                    yield batch

    def _measure(self, batches: Iterable[Batch], native: bool) -> Measured:
        noted = [keys for share in gather(self._noted, self.trainer) for keys in share]
        if noted:
            self._trained_on, self._noted = torch.cat([self._trained_on, *noted]).unique(), []
        with evaluating(self.problem.model), precision(self.trainer):
            own = [self._margins(batch, native) for batch in batches]
        parts = [part for share in gather(own, self.trainer) for part in share]
        return Measured(
            Margins.joined([part.served for part in parts]),
            Margins.joined([part.native for part in parts]),
            sum(part.repeats for part in parts),
        )

    def _margins(self, batch: Batch, native: bool) -> Measured:
        problem, served = self.problem, self.problem.forward.served(batch)
        assert served.old is not None
        labels = None if batch.target is None else problem.checked_labels(batch.target, served.old, batch.inputs)

        def margins(scores: Tensor) -> Margins:
            found = Margins.of(scores, problem.num_old, batch.keys, labels, token_mask(scores, batch.inputs.mask))
            return found.where(~self._was_trained_on(found.examples))

        merged = margins(self._native_scores(served)) if native else Margins.joined([])
        return Measured(margins(served.scores), merged, int(self._was_trained_on(batch.keys).sum()))

    def _native_scores(self, served: Served) -> Tensor:
        features, containment = served.classifier_input, self.problem.addition.containment
        assert features is not None and containment is not None and served.old is not None
        axis = class_axis(features)
        return join(served.old, F.linear(features.movedim(axis, -1), *containment.rows()).movedim(-1, axis))

    def _was_trained_on(self, keys: Tensor) -> Tensor:
        known = self._trained_on
        if not len(known):
            return torch.zeros_like(keys, dtype=torch.bool)
        return known[torch.searchsorted(known, keys).clamp(max=len(known) - 1)] == keys
