"""The three pairs of tasks. The two tasks of a pair share their input and output units."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.common import read_images, read_texts

Rows = tuple[Tensor, Tensor]
WORDS = 28 * 28  # as many as a digit has pixels, so that one network reads both


class Task(NamedTuple):
    train: Rows
    val: Rows
    test: Rows


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _digits(data: Path, split: str, side: int) -> Rows:
    images, labels, _ = read_images(data / "mnist" / f"{split}.npz")
    order = _shuffled(len(labels))
    return F.adaptive_avg_pool2d(images / 255, side).flatten(1)[order], labels[order]


def _reviews(data: Path, *products: str) -> list[Task]:
    """Which of the commonest words of the training reviews each review holds."""
    splits = []
    for product in products:
        texts, labels, _ = read_texts(data / "reviews" / f"{product}.csv")
        words = [set(re.findall(r"[a-z']+", text.lower())) for text in texts]
        parts = _shuffled(len(texts)).tensor_split([1200, 1500])
        splits.append([([words[row] for row in rows], labels[rows]) for rows in parts])
    counts = Counter(word for (train, _), *_ in splits for review in train for word in review)
    vocabulary = sorted(counts, key=lambda word: (-counts[word], word))[:WORDS]

    def encode(reviews: list[set[str]]) -> Tensor:
        return torch.tensor([[word in review for word in vocabulary] for review in reviews]).float()

    return [Task(*((encode(reviews), labels) for reviews, labels in parts)) for parts in splits]


def permuted_mnist(data: Path) -> tuple[Task, Task]:
    x, y = _digits(data, "train", 14)
    old = Task((x[:6000], y[:6000]), (x[-2000:], y[-2000:]), _digits(data, "test", 14))
    order = _shuffled(x.shape[1])
    return old, Task(*((pixels[:, order], labels) for pixels, labels in old))


def kitchen_then_dvd(data: Path) -> tuple[Task, Task]:
    old, new = _reviews(data, "kitchen", "dvd")
    return old, new


def dvd_then_digits(data: Path) -> tuple[Task, Task]:
    def two_or_nine(split: str) -> Rows:
        x, y = _digits(data, split, 28)
        keep = (y == 2) | (y == 9)
        return x[keep], (y[keep] == 9).long()

    x, y = two_or_nine("train")
    return _reviews(data, "dvd")[0], Task((x[:1200], y[:1200]), (x[-300:], y[-300:]), two_or_nine("test"))


PAIRS = {"permuted-mnist": permuted_mnist, "kitchen-dvd": kitchen_then_dvd, "dvd-digits": dvd_then_digits}
