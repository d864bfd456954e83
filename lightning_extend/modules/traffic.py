"""A module's old traffic, split into a part to fit and a part to measure on."""

from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from ..analysis.traffic import HELD_OUT, HELD_OUT_FOR_BUDGET, is_held_out, traffic_batches
from ..graph.digest import example_keys
from .feed import Batch

if TYPE_CHECKING:
    from .add_classes import AddClasses


class OldTraffic:
    """``old_traffic=``, or else the data module's. A data module may also set some aside for validation and test."""

    def __init__(self, module: "AddClasses") -> None:
        self.module, self.datamodule = module, module.trainer.datamodule  # type: ignore[attr-defined]
        self.loader = traffic_batches(module.old_traffic, module)
        if self.loader is None and hasattr(self.datamodule, "old_traffic_dataloader"):
            self.loader = self.datamodule.old_traffic_dataloader()
        self.share = HELD_OUT_FOR_BUDGET if module.max_cannibalisation else HELD_OUT
        if self.loader is not None and not module.feed.repeats(self.loader):
            self.share = 0.0
            rank_zero_warn(
                "The old traffic differs each time it is read, so none of it can be held out, and what is taken of it "
                "is not measured. Give it without random augmentation."
            )

    def held(self, batch: Batch) -> Tensor:
        """Which of a batch's examples no fit may see."""
        return is_held_out(example_keys(batch.host), self.share)

    def to_fit(self) -> Iterator[Batch]:
        if self.loader is not None:
            for batch in self.module.feed.scan(self.loader, "Reading old traffic"):
                yield from batch.only(~self.held(batch))

    def set_aside(self, split: str) -> Any:
        """The data module's loader of inputs of no class in ``val`` or ``test``, or None."""
        source = getattr(self.datamodule, "held_out_traffic_dataloader", None)
        return None if source is None else source(split)

    def held_out(self, split: str) -> Iterator[Batch]:
        feed, aside = self.module.feed, self.set_aside(split)
        if aside is not None:
            yield from feed.scan(aside, "Measuring old traffic")
        # A budget has seen the held-out part, so a test keeps to its own rows if it has any.
        if self.loader is not None and self.share and (aside is None or split != "test"):
            for batch in feed.scan(self.loader, "Measuring old traffic"):
                yield from batch.only(self.held(batch))

    def endless(self) -> Iterator[Any]:
        """The loader's own batches, for gradient steps. A resumed run goes on from where it left off."""
        done = self.module.trainer.fit_loop.total_batch_idx % (length_hint(self.loader) or 1)
        yield from islice(self.loader, done, None)
        while True:
            yield from self.loader
