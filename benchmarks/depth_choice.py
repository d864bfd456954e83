"""The default AddOutput against a head on the last layer, on pretrained models.

python -m benchmarks.depth_choice DATA {category,label,rotation} [--seed N]
"""

import argparse
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from benchmarks.common import RESNET, SST2, imagenet_input, read_images, read_texts

TOKENS, PIXELS = 40, 64
Rows = list[dict[str, Any]]


def reviews(data: Path) -> tuple[nn.Module, Rows]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    texts = [read_texts(data / "reviews" / f"{kind}.csv")[0] for kind in ("dvd", "kitchen")]
    tokenizer = AutoTokenizer.from_pretrained(SST2)
    rows = []
    for label, group in enumerate(texts):
        tokens = tokenizer(group, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
        pairs = zip(tokens["input_ids"], tokens["attention_mask"], strict=True)
        rows += [{"input_ids": ids, "attention_mask": mask, "labels": label} for ids, mask in pairs]
    return AutoModelForSequenceClassification.from_pretrained(SST2).eval(), rows


def photos(data: Path, rotate: bool) -> tuple[nn.Module, Rows]:
    import timm

    images, labels, _ = read_images(data / "cifar100" / "train.npz")
    if rotate:
        labels = torch.randint(4, labels.shape, generator=torch.Generator().manual_seed(0))
        images = torch.stack([image.rot90(int(turns), (1, 2)) for image, turns in zip(images, labels, strict=True)])
    rows = [{"x": x, "labels": y} for x, y in zip(imagenet_input(images, PIXELS), labels, strict=True)]
    return timm.create_model(RESNET, pretrained=True).eval(), rows


# The model and its rows, the number of classes, and the sizes of the training and test sets.
TARGETS: dict[str, Any] = {
    "category": (reviews, 2, 600, 800),
    "label": (lambda data: photos(data, False), 100, 3000, 2000),
    "rotation": (lambda data: photos(data, True), 4, 3000, 2000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    load, classes, train, test = TARGETS[options.target]
    model, rows = load(options.data)
    L.seed_everything(options.seed, verbose=False)
    rows = [rows[i] for i in torch.randperm(len(rows))]
    loader = DataLoader(rows[:train], 32, shuffle=True)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    # Both outputs go on one model, so that the test set passes through the base once.
    for name, extension in {"default": None, "head": lx.Head()}.items():
        start = time.process_time()
        module = lx.AddOutput(model, classes, "multiclass", name=name, extension=extension)
        L.Trainer(max_epochs=5, enable_model_summary=False, **quiet).fit(module, loader)
        print(module.probe or "")
        print(f"{name}: {type(module.extension).__name__} on {module.addition.layout.taps}")
        print(f"fitted in {time.process_time() - start:.0f} CPU seconds")
        model = module.export()
    right = []
    with torch.no_grad():
        for batch in DataLoader(rows[-test:], 32):
            out = model(batch)
            right.append(torch.stack([out[name].argmax(1) == batch["labels"] for name in ("head", "default")], 1))
    head, default = torch.cat(right).float().T
    gain = f"{(default - head).mean():+.1%} ± {(default - head).std() / test**0.5:.1%}"
    print(f"{options.target}, seed {options.seed}: head {head.mean():.1%}, default {default.mean():.1%}, gain {gain}")


if __name__ == "__main__":
    main()
