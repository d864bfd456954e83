"""More views of few examples, for a solved fit on a loader that augments at random."""

import math
from collections.abc import Iterator

from torch.utils.data import IterableDataset

from ..runtime.loaders import train_loader
from .feed import Batch, Feed

ENOUGH_ROWS = 600  # Of one class. More views of it add little.
MOST_VIEWS = 30


def views_wanted(feed: Feed, examples: float) -> int:
    """How many views a class with that many examples is worth. The Trainer's ``max_epochs`` is the limit."""
    epochs = feed.module.trainer.max_epochs or -1
    return min(math.ceil(ENOUGH_ROWS / max(1, examples)), MOST_VIEWS, epochs if epochs > 0 else MOST_VIEWS)


def later_views(feed: Feed, count: int) -> Iterator[tuple[int, int, Batch]]:
    """The training batches again with other random numbers, each with its view and its place in the pass.

    A place holds the same examples in every view, so all views of one can share a cross-validation fold. A stream
    promises no such thing, and is read once.
    """
    loader = train_loader(feed.module.trainer)
    if count < 2 or isinstance(getattr(loader, "dataset", None), IterableDataset) or feed.repeats(loader):
        return
    for view in range(1, count):
        batches = feed.scan(loader, f"Reading view {view + 1} of {count}", seed=view, **feed.training_options())
        for place, batch in enumerate(batches):
            yield view, place, batch
