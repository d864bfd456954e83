"""The structure that AddClasses and AddOutput share: a base with one more addition, built on first need."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from ..batches import Inputs, ModelIO, bind
from ..errors import ExtendError, check_choice
from ..extensions.adapted import Adapted
from ..extensions.extension import Extension, Site
from ..graph.classifier import Classifier
from ..graph.modes import device_of, private_copy
from ..graph.survey import Survey, canonical
from ..graph.taps import layer_of
from ..model.addition import Addition, Layout, describe
from ..model.extended import ExtendedModel
from ..model.losses import Task
from ..model.names import class_names_of
from ..model.native import merge, merge_recall, merge_rounding
from ..model.split import Trainable
from ..runtime.loaders import Pass, train_loader
from ..runtime.ranks import gather
from .base import ExtendModule
from .optimizers import BASE_LR, LRSchedulerCallable, OptimizerCallable


class Attached(ExtendModule):
    """Chooses the taps, builds the extension, and rebuilds it from a description.

    Attributes:
        probe: The depth probe's result, if the extension was placed by one.
        fitted: Whether the extension has seen training data.
        solved: Whether it was fitted in closed form.
    """

    original: ExtendedModel
    model: ExtendedModel
    task: Task

    def __init__(
        self,
        base: nn.Module,
        extension: Extension | None,
        trainable: Trainable,
        io: ModelIO | None,
        optimizer: OptimizerCallable | None,
        lr_scheduler: LRSchedulerCallable | None,
    ) -> None:
        check_choice("trainable", trainable, Trainable)
        if not isinstance(extension, Extension | None):
            raise ExtendError(f"extension={extension!r} is no instance of lx.Extension. Try extension=lx.Head().")
        super().__init__(base, io, optimizer, lr_scheduler)
        if isinstance(self.original, ExtendedModel):
            inherited = {name: getattr(self.original.io, name) for name in ("scores", "classifier")}
            self.io = dataclasses.replace(self.io, **{k: v for k, v in inherited.items() if vars(self.io)[k] is None})
            self.original.io = ModelIO(scores=self.io.scores, classifier=self.io.classifier)
        else:
            self.original = self.model = ExtendedModel(self.original, self.io, class_names_of(self.original)).eval()
        self.trainable = trainable
        self._template = [copy.deepcopy(extension)]  # in a list, so that it is not registered
        self.probe: Any = None
        self.fitted = self.solved = self.scored = False
        self._example: Inputs | None = None

    # What a subclass supplies.

    def find_site(self, survey: Survey) -> Site:
        """Checks the base, and sets ``original.classifier``."""
        raise NotImplementedError

    def heading(self) -> dict[str, Any]:
        """The layout's ``name``, ``outputs`` and ``classes``."""
        raise NotImplementedError

    def default_extension(self, site: Site) -> Extension:
        raise NotImplementedError

    def classifier_input(self, site: Site) -> dict[str, Any] | None:
        """The layout's ``classifier_input``, for an addition whose classes compete with the base's."""
        return None

    def start(self, addition: Addition) -> None:
        """Gives a newly built addition its first values."""

    @property
    def wants_probe(self) -> bool:
        return self._template[0] is not None and self._template[0].wants_probe

    # The parts.

    @property
    def built(self) -> bool:
        return self.model is not self.original

    @property
    def network(self) -> nn.Module:
        return self.model.base

    @property
    def classifier(self) -> Classifier | None:
        return self.original.classifier

    @property
    def freezes(self) -> bool:
        return self.trainable != "all"

    @property
    def addition(self) -> Addition:
        if not self.built:
            raise ExtendError("The module has seen no input yet, so it has no extension. Fit it, or give example=.")
        return self.model.additions[-1]

    @property
    def example(self) -> Inputs:
        """Two training rows. A fresh copy each time, as a base may edit its inputs."""
        assert self._example is not None
        return self._example.map(torch.clone)

    @property
    def extension(self) -> Extension:
        return self.addition.extension

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        rates = {"classifier": 20 * BASE_LR, "base": BASE_LR}
        old = [(part, rates[name]) for name, part in self.learned.items() if name in rates]
        groups = self.extension.parameter_groups() + old
        return [([p for p in part.parameters() if p.requires_grad], rate) for part, rate in groups]

    # Building.

    def build(self, example: Any) -> None:
        """Sizes the extension from an input."""
        device = device_of(self.original)
        self._example = bind(self, example).example().map(lambda x: x.detach().to(device))
        self.original.takes_mapping = any(isinstance(arg, Mapping) for arg in self.example.args[:1])
        try:
            survey = Survey(self.original.base, self.example)
        except (TypeError, LookupError, RuntimeError, AttributeError) as error:
            raise ExtendError(
                f"The base failed on the first inputs, with {error!r}. If it was given the wrong part of the batch, "
                "set io=ModelIO(inputs=...); a function that returns (batch,) passes the batch whole."
            ) from error
        site = self.find_site(survey)
        if self.probe is not None:
            site.depths, site.best = dict(self.probe.scores), self.probe.best
        extension = copy.deepcopy(self._template[0])
        extension = self.default_extension(site) if extension is None else extension
        taps = [self._known(tap, survey) for tap in extension.choose_taps(site)]
        raw = isinstance(extension, Adapted)
        flipped = [survey.require(tap).flipped and not raw for tap in taps]
        empty = [torch.empty(survey.points[tap].shape or (), device="meta") for tap in taps]
        shapes = [list(canonical(x, flip).shape[1:]) for x, flip in zip(empty, flipped, strict=True)]
        self._check_classifier(survey, taps)
        try:
            self.scored = self.original.base_names == [] or self.io.get_scores(survey.output) is not None
        except ExtendError:  # an output can be added to any model; only distillation and the monitors need scores
            self.scored = False
        sizes: dict[str, Any] = {"taps": taps, "flipped": flipped, "shapes": shapes, "extension": describe(extension)}
        sizes["classifier_input"] = self.classifier_input(site)
        self.attach(Layout(task=self.task, trainable=self.trainable, base=self.fingerprint, **self.heading(), **sizes))
        self.start(self.addition)

    def _known(self, tap: str, survey: Survey) -> str:
        """An export lists the base's layers under ``base.``; both spellings are taken."""
        return tap if tap in survey.points or not self.original.additions else tap.removeprefix("base.")

    def _check_classifier(self, survey: Survey, taps: list[str]) -> None:
        if self.trainable != "classifier":
            return
        if self.classifier is None or self.classifier.route not in ("direct", "resized"):
            raise ExtendError(
                "trainable='classifier' needs scores that are the plain output of a final Linear or 1x1 convolution. "
                "Use trainable='extension' or 'all'."
            )
        order = list(survey.points)
        for tap in taps + [tap for addition in self.original.additions for tap in addition.layout.taps]:
            if order.index(tap) >= order.index(self.classifier.name):
                raise ExtendError(f"trainable='classifier' would move the tap {layer_of(tap)!r}. Tap an earlier layer.")

    def attach(self, layout: Layout) -> None:
        host: Any = self.original if layout.trainable == "extension" else private_copy(self.original)
        addition = Addition(layout, host.base)
        self.model = host.with_addition(addition)
        parts = {"extension": addition.extension.learned(), "calibration": addition.calibration}
        if layout.trainable == "all":
            parts["base"] = host.base.requires_grad_()
        elif layout.trainable == "classifier":
            parts["classifier"] = host.base.get_submodule(host.classifier.name).requires_grad_()
            held = [id(p) for _, p in host.base.named_parameters(remove_duplicate=False)]
            if any(held.count(id(p)) > 1 for p in parts["classifier"].parameters()):
                raise ExtendError("The classifier's weights are tied to another layer's. Use trainable='all'.")
        self.learn(**parts)
        self.set_containment(layout.containment)

    def set_containment(self, arguments: dict[str, Any] | None) -> None:
        """Gives the addition a blank containment of that shape, or none. It is saved with what was learned."""
        self.addition.set_containment(arguments)
        if self.addition.containment is not None:
            self.learned["containment"] = self.addition.containment
        elif "containment" in self.learned:
            del self.learned["containment"]

    def prepare_model(self) -> None:
        if not self._fitting:
            return
        trainer = self.trainer
        trainer.precision_plugin.convert_module(self.to(trainer.strategy.root_device))
        loader = train_loader(trainer)
        if isinstance(loader, Mapping | list | tuple):
            raise ExtendError(
                f"Lightning reads a {type(loader).__name__} as several training loaders, and this module takes one. "
                "Join data sets with ConcatDataset, or wrap ready batches as DataLoader(batches, batch_size=None)."
            )
        first = next(iter(Pass(loader, self.trainer, shard=False, limit=trainer.limit_train_batches)), None)
        if first is None:
            raise ExtendError("The training data is empty. Check the loader and limit_train_batches.")
        inputs = self.io.get_inputs(first, self)
        probes = self.wants_probe and self.probe is None and not self.fitted
        if probes:
            self.run_probe(loader, first)
        if probes or not self.built:
            with isolate_rng():
                self.build(inputs)
        self._example = inputs.example()

    def run_probe(self, loader: Any, first: Any) -> None:
        from ..analysis.probe import probe_depths

        batches = Pass(loader, self.trainer, shard=False, shuffle=True)  # bounded anyway; one batch would prove nothing
        # Rank 0's result stands for all, as augmentation may differ between ranks.
        self.probe = gather(probe_depths(self.original.base, batches, self.task, io=self.io), self.trainer)[0]
        self.results = [self.probe]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.original.inputs(args, kwargs)
        if not self.built:
            with torch.inference_mode(False), isolate_rng():
                self.build(inputs)
        if self.trainable != "extension":
            return inputs.run(self.model)
        # Under grad mode some layers take other kernels, and so other bits.
        with torch.no_grad():
            output, found = self.model.record(inputs)
            earlier = self.model.assemble(output, found, inputs, slice(-1))
        return self.model.assemble(earlier, found, inputs, slice(-1, None))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.io.get_inputs(batch, self).run(self)

    # Saving and exporting.

    def describe(self) -> dict[str, Any]:
        earlier = [addition.layout for addition in self.original.additions]
        return {
            "lineage": [{"name": step.name, "classes": step.classes, "base": step.base} for step in earlier],
            "base_names": self.original.base_names,
            "takes_mapping": self.original.takes_mapping,
            "classifier": self.classifier and dataclasses.asdict(self.classifier),
            "addition": self.addition.layout.described() if self.built else None,
            "state": {"fitted": self.fitted, "solved": self.solved, "scored": self.scored},
        }

    def rebuild(self, description: dict[str, Any]) -> None:
        if description["addition"] is None:
            return
        layout = Layout(**description["addition"])
        wanted = self.heading() | {"task": self.task, "trainable": self.trainable}
        for name, value in wanted.items():
            if getattr(layout, name) != value:
                raise ExtendError(
                    f"This was saved with {name}={getattr(layout, name)!r}, but the module has {value!r}. "
                    "Give the module the same arguments, or open the file with lx.load."
                )
        self.original.base_names, self.original.takes_mapping = description["base_names"], description["takes_mapping"]
        self.original.classifier = description["classifier"] and Classifier(**description["classifier"])
        if self.built and layout.classifier_input is None:  # Only a contained addition saves it.
            layout.classifier_input = self.addition.layout.classifier_input
        if not self.built or dataclasses.replace(self.addition.layout, containment=layout.containment) != layout:
            self.attach(layout)
        elif self.addition.layout.containment != layout.containment:
            self.set_containment(layout.containment)
        self.fitted, self.solved, self.scored = (description["state"][key] for key in ("fitted", "solved", "scored"))

    def save(self, path: Any) -> None:
        _ = self.addition  # refuses a module that has nothing to save
        super().save(path)

    def export(self, native: bool = False, example: Any = None) -> nn.Module:
        """An independent ``nn.Module`` in eval mode, with the same scores.

        With ``native``, added classes are merged into the base's own class. One wider matrix product rounds
        differently, so the change is measured on ``example``, printed, and kept in the model's ``rounding``.
        Contained classes get linear rows of their own, and ``recall`` has what that cost, before and after.
        """
        _ = self.addition
        model: Any = super().export()
        if not native:
            return model
        merged: Any = merge(model)
        inputs = self._example if example is None else bind(self, example)
        device = device_of(model)
        old, new = merge_rounding(model, merged, inputs and inputs.map(lambda x: x.to(device)))
        merged.rounding = {"old": old, "new": new}
        merged.recall = merge_recall(model)
        if self.global_rank == 0:
            for name, (before, after) in merged.recall.items():
                print(
                    f"A linear layer cannot hold the regions of {name!r}, so it got rows of its own. "
                    f"Their recall on the training examples is {after:.0%}, against {before:.0%} before merging. "
                    "They also take other inputs than the regions do, so compare this model before you ship it."
                )
                if after < before / 4:
                    warnings.warn(
                        f"In the native export, {name!r} finds next to nothing. Export a program or ONNX, which keep "
                        "its regions, or give it examples of every old class.",
                        stacklevel=2,
                    )
            basis = "random features" if inputs is None else f"{inputs.size} examples"
            added = f" and new ones by {new:.2g}" if len(merged.recall) < len(model.additions) else ""
            print(f"Merging's rounding moved old scores by up to {old:.2g}{added}, on {basis}.")
        return merged
