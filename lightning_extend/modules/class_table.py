"""Collecting the rows on which new classes are solved."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..extensions.head import Head
from ..runtime.ranks import gather
from ..tasks import MISSING
from . import replay
from .class_rows import draw_order, labelled_rows
from .extracted import Extracted
from .feed import Batch
from .views import later_views, views_wanted

if TYPE_CHECKING:
    from .add_classes import AddClasses


class ClassTable:
    """The rows that a solver gets: labelled examples, old traffic, stored features, and further views."""

    def __init__(self, module: "AddClasses") -> None:
        self.module, self.tally, self.data = module, module.tally(), Extracted(module.feed, module.memory)
        self.linear = isinstance(module.extension, Head)

    def read(self, batches: Iterator[Batch]) -> None:
        module, tally, keys = self.module, self.tally, []
        for batch in batches:
            keys.append(self.data.keys(batch))
            self._add_batch(batch, keys[-1], module.io.get_target(batch.raw))
        for batch in module.held_out.traffic_to_fit():
            self._add_batch(batch, self.data.keys(batch), None)
        stored = replay.replayed(module.original, module.addition.layout.taps) if self.linear else None
        if stored is not None and module.global_rank == 0:
            x, old, y = stored
            tally.count(y)
            tally.tell_apart(y, lambda: torch.arange(len(y)))
            self._append([x], old, y, torch.arange(len(y)), torch.arange(len(y)))
        module.check_data(tally)
        if self.linear:
            self._read_views(keys)
        tally.viewed = sum(gather(tally.viewed, module.trainer), torch.tensor(0))

    def _read_views(self, keys: list[Tensor]) -> None:
        """Only examples of the classes that have few meet the base again."""
        module, tally = self.module, self.tally
        wanted = torch.tensor([views_wanted(module.feed, count) for count in tally.examples.tolist()])
        for view, place, batch in later_views(module.feed, int(wanted[tally.old :].max())):
            target = module.io.get_target(batch.raw)
            module.check_target(labels := target.nan_to_num(MISSING).long().cpu().reshape(batch.inputs.size, -1))
            kept = ((wanted[labels.clamp(min=0)] > view) & (labels != MISSING)).any(1)
            for part in batch.only(kept):
                self._add_batch(part, keys[place][kept], target[kept], view)

    def _add_batch(self, batch: Batch, keys: Tensor, target: Tensor | None, view: int = 0) -> None:
        """Old traffic has no target."""
        module, frozen = self.module, self.data.frozen(batch)
        if target is None:
            labels = module.predicted(frozen.old, batch.inputs)
        else:
            module.check_target(labels := module.labels(target, frozen.old, batch.inputs))
        features = frozen.features[:1] + [frozen.classifier_input] * module.feed.training.reads_more
        features, old, y, examples = labelled_rows(features, frozen.old, labels)
        examples = examples.cpu()
        if target is None:
            self.tally.label_traffic(old, keys[examples])
        elif not view:
            self.tally.count(y, examples if module.dense else None)
            self.tally.tell_apart(y, lambda: keys[examples])
            self.tally.follow(y, old)
        self._append(features, old, y, keys, examples, view, traffic=target is None)

    def _append(
        self,
        features: list[Tensor],
        old: Tensor,
        y: Tensor,
        keys: Tensor,
        examples: Tensor,
        view: int = 0,
        traffic: bool = False,
    ) -> None:
        module, old = self.module, old.to(features[0].dtype)
        columns = dict(zip(("x", "classifier_input"), features, strict=False))
        if module.competes:
            columns |= {"top": old.amax(1), "order": draw_order(keys, examples, view)}
        if not traffic:
            self.tally.count_views(y)
        if module.trainable == "classifier":
            old = old[:, len(module.original.base_names or ()) :]
        elif self.linear:  # frozen rows affect the fit only through this one number, however many there are
            old = old.logsumexp(1, keepdim=True)
        self.data.append(**columns, old=old, y=y, keys=keys[examples], traffic=torch.full((len(y),), traffic))
