"""A run's old traffic, split into a part to fit and a part to measure on."""

from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from ...analysis.traffic import HELD_OUT, HELD_OUT_FOR_BUDGET, is_held_out, traffic_batches
from ...errors import ExtendError
from ...logs import give_up
from ...runtime.internals import datamodule_of
from ...runtime.loaders import Pass, Stage
from ..data import Batch
from .goal import LeftOut
from .problem import ClassProblem


class OldTraffic:
    """``old_traffic=``, or else the data module's. A data module may also set some aside for validation and test."""

    def __init__(self, problem: ClassProblem) -> None:
        self.reader, self.datamodule = problem.reader, datamodule_of(problem.trainer)
        given = problem.goal.old_traffic
        if isinstance(given, LeftOut):
            if problem.trainer.state.fn == "fit":
                raise ExtendError(
                    "This module was pickled or copied after its fit, which leaves out its old_traffic=. "
                    "Set module.old_traffic to the traffic again, or to None."
                )
            give_up("measuring old traffic", "a pickled module does not keep its old_traffic=")
            given = None
        self.loader = traffic_batches(given, problem.state.original)
        if self.loader is None and hasattr(self.datamodule, "old_traffic_dataloader"):
            self.loader = self.datamodule.old_traffic_dataloader()
        self.held_share = HELD_OUT_FOR_BUDGET if problem.goal.max_cannibalisation else HELD_OUT
        if self.loader is not None and not self.reader.repeats(self.loader, "val"):
            self.held_share = 0.0
            rank_zero_warn(
                "The old traffic differs each time it is read, so none of it can be held out, and what is taken of it "
                "is not measured. Give it without random augmentation."
            )

    @property
    def exists(self) -> bool:
        return self.loader is not None or self._set_aside("val") is not None

    def held(self, batch: Batch) -> Tensor:
        """Which of a batch's examples no fit may see."""
        return is_held_out(batch.keys, self.held_share)

    def to_fit(self) -> Iterator[Batch]:
        if self.loader is not None:
            for batch in self._scan(self.loader, "Reading old traffic"):
                yield from batch.only(~self.held(batch))

    def held_out(self, stage: Stage) -> Iterator[Batch]:
        aside = self._set_aside(stage)
        if aside is not None:
            yield from self._scan(aside, "Measuring old traffic", stage)
        # A budget has seen the held-out part, so a test keeps to its own rows if it has any.
        if self.loader is not None and self.held_share and (aside is None or stage != "test"):
            for batch in self._scan(self.loader, "Measuring old traffic"):
                yield from batch.only(self.held(batch))

    def endless(self) -> Iterator[Batch]:
        """All of it, for gradient steps. A resumed run goes on from where it left off."""
        trainer = self.reader.trainer
        batches = Pass(self.loader, trainer, "val", shard=False, shuffle=True)
        done = trainer.fit_loop.total_batch_idx % (length_hint(batches) or 1)
        while True:
            for raw in islice(batches, done, None):
                yield self.reader.read(raw, labelled=False)
            done = 0

    def _scan(self, loader: Any, description: str, stage: Stage = "val") -> Iterator[Batch]:
        """Never in the training stage, whose augmentation would hide which examples are held out."""
        return self.reader.scan(loader, description, stage, labelled=False)

    def _set_aside(self, stage: Stage) -> Any:
        """The data module's loader of inputs of no class in that split, or None."""
        source = getattr(self.datamodule, "held_out_traffic_dataloader", None)
        return None if source is None else source(stage)
