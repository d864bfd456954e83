"""One object for each kind of target. A new task is one new file here."""

import importlib
import pkgutil

import torch
from torch import Tensor

from ..errors import ExtendError, listing
from ..graph.classifier import class_axis
from .task import MISSING, TASKS, ClassTask, Task, is_missing

__all__ = [
    "MISSING",
    "MULTICLASS",
    "TASKS",
    "ClassTask",
    "Task",
    "class_task_named",
    "is_missing",
    "task_named",
    "task_of_scores",
    "task_of_targets",
]

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


def task_named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise ExtendError(f"task={name!r} is unknown. Choose one of {listing(TASKS)}.")
    return TASKS[name]


def class_task_named(name: object) -> ClassTask:
    """Refuses a task whose scores are not classes that new ones can follow."""
    choices = {key: task for key, task in TASKS.items() if isinstance(task, ClassTask)}
    if not isinstance(name, str) or name not in choices:
        raise ExtendError(f"task must be {' or '.join(map(repr, sorted(choices)))}, not {name!r}.")
    return choices[name]


def task_of_targets(targets: Tensor, dtype: torch.dtype) -> Task:
    """What (rows, columns) targets with NaN for missing look like, which a loader gave in that dtype."""
    if not dtype.is_floating_point and targets.shape[1] == 1:
        return TASKS["multiclass"]
    on_or_off = (targets == 0) | (targets == 1) | targets.isnan()
    return TASKS["multilabel" if on_or_off.all() else "regression"]


def task_of_scores(scores: Tensor, target: Tensor) -> ClassTask:
    """How a classifier's target is meant: as on-off labels if it has one for each score, and else as class ids."""
    one_score = scores.ndim < 2 or scores.shape[class_axis(scores)] == 1
    return class_task_named("multilabel" if one_score or scores.shape == target.shape else "multiclass")


MULTICLASS = class_task_named("multiclass")  # The default, and what reads class ids wherever nothing else is taken.
