"""Decision thresholds for the new model."""

from typing import Any, Literal

from ..analysis.thresholds import Keep, carry_thresholds
from ..data.files import FileData
from ..errors import ExtendError
from ..modules.add_classes import AddClasses
from ..reporting.terminal import show
from ..tasks import task_named
from .folder import THRESHOLDS
from .job import Job


def thresholds(
    job: Job, above: float | dict[Any, float], keep: Keep = "precision", split: Literal["val", "test"] = "val"
) -> None:
    """Carries rules of the form "act if the top probability is above t" over to the model with more classes.

    Args:
        above: The threshold in service, or one for each of some classes: '{refund: 0.9, fraud: 0.7}'.
        keep: What the new thresholds must keep.
        split: The data to choose them on.
    """
    module, extension = job.trained().to(job.device()), job.checksum()
    if not isinstance(module, AddClasses) or not task_named(module.task).competes:
        raise ExtendError("Only a multiclass AddClasses changes what the old thresholds mean.")
    result = carry_thresholds(module.original, module.model, _unseen(job, split, module), above, keep, io=module.io)
    show(result)
    job.write_json(THRESHOLDS, extension, {"thresholds": result.thresholds} | result.to_dict())


def _unseen(job: Job, split: str, module: AddClasses) -> Any:
    """The split's loader, without the rows that a model was trained on."""
    data = job.datamodule
    loader = job.loader(split, module)
    if not isinstance(data, FileData):
        return loader
    if split == "val" and not data.val_is_given:
        raise ExtendError(
            "Thresholds are chosen on rows that neither model was trained on, and the base may have been trained on "
            "all of train. Give the data val=."
        )
    examples = data.without_rows_of(["train"], data.examples(split))
    repeats = len(data.examples(split)) - len(examples)
    if repeats:
        print(f"{repeats:,} rows of {split} are also in train, so they do not count.")
    if not examples:
        raise ExtendError(f"No row of {split} is left to choose thresholds on. Give rows that are not in train.")
    return data.loader(data.ordered(examples))
