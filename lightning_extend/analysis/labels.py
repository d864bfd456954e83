"""A step's target, with an entry for each row of its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtendError
from ..tasks import MISSING
from .route import Route
from .row_order import name_of, rows_of


def target_in_batch(step: Route, batch: Any) -> Callable[[Any], Tensor]:
    """How to get the step's target in the batch's own order, without running the step. It is verified on this batch."""

    def given(batch: Any) -> Tensor:
        ready = step.entry.transferred(batch)
        target = step.given_target(ready)
        return step.io.get_target(ready) if target is None else target

    def without_dropped(batch: Any) -> Tensor:
        target = given(batch)
        return target.masked_fill(target < 0, MISSING) if target.dtype == torch.long else target

    computed = step.read(batch).target
    if computed is None or step.io.target is not None:
        return given
    ready = step.entry.transferred(batch)
    if step.given_target(ready) is not None or step.io.has_target(ready):
        ours, theirs = (x[x >= 0].cpu().double() for x in (given(batch), computed))
        if torch.equal(ours[: len(theirs)], theirs):  # A step that works in chunks may show only the first.
            # A step that picks its rows has dropped those with a negative label, which so have none.
            return without_dropped if len(computed) < step.size_of(batch) and (computed >= 0).all() else given
    raise ExtendError(
        f"{name_of(step)} computes its own target, which cannot be paired with the rows of its batch. Set "
        "io=ModelIO(target=...) to a function that gives each row's label."
    )


def labels_of(step: Route, batch: Any, in_step: bool) -> Callable[[Any], Tensor]:
    """How to get one target for each example: the step's if it has such a one, and else the batch's.

    Args:
        step: A route to the scores.
        in_step: Whether the rows that the target is for come from this step too.
    """
    recording = step.record(batch)
    scores, target = recording.reading.scores, recording.reading.target
    if step.io.target is not None or scores is None or target is None or scores.ndim > 2:
        return step.io.get_target
    fed = recording.fed.tensors if recording.fed is not None else []
    reconstructs = target.ndim > 1 and any(x.is_floating_point() and x.numel() == target.numel() for x in fed)
    if reconstructs and step.io.has_target(batch):
        return step.io.get_target
    if step.given_target(step.entry.transferred(batch)) is not None:
        return target_in_batch(step, batch)

    def computed(batch: Any) -> Tensor:
        target = step.read(batch).target
        return step.io.get_target(batch) if target is None else target

    size = step.size_of(batch)
    if len(target) >= size:
        # Copies of one example have one label. A contrastive or a self-supervised loss gives them several.
        of_copies = computed(rows_of(batch, [0] * size, size)).nan_to_num()
        if (of_copies != of_copies[:1]).any():
            return step.io.get_target
    return computed if in_step and len(target) == size else target_in_batch(step, batch)
