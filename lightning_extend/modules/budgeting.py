"""Holding an AddClasses module to its cannibalisation budget."""

from typing import TYPE_CHECKING

import torch

from ..analysis.budget import Budget, calibrate_budget
from ..errors import ExtendError
from ..graph.classifier import class_rows
from ..graph.modes import evaluating
from ..model.losses import MISSING
from .loaders import precision, val_loaders
from .ranks import gather

if TYPE_CHECKING:
    from .add_classes import AddClasses


def hold_budget(module: "AddClasses", limit: float) -> Budget:
    """Shifts the new logits by what the labelled validation rows of all ranks call for."""
    shift, rows = module.addition.calibration.shift, []
    with evaluating(module), precision(module.trainer):
        shift.zero_()
        for loader in val_loaders(module.trainer).values():
            for batch in module.feed.scan(loader, "Calibrating the budget"):
                if module.io.has_target(batch.raw):
                    scores, labels = module.judged(
                        module.evaluate(batch), module.io.get_target(batch.raw), batch.inputs
                    )
                    kept = labels.flatten() != MISSING
                    rows.append((class_rows(scores)[kept].cpu(), labels.flatten()[kept].cpu()))
    rows = [row for share in gather(rows, module.trainer) for row in share]
    if not rows:
        raise ExtendError("max_cannibalisation= needs labels in the validation data, and it has none.")
    scores, labels = map(torch.cat, zip(*rows, strict=True))
    module.check_target(labels)
    budget = calibrate_budget(scores, labels, module.num_old, limit, module.class_names)
    shift.data.fill_(budget.shift)
    module.addition.calibration.budget.fill_(limit)
    return budget
