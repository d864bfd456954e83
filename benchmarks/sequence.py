"""Ten classes added one at a time to a 20-way classifier, against all ten at once."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

import lightning_extend as lx

from .common import features
from .draws import L2, arguments, loader, markdown, mean, trainer

OLD, NEW = 20, 10


def add(model: nn.Module, x: Tensor, y: Tensor, first: int, last: int, since: int, **options: Any) -> nn.Module:
    """Adds the classes ``first`` to ``last``, from the examples of the classes ``since`` to ``last``."""
    module, rows = (
        lx.AddClasses(model, [f"class {i}" for i in range(first, last + 1)], **options),
        (y >= since) & (y <= last),
    )
    with redirect_stdout(io.StringIO()):
        trainer().fit(module, loader(x[rows], y[rows]))
    return module.export()


def one_by_one(model: nn.Module, x: Tensor, y: Tensor, history: bool, **options: Any) -> nn.Module:
    """Without ``history``, each addition after the first sees the examples of its own class alone."""
    for label in range(OLD, OLD + NEW):
        model = add(model, x, y, label, label, 0 if history or label == OLD else label, **options)
    return model


def main() -> None:
    options = arguments(__doc__, draws=6)
    for name in options.sets:
        (x, labels, names), test, found = (
            features(options.data, name, "train"),
            features(options.data, name, "test"),
            defaultdict(list),
        )
        for seed in range(options.seed, options.seed + options.draws):
            ids = torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))
            y, truth = ids[labels], ids[test.y]
            base = nn.Sequential(lx.fit_softmax(x[y < OLD], y[y < OLD], L2[name]))
            models = {
                "all ten at once": add(base, x, y, OLD, OLD + NEW - 1, 0),
                "one at a time, with all earlier data": one_by_one(base, x, y, True),
                "one at a time, `replay=50`": one_by_one(base, x, y, False, replay=50),
                "one at a time, `Prototypes`": one_by_one(base, x, y, False, extension=lx.Prototypes()),
            }
            for method, model in models.items():
                scores = model(test.x)
                assert torch.equal(scores[:, :OLD], base(test.x))
                recall = torch.stack([(scores[truth == i].argmax(1) == i).float().mean() for i in range(OLD + NEW)])
                found[method].append([recall[:OLD].mean(), recall[OLD:-1].mean(), recall[-1]])
        figures = {method: torch.tensor(values) for method, values in found.items()}
        rows = [
            [method, *map(mean, values.T), mean((values - figures["all ten at once"])[:, 1])]
            for method, values in figures.items()
        ]
        markdown([name, "old classes", "first nine additions", "tenth", "first nine, against at once"], rows)


if __name__ == "__main__":
    main()
