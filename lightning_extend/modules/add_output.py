"""One more output."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from torch import nn

from ..activations.store import MEMORY
from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..extensions.extension import Extension
from ..fitting.addition_goal import CacheMode, Solver, extendable
from ..fitting.data import BatchReader, TrainingData
from ..fitting.evaluation import AdditionEvaluation
from ..fitting.fit import Fit
from ..fitting.forward import CachedForward
from ..fitting.gradient import GradientFit
from ..fitting.optimizers import LRSchedulerCallable, OptimizerCallable
from ..fitting.output import OutputGoal, OutputLearner
from ..fitting.solved import SolvedFit
from ..fitting.state import ModelState
from ..model.addition import Addition
from ..model.extended import ExtendedModel
from ..model.halves import Trainable
from ..tasks import task_named
from .base import ExtendModule, take_base


class AddOutput(ExtendModule):
    """Adds an output to a trained network. ``module(x).old`` is what the base returns, and ``.new`` the addition.

    Args:
        base: Any trained module, or the export of an earlier addition. It is copied, and never changed.
        outputs: How many numbers, classes or labels to predict, or their names.
        task: "regression", "binary", "multiclass" or "multilabel". Missing labels are NaN, or -100 outside regression.
        name: The new output's attribute.
        extension: The trainable part. By default the depths are probed, and a head or a branch is placed to suit.
        trainable: "extension" keeps the old outputs exact. "classifier" and "all" let them move.
        distill: The weight of a loss that holds movable old outputs near their old values.
        solver: "auto" solves a linear head to its optimum. "gradient" takes optimizer steps.
        cache: "auto" keys frozen work by the input's content. "dataset" also skips the loader, for fixed data.
        memory: GiB of memory for frozen work. More goes to temporary files.
        lr: The peak learning rate of all that trains. By default each part has its own. It asks for gradient steps.
        optimizer: Makes an optimizer from parameters. By default AdamW with a warm-up and a cosine decay.
        lr_scheduler: Makes a scheduler from the optimizer.
        example: An input to size the extension from, before ``fit``.
        io: Overrides how batches and outputs are read.
    """

    saved_as = "AddOutput"
    goal: OutputGoal

    def __init__(
        self,
        base: nn.Module,
        outputs: int | list[str] = 1,
        task: str = "regression",
        *,
        name: str = "new",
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
        kind = task_named(task)
        output_names = list(outputs) if isinstance(outputs, Iterable) else None
        count = len(outputs) if isinstance(outputs, Iterable) else int(outputs)
        if isinstance(outputs, str) or not kind.takes(count):
            raise ExtendError(
                f"outputs={outputs!r} does not fit task={task!r}. Give {kind.outputs_are}, or a list of names."
            )
        given = take_base(base, io)
        original, io = extendable(given.copy, given.io)
        _check_name(name, original)
        goal = OutputGoal(
            name=name,
            outputs=count,
            output_names=output_names,
            task=kind,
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
        layout = description["addition"]
        outputs = description["output_names"] or layout["outputs"]
        return cls(base, outputs, name=layout["name"], io=io, **description["options"])

    def new_fit(self, draft: ModelState, data: TrainingData) -> Fit:
        kind = SolvedFit if self.goal.solves(draft, self.lr) else GradientFit
        return kind(self.goal, draft, data, OutputLearner)

    def new_evaluation(self, reader: BatchReader) -> AdditionEvaluation:
        return AdditionEvaluation(reader, CachedForward(self.goal, self.state))

    @property
    def class_names(self) -> list[str] | None:
        return self.original.class_names

    @property
    def name(self) -> str:
        return self.goal.name

    @property
    def outputs(self) -> int:
        return self.goal.outputs

    @property
    def output_names(self) -> list[str] | None:
        return self.goal.output_names

    @property
    def addition(self) -> Addition:
        return self.state.addition

    @property
    def extension(self) -> Extension:
        return self.state.addition.extension


def _check_name(name: str, original: ExtendedModel) -> None:
    earlier = [addition.layout for addition in original.additions]
    taken = ["old", *(layout.name for layout in earlier if layout.classes is None)]
    if name in taken or not name.isidentifier() or hasattr(dict, name):
        raise ExtendError(
            f"name={name!r} cannot name the output. Give name= a Python identifier other than {listing(taken)} "
            "and the methods of dict."
        )
