"""What an AddClasses module does on rows that its fit never saw: the budget, and the traffic that is taken."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..analysis.budget import Budget, budget_for
from ..analysis.margins import Margins
from ..analysis.traffic import TrafficTaken
from ..errors import ExtendError
from ..graph.classifier import class_axis
from ..graph.digest import example_keys
from ..graph.modes import evaluating
from ..graph.pooling import token_mask
from ..model.extended import join
from ..runtime.loaders import precision, train_loader, val_loaders
from ..runtime.ranks import gather
from .feed import Batch
from .traffic import OldTraffic

if TYPE_CHECKING:
    from .add_classes import AddClasses


class Measured(NamedTuple):
    served: Margins
    native: Margins  # Of the linear rows that stand for contained classes. Empty if there are none.
    repeats: int  # Examples that were left out, because the fit had them too.


class HeldOut:
    """The held-out rows of one run of a Trainer."""

    def __init__(self, module: "AddClasses") -> None:
        self.module, self.traffic = module, OldTraffic(module)
        self._noted: list[Tensor] = []
        self._trained = torch.empty(0, dtype=torch.long)

    @property
    def has_traffic(self) -> bool:
        return self.traffic.loader is not None or self.traffic.set_aside("val") is not None

    @property
    def val_loaders(self) -> list[object]:
        """None of them if a data module cut them from ``train``, on which the base itself may have been trained."""
        given = getattr(self.traffic.datamodule, "val_is_given", True)
        return list(val_loaders(self.module.trainer).values()) if given else []

    def require_rows(self) -> None:
        if not self.val_loaders and not self.has_traffic:
            raise ExtendError(
                "max_cannibalisation= is calibrated on rows that neither the base nor this fit was trained on. Give "
                "fit a validation loader, or give old_traffic=. A data module needs val=: a slice of train will not do."
            )

    def noting(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Notes the content of training batches, so that their examples never count as held out."""
        needed = self._is_needed
        for batch in batches:
            if needed:
                self._noted.append(example_keys(batch.host))
            yield batch

    def traffic_to_fit(self) -> Iterator[Batch]:
        return self.noting(self.traffic.to_fit())

    def note_training_data(self) -> None:
        """For a fit that was solved before, and so reads no training batch itself."""
        if self._is_needed:
            feed, loader = self.module.feed, train_loader(self.module.trainer)
            batches = chain(feed.scan(loader, "Reading the data", **feed.training_options()), self.traffic.to_fit())
            self._noted += [example_keys(batch.host) for batch in batches]

    @property
    def _is_needed(self) -> bool:
        return bool(self.module.max_cannibalisation) or self.has_traffic

    def hold_budget(self, limit: float) -> tuple[Budget, TrafficTaken | None]:
        """Shifts the new logits by what the held-out rows of all ranks call for."""
        module, addition = self.module, self.module.addition
        calibration, containment = addition.calibration, addition.containment
        native = containment is not None and containment.native
        calibration.shift.data.zero_()
        if containment is not None and native:
            containment.row_shift.zero_()
        labelled = self._measure(self._labelled(), labelled=True, native=native)
        traffic = self._measure(self.traffic.held_out("val"), native=native)
        try:
            budget = budget_for(labelled.served, traffic.served, module.num_old, limit, module.class_names)
        except ExtendError as error:
            repeats = labelled.repeats + traffic.repeats
            notes = [f"{repeats:,} more are also in the training data, so they do not count."] if repeats else []
            notes += ["Half of old_traffic= is held out."] if self.traffic.loader is not None else []
            raise ExtendError(" ".join([str(error), *notes])) from None
        calibration.shift.data.fill_(budget.shift)
        calibration.budget.fill_(limit)
        if containment is not None and native:
            containment.row_shift.fill_(budget_for(labelled.native, traffic.native, module.num_old, limit).shift)
        return budget, TrafficTaken.of(traffic.served, budget.shift)

    def traffic_taken(self, split: str) -> TrafficTaken | None:
        return TrafficTaken.of(self._measure(self.traffic.held_out(split)).served)

    def _labelled(self) -> Iterator[Batch]:
        for loader in self.val_loaders:
            for batch in self.module.feed.scan(loader, "Calibrating the budget"):
                if self.module.io.has_target(batch.raw):
                    yield batch

    def _measure(self, batches: Iterable[Batch], labelled: bool = False, native: bool = False) -> Measured:
        module = self.module
        noted = [keys for share in gather(self._noted, module.trainer) for keys in share]
        if noted:
            self._trained, self._noted = torch.cat([self._trained, *noted]).unique(), []
        with evaluating(module), precision(module.trainer):
            parts = [self._margins(batch, labelled, native) for batch in batches]
        parts = [part for share in gather(parts, module.trainer) for part in share]
        served, merged = [part.served for part in parts], [part.native for part in parts]
        return Measured(Margins.joined(served), Margins.joined(merged), sum(part.repeats for part in parts))

    def _margins(self, batch: Batch, labelled: bool, native: bool) -> Measured:
        module, scores = self.module, self.module.evaluate(batch)
        assert scores.old is not None
        labels = None
        if labelled:
            labels = module.labels(module.io.get_target(batch.raw), scores.old, batch.inputs)
            module.check_target(labels)
        keys = example_keys(batch.host)

        def margins(joined: Tensor) -> Margins:
            found = Margins.of(joined, module.num_old, keys, labels, token_mask(joined, batch.inputs.mask))
            return found.where(~self._was_trained_on(found.examples))

        merged = Margins.joined([])
        if native:
            features, containment = scores.classifier_input, module.addition.containment
            assert features is not None and containment is not None
            axis = class_axis(features)
            merged = margins(
                join(scores.old, F.linear(features.movedim(axis, -1), *containment.rows()).movedim(-1, axis))
            )
        return Measured(margins(module.joined(scores)), merged, int(self._was_trained_on(keys).sum()))

    def _was_trained_on(self, keys: Tensor) -> Tensor:
        if not len(self._trained):
            return torch.zeros_like(keys, dtype=torch.bool)
        return self._trained[torch.searchsorted(self._trained, keys).clamp(max=len(self._trained) - 1)] == keys
