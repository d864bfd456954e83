"""Public data sets, and their features under a pretrained encoder."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

CACHE = Path.home() / ".cache" / "lightning_extend" / "benchmarks"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "resnet18.a1_in1k"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Split(NamedTuple):
    x: Tensor
    y: Tensor
    names: list[str]


def read_texts(path: Path) -> tuple[list[str], Tensor, list[str]]:
    """Texts, label ids and class names of a ``text,label`` table."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["label"] for row in rows})
    return [row["text"] for row in rows], torch.tensor([names.index(row["label"]) for row in rows]), names


def read_images(path: Path) -> Split:
    """uint8 NCHW images of an ``.npz`` file."""
    file = np.load(path)
    images = torch.from_numpy(file["images"])
    images = images[..., None] if images.ndim == 3 else images
    return Split(images.permute(0, 3, 1, 2), torch.from_numpy(file["labels"]).long(), file["class_names"].tolist())


def imagenet_input(images: Tensor, size: int) -> Tensor:
    """uint8 images, resized and normalised as ImageNet models expect."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((F.interpolate(images / 255, size, mode="bilinear") - mean) / std).contiguous()


def _banking77(data: Path, split: str) -> Split:
    from transformers import AutoModel, AutoTokenizer

    texts, labels, names = read_texts(data / "banking77" / f"{split}.csv")
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM).eval()
    features = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(128):
        tokens = tokenizer([texts[i] for i in rows], padding=True, truncation=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        features[rows] = (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    return Split(features, labels, names)


def _cifar100(data: Path, split: str) -> Split:
    import timm

    images, labels, names = read_images(data / "cifar100" / f"{split}.npz")
    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    return Split(torch.cat([model(imagenet_input(batch, 96)) for batch in images.split(64)]), labels, names)


ENCODERS: dict[str, Callable[[Path, str], Split]] = {"banking77": _banking77, "cifar100": _cifar100}


@torch.no_grad()
def features(data: Path, name: str, split: str) -> Split:
    """Mean-pooled MiniLM features of Banking77, or ResNet-18 features of CIFAR-100 at 96 px. Kept on disk."""
    path = CACHE / f"{name}-{split}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(tuple(ENCODERS[name](data, split)), path)
    return Split(*torch.load(path, weights_only=True))
