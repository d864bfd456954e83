"""The served forward pass, cut in two for a cache: the work that training cannot change, and the rest."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..batches import Inputs
from ..graph.classifier import class_axis, resized
from ..graph.recurrent import differentiable
from ..graph.taps import INPUT
from .addition import Prepared
from .extended import ExtendedModel

Trainable = Literal["extension", "classifier", "all"]


class Frozen(NamedTuple):
    """The first half's results. Those that a fit does not need are None."""

    features: list[Tensor]  # Of the last addition. Empty if the whole base trains.
    classifier_input: Tensor | None  # A vector for each score, if classes compete.
    hidden: Tensor | None  # The classifier's input as the layer takes it, if the classifier trains.
    old: Tensor | None  # The old scores before training.


class Served(NamedTuple):
    """What the model gives for a batch."""

    scores: Tensor  # An added output's, or the old and the new classes' together.
    old: Tensor | None
    classifier_input: Tensor | None


class Halves:
    """``model`` is ``original`` with one more addition. With ``needs_old``, the old scores are computed too.

    ``for_training`` runs a single row twice over: the user's loader may never give one, and ``squeeze()`` fails on it.
    """

    def __init__(self, original: ExtendedModel, model: ExtendedModel, needs_old: bool, for_training: bool) -> None:
        self.for_training = for_training
        self.original, self.model, self.addition = original, model, model.additions[-1]
        trainable = self.addition.layout.trainable
        self.base_trains = trainable == "all"
        self.classifier = model.classifier.name if model.classifier and trainable == "classifier" else None
        self.needs_old = needs_old or self.classifier is not None
        self.is_contained = bool(self.addition.classifier_taps)
        # Containment reads the classifier's input, which the default extension has prepared already.
        self.keeps_classifier_input = self.is_contained and not self.addition.reads_classifier_input

        self.taps: list[str] = []
        if not self.base_trains:
            self.taps += self.addition.layout.taps + self.addition.classifier_taps
        if self.classifier is not None:
            self.taps.append(self.classifier + INPUT)
        original.taps.add(original.base, self.taps)

    @torch.no_grad()
    def first(self, inputs: Inputs) -> list[Tensor]:
        """The frozen work as a flat list, which ``unpack`` reads."""
        if self.for_training and inputs.size == 1:
            return [x[:1] for x in self.first(inputs.rows([0, 0]))]
        old, found = self._run_original(inputs)
        flat = []
        if not self.base_trains:
            flat += self.addition.features(found, inputs.mask)
            if self.keeps_classifier_input:
                flat.append(self.addition.classifier_input(found, inputs.mask))
        if self.classifier is not None:
            flat.append(found[self.classifier + INPUT])
        if old is not None:
            flat.append(old)
        return flat

    def _run_original(self, inputs: Inputs) -> tuple[Tensor | None, dict[str, Tensor]]:
        """Without the old scores, the base stops at the deepest tap."""
        original = self.original
        if self.needs_old:
            output, found = original.record(inputs, self.taps)
            if original.class_names == []:  # A bare encoder has no classes yet.
                return torch.empty(inputs.size, 0, device=inputs.tensors[0].device), found
            return original.io.get_scores(original.assemble(output, found, inputs)), found
        if self.taps:
            return None, original.taps.record(original.base, inputs, self.taps, stop=True)[1]
        return None, {}

    def unpack(self, flat: list[Tensor]) -> Frozen:
        features = list(flat)
        old = features.pop() if self.needs_old and features else None
        hidden = features.pop() if self.classifier is not None else None
        classifier_input = None
        if self.is_contained and not self.base_trains:
            classifier_input = features.pop() if self.keeps_classifier_input else features[0]
        return Frozen(features, classifier_input, hidden, old)

    def current(self, inputs: Inputs, frozen: Frozen, scored: bool) -> tuple[Prepared, Tensor | None]:
        """The last addition's inputs and the old scores, from the old weights as training has left them.

        ``scored`` is False for a base in whose output there are no scores.
        """
        if self.base_trains:
            with differentiable(self.model.base):
                earlier, found = self.model.run_earlier(inputs, self.addition.classifier_taps)
            classifier_input = self.addition.classifier_input(found, inputs.mask) if self.is_contained else None
            old = self.model.io.get_scores(earlier) if scored else None
            return Prepared(self.addition.features(found, inputs.mask), classifier_input), old
        prepared = Prepared(frozen.features, frozen.classifier_input)
        if self.classifier is None or frozen.old is None:
            return prepared, frozen.old
        own = resized(self.model.final_layer(frozen.hidden), frozen.old)
        if frozen.old.ndim == 2:
            own = own.flatten(1)
        axis = class_axis(frozen.old)
        added_earlier = frozen.old.tensor_split([own.shape[axis]], axis)[1]
        return prepared, torch.cat([own, added_earlier], axis)

    def second(self, inputs: Inputs, frozen: Frozen, scored: bool) -> Served:
        """The rest of the pass, by the very function in which ``model.forward`` ends."""
        prepared, old = self.current(inputs, frozen, scored)
        joins = self.addition.layout.classes is not None and self.original.class_names != []
        scores = self.model.score(self.addition, prepared, old if joins else None, inputs)
        return Served(scores, old, prepared.classifier_input)
