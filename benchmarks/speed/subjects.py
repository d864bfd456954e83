"""Pretrained models, each with a real task that it was not trained on."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from ..common import MINILM, RESNET, imagenet_input, read_images, read_texts

VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
CLASSES, BATCH, SIDE, SMALL = 40, 32, 128, 400


class Subject(NamedTuple):
    base: nn.Module
    train: DataLoader[Any]
    val: DataLoader[Any]
    features: str  # the tap of the last features
    middle: str
    top: list[str]  # the top quarter of the blocks


def _chosen(labels: torch.Tensor, rows: int) -> list[int]:
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return order[labels[order] < CLASSES][:rows].tolist()


def _loaders(splits: list[list[Any]], collate: Callable[..., Any], training: Callable[..., Any]) -> list[DataLoader]:
    return [
        DataLoader(splits[0], BATCH, shuffle=True, collate_fn=training, generator=torch.Generator().manual_seed(0)),
        DataLoader(splits[1], BATCH, collate_fn=collate),
    ]


def _augmented(rows: list[Any]) -> Any:
    """A random shift and brightness for each image."""
    shifts = torch.randint(-8, 9, (len(rows), 2)).tolist()
    gains = 1 + 0.1 * torch.randn(len(rows))
    return default_collate(
        [(x.roll(shift, (1, 2)) * gain, y) for (x, y), shift, gain in zip(rows, shifts, gains, strict=True)]
    )


def _images(data: Path, rows: int, augment: bool, side: int) -> list[DataLoader]:
    splits = []
    for split, count in (("train", rows), ("test", rows // 4)):
        images, labels, _ = read_images(data / "cifar100" / f"{split}.npz")
        chosen = _chosen(labels, count)
        splits.append(list(zip(imagenet_input(images[chosen], side), labels[chosen], strict=True)))
    return _loaders(splits, default_collate, _augmented if augment else default_collate)


def resnet(data: Path, rows: int, augment: bool = False, side: int = SIDE) -> Subject:
    base = timm.create_model(RESNET, pretrained=True).eval()
    return Subject(base, *_images(data, rows, augment, side), "fc:input", "layer3.0", ["layer4.0", "layer4.1"])


def vit(data: Path, rows: int, augment: bool = False, side: int = SIDE) -> Subject:
    base = timm.create_model(VIT, pretrained=True, img_size=side).eval()
    top = ["blocks.9", "blocks.10", "blocks.11"]
    return Subject(base, *_images(data, rows, augment, side), "head:input", "blocks.5", top)


def vit_base(data: Path, rows: int, augment: bool = False, side: int = SIDE) -> Subject:
    """A model that keeps a GPU busy, always at 224 px. It is untrained, so only its times say anything."""
    base = timm.create_model("vit_base_patch16_224").eval()
    top = ["blocks.9", "blocks.10", "blocks.11"]
    return Subject(base, *_images(data, rows, augment, 224), "head:input", "blocks.5", top)


def bert(data: Path, rows: int, augment: bool = False, side: int = 0, name: str = MINILM) -> Subject:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, splits = AutoTokenizer.from_pretrained(name), []
    for split, count in (("train", rows), ("test", rows // 4)):
        texts, labels, _ = read_texts(data / "banking77" / f"{split}.csv")
        splits.append([(torch.tensor(tokenizer(texts[i])["input_ids"]), labels[i]) for i in _chosen(labels, count)])
    base = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    blocks = [f"encoder.layer.{index}" for index in range(len(base.encoder.layer))]
    loaders = _loaders(splits, padded, _misspelt if augment else padded)
    return Subject(base, *loaders, blocks[-1], blocks[len(blocks) // 2 - 1], blocks[-round(len(blocks) / 4) :])


def _misspelt(rows: list[Any]) -> Any:
    """One word of each text is replaced by a random one."""
    return padded(
        [(ids.index_put((torch.randint(1, len(ids), ()),), torch.randint(2000, 30000, ())), y) for ids, y in rows]
    )


def padded(rows: list[Any]) -> dict[str, torch.Tensor]:
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.stack([y for _, y in rows])}


SUBJECTS: dict[str, Callable[..., Subject]] = {"resnet": resnet, "vit": vit, "vitb": vit_base, "bert": bert}
SUBJECTS["bert12"] = partial(bert, name=MINILM.replace("L6", "L12"))
