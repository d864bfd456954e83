"""One round in which the grown network and the previous one meet the same held-out rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...analysis.growth import Contest, contest, tally
from ...graph.classifier import class_axis
from ...runtime.ranks import gather
from ..data import Batch, BatchReader
from ..evaluation import Evaluation
from ..state import ModelState
from .goal import LayerGoal

# The previous and the grown network's scores for a batch.
BothScores = Callable[[Batch], tuple[Tensor, Tensor]]


def uncached_scores(goal: LayerGoal, state: ModelState) -> BothScores:
    def scores(batch: Batch) -> tuple[Tensor, Tensor]:
        # Each gets a copy, as a first layer may work in place.
        previous = batch.inputs.map(Tensor.clone).run(state.original)
        grown = batch.inputs.map(Tensor.clone).run(state.model)
        return goal.io.get_scores(previous), goal.io.get_scores(grown)

    return scores


class Judging:
    """Both networks' errors and losses, summed over some batches."""

    def __init__(self, goal: LayerGoal, reader: BatchReader, scores: BothScores) -> None:
        self.task, self.trainer, self.scores = goal.task, reader.trainer, scores
        self.sums = torch.zeros(5, dtype=torch.float64)

    def add(self, batch: Batch, rows: int | None = None) -> tuple[Tensor, Contest]:
        """Counts the first ``rows``. Returns the grown network's scores, and the outcome on those rows."""
        previous, grown = self.scores(batch)
        target = self.task.target(batch.labels, grown.shape)
        self.task.check(target, grown.shape[class_axis(grown)])
        sums = tally(previous[:rows], grown[:rows], target[:rows], self.task)
        self.sums += sums
        return grown, contest(sums)

    def outcome(self) -> Contest:
        """Over all ranks."""
        return contest(torch.stack(gather(self.sums, self.trainer)).sum(0))


class LayerEvaluation(Evaluation):
    outcome: Contest  # Known once the figures are.

    def __init__(self, goal: LayerGoal, reader: BatchReader, scores: BothScores) -> None:
        super().__init__(reader)
        self.judging = Judging(goal, reader, scores)

    def step(self, raw: Any, index: int) -> dict[str, Tensor]:
        batch = self.reader.read(raw)
        scores, outcome = self.judging.add(batch, self.rows_that_count(batch, index))
        return {"loss": torch.tensor(outcome.grown.loss if outcome.labels else 0.0), "scores": scores}

    def figures(self) -> dict[str, float]:
        self.outcome = self.judging.outcome()
        figures = {"loss": self.outcome.grown.loss, "previous_loss": self.outcome.previous.loss}
        if self.judging.task.decides:
            figures |= {"error": self.outcome.grown.error, "previous_error": self.outcome.previous.error}
        return {f"{self.stage}/{name}": value for name, value in figures.items()}
