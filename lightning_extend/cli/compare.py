"""The release gate."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn

from ..analysis.compare import compare as compare_models
from ..analysis.limits import validate_limits
from ..analysis.traffic import HELD_OUT, is_held_out
from ..batches import Inputs, ModelIO
from ..callbacks.base import io_of_module
from ..data.files import FileData
from ..errors import ExtendError
from ..graph.digest import example_keys
from ..model.names import class_names_of
from ..modules.add_output import AddOutput
from ..reporting.terminal import show
from ..reporting.text import printable
from ..tasks import MULTICLASS, TASKS, ClassTask, class_task_named
from .gate import COMPARISON, verdict
from .job import Job


def compare(
    job: Job,
    old: nn.Module | None = None,
    new: nn.Module | None = None,
    limits: dict[str, float | dict[Any, float]] | None = None,
    split: Literal["test", "val"] = "test",
    task: str | None = None,
    io: ModelIO | None = None,
) -> int:
    """Compares two models on one test set, writes compare.json, and exits with 1 past a limit.

    Args:
        old: The model in service; by default the config's base.
        new: The candidate; by default the config's base with its saved extension.
        limits: For example --limits.max_drift 0 --limits.min_new_recall 0.8. A limit on an untested class fails.
        split: The data to compare on.
        task: multiclass or multilabel; by default the config's model's.
        io: Overrides how batches and outputs are read.
    """
    validate_limits(limits or {})
    class_task = _task_of(job) if task is None else class_task_named(task)
    old = job.untrained().original if old is None else old
    extension = None
    if new is None:
        module, extension = job.trained(), job.checksum()
        new = module.export()
        loader = job.loader(split, module)
    else:
        loader = job.loader(split, new)
    data = job.datamodule
    if isinstance(data, FileData):
        _check_same_inputs(data, old, split)
    if io is None:
        io = ModelIO() if job.module is None else io_of_module(job.module)
    if isinstance(job.module, AddOutput):  # The labels are the new output's, and say nothing of the old classes.
        loader = _inputs_only(loader, new, io)
        io = ModelIO(scores=io.scores)
    takes_traffic = class_task.competes and not isinstance(job.module, AddOutput) and _may_have_more_classes(new, old)
    names = class_names_of(new) or getattr(data, "class_names", None)
    device = job.device()
    old, new = old.to(device), new.to(device)
    traffic = _unseen_traffic(job, split, new, io) if takes_traffic else None
    result = compare_models(old, new, loader, traffic=traffic, class_names=names, task=class_task.name, io=io)
    show(result)
    failures = result.failures(**limits or {})
    corrected = data.corrected_count(split) if isinstance(data, FileData) else 0
    if corrected:
        print(f"These figures rest on {corrected:,} corrected rows of {split}, and not on its files' labels alone.")
    gate = verdict(job.output, extension, limits or {}, failures) | {"corrected_rows": corrected}
    job.write_json(COMPARISON, extension, result.to_dict() | gate)
    for failure in failures:
        print(f"FAILED: {printable(failure)}", file=sys.stderr)
    if limits and not failures:
        print("Passed every limit.")
    return 1 if failures else 0


def _task_of(job: Job) -> ClassTask:
    """The config's model's task if its scores are classes. Other scores are compared as one softmax."""
    task = TASKS.get(str(getattr(job.module, "task", None)))
    return task if isinstance(task, ClassTask) else MULTICLASS


def _may_have_more_classes(new: nn.Module, old: nn.Module) -> bool:
    new_names, old_names = class_names_of(new), class_names_of(old)
    return not new_names or not old_names or len(new_names) > len(old_names)


def _unseen_traffic(job: Job, split: str, model: nn.Module, io: ModelIO) -> Any:
    """The split's rows of no class, or else the part of the old traffic that a fit holds out. None without either."""
    data: Any = job.datamodule
    if hasattr(data, "held_out_traffic_dataloader"):
        classless = data.held_out_traffic_dataloader(split)
        if classless is not None:
            return classless
    loader = data.old_traffic_dataloader() if hasattr(data, "old_traffic_dataloader") else None
    if loader is None:
        return None
    batches = _held_out_rows(loader, model, io)
    first = next(batches, None)
    return None if first is None else chain([first], batches)


def _held_out_rows(loader: Iterable[Any], model: nn.Module, io: ModelIO) -> Iterator[Inputs]:
    for batch in loader:
        inputs = io.get_inputs(batch, model)
        rows = is_held_out(example_keys(inputs), HELD_OUT).nonzero()[:, 0].tolist()
        if rows:
            yield inputs.rows(rows)


def _inputs_only(loader: Iterable[Any], model: nn.Module, io: ModelIO) -> Iterator[tuple[Inputs]]:
    for batch in loader:
        yield (io.get_inputs(batch, model),)


def _check_same_inputs(data: FileData, old: nn.Module, split: str) -> None:
    rows = [row for row, _ in data.examples(split)[:16]]
    if rows:
        ours, theirs = data.encode(rows), data.encoder(old)(rows)
        if not all(key in ours and torch.equal(ours[key], x) for key, x in theirs.items()):
            raise ExtendError(
                "The two models prepare their inputs differently, so one batch cannot serve both. Set the data's "
                "tokenizer or image_size if they should be alike, or else wrap them and use lx.compare."
            )
