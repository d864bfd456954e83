"""Growing a network to 12 hidden layers on MNIST, beside training each depth from scratch.

Run: python -m benchmarks.growth DATA OUT. Each finished run is a file in OUT, so the same command resumes.
"""

import argparse
import contextlib
import io
import json
import logging
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import lightning_extend as lx

from .common import read_images

DEPTH, WIDTH, BATCH, PATIENCE, TRAIN_ROWS = 12, 16, 500, 3, 10_000
SCRATCH, GROWN = "from scratch", "grown"
FIRST, LAST = "1.inserted_0:input", "1"  # a tap on the host reads the last layer inserted after it
EVEN, ODD = list(range(0, WIDTH, 2)), list(range(1, WIDTH, 2))
RECIPES: dict[str, dict[str, Any]] = {
    GROWN: {},
    "new layer only": {"trainable": "layer"},
    "imitation": {"distill": 0.5},
    "link to previous": {"links": [lx.Link(LAST, strength=0.1)]},
    "link to previous, where right": {"links": [lx.Link(LAST, strength=0.1, where="previous_right")]},
    "link within a layer": {"links": [lx.Link(LAST, to=LAST, nodes=EVEN, to_nodes=ODD, strength=0.01)]},
    "vertical link": {"links": [lx.Link(LAST, to=FIRST, strength=0.1)]},
}


def digits(data: Path, split: str) -> tuple[Tensor, Tensor]:
    images, labels, _ = read_images(data / "mnist" / f"{split}.npz")
    return F.avg_pool2d(images / 255, 2).flatten(1), labels


def loader(x: Tensor, y: Tensor, batch: int) -> DataLoader[Any]:
    sampler = BatchSampler(RandomSampler(range(len(y))), batch, drop_last=False)
    return DataLoader(TensorDataset(x, y), None, sampler=sampler)


class Log(Callback):
    """After each fit: the kept network's accuracy, and the work done so far without this measuring."""

    def __init__(self, rows: tuple[Tensor, Tensor]) -> None:
        self.rows, self.steps, self.seconds, self.work, self.start = rows, [], 0.0, 0.0, time.process_time()

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.seconds += time.process_time() - self.start
        model, (x, y) = module.export(), self.rows
        # Weights times examples, in billions: proportional to the multiply-adds of training every weight.
        self.work += sum(p.numel() for p in model.parameters()) * TRAIN_ROWS * trainer.current_epoch / 1e9
        accuracy = float((model(x).argmax(1) == y).float().mean())
        self.steps.append({"accuracy": accuracy, "seconds": self.seconds, "work": self.work})
        self.start = time.process_time()

    def trainer(self, *callbacks: Callback) -> Trainer:
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        return Trainer(accelerator="cpu", max_epochs=100, num_sanity_val_steps=0, callbacks=[*callbacks, self], **quiet)


def run(method: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(seed)
    x, y = digits(args.data, "train")
    train, val, development = torch.randperm(len(y)).tensor_split([TRAIN_ROWS, TRAIN_ROWS + 1700])
    log = Log((x[development], y[development]) if args.tuning else digits(args.data, "test"))
    shares = [loader(x[rows], y[rows], len(rows)) for rows in development.tensor_split(DEPTH - 1)]
    train, val = loader(x[train], y[train], BATCH), loader(x[val], y[val], len(val))

    def options(lr: float) -> dict[str, Any]:
        optimizer = partial(torch.optim.Adam, lr=lr, fused=True)
        return {"trainable": "all", "force": True, "cache": False, "optimizer": optimizer}

    def from_scratch(depth: int) -> nn.Module:
        untrained = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
        module = lx.AddLayer(untrained, [LAST] * (depth - 1), x[:BATCH], **options(args.scratch_lr))
        log.start = time.process_time()  # building it is not charged
        log.trainer(EarlyStopping("val/loss", patience=PATIENCE)).fit(module, train, val)
        return module.export()

    shallow = from_scratch(1)
    if method == SCRATCH:
        for depth in args.depths:
            from_scratch(depth)
        return {"steps": log.steps}
    recipe = lx.AddLayer(shallow, LAST, **options(args.grown_lr) | RECIPES[method])
    module = lx.grow(recipe, train, val, shares, steps=DEPTH - 1, patience=PATIENCE, trainer=log.trainer)
    won = [step.contest.won for step in module.results[0].steps]
    return {"steps": log.steps, "stop": [*won, False].index(False) + 1}


def report(runs: dict[str, list[dict[str, Any]]], image: Path) -> None:
    def column(method: str, key: str) -> Tensor:
        return torch.tensor([[step[key] for step in found["steps"]] for found in runs[method]])

    print("| Method | At 12 layers | Per seed | CPU seconds | Rule stops at | There |\n" + "|---" * 6 + "|")
    for method, found in runs.items():
        accuracy, stops = column(method, "accuracy"), [each["stop"] for each in found if "stop" in each]
        there = f"{accuracy[range(len(stops)), [stop - 1 for stop in stops]].mean():.2%}" if stops else ""
        cells = [method, f"{accuracy[:, -1].mean():.2%}", ", ".join(f"{100 * x:.1f}" for x in accuracy[:, -1])]
        cells += [f"{column(method, 'seconds')[:, -1].mean():.1f}", ", ".join(map(str, stops)), there]
        print("| " + " | ".join(cells) + " |")
    for key in ("seconds", "work"):
        grown, scratch = column(GROWN, key).mean(0), column(SCRATCH, key).mean(0)
        once = scratch[-1] - scratch[-2]
        print(f"{key} of growth: {grown[-1] / scratch[-1]:.2f} of every depth's, {grown[-1] / once:.1f} of the last's")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_depth, by_work = figure.subplots(1, 2, sharey=True)
    for method, colour in ((SCRATCH, "C1"), (GROWN, "C0")):
        accuracy, depths = 100 * column(method, "accuracy"), range(1, DEPTH + 1)
        by_depth.plot(depths, accuracy.mean(0), "o-", color=colour, label=method, markersize=4)
        by_depth.fill_between(depths, accuracy.amin(0), accuracy.amax(0), color=colour, alpha=0.15, linewidth=0)
        by_work.plot(column(method, "seconds").mean(0), accuracy.mean(0), "o-", color=colour, markersize=4)
    stops = [(found["stop"], 100 * found["steps"][found["stop"] - 1]["accuracy"]) for found in runs[GROWN]]
    by_depth.plot(*zip(*stops, strict=True), "kx", label="where the rule stops, per seed")
    by_depth.set(xlabel="hidden layers", ylabel="test accuracy (%)", xticks=depths)
    by_depth.legend(frameon=False, loc="lower right")
    by_work.set(xlabel="CPU seconds for all depths so far")
    figure.savefig(image, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/{train,test}.npz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", default=[SCRATCH, *RECIPES])
    parser.add_argument("--depths", type=int, nargs="+", default=range(2, DEPTH + 1), help="to train from scratch")
    parser.add_argument("--scratch-lr", type=float, default=1e-2)
    parser.add_argument("--grown-lr", type=float, default=4e-3)
    parser.add_argument(
        "--tuning", action="store_true", help="print development accuracy, and leave the test rows unread"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec|shuffling enabled)")
    args.out.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[dict[str, Any]]] = {method: [] for method in args.methods}
    for seed in args.seeds:
        for method in args.methods:
            path = args.out / f"{method}-{seed}.json"
            if args.tuning or not path.exists():
                with contextlib.redirect_stdout(io.StringIO()):
                    found = run(method, seed, args)
                if args.tuning:
                    print(method, [round(step["accuracy"], 4) for step in found["steps"]], found["steps"][-1])
                    continue
                path.write_text(json.dumps(found))
            runs[method].append(json.loads(path.read_text()))
    if not args.tuning:
        report(runs, args.out / "growth.png")


if __name__ == "__main__":
    main()
