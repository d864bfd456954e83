"""An export in the base's own class, and what its user must be told of it."""

import warnings
from typing import Any

from torch import nn

from ..batches import Inputs
from ..graph.modes import device_of
from ..model.extended import ExtendedModel
from ..model.native import merge, merge_recall, merge_rounding

LOG_PROBABILITIES = (
    "The base gives log-probabilities. The old columns keep those values, so with the new ones the scores are logits, "
    "whose exponentials no longer sum to one. Apply log_softmax to get log-probabilities again."
)


def native_export(model: ExtendedModel, example: Inputs | None) -> tuple[nn.Module, list[str]]:
    """The merged model, with ``rounding`` and ``recall``, and those figures as sentences."""
    merged: Any = merge(model)
    if example is not None:
        example = example.map(lambda x: x.to(device_of(model)))
    old, new = merge_rounding(model, merged, example)
    merged.rounding, merged.recall = {"old": old, "new": new}, merge_recall(model)

    notes = []
    for name, (before, after) in merged.recall.items():
        notes.append(
            f"A linear layer cannot hold the regions of {name!r}, so it got rows of its own. "
            f"Their recall on the training examples is {after:.0%}, against {before:.0%} before merging. "
            "They also take other inputs than the regions do, so compare this model before you ship it."
        )
        if after < before / 4:
            warnings.warn(
                f"In the native export, {name!r} finds next to nothing. Export a program or ONNX, which keep "
                "its regions, or give it examples of every old class.",
                stacklevel=4,
            )
    basis = "random features" if example is None else f"{example.size} examples"
    added = f" and new ones by {new:.2g}" if len(merged.recall) < len(model.additions) else ""
    notes.append(f"Merging's rounding moved old scores by up to {old:.2g}{added}, on {basis}.")
    return merged, notes
