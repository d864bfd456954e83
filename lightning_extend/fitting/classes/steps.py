"""Gradient steps for new classes: their weights, their starting point, the old traffic and their containment."""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...batches import Inputs
from ...graph.classifier import class_rows
from ...graph.modes import device_of, full_precision
from ...model.addition import Addition
from ...model.extended import join
from ...runtime.ranks import gather
from ...tasks import MISSING
from ..data import STUDIED_LOADERS, Batch, TrainingData
from ..forward import Scores
from ..sample import Sample
from .containing import ContainmentBuilder, lift
from .held_out import HeldOut
from .label_scan import LabelScan
from .problem import ClassProblem
from .sampling import ClassSample
from .strays import STRAYS_WEIGHT, make_strays

STRAYS = 128  # In each step.
RECENT_STEPS, RECENT_ROWS = 64, 2048  # Inseparable classes are found from so many steps, and so many rows of each.


def start_scores(addition: Addition, offset: float, scale: float) -> None:
    """Makes every new score ``offset``, and lets the extension move it in units of ``scale``."""
    addition.calibration.offset.fill_(offset)
    addition.calibration.scale.fill_(scale)
    for parameter in getattr(addition.extension, "out", nn.Identity()).parameters():
        parameter.zero_()


def joined(old: Tensor | None, new: Tensor) -> Tensor:
    """A bare encoder has no old scores."""
    return new if old is None or not old.numel() else join(old, new)


class ClassSteps:
    """``study`` checks and counts the training data, and ``loss`` then serves each step."""

    def __init__(self, problem: ClassProblem, data: TrainingData, held_out: HeldOut) -> None:
        self.problem, self.data, self.held_out = problem, data, held_out
        self.goal, self.task, self.addition = problem.goal, problem.goal.task, problem.addition
        self.containing: ContainmentBuilder | None = None
        self._traffic: Iterator[Batch] | None = None
        self._sample: ClassSample | None = None
        self._strays: list[tuple[Tensor, Tensor]] = []
        self._recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=RECENT_STEPS)

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        problem = self.problem
        scan = LabelScan(problem, keeps_rows=problem.needs_containment and self.goal.freezes)
        rows, counts = scan.read(batches, self.held_out.traffic_to_fit()), scan.counts
        counts.check(problem.trainer)

        labelled, traffic = counts.weights(as_given=self.goal.share is not None)
        self._class_weight = labelled.to(device_of(self.addition))
        # Each step has one batch of traffic, however much of it there is.
        self._traffic_weight = traffic.to(self._class_weight) * float(counts.traffic.sum() / counts.drawn.sum())
        if counts.traffic.any():
            self._traffic = self.held_out.traffic.endless()

        # The scores start below the winning old one, in the old scores' units, so that a fixed rate closes the gap.
        offset = sample.floor
        if problem.needs_containment:
            self.containing = ContainmentBuilder(problem, counts)
            if self.goal.freezes:
                self._sample = ClassSample.of(rows, problem)
            self._contain()
            self._make_strays()
            if self._sample is not None and not counts.defended().any():
                # Next to no old row will hold the logits down, and few steps would not bring them up.
                offset = lift(-self._sample.top)
        if not problem.state.fitted:
            start_scores(self.addition, offset, scale=max(1, sample.lead / 2))

    def _contain(self) -> None:
        assert self.containing is not None
        if self.containing.needs_regions and not self.goal.freezes:  # The features have moved.
            scan = LabelScan(self.problem, keeps_rows=True)
            rows = scan.read(self.data.scan("Containing", STUDIED_LOADERS), self.held_out.traffic.to_fit())
            self._sample = ClassSample.of(rows, self.problem)
        self.containing.fit(self._sample)

    def _make_strays(self) -> None:
        assert self.containing is not None
        if self.containing.needs_strays and self._sample is not None:
            with full_precision(self._sample.top):
                strays, old = make_strays(self.containing, self._sample)
            like = self.addition.calibration.scale
            batches = zip(strays.to(like).split(STRAYS), old.logsumexp(1).to(like).split(STRAYS), strict=True)
            self._strays = [(features, level) for features, level in batches if len(features)]

    def update_containment(self) -> None:
        """Brings it up to the weights as they now are."""
        if self.containing is None:
            return
        own = [(margins.cpu(), labels.cpu()) for margins, labels in self._recent]
        recent = [step for share in gather(own, self.problem.trainer) for step in share]
        if not recent:  # No step has moved anything yet.
            return
        if not self.goal.is_exact:
            self._contain()
        # A network that trains whole makes its own features, and its steps' scores are not those of eval mode.
        if self.goal.freezes:
            margins, labels = map(torch.cat, zip(*recent, strict=True))
            self.containing.separate(margins[labels != MISSING], labels[labels != MISSING])

    def start_epoch(self) -> None:
        self._recent.clear()

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        assert scores.old is not None
        loss = self._loss_on(scores, self.goal.labels(target, scores.old, inputs), self._class_weight)
        if self._strays:
            loss = loss + self._stray_loss()
        if self._traffic is not None:
            loss = loss + self._traffic_loss(next(self._traffic))
        return loss

    def _loss_on(self, scores: Scores, labels: Tensor, class_weight: Tensor) -> Tensor:
        # Training must not learn to undo the budget or the containment, so it sees the extension's own scores.
        withheld = self.addition.withheld
        if scores.new.ndim == 4:
            withheld = withheld.reshape(-1, 1, 1)
        logits = joined(scores.old, scores.new + withheld)
        if self.containing is not None:
            self._note_margins(logits.detach(), labels)
        return self.task.loss(logits, labels, class_weight)

    def _traffic_loss(self, batch: Batch) -> Tensor:
        forward = self.problem.forward
        scores = forward.scores(batch.inputs, forward.frozen(batch))
        assert scores.teacher is not None
        labels = self.goal.predicted(scores.teacher, batch.inputs)
        labels = self.task.hide(labels, self.held_out.traffic.held(batch).to(labels.device))
        return self._loss_on(scores, labels, self._traffic_weight) + forward.distillation(scores, batch.inputs)

    def _stray_loss(self) -> Tensor:
        addition, problem = self.addition, self.problem
        features, old = self._strays[problem.trainer.fit_loop.total_batch_idx % len(self._strays)]
        new = (addition.score([features], None) + addition.withheld).float().logsumexp(1)
        return F.softplus(new - old).mean() * STRAYS_WEIGHT / len(problem.names)

    def _note_margins(self, logits: Tensor, labels: Tensor) -> None:
        """Keeps the new classes' leads, from which inseparable classes are found with no further pass."""
        stride = 2 * (labels.numel() // (2 * RECENT_ROWS)) + 1  # An odd one keeps to no columns of an image.
        rows, old = class_rows(logits)[::stride].float(), self.problem.num_old
        self._recent.append((rows[:, old:] - rows[:, :old].amax(1, keepdim=True), labels.flatten()[::stride].clone()))
