"""The study's tables and frontier plots, with a frozen extension: ``python -m examples.forgetting.report DATA OUT``."""

import argparse
import json
import logging
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Trainer
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx

from .networks import ACTIVATIONS, Setting
from .tasks import PAIRS, Task
from .training import BATCH, error, learn_old

Run = dict[str, Any]
METHODS = list(product(ACTIVATIONS, ("sgd", "dropout")))


def read(folder: Path) -> dict[tuple[str, str], list[Run]]:
    """Each method's runs, in the order of their seeds, as far as every method has got."""
    found = {
        (a, how): [json.loads(path.read_text()) for path in folder.glob(f"{a}-{how}-*.json")] for a, how in METHODS
    }
    count = min(map(len, found.values()))
    return {method: sorted(runs, key=lambda run: run["setting"]["seed"])[:count] for method, runs in found.items()}


def combined(run: Run, split: str) -> float:
    return sum(run[split][run["best"]]) / 2


def frontier(runs: list[Run]) -> list[list[float]]:
    """The test errors of the epochs, of any run, that lie on the lower left convex hull of the validation errors."""
    hull: list[tuple[list[float], list[float]]] = []
    for val, test in sorted(point for run in runs for point in zip(run["val"], run["test"], strict=True)):
        if hull and val[1] >= hull[-1][0][1]:
            continue
        while len(hull) > 1:
            (ax, ay), (bx, by) = hull[-2][0], hull[-1][0]
            if (bx - ax) * (val[1] - ay) > (by - ay) * (val[0] - ax):
                break
            hull.pop()
        hull.append((val, test))
    return [test for _, test in hull]


def frozen_extension(runs: list[Run], old: Task, new: Task) -> tuple[float, float]:
    """The test errors of the best network of the old task, once ``AddOutput`` with its defaults has added the new."""
    base, _ = learn_old(Setting(**min(runs, key=lambda run: run["before"]["val"])["setting"]), old)
    module = lx.AddOutput(base, int(new.train[1].max()) + 1, "multiclass")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    train, val = (DataLoader(TensorDataset(*rows), BATCH, shuffle=rows is new.train) for rows in (new.train, new.val))
    Trainer(accelerator="cpu", max_epochs=20, **quiet).fit(module, train, val)
    model = module.export()
    with torch.no_grad():
        assert torch.equal(model(old.test[0]).old, base(old.test[0]))
    return error(lambda x: model(x).old, old.test), error(lambda x: model(x).new, new.test)


def table(methods: dict[tuple[str, str], list[Run]], frozen: tuple[float, float]) -> str:
    """Test errors. "Chosen" is the method's run with the lowest combined validation error."""
    head = ["Method", "Old, before", "Old", "New", "Combined", "Width", "Median combined", "Dropout wins"]
    rows = [head, ["---"] * len(head)]
    for (activation, how), runs in methods.items():
        chosen = min(runs, key=lambda run: combined(run, "val"))
        errors = [chosen["before"]["test"], *chosen["test"][chosen["best"]], combined(chosen, "test")]
        pairs = zip(runs, methods[activation, "sgd"], strict=True)
        wins = f"{sum(combined(a, 'test') < combined(b, 'test') for a, b in pairs)} of {len(runs)}"
        middle = f"{median(combined(run, 'test') for run in runs):.1%}"
        rows.append([f"{activation}, {how}", *map("{:.1%}".format, errors), str(chosen["setting"]["width"]), middle])
        rows[-1].append(wins if how == "dropout" else "")
    rows.append(["frozen extension", *map("{:.1%}".format, (frozen[0], *frozen, sum(frozen) / 2)), "", "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(name: str, methods: dict[tuple[str, str], list[Run]], frozen: tuple[float, float]) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for (activation, how), runs in methods.items():
        style = {"color": f"C{list(ACTIVATIONS).index(activation)}", "linestyle": "-" if how == "dropout" else ":"}
        points = 100 * torch.tensor(frontier(runs))
        axes.plot(
            *points.T, marker="o" if how == "dropout" else "x", markersize=4, label=f"{activation}, {how}", **style
        )
    axes.plot(100 * frozen[0], 100 * frozen[1], "k*", markersize=13, label="frozen extension")
    axes.set(title=name, xlabel="test error on the old task (%)", ylabel="test error on the new task (%)")
    figure.legend(loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="the folder that train wrote; the plots go there too")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    for pair, load in PAIRS.items():
        methods = read(args.out / pair)
        frozen = frozen_extension([run for runs in methods.values() for run in runs], *load(args.data))
        print(f"\n{pair}\n\n{table(methods, frozen)}")
        plot(pair, methods, frozen).savefig(args.out / f"forgetting-{pair}.png", dpi=100)
