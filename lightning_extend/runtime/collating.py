"""Keeping a sampler's weights with their rows, under a ``collate_fn`` that may sort or filter them."""

import copy
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..batches import tensors_in
from .randomness import OwnRandomNumbers
from .sampling import Row
from .stages import Stage, in_stage


def keeps_row_order(loader: DataLoader[Any], batches: list[list[Row]], trainer: Trainer, stage: Stage) -> bool:
    """Whether the first batch comes out reversed when its rows go in reversed.

    One tensor that does so is enough, since a ``collate_fn`` may augment the others at random.
    """
    rows = next((rows for rows in batches if len(rows) > 1), None)
    if rows is None or loader.batch_sampler is None or loader.collate_fn is default_collate:
        return True
    with OwnRandomNumbers(trainer, seed=0), in_stage(trainer, stage):
        fetch_together = getattr(loader.dataset, "__getitems__", None)
        examples = fetch_together(rows) if fetch_together else [loader.dataset[row] for row in rows]
        if not isinstance(examples, list):  # The data set has put the batch together itself.
            return True
        forwards = tensors_in(loader.collate_fn(copy.deepcopy(examples)))
        backwards = tensors_in(loader.collate_fn(examples[::-1]))
    return any(_is_reversed(forwards[path], backwards[path], len(rows)) for path in forwards.keys() & backwards.keys())


def split_by_weight(batches: list[list[Row]], weights: dict[Row, float]) -> list[list[Row]]:
    """Smaller batches whose rows all have one weight, so that their order does not matter."""
    split: list[list[Row]] = []
    for rows in batches:
        by_weight: dict[float, list[Row]] = {}
        for row in rows:
            by_weight.setdefault(weights[row], []).append(row)
        split += by_weight.values()
    return split


def _is_reversed(forwards: Tensor, backwards: Tensor, rows: int) -> bool:
    if forwards.shape[:1] != (rows,) or forwards.layout != torch.strided:
        return False
    return torch.equal(forwards.flip(0), backwards) and not torch.equal(forwards, backwards)
