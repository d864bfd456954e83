"""The forward passes of added layers: the grown network's, and the previous one's, which is frozen and so is cached."""

from typing import Any

from torch import Tensor

from ...activations.cache import BatchCache, RowCache
from ...activations.store import Store
from ...batches import Inputs
from ...errors import ExtendError
from ...graph.cut import Cut, find_cut, run_above
from ...graph.modes import evaluating
from ...graph.recurrent import differentiable
from ...graph.survey import Survey
from ...graph.taps import INPUT, first_tensor, tapped
from ...model.distillation import distillation
from ...model.links import Links
from ..data import Batch
from .goal import LayerGoal, LayerState

SCORES = ":scores"  # No tap has this name.


class LayerForward:
    """Serves one fit, on one device and at one precision. What runs below all that learns is cached too."""

    def __init__(self, goal: LayerGoal, state: LayerState, example: Inputs) -> None:
        self.goal, self.io, self.task = goal, goal.io, goal.task
        self.previous, self.grown = state.original, state.model
        survey = Survey(self.grown, example.map(Tensor.clone))
        self.links = Links(goal.links, survey, Survey(self.previous, example.map(Tensor.clone)))
        self.cut = self._find_cut(state, survey)
        self.asks_if_right = any(link.where == "previous_right" for link in goal.links)
        # What a training step reads of the previous network.
        self.needs = [*self.links.previous_taps, *self.cut["recorded"]]
        if goal.distill > 0 or self.asks_if_right:
            self.needs.append(SCORES)

        store = Store()
        self.row_cache = RowCache(self._for_training, store, on=bool(goal.cache and self.needs))
        self.batch_cache = BatchCache(self._for_validation, store, on=bool(goal.cache))
        if self.row_cache.on:
            self.row_cache.verify(self.previous, example, lambda x: self._read(x, [*self.needs, SCORES]), True)
            self.row_cache.rowwise.reshapes = False  # Rows come in training order, and must round alike after a resume.

    def _find_cut(self, state: LayerState, survey: Survey) -> Cut:
        # Links may read any layer, and a cut yields only the output's first tensor.
        scores_come_first = first_tensor(survey.output) is self.io.get_scores(survey.output)
        if not self.goal.cache or self.goal.trainable != "layer" or self.goal.links or not scores_come_first:
            return Cut(skipped={}, recorded=[])
        first = min((name + INPUT for name in state.names), key=list(survey.points).index)
        return find_cut(survey, first, "")

    def losses(self, batch: Batch, raw: Any) -> dict[str, Tensor]:
        """The task's loss, and imitation and the links where they are on. A link's ``where`` reads ``raw``."""
        inputs, frozen = batch.inputs, {}
        if self.needs:
            frozen = dict(zip(self.needs, self.row_cache(inputs, batch.host), strict=True))
        scores, found = self._run_grown(inputs, frozen)
        target = self.task.target(batch.labels, scores.shape)
        losses = {"task": self.task.loss(scores, target)}
        if self.goal.distill:
            losses["distill"] = self.goal.distill * distillation(
                scores, frozen[SCORES], self.task.competes, inputs.mask
            )
        if self.goal.links:
            right = None
            if self.asks_if_right:
                right = ~self.task.mistakes(frozen[SCORES], target).reshape(len(target), -1).any(1)
            penalties = self.links.penalties(found, frozen, inputs.mask, raw, right)
            for link, penalty in zip(self.goal.links, penalties, strict=True):
                if not penalty.requires_grad:
                    raise ExtendError(
                        f"The link on {link.layer!r} can do nothing, as nothing before that layer trains. "
                        "Link a later layer, or set trainable='all'."
                    )
            losses["links"] = sum(penalties[1:], penalties[0])
        return losses

    def scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The previous and the grown network's."""
        previous, *recorded = self.batch_cache(batch.inputs, batch.host)
        return previous, self._run_grown(batch.inputs, dict(zip(self.cut["recorded"], recorded, strict=True)))[0]

    def _run_grown(self, inputs: Inputs, frozen: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        if self.cut["skipped"]:
            recorded = {name: frozen[name] for name in self.cut["recorded"]}
            with tapped(self.grown, [*self.cut["skipped"], ""]) as taps:
                return run_above(taps, self.grown, inputs, self.cut, recorded, ""), {}
        with differentiable(self.grown), tapped(self.grown, self.links.taps) as taps:
            output, found = taps.record(self.grown, inputs, self.links.taps)
        return self.io.get_scores(output), found

    def _for_training(self, inputs: Inputs) -> list[Tensor]:
        return self._read(inputs, self.needs)

    def _for_validation(self, inputs: Inputs) -> list[Tensor]:
        return self._read(inputs, [SCORES, *self.cut["recorded"]])

    def _read(self, inputs: Inputs, wanted: list[str]) -> list[Tensor]:
        layers = [tap for tap in wanted if tap != SCORES]
        with evaluating(self.previous), tapped(self.previous, layers) as taps:
            # A first layer may work in place, and the grown network reads the same inputs.
            output, found = taps.record(self.previous, inputs.map(Tensor.clone), layers, stop=SCORES not in wanted)
        return [self.io.get_scores(output) if tap == SCORES else found[tap] for tap in wanted]
