"""More views of few examples, for a solved fit on a loader that augments at random."""

import math
from collections.abc import Iterator

from torch import Tensor

from ..logs import give_up
from ..runtime.ranks import gather
from .data import Batch, TrainingData

ENOUGH_ROWS = 600  # Of one class. More views of it add little.
MOST_VIEWS = 30


def views_wanted(data: TrainingData, examples: float) -> int:
    """How many views a class with that many examples is worth. The Trainer's ``max_epochs`` is the limit."""
    views = min(math.ceil(ENOUGH_ROWS / max(1, examples)), MOST_VIEWS)
    epochs = data.trainer.max_epochs or 0
    return min(views, epochs) if epochs > 0 else views


def later_views(data: TrainingData, count: int, first_keys: list[Tensor]) -> Iterator[tuple[int, Batch, Tensor]]:
    """The training batches again with other random numbers, each with its view and its examples' first keys.

    A place in the pass holds the same examples in every view, so all views of one can share a cross-validation fold.
    A stream or a reloaded loader promises no such thing, and is read once.
    """
    if count < 2 or data.is_stream or data.reloads or data.repeats:
        return
    for view in range(1, count):
        batches = data.scan(f"Reading view {view + 1} of {count}", seed=view)
        for batch, keys in zip(batches, first_keys, strict=False):
            if batch.inputs.size != len(keys):
                give_up("further views of the examples", "the loader gives other rows each time it is read")
                return
            yield view, batch, keys


def all_views(data: TrainingData, batches: Iterator[Batch], classes: int) -> Iterator[tuple[Batch, Tensor]]:
    """The batches with their keys, and then further views of them if each class has few examples."""
    first_keys = []
    for batch in batches:
        first_keys.append(batch.keys)
        yield batch, batch.keys
    examples = sum(gather(sum(map(len, first_keys)), data.trainer))
    for _, batch, keys in later_views(data, views_wanted(data, examples / classes), first_keys):
        yield batch, keys
