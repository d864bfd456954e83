"""One forward pass as two parts: the work that training cannot change, and the rest."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..activations.rowwise import Rowwise
from ..batches import Inputs
from ..extensions.adapted import Adapted
from ..graph.classifier import class_axis, resized
from ..graph.taps import INPUT
from .extended import ExtendedModel

Trainable = Literal["extension", "classifier", "all"]
RECORDED = ":recorded"  # no argument can have this name


class Scores(NamedTuple):
    new: Tensor
    old: Tensor | None
    teacher: Tensor | None  # the old scores before training
    classifier_input: Tensor | None = None  # if classes compete


class Frozen(NamedTuple):
    features: list[Tensor]  # of the last addition, prepared
    classifier_input: Tensor | None  # a vector for each score, if classes compete
    hidden: Tensor | None  # the classifier's input as the layer takes it, if the classifier trains
    old: Tensor | None


class Split:
    """``model`` is ``original`` with one more addition. With ``old``, the old scores are computed too.

    With ``pairs`` a single row runs twice over: the user's loader may never give one, and ``squeeze()`` fails on it.
    """

    def __init__(self, original: ExtendedModel, model: ExtendedModel, old: bool, pairs: bool = False) -> None:
        self.pairs = pairs
        self.original, self.model, self.addition = original, model, model.additions[-1]
        self.trainable = self.addition.layout.trainable
        self.old = old or self.trainable == "classifier"
        self.taps = [] if self.trainable == "all" else list(self.addition.layout.taps)
        # Containment reads the classifier's input, which the default extension has prepared already.
        self.competes = bool(self.addition.classifier_taps)
        self.reads_more = self.competes and self.trainable != "all" and not self.addition.reads_classifier_input
        self.taps += self.addition.classifier_taps if self.reads_more else []
        self.classifier = model.classifier.name if model.classifier and self.trainable == "classifier" else None
        self.taps += [] if self.classifier is None else [self.classifier + INPUT]
        original.taps.add(original.base, self.taps)
        self.adapted = Rowwise(self._read, learns=True)

    def verify_adapters(self, example: Inputs) -> None:
        """Runs the adapted path in its quickest shape too. Not on a card, where reading lengths would wait."""
        if isinstance(self.addition.extension, Adapted) and self.trainable != "all" and example.tensors[0].is_cpu:
            features = self.unpack(self.frozen(example)).features
            self.adapted.verify(self.model, _packed(example, features), self._read, True)

    def _read(self, packed: Inputs) -> list[Tensor]:
        kwargs = dict(packed.kwargs)
        return self.addition.read(kwargs.pop(RECORDED), Inputs(packed.args, kwargs))

    @torch.no_grad()
    def frozen(self, inputs: Inputs) -> list[Tensor]:
        """The frozen work as a flat list, for a cache. Without the old scores the base stops at the deepest tap."""
        if self.pairs and inputs.size == 1:
            return [x[:1] for x in self.frozen(inputs.rows([0, 0]))]
        found: dict[str, Tensor] = {}
        original, tail = self.original, []
        if self.old:
            output, found = original.record(inputs, tuple(self.taps))
            tail = [] if self.classifier is None else [found[self.classifier + INPUT]]
            if original.class_names == []:  # a bare encoder has no classes yet
                tail.append(torch.empty(inputs.size, 0, device=inputs.tensors[0].device))
            else:
                tail.append(original.io.get_scores(original.assemble(output, found, inputs)))
        elif self.taps:
            found = original.taps.record(original.base, inputs, self.taps, stop=True)[1]
        if self.trainable == "all":
            return tail
        more = [self.addition.classifier_input(found, inputs.mask)] if self.reads_more else []
        return self.addition.prepare(found, inputs.mask) + more + tail

    def unpack(self, frozen: list[Tensor]) -> Frozen:
        features = list(frozen)
        old = features.pop() if self.old and features else None
        hidden = None if self.classifier is None else features.pop()
        if not (self.competes and features):
            return Frozen(features, None, hidden, old)
        classifier_input = features.pop() if self.reads_more else features[0]
        return Frozen(features, classifier_input, hidden, old)

    def live(self, inputs: Inputs, frozen: list[Tensor], scored: bool = True) -> Scores:
        """The rest of the pass. ``scored`` is False for a base in whose output there are no scores."""
        features, classifier_input, hidden, teacher = self.unpack(frozen)
        model, old = self.model, teacher
        if self.trainable == "all":
            output, found = model.record(inputs, tuple(self.addition.classifier_taps))
            classifier_input = self.addition.classifier_input(found, inputs.mask) if self.competes else None
            features = self.addition.prepare(found, inputs.mask)
            old = model.io.get_scores(model.assemble(output, found, inputs, slice(-1))) if scored else None
        elif self.classifier is not None and teacher is not None:
            axis = class_axis(teacher)
            rows = resized(model.base.get_submodule(self.classifier)(hidden), teacher)
            rows = rows.flatten(1) if teacher.ndim == 2 else rows
            old = torch.cat([rows, teacher.tensor_split([rows.shape[axis]], axis)[1]], axis)
        packed = _packed(inputs, features)
        new = self.addition.score(self.adapted(packed, packed), inputs.mask)
        return Scores(new, old, teacher, classifier_input)


def _packed(inputs: Inputs, features: list[Tensor]) -> Inputs:
    return Inputs(inputs.args, inputs.kwargs | {RECORDED: features})
