"""One more output."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..activations.store import MEMORY
from ..batches import Inputs, ModelIO
from ..errors import ExtendError, check_choice, listing
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..graph.classifier import find_classifier
from ..graph.survey import Survey
from ..model.losses import Task, as_target, check_labels, task_loss
from ..model.split import Scores, Trainable
from ..runtime.ranks import gather
from ..solvers.ridge import fit_ridge
from ..solvers.softmax import fit_logistic, fit_softmax
from ..tasks import MISSING
from .adder import Adder, Solver
from .extracted import Extracted
from .feed import Batch, CacheMode
from .optimizers import LRSchedulerCallable, OptimizerCallable
from .sample import Sample


class AddOutput(Adder):
    """Adds an output to a trained network. ``module(x).old`` is what the base returns, and ``.new`` the addition.

    Args:
        base: Any trained module, or the export of an earlier addition. It is copied, and never changed.
        outputs: How many numbers, classes or labels to predict, or their names.
        task: Missing labels are NaN, or -100 outside regression.
        name: The new output's attribute.
        extension: The trainable part. By default the depths are probed, and a head or a branch is placed to suit.
        trainable: "extension" keeps the old outputs exact. "classifier" and "all" let them move.
        distill: The weight of a loss that holds movable old outputs near their old values.
        solver: "auto" solves a linear head to its optimum. "gradient" takes optimizer steps.
        cache: "auto" keys frozen work by the input's content. "dataset" also skips the loader, for fixed data.
        memory: GiB of memory for frozen work. More goes to temporary files.
        optimizer: Makes an optimizer from parameters. By default AdamW with a warm-up and a cosine decay.
        lr_scheduler: Makes a scheduler from the optimizer.
        example: An input to size the extension from, before ``fit``.
        io: Overrides how batches and outputs are read.
    """

    def __init__(
        self,
        base: nn.Module,
        outputs: int | list[str] = 1,
        task: Task = "regression",
        *,
        name: str = "new",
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
        check_choice("task", task, Task)
        super().__init__(base, extension, trainable, distill, solver, cache, memory, optimizer, lr_scheduler, io)
        self.task, self.name = task, name
        self.output_names = list(outputs) if isinstance(outputs, Iterable) else None
        self.outputs = len(outputs) if isinstance(outputs, Iterable) else int(outputs)
        if (
            isinstance(outputs, str)
            or self.outputs < 1 + (task == "multiclass")
            or (task == "binary" and self.outputs > 1)
        ):
            wanted = {"binary": "1", "multiclass": "the number of classes"}.get(task, "the number of targets")
            raise ExtendError(f"outputs={outputs!r} does not fit task={task!r}. Give {wanted}, or a list of names.")
        taken = ["old", *(step.layout.name for step in self.original.additions if step.layout.classes is None)]
        if name in taken or not name.isidentifier() or hasattr(dict, name):
            raise ExtendError(
                f"name={name!r} cannot name the output. Give name= a Python identifier other than {listing(taken)} "
                "and the methods of dict."
            )
        if example is not None:
            self.build(example)

    @property
    def class_names(self) -> list[str] | None:  # type: ignore[override]
        return self.original.class_names

    @property
    def wants_probe(self) -> bool:
        return self._template[0] is None or super().wants_probe

    def heading(self) -> dict[str, Any]:
        return {"name": self.name, "outputs": self.outputs, "classes": None}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"output_names": self.output_names}

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO) -> Self:
        layout = description["addition"]
        outputs = description["output_names"] or layout["outputs"]
        return cls(base, outputs, name=layout["name"], io=io, **description["options"])

    def find_site(self, survey: Survey) -> Site:
        if self.original.base_names != []:
            with suppress(ExtendError):  # an output can be added to any model
                self.original.classifier = find_classifier(survey, self.io)
        return Site.of(survey, self.classifier)

    def default_extension(self, site: Site) -> Extension:
        from ..analysis.probe import choose_extension

        return Head() if self.probe is None else choose_extension(self.probe, site)

    def run_probe(self, loader: Any, first: Any) -> None:
        self.check_target(self._target(self.io.get_target(first)))  # before the probe's pass
        super().run_probe(loader, first)

    def _target(self, target: Tensor) -> Tensor:
        return as_target(target, self.task, (len(target), self.outputs))

    def judged(self, scores: Scores, target: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if scores.new.shape[1:] != (self.outputs,):
            raise ExtendError(f"The extension gives {tuple(scores.new.shape)}, not {self.outputs} scores per example.")
        return scores.new, as_target(target, self.task, tuple(scores.new.shape))

    def check_target(self, target: Tensor) -> None:
        check_labels(target, self.task, self.outputs)

    def objective(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor:
        new, target = self.judged(scores, target, inputs)
        if self.task == "regression":
            scale = self.addition.calibration.scale
            new, target = new / scale, target / scale
        return task_loss(new, target, self.task)

    def reported(self, scores: Scores) -> dict[str, Any]:
        return {"new": scores.new} | ({} if scores.old is None else {"scores": scores.old})

    def study(self, batches: Iterator[Batch], sample: Sample) -> None:
        targets = [self._target(self.io.get_target(batch.raw)).cpu() for batch in batches]
        self._calibrate(
            torch.cat([target for share in gather(targets, self.trainer) for target in share]), not self.fitted
        )

    def _calibrate(self, targets: Tensor, scale: bool) -> None:
        """Checks all the training targets, and takes a regression's units from them."""
        self.check_target(targets)
        columns = (targets[targets != MISSING, None] if self.task == "multiclass" else targets).double()
        constant = [len(column[~column.isnan()].unique()) < 2 for column in columns.T]
        # One label of many may be absent from a small training set.
        if all(constant) or (any(constant) and self.task == "regression"):
            column = constant.index(True)
            which = f" {(self.output_names or range(self.outputs))[column]!r}" if len(constant) > 1 else ""
            raise ExtendError(
                f"The target{which} is constant or missing throughout the training data, so there is nothing to learn. "
                "Check the labels, and that io=ModelIO(target=...) points at them."
            )
        if self.task == "regression" and scale:
            mean = columns.nanmean(0)
            self.addition.calibration.offset.copy_(mean)
            self.addition.calibration.scale.copy_((columns - mean).square().nanmean(0).sqrt())

    def solve(self, batches: Iterator[Batch]) -> None:
        data, extension, calibration = Extracted(self.feed, self.memory), self.extension, self.addition.calibration
        # An extension that solves by itself knows no folds, so several views of one example would mislead it.
        views = data.views(batches, self.outputs if self.task == "multiclass" else 2)
        for batch, keys in views if isinstance(extension, Head) else ((batch, data.keys(batch)) for batch in batches):
            target = self._target(self.io.get_target(batch.raw))
            kept = (target != MISSING if self.task == "multiclass" else ~target.isnan().all(1)).cpu()
            x = data.frozen(batch).features[0][kept]
            data.append(x=x, y=target[kept], old=x[:, :0], keys=keys[kept])
        rows = data.columns()
        self._calibrate(torch.cat(gather(rows["y"].clone(), self.trainer)), True)
        if not isinstance(extension, Head):
            data.solve_alone(extension, rows, [])
            return
        options: dict[str, Any] = {"folds": rows["keys"], "distributed": self.trainer.world_size > 1}
        if self.task == "regression":
            standard = (rows["y"] - calibration.offset.cpu()) / calibration.scale.cpu()
            linear = fit_ridge(rows["x"], standard, **options)
        elif self.task == "multiclass":
            linear = fit_softmax(rows["x"], rows["y"], classes=self.outputs, **options)
        else:
            linear = fit_logistic(rows["x"], rows["y"], **options)
        extension.set_rows(linear.weight, linear.bias)
