"""Does re-fitting the final layer help? A small ResNet on CIFAR-100, with a staged learning rate.

    python -m benchmarks.ick_study DATA [--seeds 0 1 2] [--parts plain refits gated report]

Each part of each seed is kept on disk, so the study can be run in pieces.
"""

import argparse
import copy
import json
import time
from itertools import pairwise, product
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extend as lx

from .common import CACHE, imagenet_input, read_images

EPOCHS, DROPS = 30, (10, 20)
LAYERS = ["stem", "block1", "block2", "block3", "fc"]


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.body = nn.Sequential(*_convolution(before, width, 3, stride), nn.ReLU(), *_convolution(width, width, 3, 1))
        self.skip = nn.Sequential(*_convolution(before, width, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def _convolution(before, width, kernel, stride):
    return nn.Conv2d(before, width, kernel, stride, (kernel - 1) // 2, bias=False), nn.BatchNorm2d(width)


class ResNet8(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*_convolution(3, 32, 6, 4), nn.ReLU())
        self.block1, self.block2, self.block3 = Block(32, 32), Block(32, 64), Block(64, 128)
        self.fc = nn.Linear(128, 100)
        self.to(memory_format=torch.channels_last)
        self.history = []

    def forward(self, x):
        return self.fc(self.block3(self.block2(self.block1(self.stem(x)))).mean((2, 3)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.history.append(copy.deepcopy(self.state_dict()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, DROPS)]


def loaders(data):
    """Training (flipped and shifted), validation (a tenth of the training file) and test batches."""

    def batches(x, y, augment=False):
        def collate(rows):
            images = x[rows]
            if augment:
                top, left = torch.randint(5, (2,)).tolist()
                images = F.pad(images, (2,) * 4)[..., top : top + 32, left : left + 32]
                images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(-1), images)
            return images.contiguous(memory_format=torch.channels_last), y[rows]

        return DataLoader(range(len(y)), 128, shuffle=augment, collate_fn=collate)

    train, test = (read_images(data / "cifar100" / f"{split}.npz") for split in ("train", "test"))
    x = imagenet_input(train.x, 32)
    held = torch.zeros(len(x), dtype=torch.bool).index_fill(0, train.y.argsort(stable=True)[::10], True)
    return (
        batches(x[~held], train.y[~held], True),
        batches(x[held], train.y[held]),
        batches(imagenet_input(test.x, 32), test.y),
    )


def fit(seed, train, val, callbacks=()):
    torch.manual_seed(seed)
    model = ResNet8()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    start = time.process_time()
    L.Trainer(max_epochs=EPOCHS, accelerator="cpu", callbacks=list(callbacks), **quiet).fit(model, train, val)
    return {"weights": model.history, "seconds": time.process_time() - start}


def accuracy(model, loader):
    with torch.no_grad():
        return torch.cat([model(x).argmax(1) == y for x, y in loader]).float().mean().item()


def network(weights):
    model = ResNet8().eval()
    model.load_state_dict(weights)
    return model


def plain(seed, train, val, test):
    return fit(seed, train, val)


def refits(seed, train, val, test):
    """Each epoch's network is re-fitted, with no gate. The run itself goes on untouched."""
    states, path = [network(weights) for weights in load("plain", seed)["weights"]], CACHE / f"ick-epochs-{seed}.json"
    rows = json.loads(path.read_text()) if path.exists() else []
    for model in states[len(rows) :]:
        torch.manual_seed(seed)
        start = time.process_time()
        # With apply=False the test split chooses nothing.
        found = lx.refit_classifier(model, train, test, apply=False).history[-1]
        rows.append({"before": found.before, "after": found.after, "seconds": time.process_time() - start})
        path.write_text(json.dumps(rows))
    similarity = lx.layer_similarity(states, states[-1], val, layers=LAYERS, examples=1000)
    return {"epochs": rows, "svcca": similarity.history, "train": accuracy(states[-1], train)}


def gated(seed, train, val, test):
    refit = lx.ICKRefit()
    run = fit(seed, train, val, [refit])
    curve = [accuracy(network(weights), test) for weights in run["weights"]]
    return {"test": curve, "refits": [found._asdict() for found in refit.result.history]}


def load(part, seed):
    return torch.load(CACHE / f"ick-{part}-{seed}.pt", weights_only=True)


def report(seeds):
    from matplotlib.figure import Figure

    runs = [load("refits", seed) for seed in seeds]
    before, after, seconds = (
        torch.tensor([[row[key] for row in run["epochs"]] for run in runs]) for key in ("before", "after", "seconds")
    )
    gate = torch.tensor([load("gated", seed)["test"] for seed in seeds])
    svcca = torch.tensor([[run["svcca"][layer] for layer in LAYERS] for run in runs]).mean(0)

    def spread(values):
        return f"{100 * values.mean():.2f} ± {100 * values.std():.2f}"

    for start, end in pairwise((0, *DROPS, EPOCHS)):
        part = slice(start, end)
        print(
            f"epochs {start + 1}-{end}:",
            *(spread(x[:, part].mean(1)) for x in (before, after, after - before)),
            sep="  ",
        )
    print("final: plain", spread(before[:, -1]), "re-fitted", spread(after[:, -1]), "gated", spread(gate[:, -1]))
    print("gated - plain", spread(gate[:, -1] - before[:, -1]), "training accuracy", [run["train"] for run in runs])
    for seed in seeds:
        print(
            "gate", seed, [(r["epoch"] + 1, round(r["gain"], 3), r["accepted"]) for r in load("gated", seed)["refits"]]
        )
    for margin in (0.07, 0.05, 0.03, 0.01):
        goal = before[:, -1].mean() - margin
        first = [next((i + 1 for i, value in enumerate(x.mean(0)) if value >= goal), None) for x in (before, after)]
        print(f"first epoch at {100 * goal:.1f}%: plain {first[0]}, re-fitted {first[1]}")
    epoch = sum(load("plain", seed)["seconds"] for seed in seeds) / len(seeds) / EPOCHS
    print(f"an epoch takes {epoch:.2f} s, a re-fit {seconds.mean():.2f} s")
    for layer, scores in zip(LAYERS, svcca, strict=True):
        print(
            layer,
            "SVCCA with the end, after epochs 1, 5, 10, 20:",
            [round(float(scores[i]), 2) for i in (0, 4, 9, 19)],
            "0.9 from epoch",
            int((scores < 0.9).sum()) + 1,
        )

    figure = Figure((10, 3.6), layout="constrained")
    curves, heat = figure.subplots(1, 2)
    epochs = range(1, EPOCHS + 1)
    for label, x, style in (
        ("as trained", before, "-"),
        ("re-fitted at that epoch", after, "-"),
        ("ICKRefit()", gate, "--"),
    ):
        curves.plot(epochs, 100 * x.mean(0), style, label=label)
        curves.fill_between(epochs, 100 * x.amin(0), 100 * x.amax(0), alpha=0.15)
    curves.set(xlabel="epoch", ylabel="test accuracy (%)")
    curves.legend(framealpha=1)
    image = heat.imshow(svcca, aspect="auto", origin="lower", extent=(0.5, EPOCHS + 0.5, -0.5, len(LAYERS) - 0.5))
    heat.set(xlabel="epoch", yticks=range(len(LAYERS)), yticklabels=LAYERS)
    figure.colorbar(image, label="SVCCA with the last epoch")
    for axes, drop in product((curves, heat), DROPS):
        axes.axvline(drop + 0.5, color="grey", linewidth=0.8)
    figure.savefig(Path(__file__).parents[1] / "docs/images/ick-study.png", dpi=90)


if __name__ == "__main__":
    parts = {"plain": plain, "refits": refits, "gated": gated}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--parts", nargs="+", choices=[*parts, "report"], default=[*parts, "report"])
    arguments = parser.parse_args()
    data = loaders(arguments.data)
    CACHE.mkdir(parents=True, exist_ok=True)
    for part, seed in product(parts, arguments.seeds):
        if part in arguments.parts and not (path := CACHE / f"ick-{part}-{seed}.pt").exists():
            torch.save(parts[part](seed, *data), path)
    if "report" in arguments.parts:
        report(arguments.seeds)
