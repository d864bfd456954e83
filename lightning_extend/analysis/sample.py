"""A fair sample of a loader's rows, summarised at every depth in one pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.classifier import Classifier, ReturnsProbabilities, find_classifier, last_features
from ..graph.modes import full_precision
from ..graph.pooling import as_grid, patch_grid
from ..graph.survey import Survey, canonical
from ..graph.taps import INPUT, tapped
from ..tasks import Task, is_missing
from .route import Route, model_in
from .row_order import RowOrder, require_rows, rows_of
from .summaries import summarise


class Reservoir:
    """At most ``size`` rows: their targets, and each layer's summaries. The model runs only on rows that enter it.

    Args:
        target_of: Gives a batch's target.
    """

    def __init__(
        self, route: Route, target_of: Callable[[Any], Tensor], task: Task | None, layers: list[str] | None, size: int
    ) -> None:
        self.route, self.task, self.layers, self.size = route, task, layers, size
        self.target_of = target_of
        self.order = RowOrder(route, self._observed)
        self.io = route.io
        self.model = route.layers_of(model_in(route.module, route.io))
        self.seen = 0
        self.generator = torch.Generator().manual_seed(0)
        self.flipped: dict[str, bool] = {}
        self.summaries: dict[str, list[Tensor]] = {}

    def add(self, batch: Any) -> None:
        if not self.flipped:
            self._start(batch)
        for piece in self.order.pieces(batch):
            self._add(piece)

    def _start(self, batch: Any) -> None:
        inputs = self.route.inputs(batch)
        given = self._target(batch, inputs.size)
        self.targets = torch.empty(self.size, _as_columns(given, self.task).shape[1], dtype=torch.float64)
        self.dtype = given.dtype
        self._prepare(self._rows(batch, inputs, list(range(min(3, inputs.size)))).map(Tensor.clone))

    def _target(self, batch: Any, size: int) -> Tensor:
        given = self.target_of(batch)
        if not given.ndim or len(given) != size:
            raise ExtendError(f"A batch of {size} inputs has a target of shape {tuple(given.shape)}.")
        return given

    def _rows(self, batch: Any, inputs: Inputs, rows: list[int]) -> Inputs:
        """A step gets the whole batch, with whatever else that has for each example."""
        return self.route.inputs(rows_of(batch, rows, inputs.size)) if self.route.is_step else inputs.rows(rows)

    def _observed(self, batch: Any) -> list[Tensor]:
        summaries = self._summaries(self.route.inputs(batch))
        return [self.target_of(batch), *(pooled for pooled, _ in summaries.values())]

    def _add(self, batch: Any) -> None:
        inputs = self.route.inputs(batch)
        targets = _as_columns(self._target(batch, inputs.size), self.task)
        if targets.shape[1] != self.targets.shape[1]:
            raise ExtendError("The target's width varies between batches. A probe needs one target per example.")
        rows, slots = self._admit((~targets.isnan()).any(1).nonzero()[:, 0])
        if not rows:
            return
        self.targets[slots] = targets[rows]
        if len(rows) < inputs.size:
            inputs = self._rows(batch, inputs, rows)
        for tap, views in self._summaries(inputs).items():
            require_rows(list(views), len(rows), self.route)
            if tap not in self.summaries:
                self.summaries[tap] = [torch.empty(self.size, view.shape[1], dtype=view.dtype) for view in views]
            for kept, view in zip(self.summaries[tap], views, strict=True):
                kept[slots] = view.cpu()

    def _admit(self, rows: Tensor) -> tuple[list[int], list[int]]:
        """The rows that enter, and their slots (Vitter's algorithm R)."""
        order = torch.arange(self.seen, self.seen + len(rows))
        drawn = (torch.rand(len(rows), generator=self.generator, dtype=torch.float64) * (order + 1)).long()
        self.seen += len(rows)
        slots = torch.where(order < self.size, order, drawn).tolist()
        entering = {slot: row for slot, row in zip(slots, rows.tolist(), strict=True) if slot < self.size}
        pairs = sorted((row, slot) for slot, row in entering.items())
        return [row for row, _ in pairs], [slot for _, slot in pairs]

    def _prepare(self, inputs: Inputs) -> None:
        survey = Survey(self.model, inputs)
        if self.layers is None:
            taps, self.features = _candidates(survey, self.io)
        elif isinstance(self.layers, str) or not self.layers:
            raise ExtendError(f"layers={self.layers!r} must list layer names, such as {survey.layers()[:2]}.")
        else:
            for tap in self.layers:
                survey.require(tap)
            taps = [tap for tap in survey.points if tap in self.layers]
            self.features = taps[-1]
        self.flipped = {tap: survey.points[tap].flipped for tap in taps}

    def _summaries(self, inputs: Inputs) -> dict[str, tuple[Tensor, Tensor]]:
        patches = patch_grid(inputs)

        def keep(tap: str, tensor: Tensor) -> tuple[Tensor, Tensor]:
            x = canonical(tensor, self.flipped[tap])
            with full_precision(x):
                return summarise(as_grid(x) if patches else x, inputs.mask)

        with tapped(self.model, self.flipped) as taps:
            return taps.record(self.model, inputs, self.flipped, keep)[1]


def _as_columns(given: Tensor, task: Task | None) -> Tensor:
    """A batch's targets as (rows, columns) in double precision, with NaN for what is missing."""
    values = given.detach().cpu().double().reshape(len(given), -1)
    missing = is_missing(values) if task is None else ~task.present(task.convert(values))
    return values.masked_fill(missing, torch.nan)


def _classifier(survey: Survey, io: ModelIO) -> Classifier | None:
    """None for a model that has none, such as an encoder. What ``io`` names must be there all the same."""
    if io.scores is not None:
        io.get_scores(survey.output)
    try:
        return find_classifier(survey, io)
    except ReturnsProbabilities:
        return None
    except ExtendError:
        if io.classifier is not None:
            raise
        return None


def _candidates(survey: Survey, io: ModelIO) -> tuple[list[str], str]:
    """The taps to score, and the one among them that holds the last features."""
    features = last_features(survey, _classifier(survey, io))
    taps = [tap for tap in survey.layers() if tap + INPUT != features]
    values = survey.read([*taps, features])[1]
    # Shapes may differ only by axes of length one, as after pooling.
    same = [tap for tap in taps if torch.equal(values[tap].squeeze(), values[features].squeeze())]
    if same:
        features = same[-1]
    elif not features:  # The model's own output has no name, so its last layer stands for it.
        features = taps[-1]
    return [tap for tap in survey.points if tap in (*taps, features)], features
