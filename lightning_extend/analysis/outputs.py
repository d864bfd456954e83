"""The drift of a model's outputs other than its scores: a second head, a price, an embedding."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import listing
from ..graph.classifier import class_axis
from ..metrics import LogitDrift
from ..reporting.result import Status, Table
from .drift import DriftResult
from .route import Reading

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def shared_outputs(new: Reading, old: Reading) -> list[str]:
    """The names of the outputs that both models have, other than their scores."""
    return [name for name in old.outputs if name in new.outputs and not name == new.path == old.path]


def output_metric() -> LogitDrift:
    """It takes each value for a row, because an output's width may differ from batch to batch."""
    return LogitDrift(1, sync_on_compute=False)


def update_output(metric: LogitDrift, new: Tensor, old: Tensor, mask: Tensor | None) -> None:
    """Adds one batch of an output. If the two shapes cannot be matched, it has changed by infinity."""
    old = old.to(new.device)
    axis = class_axis(old)
    if new.ndim == old.ndim > 1 and new.shape[axis] > old.shape[axis]:  # That head has gained classes too.
        new = new.narrow(axis, 0, old.shape[axis])
    if new.shape != old.shape:
        metric.update(torch.full((1, 1), math.inf, device=new.device), torch.zeros(1, 1, device=new.device))
        return
    if mask is not None and old.ndim == 3 and old.shape[:2] == mask.shape:
        new, old = new[mask != 0], old[mask != 0]
    if not (new.is_floating_point() and old.is_floating_point()):
        new, old = new.cpu().double(), old.cpu().double()
    metric.update(new.reshape(-1, 1), old.reshape(-1, 1))


class DriftOfOutputs(DriftResult):
    """As ``DriftResult``, for a model with further outputs.

    ``max`` and ``mean`` are those of the output that moved most. ``kl`` and ``flip_rate`` are the scores' alone.

    Attributes:
        outputs: The ``max`` and ``mean`` of each output, the scores first.
        lacking: The old model's outputs that the new one does not have.
    """

    def __init__(
        self,
        metrics: Mapping[str, LogitDrift],
        class_names: Sequence[str] | None,
        scores_name: str | None,
        others: Mapping[str, LogitDrift],
        lacking: Sequence[str] = (),
    ) -> None:
        super().__init__(metrics, class_names)
        scores_name = scores_name or "scores"
        self._scores = DriftResult(metrics, class_names, watched=[scores_name])
        self._others = {name: metric.compute() for name, metric in others.items() if metric.count}
        self.lacking = list(lacking)
        self.outputs = {scores_name: {"max": self.max, "mean": self.mean}}
        for name, found in self._others.items():
            self.outputs[name] = {"max": float(found["max"]), "mean": float(found["mean"])}
        self.max = max(self.max, *(output["max"] for output in self.outputs.values()))
        self.mean = max(self.mean, *(output["mean"] for output in self.outputs.values()))

    def status(self) -> Status:
        return "warn" if self.lacking and self.max == 0 else super().status()

    def verdict(self) -> str:
        moved = [name for name in self._others if self.outputs[name]["max"] != 0]
        same = [name for name in self._others if name not in moved]
        sentences = [_how_far(name, self.outputs[name]["max"]) for name in moved[:5]]
        if moved[5:]:
            sentences.append(f"So did {listing(moved[5:], 5)}.")
        sentences.append(self._scores.verdict() if moved or self._scores.max else super().verdict())
        if same:
            sentences.append(f"Of the other outputs, these are the same: {listing(same, 5)}.")
        if self.lacking:
            sentences.append(f"The new model does not return {listing(self.lacking, 5)}.")
        return " ".join(sentences)

    def scalars(self) -> dict[str, float]:
        scalars = self._scores.scalars() | {"drift/max": self.max, "drift/mean": self.mean}
        for name in self._others:
            scalars |= {f"drift/{name}/{key}": value for key, value in self.outputs[name].items()}
        return scalars

    def table(self) -> Table:
        scores_name = next(iter(self.outputs))
        rows: list[Any] = [row if any(self.parts) else (scores_name, *row) for row in self._scores.table().rows]
        rows += [(name, "all", self.outputs[name]["max"], self.outputs[name]["mean"]) for name in self._others]
        rows.sort(key=lambda row: -row[2])
        return Table(["where", "class", "largest change", "mean change"], rows, brief=5 if self.max else 0)

    def draw(self, figure: "Figure") -> None:
        self._scores.draw(figure)


def _how_far(name: str, largest: float) -> str:
    if math.isfinite(largest):
        return f"The output {name!r} moved, by up to {largest:.4g}."
    return f"The output {name!r} moved: it has another shape, or is now NaN or infinite."
