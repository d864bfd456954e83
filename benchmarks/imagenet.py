"""The job of examples/images.yaml, judged on ImageNet photos that no fit has seen.

python -m benchmarks.imagenet DATA
"""

import argparse
import contextlib
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lightning_extend as lx
from lightning_extend.cli import main as command

from .draws import markdown

CONFIG = Path(__file__).parents[1] / "examples" / "images.yaml"
OLD = 1000
NO_DAISIES = ["--data.train", "no-daisies", "--model.may_take", "[daisy]"]
PROTOTYPES = ["--model.extension", "lightning_extend.Prototypes"]
JOBS = {
    "default": [],
    "no daisies": NO_DAISIES,
    "`Prototypes`": PROTOTYPES,
    "`Prototypes`, no daisies": PROTOTYPES + NO_DAISIES,
}


def models(base: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, arguments in JOBS.items():
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["fit", "--config", str(CONFIG), "--trainer.logger", "false", *arguments]):
                raise RuntimeError(f"The job {name!r} failed.")
            module = lx.load("runs/flowers/extension", base)
            native = None if "Prototypes" in name else module.export(native=True)
        if name == "default":
            data = lx.data.ImageFolder("flowers/train")
            data.attach(module)
            yield "linear rows with no containment", plain_rows(base, tensors(data.train_dataloader()))
        yield name, module.export()
        if native is not None:
            yield f"{name}, native export", native


@torch.no_grad()
def plain_rows(base: Any, train: list[tuple[Tensor, Tensor]]) -> nn.Module:
    """What linear rows do, solved on the same photos with no containment."""
    features = torch.cat([base.forward_head(base.forward_features(x), pre_logits=True) for x, _ in train])
    rows = lx.fit_softmax(features, torch.cat([y for _, y in train]), fixed_logits=base.fc(features))
    wide: Any = lx.widen(base, len(rows.weight))
    wide.fc.weight[OLD:], wide.fc.bias[OLD:] = rows.weight, rows.bias
    return wide


def photos(folder: str, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    data = lx.data.ImageFolder(test=folder)
    data.attach(model)
    return tensors(data.test_dataloader())


def tensors(loader: Any) -> list[tuple[Tensor, Tensor]]:
    return [(batch["pixel_values"], batch["labels"]) for batch in loader]


@torch.no_grad()
def decisions(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([model(x).argmax(1) for x, _ in batches]), torch.cat([y for _, y in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("flowers", "imagenet"):
            with zipfile.ZipFile(data / f"{name}.zip") as archive:
                archive.extractall()
        shutil.copytree("flowers/train", "no-daisies", ignore=shutil.ignore_patterns("daisy"))
        base = lx.data.timm_model("timm/resnet18.a1_in1k")
        imagenet, flowers = photos("imagenet", base), None
        before, labels = decisions(base, imagenet)
        rows = [["the base", "", "", "", f"{(before == labels).float().mean():.1%}"]]
        for name, model in models(base):
            flowers = flowers or photos("flowers/test", lx.load("runs/flowers/extension", base))
            (found, kinds), (after, _) = decisions(model, flowers), decisions(model, imagenet)
            shares = [found == kinds, (found == kinds)[kinds >= OLD], after >= OLD, after == labels]
            rows.append([name, *(f"{share.float().mean():.1%}" for share in shares)])
    markdown(["", "all five flowers", "the four new flowers", "ImageNet photos taken", "ImageNet top-1"], rows)


if __name__ == "__main__":
    main()
