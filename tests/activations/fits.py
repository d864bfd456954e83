"""Fits with and without a cache, and data and bases that show what was computed."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_extend as lx
from tests import tiny

TAP = "bert.encoder.layer.0"


def fit(base, train, val=None, epochs=4, trainer=None, **options):
    torch.manual_seed(1)
    module = lx.AddOutput(base, 3, "multiclass", **{"extension": lx.Head(hidden=[8])} | options)
    tiny.trainer(max_epochs=epochs, **trainer or {}).fit(module, train, val)
    return module


def agree(first, second, x, atol=2e-3):
    return torch.allclose(tiny.run(first, x).new, tiny.run(second, x).new, atol=atol)


class Reads(Dataset):
    def __init__(self, noise=0.0):
        (self.x, self.y), self.noise, self.count = tiny.blobs(640, 3), noise, 0

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.count += 1
        return self.x[index] + self.noise * torch.randn(8) if self.noise else self.x[index], self.y[index]


def padded(left):
    """Batches padded to their own longest row, so a row's padding changes with each shuffle."""
    x, y = tiny.texts(96, 3, length=20)
    rows = [(ids[mask.bool()], label) for ids, mask, label in zip(*x.values(), y, strict=True)]

    def collate(rows):
        side = "left" if left else "right"
        ids = nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.stack([y for _, y in rows])}

    return DataLoader(rows, 6, shuffle=True, collate_fn=collate), x


class Unmasked(nn.Module):
    """Takes a mask and ignores it."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(64, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.words(input_ids).mean(1))
