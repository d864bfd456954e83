"""The forward passes of AddLayer: the grown network's, and the previous one's, which is frozen and so is cached."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..activations.cache import BatchCache, RowCache
from ..activations.store import Store
from ..analysis.growth import mistakes
from ..batches import Inputs, ModelIO
from ..errors import ExtendError
from ..graph.cut import Cut, find_cut, run_above
from ..graph.modes import evaluating
from ..graph.survey import Survey
from ..graph.taps import INPUT, first_tensor, tapped
from ..model.links import Link, Links
from ..model.losses import Task, as_target, distillation, task_loss

SCORES = ":scores"  # no tap has this name


class Passes:
    """Serves one fit, on one device and at one precision.

    Args:
        frozen_below: The new layers, if nothing else trains. What runs before the first of them is then cached.
    """

    def __init__(
        self,
        previous: nn.Module,
        grown: nn.Module,
        io: ModelIO,
        example: Inputs,
        task: Task,
        distill: float,
        links: Sequence[Link],
        frozen_below: Sequence[str],
        cache: bool,
    ) -> None:
        self.previous, self.grown, self.io, self.task, self.distill = previous, grown, io, task, distill
        survey = Survey(grown, example)
        self.links = Links(links, survey, Survey(previous, example))
        self.cut = Cut(skipped={}, recorded=[])
        # Links may read any layer, and a cut yields only the output's first tensor.
        if cache and frozen_below and not links and first_tensor(survey.output) is io.get_scores(survey.output):
            first = min((name + INPUT for name in frozen_below), key=list(survey.points).index)
            self.cut = find_cut(survey, first, "")
        self.taps = [*self.links.previous_taps, *self.cut["recorded"]]
        self.judges = any(link.where == "previous_right" for link in links)
        self.needs = self.taps + [SCORES] * (distill > 0 or self.judges)

        store = Store()
        self.rows, self.batches = RowCache(self._frozen, store), BatchCache(self._frozen_for_validation, store)
        self.rows.on, self.batches.on = cache and bool(self.needs), cache
        if self.rows.on:
            with evaluating(grown):
                self.rows.verify(
                    previous, example, lambda x: self._frozen(x) + self._frozen_for_validation(x)[:1], True
                )
            self.rows.rowwise.reshapes = False  # rows come in training order, and must round alike after a resume

    def losses(self, batch: Any, on_host: Any) -> dict[str, Tensor]:
        """The task's loss, and imitation and the links where they are on."""
        inputs, host = (self.io.get_inputs(part, self.grown) for part in (batch, on_host))
        frozen = dict(zip(self.needs, self.rows(inputs, host), strict=True)) if self.needs else {}
        scores, found = self._run(inputs, frozen)
        target = as_target(self.io.get_target(batch), self.task, tuple(scores.shape))
        losses = {"task": task_loss(scores, target, self.task)}
        if self.distill:
            softmax = self.task == "multiclass"
            losses["distill"] = self.distill * distillation(scores, frozen[SCORES], softmax, inputs.mask)
        if self.links.links:
            right = None
            if self.judges:
                right = ~mistakes(frozen[SCORES], target, self.task).reshape(len(target), -1).any(1)
            penalties = self.links.penalties(found, frozen, inputs.mask, batch, right)
            for link, penalty in zip(self.links.links, penalties, strict=True):
                if not penalty.requires_grad:
                    raise ExtendError(
                        f"The link on {link.layer!r} can do nothing, as nothing before that layer trains. "
                        "Link a later layer, or set trainable='all'."
                    )
            losses["links"] = sum(penalties[1:], penalties[0])
        return losses

    def scores(self, inputs: Inputs, host: Inputs) -> tuple[Tensor, Tensor]:
        """The previous and the grown network's scores."""
        previous, *recorded = self.batches(inputs, host)
        return previous, self._run(inputs, dict(zip(self.cut["recorded"], recorded, strict=True)))[0]

    def _run(self, inputs: Inputs, frozen: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        if self.cut["skipped"]:
            with tapped(self.grown, [*self.cut["skipped"], ""]) as taps:
                return run_above(
                    taps, self.grown, inputs, self.cut, {n: frozen[n] for n in self.cut["recorded"]}, ""
                ), {}
        with tapped(self.grown, self.links.taps) as taps:
            output, found = taps.record(self.grown, inputs, self.links.taps)
        return self.io.get_scores(output), found

    def _frozen(self, inputs: Inputs) -> list[Tensor]:
        return self._read(inputs, self.needs)

    def _frozen_for_validation(self, inputs: Inputs) -> list[Tensor]:
        return self._read(inputs, [SCORES, *self.cut["recorded"]])

    def _read(self, inputs: Inputs, wanted: list[str]) -> list[Tensor]:
        layers = [tap for tap in wanted if tap != SCORES]
        with evaluating(self.previous), tapped(self.previous, layers) as taps:
            # Cloned, as a first layer may work in place, and the grown network reads the same inputs.
            output, found = taps.record(self.previous, inputs.map(Tensor.clone), layers, stop=SCORES not in wanted)
        return [self.io.get_scores(output) if tap == SCORES else found[tap] for tap in wanted]
