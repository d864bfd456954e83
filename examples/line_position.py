"""Teach a trained classifier where a thin line is, in six ways, and measure what each does to its old logits.

python -m examples.line_position [--study ways|marks|depths] [--seeds 0 1 2]
"""

import argparse
import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx
from examples.lines import classifier, marked, plain_cnn, strided_cnn

TRAIN, TEST, BATCH, EPOCHS = 2048, 1000, 32, 6
STEPS = EPOCHS * TRAIN // BATCH
TUNING_RATE = 1e-2

Model = Callable[[Tensor], tuple[Tensor, Tensor]]  # images to old logits and places


class Study:
    """One base and its data. ``score`` judges any way of adding the output."""

    def __init__(self, network: Callable[[], nn.Module], mark: str, seed: int) -> None:
        L.seed_everything(seed, verbose=False)
        self.images, self.classes, self.places = marked(TRAIN, mark, 3 * seed)
        self.base = classifier(network(), *marked(TRAIN, mark, 3 * seed + 1)[:2])
        self.test = marked(TEST, mark, 3 * seed + 2)

    def add_output(self, **options: Any) -> Model:
        module = lx.AddOutput(self.base, self.places.shape[1], **options)
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        loader = DataLoader(TensorDataset(self.images, self.places), BATCH, shuffle=True)
        L.Trainer(max_epochs=EPOCHS, accelerator="cpu", enable_model_summary=False, **quiet).fit(module, loader)
        self.probe = module.probe
        return lambda x: tuple(module(x).values())

    def without_forgetting(self) -> Model:
        schedule = partial(OneCycleLR, max_lr=TUNING_RATE, total_steps=STEPS)
        options = {"optimizer": torch.optim.Adam, "lr_scheduler": schedule}
        return self.add_output(extension=lx.Head(), trainable="all", distill=1.0, **options)

    def fine_tune(self) -> Model:
        """In plain torch: every weight, on the old and the new labels together."""
        network: Any = copy.deepcopy(self.base)
        head = nn.Linear(network[-1].in_features, 1)
        centre, scale = self.places.mean(), self.places.std()

        def model(x: Tensor) -> tuple[Tensor, Tensor]:
            features = network[:-1](x)
            return network[-1](features), head(features) * scale + centre

        optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()])
        schedule = OneCycleLR(optimizer, TUNING_RATE, total_steps=STEPS)
        for rows in torch.cat([torch.randperm(TRAIN) for _ in range(EPOCHS)]).split(BATCH):
            logits, places = model(self.images[rows])
            (F.cross_entropy(logits, self.classes[rows]) + F.l1_loss(places, self.places[rows]) / scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return model

    @torch.no_grad()
    def score(self, model: Model, unlike: bool = False) -> dict[str, float]:
        images, classes, places = self.test
        logits, found = model(images)
        scores = {
            "error, px": (found - places).abs().mean(),
            "old accuracy": (logits.argmax(1) == classes).sum() / TEST,
        }
        others = {"inverted": -images, "noise": images.std() * torch.randn_like(images)} if unlike else {}
        for name, x in ({"test": images} | others).items():
            old, new = self.base(x), model(x)[0]
            scores[f"{name}: largest logit change"] = (new - old).abs().max()
            if unlike:
                scores[f"{name}: KL"] = (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1).mean()
                scores[f"{name}: flips"] = (new.argmax(1) != old.argmax(1)).float().mean()
        return {name: float(value) for name, value in scores.items()}

    def guess(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.base(x), self.places.mean(0)


Rows = Iterator[tuple[str, dict[str, float]]]


def ways(seed: int) -> Rows:
    study = Study(plain_cnn, "column", seed)
    yield "guess the mean", study.score(study.guess)
    yield "fine-tune everything", study.score(study.fine_tune(), unlike=True)
    yield "Learning without Forgetting", study.score(study.without_forgetting(), unlike=True)
    yield "linear head", study.score(study.add_output(extension=lx.Head()))
    yield "two-layer head", study.score(study.add_output(extension=lx.Head(hidden=[128])))
    yield "early branch", study.score(study.add_output(extension=lx.Branch("3")))
    yield "default", study.score(study.add_output(), unlike=True)
    print(study.probe)


def marks(seed: int) -> Rows:
    for mark in ("row", "blob"):
        study = Study(strided_cnn, mark, seed)
        yield f"{mark}, linear head", study.score(study.add_output(extension=lx.Head()))
        yield f"{mark}, default", study.score(study.add_output())


def depths(seed: int) -> Rows:
    study = Study(plain_cnn, "chosen", seed)
    yield "guess the mean", study.score(study.guess)
    for tap in ("3", "6", "9", ["3", "11"]):
        yield f"Branch({tap!r})", study.score(study.add_output(extension=lx.Branch(tap)))


def main() -> None:
    studies = {study.__name__: study for study in (ways, marks, depths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", choices=studies, default="ways")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for seed in options.seeds:
        for way, scores in studies[options.study](seed):
            for name, value in scores.items():
                found[way][name].append(f"{value:.3g}")
    for way, columns in found.items():
        print(way, *(f"  {name:<32}{', '.join(values)}" for name, values in columns.items()), sep="\n")


if __name__ == "__main__":
    main()
