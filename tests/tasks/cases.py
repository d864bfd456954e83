"""Scores and targets for each task, and a measure of what a computation allocates."""

import torch
from torch.overrides import TorchFunctionMode

from lightning_extend.tasks import task_named

OUTPUTS = {"regression": 3, "binary": 1, "multiclass": 4, "multilabel": 3}
ROWS = 240
# How (rows, columns) become examples, tokens or pixels.
LAYOUTS = {
    "examples": lambda rows: rows,
    "tokens": lambda rows: rows.view(12, 20, -1),
    "pixels": lambda rows: rows.view(12, 4, 5, -1).movedim(-1, 1),
}


def labels_for(name, scores):
    """The (rows, columns) labels that agree with these scores, as floats."""
    if name == "regression":
        return scores
    return scores.argmax(1, keepdim=True).float() if name == "multiclass" else (scores > 0).float()


def noisy_rows(name):
    """Scores, and labels that mostly agree with them. A fifth of the labels are NaN."""
    scores = 2 * torch.randn(ROWS, OUTPUTS[name])
    labels = labels_for(name, scores + torch.randn_like(scores))
    return scores, labels.masked_fill(torch.rand_like(labels) < 0.2, torch.nan)


def laid_out(name, layout, scores, labels):
    """The scores in that layout, and the target that the task makes of the labels."""
    scores = LAYOUTS[layout](scores)
    return scores, task_named(name).target(LAYOUTS[layout](labels), scores.shape)


class LargestTensor(TorchFunctionMode):
    """Records the most elements in any tensor that is made. One that changes in place does not count."""

    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not any(result is given for given in args):
            self.elements = max(self.elements, result.numel())
        return result
