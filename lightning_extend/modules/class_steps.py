"""Gradient steps for new classes: their weights, their starting point, the old traffic and their containment."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.nn import functional as F

from ..batches import Inputs
from ..graph.classifier import class_rows
from ..graph.digest import example_keys
from ..graph.modes import full_precision
from ..model.losses import as_target, task_loss
from ..model.split import Scores
from ..runtime.loaders import train_loader
from ..runtime.ranks import gather
from ..tasks import MISSING
from .class_data import Tally, check_labels_vary
from .class_rows import ClassSample, draw_order, labelled_rows
from .containing import ContainmentFit, lift
from .extracted import Extracted
from .feed import Batch
from .sample import Sample, check_finite
from .strays import STRAYS_WEIGHT, make_strays

if TYPE_CHECKING:
    from .add_classes import AddClasses

NEW_EXAMPLES = 1024  # Of each new class, that meet the base before the steps do.
OLD_EXAMPLES = 512  # The old classes share these.
STRAYS = 128  # In each step.
RECENT_STEPS, RECENT_ROWS = 64, 2048


class ClassSteps:
    """Checks and counts the training data, then gives each step's loss."""

    def __init__(self, module: "AddClasses", batches: Iterator[Batch], sample: Sample) -> None:
        self.module = module
        self.weight: Tensor | None = None
        self.has_traffic = False
        self.containing: ContainmentFit | None = None
        self._traffic: Iterator[Any] | None = None
        self._sample: ClassSample | None = None
        self._strays: list[tuple[Tensor, Tensor]] = []
        self._recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=RECENT_STEPS)
        if module.task == "multilabel":
            new = len(module.new_classes)
            seen = [class_rows(self._labels(batch))[:, -new:].unique(dim=0).cpu() for batch in batches]
            check_labels_vary(torch.cat([torch.empty(0, new), *seen]), module.new_classes, module.trainer)
        else:
            self._count(batches)
        if not module.fitted:
            # Below the winning old score, and in the old scores' units, so that a fixed rate can close the gap.
            calibration, competes = module.addition.calibration, module.task == "multiclass"
            calibration.offset.fill_(sample.floor if competes else -2)
            if self.containing is not None and self._sample is not None and not self.containing.tally.defended().any():
                # Next to no old row will hold the logits down, and few steps would not bring them up.
                calibration.offset.fill_(lift(-self._sample.top))
            calibration.scale.fill_(max(1, sample.lead / 2) if competes else 1)
            for parameter in getattr(module.extension, "out", nn.Identity()).parameters():
                parameter.zero_()

    def _labels(self, batch: Batch) -> Tensor:
        module = self.module
        old = module.feed.rows(batch.inputs, batch.host)[-1]
        labels = module.labels(module.io.get_target(batch.raw), old, batch.inputs)
        module.check_target(labels)
        return labels

    def _count(self, batches: Iterator[Batch]) -> None:
        module, tally = self.module, self.module.tally()
        columns = _Sampler(module, tally, keeps=module.competes and module.freezes).read(batches)
        module.check_data(tally)
        self.weight, traffic = (weight.to(module.device) for weight in tally.weights(as_given=module.share is not None))
        self.traffic_weight = traffic * float(tally.traffic.sum() / tally.labelled.sum())
        self.has_traffic = bool(tally.traffic.any())
        if module.competes:
            self.containing = ContainmentFit(module, tally)
            if module.freezes:
                self._sample = ClassSample.of(columns, module)
            self._contain()
            if self.containing.needs_strays and self._sample is not None:
                with full_precision(self._sample.top):
                    strays, old = make_strays(self.containing, self._sample)
                parts = (x.to(module.addition.calibration.scale).split(STRAYS) for x in (strays, old.logsumexp(1)))
                self._strays = [pair for pair in zip(*parts, strict=True) if len(pair[0])]

    def _contain(self) -> None:
        module = self.module
        assert self.containing is not None
        if self.containing.needs_regions and not module.freezes:  # the features have moved
            batches = module.feed.scan(train_loader(module.trainer), "Containing", **module.feed.training_options())
            self._sample = ClassSample.of(_Sampler(module, module.tally(), keeps=True).read(batches), module)
        self.containing.fit(self._sample)

    def update_containment(self) -> None:
        """Brings it up to the weights as they now are."""
        if self.containing is None:
            return
        recent = [(margins.cpu(), labels.cpu()) for margins, labels in self._recent]
        recent = [step for share in gather(recent, self.module.trainer) for step in share]
        if not recent:
            return
        if self.module.trainable != "extension":
            self._contain()
        # A network that trains whole makes its own features, and its steps' scores are not those of eval mode.
        if self.module.freezes:
            margins, labels = map(torch.cat, zip(*recent, strict=True))
            self.containing.separate(margins[labels != MISSING], labels[labels != MISSING])

    def start_epoch(self) -> None:
        self._recent.clear()

    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        module = self.module
        joined, labels = module.judged(self._as_fitted(scores), target, inputs)
        loss = task_loss(joined, labels, module.task, self.weight)
        self._note(joined, labels)
        if self._strays:
            loss = loss + self._stray_loss()
        if not self.has_traffic:
            return loss
        traffic = module.held_out.traffic
        self._traffic = self._traffic or traffic.endless()
        with isolate_rng():  # each restart of a loader draws a number, which would set a resumed run apart
            batch = module.feed.move(next(self._traffic))
        scores = module.feed.training.live(batch.inputs, module.feed.rows(batch.inputs, batch.host))
        assert scores.teacher is not None
        joined, labels = module.joined(self._as_fitted(scores)), module.predicted(scores.teacher, batch.inputs)
        held = traffic.held(batch).to(labels.device).view(-1, *[1] * (labels.ndim - 1))
        labels = labels.masked_fill(held, MISSING)
        self._note(joined, labels)
        loss = loss + task_loss(joined, labels, module.task, self.traffic_weight)
        return loss + module.distillation(scores, batch.inputs)

    def _stray_loss(self) -> Tensor:
        module, addition = self.module, self.module.addition
        features, old = self._strays[module.trainer.fit_loop.total_batch_idx % len(self._strays)]
        new = (addition.score([features], None) + addition.withheld).float().logsumexp(1)
        return F.softplus(new - old).mean() * STRAYS_WEIGHT / (module.num_old + len(module.new_classes))

    def _as_fitted(self, scores: Scores) -> Scores:
        """The extension's own scores. Training must not learn to undo the budget or the containment."""
        withheld = self.module.addition.withheld
        if scores.new.ndim == 4:
            withheld = withheld.reshape(-1, 1, 1)
        return Scores(scores.new + withheld, scores.old, scores.teacher)

    def _note(self, joined: Tensor, labels: Tensor) -> None:
        """Keeps the new classes' leads, from which inseparable classes are found with no further pass."""
        if self.containing is not None:
            # An odd step does not keep to the same columns of an image.
            step, old = 2 * (labels.numel() // (2 * RECENT_ROWS)) + 1, self.module.num_old
            rows = class_rows(joined.detach())[::step].float()
            self._recent.append((rows[:, old:] - rows[:, :old].amax(1, keepdim=True), labels.flatten()[::step].clone()))


def _keys_of(batch: Batch, examples: Tensor) -> Tensor:
    return example_keys(batch.host)[examples.cpu()]


class _Sampler:
    """One pass that counts every label, and shows the base enough examples of each class to check and contain it."""

    def __init__(self, module: "AddClasses", tally: Tally, keeps: bool) -> None:
        self.module, self.tally, self.keeps = module, tally, keeps
        self.data = Extracted(module.feed, module.memory)
        each = min(32, max(3, OLD_EXAMPLES // max(1, tally.old)))
        self.room = torch.tensor([each] * tally.old + [NEW_EXAMPLES] * len(module.new_classes))

    def read(self, batches: Iterator[Batch]) -> dict[str, Tensor]:
        module, tally = self.module, self.tally
        for batch in batches:
            target = module.io.get_target(batch.raw)
            if module.dense:  # the labels' size follows from the scores'
                self._follow(batch, target)
                continue
            labels = as_target(target, module.task, (batch.inputs.size, len(tally.names)))
            module.check_target(labels)
            known = labels != MISSING
            tally.count(labels[known])
            tally.tell_apart(labels[known], partial(_keys_of, batch, known))
            wanted = self._has_room(labels)
            for part in batch.only(wanted):
                self._follow(part, labels[wanted])
        for batch in module.held_out.traffic_to_fit():
            self._follow(batch, None)
        return self.data.columns()

    def _has_room(self, labels: Tensor) -> Tensor:
        """Which examples hold a class of which more are wanted."""
        labels = labels.cpu().reshape(len(labels), -1)
        return ((self.room[labels.clamp(min=0)] > 0) & (labels != MISSING)).any(1)

    def _follow(self, batch: Batch, target: Tensor | None) -> None:
        """Old traffic has no target."""
        module, tally, split = self.module, self.tally, self.module.feed.training
        frozen = module.feed.rows(batch.inputs, batch.host)
        _, features, _, old = split.unpack(frozen)
        assert old is not None
        labels = module.predicted(old, batch.inputs) if target is None else module.labels(target, old, batch.inputs)
        module.check_target(labels)
        present = (labels != MISSING).nonzero(as_tuple=True)
        scores = class_rows(old)[labels.flatten() != MISSING] if tally.old else old
        if target is None:
            tally.label_traffic(scores, _keys_of(batch, present[0]))
        else:
            tally.follow(labels[present], scores)
            if module.dense:
                tally.count(labels[present], present[0])
                tally.tell_apart(labels[present], partial(_keys_of, batch, present[0]))
        wanted = self._has_room(labels)
        self.room -= ((present[0] * len(self.room) + labels[present]).unique().cpu() % len(self.room)).bincount(
            minlength=len(self.room)
        )
        if self.keeps and wanted.any():
            features = features if module.freezes else split.live(batch.inputs, frozen).classifier_input
            assert features is not None
            check_finite([features], self.data.examples)
            self.data.examples += batch.inputs.size
            (rows,), old, y, examples = labelled_rows([features], old, labels)
            keys, examples = example_keys(batch.host), examples.cpu()
            order, top = draw_order(keys, examples), old.amax(1).float()
            self.data.append(classifier_input=rows, top=top, y=y, keys=keys[examples], order=order)
