"""What a re-fit costs in inference passes, and what the guard and the monitors add to an epoch, on ResNet-18.

python -m benchmarks.callback_cost DATA [--parts refit watch]
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import lightning as L
import timm
import torch
from lightning.pytorch.profilers import Profiler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx

from .common import RESNET, imagenet_input, read_images
from .freezing import QUIET, flowers


class Widened(L.LightningModule):
    """ImageNet's logits, then 100 more. With the trunk frozen an epoch is only forward passes: the hardest case."""

    def __init__(self):
        super().__init__()
        self.base, self.new = timm.create_model(RESNET, pretrained=True), nn.Linear(512, 100)

    def forward(self, x):
        features = self.base.global_pool(self.base.forward_features(x))
        return torch.cat([self.base.fc(features), self.new(features)], 1)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Clock(Profiler):
    """CPU seconds by epoch and action."""

    def __init__(self):
        super().__init__()
        self.epochs, self.started = [Counter()], {}

    def start(self, action):
        if action == "run_training_epoch":
            self.epochs.append(Counter())
        self.started[action] = time.process_time()

    def stop(self, action):
        self.epochs[-1][action] += time.process_time() - self.started[action]


def cifar(data, size, train, val):
    x, y, _ = read_images(data / "cifar100" / "train.npz")
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return [TensorDataset(imagenet_input(x[rows], size), y[rows]) for rows in (order[:train], order[-val:])]


def refit(data):
    cases = {
        "flowers, 224 px": (5, lambda: [flowers(data, split, 224) for split in ("train", "test")]),
        "CIFAR-100, 96 px": (100, lambda: cifar(data, 96, 4000, 1000)),
    }
    for name, (classes, load) in cases.items():
        model = timm.create_model(RESNET, pretrained=True, num_classes=classes).eval()
        train, val = (DataLoader(rows, 32) for rows in load())
        start = time.process_time()
        with torch.no_grad():
            for batch in (batch for loader in (train, val) for batch in loader):
                lx.ModelIO().get_inputs(batch, model).run(model)
        middle = time.process_time()
        result = lx.refit_classifier(model, train, val)
        one, whole = middle - start, time.process_time() - middle
        print(f"{name}: a pass {one:.1f} s, a re-fit {whole:.1f} s, {whole / one:.2f} passes, {result.history[-1]}")


def watch(data):
    train, val = cifar(data, 64, 5000, 500)
    for rows in (train, val):  # half of the rows stand for old classes
        rows.tensors[1][::2] += 1000
    clock, callbacks = Clock(), [lx.GraphFreeze("base.fc"), lx.LogitDrift(), lx.Cannibalisation(1000)]
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, profiler=clock, **QUIET)
    start = time.process_time()
    trainer.fit(Widened(), DataLoader(train, 32, shuffle=True), DataLoader(val, 32))
    rest = time.process_time() - start
    for number, seconds in enumerate(clock.epochs[1:], 1):
        hooks = {type(c).__name__: sum(s for key, s in seconds.items() if type(c).__name__ in key) for c in callbacks}
        # The first of these ends before on_train_epoch_end.
        after = sum(s for key, s in seconds.items() if key.endswith(("on_train_epoch_end", "on_train_end", "teardown")))
        whole, added = seconds["run_training_epoch"] + after, sum(hooks.values())
        rest -= whole
        parts = ", ".join(f"{name} {value:.3f} s" for name, value in hooks.items())
        print(f"epoch {number}: {whole - added:.1f} s, plus {added / (whole - added):.1%} ({parts})")
    print(f"once, for the trace, the sanity check and all other set-up: {rest:.1f} s")


if __name__ == "__main__":
    parts = {"refit": refit, "watch": watch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.data)
