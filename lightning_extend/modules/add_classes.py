"""More classes for a classifier."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..analysis.budget import Budget
from ..batches import Inputs, ModelIO, bind
from ..errors import ExtendError
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..graph.classifier import ReturnsProbabilities, class_axis, find_classifier
from ..graph.modes import evaluating
from ..graph.pooling import token_mask
from ..graph.spool import MEMORY
from ..graph.survey import Survey
from ..graph.taps import INPUT
from ..model.addition import Addition
from ..model.extended import join
from ..model.losses import MISSING, as_target, check_choice, check_labels
from ..model.names import is_encoder
from ..model.split import Scores, Trainable
from ..reporting.log import publish
from ..reporting.terminal import show
from .adder import Adder, Solver
from .budgeting import hold_budget
from .class_data import Tally, check_names, class_ids
from .class_fit import solve_classes, solve_labels
from .class_steps import ClassSteps
from .feed import Batch, CacheMode
from .loaders import val_loaders
from .optimizers import LRSchedulerCallable, OptimizerCallable
from .sample import Sample

ClassTask = Literal["multiclass", "multilabel"]
NEVER = -1e4  # the score of a class that has seen no data


class AddClasses(Adder):
    """Adds classes to a trained classifier. Old classes keep the ids 0..K-1, and new ones follow in the order given.

    Args:
        base: Any trained classifier, or the export of an earlier addition. It is copied, and never changed.
        new_classes: The names of the classes to add.
        class_names: The old classes' names; by default the base's own. An empty list marks a bare encoder.
        old_traffic: Unlabelled inputs of the old classes, as a loader, a tensor or a mapping of tensors.
        max_cannibalisation: The share of old examples that may go to new classes. It holds on unseen data with 95%
            confidence, and is calibrated on the validation data.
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
        if task == "multilabel" and (max_cannibalisation or replay or old_traffic is not None):
            raise ExtendError("Labels do not compete: drop max_cannibalisation=, replay= and old_traffic=.")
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
        self.old_traffic = old_traffic
        self.budget: Budget | None = None
        self._steps: ClassSteps | None = None
        if example is not None:
            self.build(example)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps": None}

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

    # Structure.

    def heading(self) -> dict[str, Any]:
        return {"name": ", ".join(self.new_classes), "outputs": len(self.new_classes), "classes": self.new_classes}

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO) -> Self:
        names: list[str] | None = [] if description["base_names"] == [] else None
        return cls(base, description["addition"]["classes"], class_names=names, io=io, **description["options"])

    def options(self) -> dict[str, Any]:
        may_take = [self.may_take] if isinstance(self.may_take, str) else list(self.may_take)
        return super().options() | {
            "max_cannibalisation": self.max_cannibalisation,
            "may_take": may_take,
            "replay": self.replay,
        }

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
        return scores.new if scores.old is None or not self.num_old else join(scores.old, scores.new)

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
        names, old = self.class_names or [], self.num_old
        # Prototypes answer for their own examples; learned rows must be shown what to leave alone.
        needs_old = old > 0 and not hasattr(self.extension, "solve")
        earlier = range(len(self.original.base_names or ()), old)
        return Tally(names, old, class_ids(self.may_take, names[:old], "may_take"), earlier, needs_old)

    def traffic_loader(self) -> Any:
        traffic, datamodule = self.old_traffic, self.trainer.datamodule  # type: ignore[attr-defined]
        if traffic is None and hasattr(datamodule, "old_traffic_dataloader"):
            traffic = datamodule.old_traffic_dataloader()
        if not isinstance(traffic, Tensor | Mapping):
            return traffic
        inputs = bind(self, traffic)
        return [inputs.rows(slice(start, start + 64)) for start in range(0, inputs.size, 64)]

    def scan_traffic(self) -> Iterator[Batch]:
        loader = self.traffic_loader()
        return iter(()) if loader is None else self.feed.scan(loader, "Reading old traffic")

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
        (solve_classes if self.task == "multiclass" else solve_labels)(self, batches)

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        self._steps = ClassSteps(self, batches, sample)

    def objective(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        assert self._steps is not None
        return self._steps.loss(scores, target, inputs)

    def meet_data(self) -> None:
        if self.max_cannibalisation and not val_loaders(self.trainer):
            raise ExtendError("max_cannibalisation= is calibrated on held-out data. Give fit a validation loader.")
        plain = self.classifier is not None and self.classifier.route == "direct" and not self.dense
        if self.replay and not (plain and self.solves):
            raise ExtendError("replay= stores the features of a solved fit on a plain classifier. Drop it here.")
        super().meet_data()
        self._hold_budget()  # now too, so that too few validation rows stop the run before it trains

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and not self.solved:
            self._hold_budget()

    def settle(self) -> bool:
        if not self.solved:
            self._hold_budget()
        return False

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.budget is not None:
            publish(self.budget, self.trainer, self)

    def on_fit_end(self) -> None:
        self._steps = None
        if self.budget is not None:
            show(self.budget)

    def _hold_budget(self) -> None:
        if self.max_cannibalisation:
            earlier, self.budget = self.budget, hold_budget(self, self.max_cannibalisation)
            self.results = [result for result in self.results if result is not earlier] + [self.budget]
