"""More classes: where they attach, and how a batch's labels are read against the old scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...batches import Inputs
from ...errors import ExtendError
from ...extensions.extension import Site
from ...extensions.head import last_taps
from ...graph.classifier import ReturnsProbabilities, class_axis, find_classifier
from ...graph.modes import evaluating
from ...graph.pooling import token_mask
from ...graph.survey import Survey
from ...graph.taps import INPUT
from ...model.extended import ExtendedModel
from ...model.halves import Served
from ..addition_goal import AdditionGoal
from ..data import TrainingData
from ..state import ModelState
from .names import check_new_names, class_ids

NEVER = -1e4  # The score of a class that has seen no data.


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassGoal(AdditionGoal):
    """The fields are the arguments of ``AddClasses``."""

    new_classes: list[str]
    old_traffic: Any
    share: float | None
    max_cannibalisation: float | None
    may_take: Sequence[str | int]
    replay: int

    needs_old = True

    def __post_init__(self) -> None:
        super().__post_init__()
        budget, share = self.max_cannibalisation, self.share
        if budget is not None and not 0 < budget < 1:
            raise ExtendError(f"max_cannibalisation={budget} is a share: give 0.01 for 1%.")
        about_competition = budget or self.replay or self.old_traffic is not None or share is not None
        if about_competition and not self.task.competes:
            raise ExtendError("Labels do not compete: drop max_cannibalisation=, replay=, share= and old_traffic=.")
        if share is not None and not 0 < share * len(self.new_classes) < 1:
            raise ExtendError(f"share={share} is each new class's share of all inputs: give 0.005 for 0.5%.")

    def heading(self) -> dict[str, Any]:
        return {"name": ", ".join(self.new_classes), "outputs": len(self.new_classes), "classes": self.new_classes}

    def options(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_cannibalisation", "replay", "share")}
        return super().options() | own | {"may_take": list(self.may_take)}

    def needs_containment(self, original: ExtendedModel) -> bool:
        """Whether the new classes share a softmax with a classifier's, and so must be contained."""
        return self.task.competes and original.classifier is not None and original.base_names != []

    def is_dense(self, state: ModelState) -> bool:
        return bool(state.addition.extension.plan.get("dense"))

    def solves(self, state: ModelState, lr: float | None) -> bool:
        if not super().solves(state, lr):
            return False
        if not self.task.competes:
            return self.is_exact and not self.is_dense(state)
        if self.trainable == "classifier":  # Old and new rows are then solved as one layer.
            reads_its_input = state.addition.layout.taps == [state.model.classifier.name + INPUT]
            return reads_its_input and state.model.final_layer.bias is not None
        return True

    # Structure.

    def find_site(self, original: ExtendedModel, survey: Survey) -> Site:
        if original.base_names != []:
            try:
                original.classifier = find_classifier(survey, self.io)
            except ExtendError as error:
                # An extension such as Prototypes can give a bare encoder its first classes.
                takes_encoder = self.extension is not None and self.extension.solves_itself
                if isinstance(error, ReturnsProbabilities) or not takes_encoder:
                    raise
                original.base_names = []
        if original.base_names == [] or original.classifier is None:
            return Site(survey, "")
        count = original.classifier.classes
        original.base_names = original.base_names or [str(index) for index in range(count)]
        if len(original.base_names) != count:
            raise ExtendError(
                f"The base gives {count} scores, but has {len(original.base_names)} class names. "
                "Give class_names= one name for each score."
            )
        if count == 1 and self.task.competes:
            raise ExtendError("The base gives one score, so there is no softmax to join. Use task='multilabel'.")
        check_new_names(original, self.new_classes)
        class_ids(self.may_take, original.class_names or (), "may_take")
        return Site.of(survey, original.classifier, dense=self.io.get_scores(survey.output).ndim > 2)

    def classifier_input(self, original: ExtendedModel, site: Site) -> dict[str, Any] | None:
        if not self.needs_containment(original):
            return None
        taps = last_taps(site)
        flipped = [site.survey.require(tap).flipped for tap in taps]
        return {"taps": taps, "flipped": flipped, "dense": site.dense, "width": original.final_layer.weight.shape[1]}

    def build(self, state: ModelState, example: Inputs) -> ModelState:
        built = super().build(state, example)
        addition, example = built.addition, built.fresh_example()
        addition.calibration.offset.fill_(NEVER)
        with evaluating(built.model):
            output, found = built.model.record(example)
            new = addition(addition.features(found, example.mask), example)
        if built.original.classifier is not None and new.ndim != self.io.get_scores(output).ndim:
            raise ExtendError(
                f"The base scores each token or pixel, and {type(addition.extension).__name__} does not. "
                "Use a Head on a layer with the same positions, an Adapter or LoRA."
            )
        return built

    def draft(self, state: ModelState, data: TrainingData) -> ModelState:
        self._check_problem_type(state.original)
        draft = self.with_classifier_input(super().draft(state, data))
        containment = draft.addition.containment
        if containment is not None and containment.relative:
            draft.fitted = False  # Its rows give leads and not logits, so gradient steps cannot go on from them.
        return draft

    def _check_problem_type(self, original: ExtendedModel) -> None:
        """A Transformers config says whether ``pipeline()`` serves the scores through a softmax."""
        problem = getattr(getattr(original.base, "config", None), "problem_type", None)
        if self.task.competes and original.base_names != [] and problem not in (None, "single_label_classification"):
            raise ExtendError(
                f"The base's config has problem_type={problem!r}, so its scores share no softmax that a class could "
                "join. For labels set task='multilabel', and for values use AddOutput. If the config is wrong, mend it."
            )

    def with_classifier_input(self, state: ModelState) -> ModelState:
        """Formats 1 and 2 do not say what the classifier reads unless there is containment, and a fit must know."""
        layout, model = state.addition.layout, state.model
        if self.needs_containment(state.original) and layout.classifier_input is None and state.example is not None:
            site = self.find_site(state.original, Survey(state.original.base, state.fresh_example()))
            layout.classifier_input = self.classifier_input(state.original, site)
            model.taps.add(model.base, state.addition.classifier_taps)
        return state

    def rebuild(self, state: ModelState, description: dict[str, Any]) -> ModelState:
        rebuilt = super().rebuild(state, description)
        return self.with_classifier_input(rebuilt) if rebuilt.built else rebuilt

    def without_traffic(self) -> "ClassGoal":
        return self if self.old_traffic is None else replace(self, old_traffic=LeftOut())

    # Labels.

    def labels(self, given: Tensor, old: Tensor, inputs: Inputs) -> Tensor:
        """A batch's target, for the joined scores or for the new ones alone. Padding has no label."""
        shape, axis, new = list(old.shape), class_axis(old), len(self.new_classes)
        if self.task.competes:
            given = _at_size_of(given, old)
        has_only_new_columns = not self.task.competes and given.numel() * shape[axis] == old.numel() * new
        if has_only_new_columns:
            shape[axis] = new
        else:
            shape[axis] += new
        target = self.task.target(given, shape)
        real = token_mask(old, inputs.mask)
        return target if real is None else self.task.hide(target, ~real)

    def predicted(self, old: Tensor, inputs: Inputs) -> Tensor:
        """Labels for old traffic."""
        return self.labels(old.argmax(class_axis(old)), old, inputs)

    def judged(self, served: Served, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert served.old is not None
        scores, target = served.scores, self.labels(target, served.old, inputs)
        if not self.task.competes:  # The target may have the new columns alone.
            axis = class_axis(scores)
            scores = scores.narrow(axis, -target.shape[axis], target.shape[axis])
        return scores, target

    def reported(self, served: Served) -> dict[str, Tensor]:
        return {"scores": served.scores}


class LeftOut:
    """Stands for ``old_traffic=`` in a pickled module that is fitted, as it is the user's data."""


def _at_size_of(labels: Tensor, scores: Tensor) -> Tensor:
    """A segmenter may score at another resolution than its labels have."""
    if scores.ndim != 4 or labels.ndim != 3 or labels.shape[1:] == scores.shape[2:]:
        return labels
    return F.interpolate(labels[:, None].float(), scores.shape[2:], mode="nearest-exact")[:, 0].long()
