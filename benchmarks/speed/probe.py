"""The row of a probe of every depth, against a pass per layer with scikit-learn's RidgeCV."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.graph.pooling import pool
from lightning_extend.graph.taps import first_tensor

from ..draws import device
from .clock import race
from .recipes import IO, inputs_of, one_pass
from .subjects import SUBJECTS


@torch.no_grad()
def _layer_by_layer(model: nn.Module, loader: Any, layers: list[str]) -> dict[str, float]:
    """The usual recipe: hook a layer, run the data, pool, and cross-validate a ridge. Its leave-one-out scores."""
    scores = {}
    for layer in layers:
        seen: list[Tensor] = []
        rows, labels = [], []
        with model.get_submodule(layer).register_forward_hook(lambda _, args, y, seen=seen: seen.append(y)):
            for batch in loader:
                (inputs := inputs_of(batch, model)).run(model)
                rows.append(pool(first_tensor(seen.pop()), inputs.mask))
                labels.append(IO.get_target(batch))
        x, y = torch.cat(rows).cpu(), torch.cat(labels)
        ridge = RidgeCV(torch.logspace(-2, 5, 8).numpy(), scoring="r2", store_cv_results=True)
        ridge.fit(((x - x.mean(0)) / x.std(0).mean()).numpy(), F.one_hot(y).numpy())
        guesses = torch.as_tensor(ridge.cv_results_).argmax(1)
        scores[layer] = float((guesses == y[:, None]).float().mean(0).max())
    return scores


def probe(data: Path, model: str, rows: int) -> dict[str, Any]:
    """Quality is the usual recipe's accuracy at the depth that we choose, and at its own best."""
    base, loader, *_ = SUBJECTS[model](data, rows)
    base.to(device())
    layers = list(lx.probe_depths(base, list(loader)[:3], "multiclass").scores)
    usual = partial(_layer_by_layer, base, loader, layers)
    rivals = race(
        ours=lambda: lx.probe_depths(base, loader, "multiclass").best, usual=usual, one=one_pass(base, loader)
    )
    ours, theirs, one = rivals.values()
    figures = {
        "depths": len(layers),
        "times faster": theirs.seconds / ours.seconds,
        "passes": ours.seconds / one.seconds,
    }
    return figures | {"accuracy": [theirs.result[ours.result], max(theirs.result.values())]}
