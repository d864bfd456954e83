"""More classes for a classifier."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, Self

from torch import nn

from ..activations.store import MEMORY
from ..analysis.budget import Budget
from ..analysis.containment import ContainmentResult
from ..analysis.traffic import TrafficTaken
from ..batches import ModelIO
from ..errors import check_choice
from ..extensions.extension import Extension
from ..fitting.addition_goal import CacheMode, Solver, extendable
from ..fitting.classes.goal import ClassGoal
from ..fitting.classes.held_out import HeldOut
from ..fitting.classes.learner import ClassLearner
from ..fitting.classes.multilabel import MultilabelLearner
from ..fitting.classes.names import check_new_names, name_old_classes
from ..fitting.classes.problem import ClassProblem
from ..fitting.data import BatchReader, TrainingData
from ..fitting.evaluation import AdditionEvaluation
from ..fitting.fit import Fit
from ..fitting.forward import CachedForward
from ..fitting.gradient import GradientFit
from ..fitting.optimizers import LRSchedulerCallable, OptimizerCallable
from ..fitting.solved import SolvedFit
from ..fitting.state import ModelState
from ..model.addition import Addition
from ..model.halves import Trainable
from ..tasks import task_named
from .base import ExtendModule, take_base

ClassTaskName = Literal["multiclass", "multilabel"]


class AddClasses(ExtendModule):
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
        lr: The peak learning rate of all that trains. By default each part has its own. It asks for gradient steps.
        optimizer: Makes an optimizer from parameters. By default AdamW with a warm-up and a cosine decay.
        lr_scheduler: Makes a scheduler from the optimizer.
        example: An input to size the extension from, before ``fit``.
        io: Overrides how batches and outputs are read.
    """

    saved_as = "AddClasses"
    goal: ClassGoal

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
        task: ClassTaskName = "multiclass",
        extension: Extension | None = None,
        trainable: Trainable = "extension",
        distill: float = 0.0,
        solver: Solver = "auto",
        cache: CacheMode = "auto",
        memory: float = MEMORY,
        lr: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        example: Any = None,
        io: ModelIO | None = None,
    ) -> None:
        check_choice("task", task, ClassTaskName)
        given = take_base(base, io)
        original, io = extendable(given.copy, given.io)
        name_old_classes(original, class_names)
        check_new_names(original, new_classes)
        goal = ClassGoal(
            new_classes=list(new_classes),
            old_traffic=old_traffic,
            share=share,
            max_cannibalisation=max_cannibalisation,
            may_take=[may_take] if isinstance(may_take, str) else list(may_take),
            replay=replay,
            task=task_named(task),
            extension=copy.deepcopy(extension),
            trainable=trainable,
            distill=distill,
            solver=solver,
            cache=cache,
            memory=memory,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            io=io,
            fingerprint=given.fingerprint,
        )
        super().__init__(given, goal, ModelState(original, original), lr)
        if example is not None:
            self.build(example)

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO, block: nn.Module | None) -> Self:
        names: list[str] | None = [] if description["base_names"] == [] else None
        return cls(base, description["addition"]["classes"], class_names=names, io=io, **description["options"])

    def new_fit(self, draft: ModelState, data: TrainingData) -> Fit:
        kind = SolvedFit if self.goal.solves(draft, self.lr) else GradientFit
        return kind(self.goal, draft, data, ClassLearner if self.goal.task.competes else MultilabelLearner)

    def new_evaluation(self, reader: BatchReader) -> AdditionEvaluation:
        forward = CachedForward(self.goal, self.state)
        if self.goal.task.competes:
            held_out = HeldOut(ClassProblem(forward, reader))
            self.state.traffic = held_out.traffic_taken("test" if self.trainer.testing else "val")
        return AdditionEvaluation(reader, forward)

    def __getstate__(self) -> dict[str, Any]:
        # Old traffic is the user's data. Only a fit that is still to come, or the Trainer's own process, gets it.
        if self.fitted and get_spawning_popen() is None:
            return super().__getstate__() | {"goal": self.goal.without_traffic()}
        return super().__getstate__()

    @property
    def class_names(self) -> list[str] | None:
        """Old then new. None until the first input, if nobody named the old ones."""
        old = self.original.class_names
        return None if old is None else old + self.new_classes

    @property
    def num_old(self) -> int:
        return len(self.original.class_names or ())

    @property
    def new_classes(self) -> list[str]:
        return self.goal.new_classes

    @property
    def max_cannibalisation(self) -> float | None:
        return self.goal.max_cannibalisation

    @property
    def old_traffic(self) -> Any:
        """It is not saved, so a loaded module can be given it here."""
        return self.goal.old_traffic

    @old_traffic.setter
    def old_traffic(self, traffic: Any) -> None:
        self.goal = replace(self.goal, old_traffic=traffic)

    @property
    def addition(self) -> Addition:
        return self.state.addition

    @property
    def extension(self) -> Extension:
        return self.state.addition.extension

    @property
    def budget(self) -> Budget | None:
        return self.state.budget

    @property
    def containment(self) -> ContainmentResult | None:
        return self.state.containment

    @property
    def traffic_taken(self) -> TrafficTaken | None:
        return self.state.traffic
