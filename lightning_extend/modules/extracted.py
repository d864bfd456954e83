"""Features of the whole training data, for a solver."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..activations.store import Store
from ..graph.modes import full_precision
from ..runtime.ranks import gather
from .feed import Batch, Feed
from .sample import check_finite
from .views import later_views, views_wanted


class Extracted:
    """Columns of per-row tensors, appended batch by batch within the memory budget."""

    def __init__(self, feed: Feed, memory: float) -> None:
        self.feed, self.memory = feed, memory
        self.tables: dict[str, Any] = {}
        self.examples = 0

    def frozen(self, batch: Batch) -> Any:
        """A batch's frozen work, checked."""
        frozen = self.feed.once(batch.inputs, batch.host)
        check_finite(frozen, self.examples, self.feed.io.get_ids(batch.raw))
        self.examples += batch.inputs.size
        return self.feed.training.unpack(frozen)

    def keys(self, batch: Batch) -> Tensor:
        """Cross-validation folds follow a row's content, so copies share one, and sharding changes none."""
        keys = self.feed.rows.keys(batch.host) or [(self.examples + i, 0) for i in range(batch.inputs.size)]
        return torch.tensor([key % 2**62 for key, _ in keys])

    def views(self, batches: Iterator[Batch], classes: int) -> Iterator[tuple[Batch, Tensor]]:
        """The batches with their keys, and then further views of them if each class has few examples."""
        keys = []
        for batch in batches:
            keys.append(self.keys(batch))
            yield batch, keys[-1]
        examples = sum(gather(sum(map(len, keys)), self.feed.module.trainer))
        for _, place, batch in later_views(self.feed, views_wanted(self.feed, examples / classes)):
            yield batch, keys[place]

    def append(self, **columns: Tensor) -> None:
        for name, rows in columns.items():
            # Features and scores may each be most of the data; a label or a key is a few bytes a row.
            self.tables.setdefault(name, Store(self.memory / 2).column()).append(rows)

    def columns(self, spare: int = 0) -> dict[str, Tensor]:
        """This rank's rows. A rank that read no batch gets empty columns of the right kind.

        Room is left for ``spare`` more rows of features, which ``extended`` can then add without a copy of the rest.
        """
        if "x" in self.tables:
            self.tables["x"].reserve(spare)
        columns = {name: table.tensor() for name, table in self.tables.items()}
        if "x" in columns:
            self._room, columns["x"] = columns["x"], columns["x"][: len(columns["x"]) - spare]
        empty = gather({name: rows[:0].clone() for name, rows in columns.items()}, self.feed.module.trainer)
        return max(empty, key=len) | columns

    def extended(self, features: Tensor, more: Tensor) -> Tensor:
        """The column of features with these rows after it."""
        if not len(more):
            return features
        joined = self._room[: len(features) + len(more)]
        joined[len(features) :] = more
        return joined

    def solve_alone(self, extension: Any, rows: dict[str, Tensor], earlier: list[Any]) -> None:
        """For an extension with a ``solve`` of its own, which sees all ranks' rows."""
        shares, device = gather(rows, self.feed.module.trainer), self.feed.module.device
        x, y, old = (torch.cat([share[name] for share in shares]).to(device) for name in ("x", "y", "old"))
        with full_precision(x):
            extension.solve(x, y, old, earlier)
