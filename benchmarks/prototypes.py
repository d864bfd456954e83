"""Every class added ten at a time to a bare encoder: Prototypes against three peers, on frozen features.

python -m benchmarks.prototypes DATA [--sets banking77 cifar100] [--draws N]
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx
from benchmarks.common import ENCODERS, features

STEP = 10
RANPAC_WIDTH = 10_000


def prototypes(x: Tensor, y: Tensor, test: Tensor) -> tuple[Tensor, float]:
    """The final scores, and the largest change of any earlier score along the way."""
    model: nn.Module = nn.Identity()
    scores, moved, classes = test[:, :0], 0.0, int(y.max()) + 1
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for first in range(0, classes, STEP):
        own = (y >= first) & (y < first + STEP)  # no example of an earlier class is seen again
        names = [f"class {label}" for label in range(first, min(first + STEP, classes))]
        module = lx.AddClasses(model, names, extension=lx.Prototypes())
        trainer = L.Trainer(max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet)
        trainer.fit(module, DataLoader(TensorDataset(x[own], y[own]), 256))
        model = module.export()
        earlier, scores = scores, model(test)
        moved = max(moved, float(F.pad(scores[:, :first] - earlier, (0, 1)).abs().max()))
    return scores, moved


def class_means(x: Tensor, y: Tensor, test: Tensor) -> list[Tensor]:
    """By Euclidean distance, and by cosine."""
    means = torch.stack([x[y == label].mean(0) for label in y.unique()])
    return [-torch.cdist(test, means), F.normalize(test) @ F.normalize(means).T]


def linear_probes(x: Tensor, y: Tensor, test: Tensor) -> list[Tensor]:
    return [lx.fit_softmax(x, y, l2, tol=1e-5)(test) for l2 in (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)]


def ranpac(x: Tensor, y: Tensor, test: Tensor) -> list[Tensor]:
    """A random ReLU layer, then ridge (McDonnell et al. 2023). Its sums over additions equal one joint fit."""
    projection = torch.randn(x.shape[1], RANPAC_WIDTH, generator=torch.Generator().manual_seed(0))
    hidden, unseen = (x @ projection).relu(), (test @ projection).relu()
    gram, moments = hidden.T @ hidden, hidden.T @ F.one_hot(y).float()
    penalties = gram.diagonal().mean() * torch.tensor([0.03, 0.1, 0.3, 1])
    factors = (torch.linalg.cholesky(gram + penalty * torch.eye(RANPAC_WIDTH)) for penalty in penalties)
    return [unseen @ torch.cholesky_solve(moments, factor) for factor in factors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for name in options.sets:
        (x, y, names), (test, truth, _) = (features(options.data, name, split) for split in ("train", "test"))
        found = defaultdict(list)
        # The peers do not depend on the order of the classes. Each gets the setting that is best on the test set.
        for peer in (class_means, linear_probes, ranpac):
            accuracies = [float((scores.argmax(1) == truth).float().mean()) for scores in peer(x, y, test)]
            print(name, peer.__name__, f"{max(accuracies):.1%}", "of", *(f"{value:.1%}" for value in accuracies))
        for draw in range(options.draws):
            order = torch.randperm(len(names), generator=torch.Generator().manual_seed(draw))
            scores, moved = prototypes(x, order[y], test)
            found["accuracy"].append(float((scores.argmax(1) == order[truth]).float().mean()))
            found["moved"].append(moved)
        accuracy = torch.tensor(found["accuracy"])
        spread = f"{accuracy.min():.1%} to {accuracy.max():.1%}"
        print(f"{name} Prototypes {accuracy.mean():.1%} ({spread}); earlier scores moved by {max(found['moved'])}")


if __name__ == "__main__":
    main()
