"""More classes for a classifier."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.nn import functional as F

from ..activations.store import MEMORY
from ..analysis.budget import Budget
from ..analysis.containment import ContainmentResult
from ..analysis.traffic import KEY, TrafficTaken
from ..batches import Inputs, ModelIO
from ..errors import ExtendError, check_choice
from ..extensions.extension import Extension, Site
from ..extensions.head import Head, last_taps
from ..extensions.prototypes import Prototypes
from ..graph.classifier import ReturnsProbabilities, class_axis, find_classifier
from ..graph.digest import digest
from ..graph.modes import evaluating
from ..graph.pooling import token_mask
from ..graph.survey import Survey
from ..graph.taps import INPUT
from ..model.addition import Addition
from ..model.extended import join
from ..model.losses import as_target, check_labels
from ..model.names import is_encoder
from ..model.split import Scores, Trainable
from ..reporting.result import Result
from ..reporting.terminal import show
from ..runtime.loaders import precision
from ..runtime.publishing import publish
from ..tasks import MISSING
from .adder import Adder, Solver
from .class_data import Tally, check_names, class_ids
from .class_fit import solve_classes, solve_labels
from .class_steps import ClassSteps
from .containing import ContainmentFit
from .feed import Batch, CacheMode
from .held_out import HeldOut
from .optimizers import LRSchedulerCallable, OptimizerCallable
from .sample import Sample

ClassTask = Literal["multiclass", "multilabel"]
NEVER = -1e4  # the score of a class that has seen no data


class AddClasses(Adder):
    """Adds classes to a trained classifier. Old classes keep the ids 0..K-1, and new ones follow in the order given.

    A new class takes only what looks like it, with all, some or none of the old data.

    Args:
        base: Any trained classifier, or the export of an earlier addition. It is copied, and never changed.
        new_classes: The names of the classes to add.
        class_names: The old classes' names; by default the base's own. An empty list marks a bare encoder.
        old_traffic: Unlabelled inputs of no new class, as a loader, a tensor or a mapping of tensors. Some are held
            out, and the share of those that is taken is logged.
        share: Each new class's expected share of the traffic. By default 1 / classes.
        max_cannibalisation: The share of old examples that may go to new classes. It holds on unseen data with 95%
            confidence, and is calibrated on the validation data and the held-out old traffic.
        may_take: Old classes that the new ones may empty.
        replay: How many feature vectors of each class to save, so that the next addition needs no examples of them.
            They derive from your data.
        task: For "multilabel", a target has one column per class, or per new class.
        extension: The trainable part. By default new rows on the classifier's input.
        trainable: "extension" keeps the old logits exact. "classifier" re-fits the old rows too, "all" everything.
        distill: The weight of a loss that holds movable old logits near their old values.
        solver: "auto" solves linear rows to their optimum. "gradient" takes optimizer steps.
        cache: "auto" keys frozen work by the input's content. "dataset" also skips the loader, for fixed data.
        memory: GiB of memory for frozen work. More goes to temporary files.
        optimizer: Makes an optimizer from parameters. By default AdamW with a warm-up and a cosine decay.
        lr_scheduler: Makes a scheduler from the optimizer.
        example: An input to size the extension from, before ``fit``.
        io: Overrides how batches and outputs are read.
    """

    needs_old = True

    def __init__(
        self,
        base: nn.Module,
        new_classes: list[str],
        *,
        class_names: list[str] | None = None,
        old_traffic: Any = None,
        share: float | None = None,
        max_cannibalisation: float | None = None,
        may_take: Sequence[str | int] = (),
        replay: int = 0,
        task: ClassTask = "multiclass",
        extension: Extension | None = None,
        trainable: Trainable = "extension",
        distill: float = 0.0,
        solver: Solver = "auto",
        cache: CacheMode = "auto",
        memory: float = MEMORY,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        example: Any = None,
        io: ModelIO | None = None,
    ) -> None:
        check_choice("task", task, ClassTask)
        super().__init__(base, extension, trainable, distill, solver, cache, memory, optimizer, lr_scheduler, io)
        if max_cannibalisation is not None and not 0 < max_cannibalisation < 1:
            raise ExtendError(f"max_cannibalisation={max_cannibalisation} is a share: give 0.01 for 1%.")
        if task == "multilabel" and (max_cannibalisation or replay or old_traffic is not None or share is not None):
            raise ExtendError("Labels do not compete: drop max_cannibalisation=, replay=, share= and old_traffic=.")
        added = [name for addition in self.original.additions for name in addition.class_names]
        if class_names is not None:
            names = [str(name) for name in class_names]
            if len(set(names)) < len(names) and names != self.original.class_names:
                twice = next(name for name in names if names.count(name) > 1)
                raise ExtendError(f"class_names lists {twice!r} twice. Give each class its own name.")
            self.original.base_names = names[: -len(added)] if added and names[-len(added) :] == added else names
        elif is_encoder(self.network):
            self.original.base_names = []
        check_names(self.original.class_names or added, new_classes)
        self.task, self.new_classes = task, list(new_classes)
        self.max_cannibalisation, self.may_take, self.replay = max_cannibalisation, may_take, replay
        if share is not None and not 0 < share * len(new_classes) < 1:
            raise ExtendError(f"share={share} is each new class's share of all inputs: give 0.005 for 0.5%.")
        self.old_traffic, self.share = old_traffic, share
        self.budget: Budget | None = None
        self.containment: ContainmentResult | None = None
        self.traffic_taken: TrafficTaken | None = None
        self._forget_run()
        if example is not None:
            self.build(example)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["_steps", "_containing", "_held_out", "_calibrated"])

    def _forget_run(self) -> None:
        self._steps: ClassSteps | None = None
        self._containing: ContainmentFit | None = None
        self._held_out: HeldOut | None = None
        self._calibrated: str | None = None  # A hash of the weights that the held-out figures are of.

    @property
    def class_names(self) -> list[str] | None:  # type: ignore[override]
        """Old then new. None until the first input, if nobody named the old ones."""
        old = self.original.class_names
        return None if old is None else old + self.new_classes

    @property
    def num_old(self) -> int:
        return len(self.original.class_names or ())

    @property
    def dense(self) -> bool:  # type: ignore[override]
        return bool(self.extension.plan.get("dense"))

    @property
    def competes(self) -> bool:
        """Whether the new classes share a softmax with a classifier's, and so must be contained."""
        return self.task == "multiclass" and self.classifier is not None and self.original.base_names != []

    @property
    def earlier_extensions(self) -> list[Extension]:
        return [step.extension for step in self.original.additions if step.layout.classes]

    @property
    def held_out(self) -> HeldOut:
        self._held_out = self._held_out or HeldOut(self)
        return self._held_out

    # Structure.

    def heading(self) -> dict[str, Any]:
        return {"name": ", ".join(self.new_classes), "outputs": len(self.new_classes), "classes": self.new_classes}

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO) -> Self:
        names: list[str] | None = [] if description["base_names"] == [] else None
        return cls(base, description["addition"]["classes"], class_names=names, io=io, **description["options"])

    def options(self) -> dict[str, Any]:
        may_take = [self.may_take] if isinstance(self.may_take, str) else list(self.may_take)
        own = {"max_cannibalisation": self.max_cannibalisation, "may_take": may_take, "replay": self.replay}
        if self.share is not None:  # Format 1 has no such key.
            own["share"] = self.share
        return super().options() | own

    def find_site(self, survey: Survey) -> Site:
        original = self.original
        if original.base_names != []:
            try:
                original.classifier = find_classifier(survey, self.io)
            except ExtendError as error:
                if isinstance(error, ReturnsProbabilities) or not hasattr(self._template[0], "solve"):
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
        if count == 1 and self.task == "multiclass":
            raise ExtendError("The base gives one score, so there is no softmax to join. Use task='multilabel'.")
        check_names(original.class_names or (), self.new_classes)
        class_ids(self.may_take, original.class_names or (), "may_take")
        return Site.of(survey, original.classifier, dense=self.io.get_scores(survey.output).ndim > 2)

    def default_extension(self, site: Site) -> Extension:
        return Head()

    def classifier_input(self, site: Site) -> dict[str, Any] | None:
        if not self.competes:
            return None
        taps = last_taps(site)
        flipped = [site.survey.require(tap).flipped for tap in taps]
        return {
            "taps": taps,
            "flipped": flipped,
            "dense": site.dense,
            "width": self.original.final_layer.weight.shape[1],
        }

    def start(self, addition: Addition) -> None:
        addition.calibration.offset.fill_(NEVER)
        with evaluating(self.model):
            output, found = self.model.record(self.example)
            new = addition(addition.prepare(found, self.example.mask), self.example)
        if self.classifier is not None and new.ndim != self.io.get_scores(output).ndim:
            raise ExtendError(
                f"The base scores each token or pixel, and {type(addition.extension).__name__} does not. "
                "Use a Head on a layer with the same positions, an Adapter or LoRA."
            )

    # Labels.

    def labels(self, target: Tensor, old: Tensor, inputs: Inputs) -> Tensor:
        """A batch's target for the joined scores, or for the new ones alone. Padding has no label."""
        if self.task == "multiclass" and old.ndim == 4 and target.ndim == 3 and target.shape[1:] != old.shape[2:]:
            target = F.interpolate(target[:, None].float(), old.shape[2:], mode="nearest-exact")[:, 0].long()
        shape, axis, new = list(old.shape), class_axis(old), len(self.new_classes)
        whole = self.task == "multiclass" or target.numel() * shape[axis] != old.numel() * new
        shape[axis] = shape[axis] * whole + new
        target = as_target(target, self.task, tuple(shape))
        if (real := token_mask(old, inputs.mask)) is None:
            return target
        if self.task == "multiclass":
            return target.masked_fill(~real, MISSING)
        return target.masked_fill(~real[..., None], torch.nan)

    def predicted(self, old: Tensor, inputs: Inputs) -> Tensor:
        """Labels for old traffic."""
        return self.labels(old.argmax(class_axis(old)), old, inputs)

    def joined(self, scores: Scores) -> Tensor:
        """As the model gives them. Without ``scores.classifier_input`` the regions are left out."""
        new, old = scores.new, scores.old
        if old is None or not self.num_old:
            return new
        if self.addition.has_regions and scores.classifier_input is not None:
            new = self.model.contain(self.addition, new, old, scores.classifier_input)
        return join(old, new)

    def judged(self, scores: Scores, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert scores.old is not None
        joined, target = self.joined(scores), self.labels(target, scores.old, inputs)
        if self.task == "multilabel":
            axis = class_axis(joined)
            joined = joined.narrow(axis, -target.shape[axis], target.shape[axis])
        return joined, target

    def check_target(self, target: Tensor) -> None:
        check_labels(target, self.task, self.num_old + len(self.new_classes))

    def reported(self, scores: Scores) -> dict[str, Any]:
        return {"scores": self.joined(scores)}

    def tally(self) -> Tally:
        names, old, known = self.class_names or [], self.num_old, []
        if hasattr(self.extension, "solve"):  # its classes compete with earlier ones on their own examples
            known = list(range(len(self.original.base_names or ()), old))
        if isinstance(self.extension, Prototypes) and self.competes:
            known += self.extension.known_classes(self.earlier_extensions)
        return Tally(names, old, class_ids(self.may_take, names[:old], "may_take"), known, self.competes)

    def check_data(self, tally: Tally) -> None:
        tally.check(self.trainer)
        if self.trainable != "extension" and self.num_old and not tally.has_old_rows:
            raise ExtendError(
                f"trainable={self.trainable!r} moves the old weights, and the training data has no example of any old "
                "class to hold them. Add some, labelled or as old_traffic=, or use trainable='extension'."
            )

    # Fitting.

    @property
    def solves(self) -> bool:
        if self.task == "multilabel":
            return super().solves and self.trainable == "extension" and not self.dense
        if self.trainable == "classifier" and self.classifier is not None:
            layer = self.network.get_submodule(self.classifier.name)
            return (
                super().solves
                and self.addition.layout.taps == [self.classifier.name + INPUT]
                and layer.bias is not None
            )
        return super().solves

    def solve(self, batches: Iterator[Batch]) -> None:
        self.addition.calibration.reset()
        if self.task == "multiclass":
            self._containing = solve_classes(self, self.held_out.noting(batches))
        else:
            solve_labels(self, batches)

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        # A checkpoint's containment stays until the next step, as it would have in an unbroken run.
        resumed = self.addition.containment if self._resumed else None
        kept = resumed and (self.addition.layout.containment, copy.deepcopy(resumed.state_dict()))
        self._steps = ClassSteps(self, self.held_out.noting(batches), sample)
        self._containing = self._steps.containing
        if kept:
            self.set_containment(kept[0])
            self.learned["containment"].load_state_dict(kept[1])

    def objective(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        assert self._steps is not None
        return self._steps.loss(scores, target, inputs)

    def setup(self, stage: str) -> None:
        self._forget_run()
        super().setup(stage)

    def meet_data(self) -> None:
        layout = self.addition.layout
        if self.competes and layout.classifier_input is None:  # It was loaded, and had no containment.
            layout.classifier_input = self.classifier_input(self.find_site(Survey(self.original.base, self.example)))
            self.model.taps.add(self.model.base, self.addition.classifier_taps)
            self._feed = None
        if self.share is not None and not self.competes:
            raise ExtendError("share= weighs new classes against a classifier's, and the base has none. Drop it.")
        if self.max_cannibalisation:
            self.held_out.require_rows()
        plain = self.classifier is not None and self.classifier.route == "direct" and not self.dense
        if self.replay and not (plain and self.solves):
            raise ExtendError("replay= stores the features of a solved fit on a plain classifier. Drop it here.")
        solved_before = self._resumed and self.solved
        super().meet_data()
        if solved_before:
            self.held_out.note_training_data()
        self._calibrate()  # now too, so that too few held-out rows stop the run before it trains
        if self.addition.containment is not None:  # It was made in eval mode, of which Lightning would warn.
            self.addition.containment.train(self.training)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        if self._steps is not None:
            self._steps.start_epoch()

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._measure_traffic("test" if self.trainer.testing else "val")
        elif not self.trainer.sanity_checking:
            self._calibrate()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.traffic_taken is not None:
            self.log_dict({KEY: self.traffic_taken.rate}, sync_dist=True, rank_zero_only=True)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def finish_training(self) -> bool:
        self._calibrate()
        return False

    def on_train_end(self) -> None:
        super().on_train_end()
        for result in self._findings():
            publish(result, self.trainer, self)

    def on_fit_end(self) -> None:
        for warning in self.containment.warnings() if self.containment else ():
            rank_zero_warn(warning)
        for result in self._findings():
            show(result)

    def teardown(self, stage: str) -> None:
        self._forget_run()
        super().teardown(stage)

    def _measure_traffic(self, split: str) -> None:
        measurable = self.built and self.task == "multiclass" and self.num_old > 0
        self.traffic_taken = self.held_out.traffic_taken(split) if measurable else None

    def _calibrate(self) -> None:
        """Brings the containment, the budget and the held-out figures up to the weights as they now are."""
        if self._calibrated == digest(self.parameters()):
            return
        with evaluating(self), precision(self.trainer):
            if self._steps is not None:
                self._steps.update_containment()
            if self.max_cannibalisation:
                self.budget, self.traffic_taken = self.held_out.hold_budget(self.max_cannibalisation)
            else:
                self._measure_traffic("val")
            if self._containing is not None:
                self._containing.measure_recall()
                self.containment = self._containing.result(self.traffic_taken)
        self._calibrated = digest(self.parameters())
        self.results = [result for result in self.results if not isinstance(result, Budget | ContainmentResult)]
        self.results += self._findings()

    def _findings(self) -> list[Result]:
        found = [self.budget, self.containment if self.containment and self.containment.matters else None]
        return [result for result in found if result is not None]
