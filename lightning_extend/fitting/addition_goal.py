"""The structure of an added output or class: choosing the taps, attaching the extension, and rebuilding it."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..analysis.probe import probe_base
from ..batches import Inputs, ModelIO, bind
from ..errors import ExtendError, check_choice
from ..extensions.adapted import Adapted
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..extensions.saving import describe
from ..graph.classifier import Classifier, class_axis
from ..graph.copying import deep_copy
from ..graph.guard import named_tensors
from ..graph.modes import device_of, private_copy
from ..graph.survey import Survey, canonical
from ..graph.taps import layer_of
from ..model.addition import Addition, Layout
from ..model.extended import ExtendedModel
from ..model.halves import Served, Trainable
from ..model.names import class_names_of
from ..runtime.loaders import Pass
from ..runtime.ranks import gather
from .data import TrainingData, blaming_inputs
from .exporting import LOG_PROBABILITIES, native_export
from .goal import Goal
from .state import ModelState

Solver = Literal["auto", "gradient"]
CacheMode = Literal["auto", "dataset", False]
FLAGS = ("fitted", "solved", "scored", "log_probabilities")


def extendable(base: nn.Module, io: ModelIO) -> tuple[ExtendedModel, ModelIO]:
    """A private base as an ``ExtendedModel``, and ``io`` with what an earlier addition knew of its scores."""
    if not isinstance(base, ExtendedModel):
        return ExtendedModel(base, io, class_names_of(base)).eval(), io
    scores = base.io.scores if io.scores is None else io.scores
    classifier = base.io.classifier if io.classifier is None else io.classifier
    original = copy.copy(base)  # It may get other class names, and the base is known by its own.
    original.io = ModelIO(scores=scores, classifier=classifier)
    return original, replace(io, scores=scores, classifier=classifier)


@dataclass(frozen=True, kw_only=True, eq=False)
class AdditionGoal(Goal):
    """``extension`` is a pattern, of which each build takes a copy. ``fingerprint`` is the base's."""

    extension: Extension | None
    solver: Solver
    memory: float
    fingerprint: str

    needs_old = False  # Whether the task's loss reads the old scores.

    def __post_init__(self) -> None:
        check_choice("trainable", self.trainable, Trainable)
        check_choice("solver", self.solver, Solver)
        check_choice("cache", self.cache, CacheMode)
        if not (self.distill >= 0 and self.memory >= 0):
            raise ExtendError(f"distill={self.distill} and memory={self.memory} must not be negative.")
        if not isinstance(self.extension, Extension | None):
            raise ExtendError(f"extension={self.extension!r} is no instance of lx.Extension. Try extension=lx.Head().")

    # What a subclass supplies.

    @abstractmethod
    def heading(self) -> dict[str, Any]:
        """The layout's ``name``, ``outputs`` and ``classes``."""

    @abstractmethod
    def find_site(self, original: ExtendedModel, survey: Survey) -> Site:
        """Checks the base, and notes its classifier and class names in ``original``."""

    @abstractmethod
    def judged(self, served: Served, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The scores that the task is judged on, and their target."""

    @abstractmethod
    def reported(self, served: Served) -> dict[str, Tensor]:
        """What an evaluation step hands to callbacks."""

    def default_extension(self, state: ModelState, site: Site) -> Extension:
        return Head()

    def classifier_input(self, original: ExtendedModel, site: Site) -> dict[str, Any] | None:
        """The layout's ``classifier_input``, for an addition whose classes compete with the base's."""
        return None

    def check_before_probe(self, data: TrainingData) -> None:
        """Refuses what would otherwise show only after the probe's pass."""

    def is_dense(self, state: ModelState) -> bool:
        """Whether there is a label for each token or pixel."""
        return False

    # What the arguments imply.

    @property
    def freezes(self) -> bool:
        return self.trainable != "all"

    @property
    def is_exact(self) -> bool:
        return self.trainable == "extension"

    @property
    def distills(self) -> bool:
        """Exact outputs leave nothing to distil."""
        return self.distill > 0 and not self.is_exact

    @property
    def wants_probe(self) -> bool:
        return self.extension is not None and self.extension.wants_probe

    def solves(self, state: ModelState, lr: float | None) -> bool:
        """Whether a fit is in closed form. A rate, an optimizer or a scheduler of the user's asks for steps."""
        extension = state.addition.extension
        if extension.solves_itself:
            return True
        step_settings = (lr, self.optimizer, self.lr_scheduler)
        asked_for_steps = self.solver == "gradient" or any(setting is not None for setting in step_settings)
        is_linear = type(extension) is Head and not extension.hidden
        return is_linear and self.freezes and not asked_for_steps and not self.distills

    def taps(self, state: ModelState) -> list[str]:
        return state.addition.layout.taps

    def network(self, state: ModelState) -> nn.Module:
        return state.model.base

    # Building.

    def build(self, state: ModelState, example: Inputs) -> ModelState:
        device = device_of(state.original)
        example = example.example().map(lambda x: x.detach().to(device, copy=True))
        original = copy.copy(state.original)
        original.takes_mapping = any(isinstance(arg, Mapping) for arg in example.args[:1])
        with blaming_inputs():
            survey = Survey(original.base, example.map(torch.clone))
        site = self.find_site(original, survey)
        if state.probe is not None:
            site.depths, site.best = dict(state.probe.scores), state.probe.best

        extension = self.default_extension(state, site) if self.extension is None else copy.deepcopy(self.extension)
        taps = [_in_base(tap, original, survey) for tap in extension.choose_taps(site)]
        # An adapted path takes each tap as its layer gave it.
        flipped = [survey.require(tap).flipped and not isinstance(extension, Adapted) for tap in taps]
        if self.trainable == "classifier":
            _check_classifier(original, survey, taps)
        layout = Layout(
            task=self.task.name,
            trainable=self.trainable,
            base=self.fingerprint,
            taps=taps,
            flipped=flipped,
            shapes=[_example_shape(survey, tap, flip) for tap, flip in zip(taps, flipped, strict=True)],
            extension=describe(extension),
            classifier_input=self.classifier_input(original, site),
            **self.heading(),
        )
        scores = self._scores_in(survey.output, original)
        built = ModelState(original, original, probe=state.probe, example=example)
        built.scored = scores is not None or original.base_names == []
        built.log_probabilities = scores is not None and _are_log_probabilities(scores, original.classifier)
        return self._attach(built, layout, extension)

    def _scores_in(self, output: Any, original: ExtendedModel) -> Tensor | None:
        """An output can be added to any model. Only distillation and the monitors need its scores."""
        if original.base_names == []:
            return None
        try:
            return self.io.get_scores(output)
        except ExtendError:
            if self.io.scores is not None:
                raise
            return None

    def _attach(self, state: ModelState, layout: Layout, extension: Extension | None = None) -> ModelState:
        host: Any = state.original if self.is_exact else private_copy(state.original)
        return self._holding(state, host.with_addition(Addition(layout, host.base, extension)))

    def _holding(self, state: ModelState, model: ExtendedModel) -> ModelState:
        """The state with that model, and with the parts of it that learn."""
        addition = model.additions[-1]
        learned = nn.ModuleDict({"extension": addition.extension.learned(), "calibration": addition.calibration})
        if self.trainable == "all":
            learned["base"] = model.base.requires_grad_()
        elif self.trainable == "classifier":
            learned["classifier"] = model.final_layer.requires_grad_()
            held = [id(p) for _, p in model.base.named_parameters(remove_duplicate=False)]
            if any(held.count(id(p)) > 1 for p in model.final_layer.parameters()):
                raise ExtendError("The classifier's weights are tied to another layer's. Use trainable='all'.")
        if addition.containment is not None:
            learned["containment"] = addition.containment
        return replace(state, model=model, learned=learned)

    def draft(self, state: ModelState, data: TrainingData) -> ModelState:
        inputs = data.first.inputs
        probes = self.wants_probe and state.probe is None and not state.fitted
        if probes:
            state = self._probed(state, data)
        if probes or not state.built:
            with isolate_rng():
                return self.build(state, inputs)
        state = replace(state, original=copy.copy(state.original))  # A checkpoint may give it other class names.
        model: Any
        if self.is_exact:
            shared = {id(tensor): tensor for tensor in named_tensors(state.model.base).values()}
            model = state.original.with_addition(deep_copy(state.addition, shared))
        else:
            model = private_copy(state.model)
        example = inputs.example().map(torch.clone)
        return self._holding(replace(state, example=example, budget=None, containment=None, traffic=None), model)

    def _probed(self, state: ModelState, data: TrainingData) -> ModelState:
        self.check_before_probe(data)
        # The probe bounds its own sample, and one batch under limit_train_batches would prove nothing.
        batches = Pass(data.loader, data.trainer, shard=False, shuffle=True)
        probe = probe_base(state.original.base, batches, self.task.name, self.io)
        # Rank 0's result stands for all, as augmentation may differ between ranks.
        return replace(state, probe=gather(probe, data.trainer)[0])

    # Saving and exporting.

    def check_ready(self, state: ModelState) -> None:
        if not state.fitted:
            raise ExtendError("The module has not been fitted, so it has nothing to save or export. Fit it first.")

    def export(self, state: ModelState, native: bool, example: Any) -> tuple[nn.Module, list[str]]:
        model: Any = private_copy(state.model)
        if native:
            return native_export(model, state.example if example is None else bind(model, example))
        joins_log_probabilities = state.log_probabilities and state.addition.layout.classes is not None
        return model, [LOG_PROBABILITIES] if joins_log_probabilities else []

    def options(self) -> dict[str, Any]:
        """The plain constructor arguments that a loaded module needs to be fitted again as this one was."""
        names = ("trainable", "distill", "solver", "cache", "memory")
        return {"task": self.task.name} | {name: getattr(self, name) for name in names}

    def describe(self, state: ModelState) -> dict[str, Any]:
        original = state.original
        earlier = [addition.layout for addition in original.additions]
        return {
            "lineage": [{"name": step.name, "classes": step.classes, "base": step.base} for step in earlier],
            "base_names": original.base_names,
            "takes_mapping": original.takes_mapping,
            "classifier": original.classifier and asdict(original.classifier),
            "addition": asdict(state.addition.layout) if state.built else None,
            "state": {flag: getattr(state, flag) for flag in FLAGS},
            "options": self.options(),
        }

    def rebuild(self, state: ModelState, description: dict[str, Any]) -> ModelState:
        if description["addition"] is None:
            return state
        layout = Layout(**description["addition"])
        for name, value in (self.heading() | {"task": self.task.name, "trainable": self.trainable}).items():
            if getattr(layout, name) != value:
                raise ExtendError(
                    f"This was saved with {name}={getattr(layout, name)!r}, but the module has {value!r}. "
                    "Give the module the same arguments, or open the file with lx.load."
                )
        keeps_parameters = state.built and _has_parameters_of(state.addition.layout, layout)
        if not keeps_parameters:
            state = replace(state, original=copy.copy(state.original))
        for model in (state.original, state.model) if keeps_parameters else (state.original,):
            model.base_names, model.takes_mapping = description["base_names"], description["takes_mapping"]
            model.classifier = description["classifier"] and Classifier(**description["classifier"])
        if keeps_parameters:
            if state.addition.layout.containment != layout.containment:
                state.set_containment(layout.containment)
            state.addition.set_double(layout.double)
        else:
            state = self._attach(state, layout)
        for flag in FLAGS:
            setattr(state, flag, description["state"].get(flag, False))
        return state


def _in_base(tap: str, original: ExtendedModel, survey: Survey) -> str:
    """An export lists the base's layers under ``base.``, and both spellings are taken."""
    return tap if tap in survey.points or not original.additions else tap.removeprefix("base.")


def _example_shape(survey: Survey, tap: str, flipped: bool) -> list[int]:
    like = torch.empty(survey.points[tap].shape or (), device="meta")
    return list(canonical(like, flipped).shape[1:])


def _check_classifier(original: ExtendedModel, survey: Survey, taps: list[str]) -> None:
    classifier = original.classifier
    if classifier is None or classifier.route not in ("direct", "resized"):
        raise ExtendError(
            "trainable='classifier' needs scores that are the plain output of a final Linear or 1x1 convolution. "
            "Use trainable='extension' or 'all'."
        )
    order = list(survey.points)
    for tap in taps + [tap for addition in original.additions for tap in addition.layout.taps]:
        if order.index(tap) >= order.index(classifier.name):
            raise ExtendError(f"trainable='classifier' would move the tap {layer_of(tap)!r}. Tap an earlier layer.")


def _are_log_probabilities(scores: Tensor, classifier: Classifier | None) -> bool:
    if classifier is None or classifier.route != "indirect":
        return False
    return bool((scores.float().logsumexp(class_axis(scores)).abs() < 1e-2).all())


def _has_parameters_of(own: Layout, saved: Layout) -> bool:
    """Whether the layouts differ only in what has no parameter, and in what earlier formats did not save."""

    def structure(layout: Layout) -> Layout:
        extension = {key: value for key, value in layout.extension.items() if key != "settings"}
        return replace(layout, extension=extension, containment=None, classifier_input=None, double=False)

    return structure(own) == structure(saved)
