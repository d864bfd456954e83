"""Draws docs/images/cannibalisation.png: a Banking77 intent classifier gains three intents, scored on the test split.

python -m benchmarks.cannibalisation DATA
"""

from pathlib import Path

import lightning as L
import torch
from jsonargparse import auto_cli
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx
from benchmarks.common import features

NEW = ["request_refund", "pending_transfer", "card_not_working"]


def main(data: Path, picture: Path = Path("docs/images/cannibalisation.png")) -> None:
    train, test = features(data, "banking77", "train"), features(data, "banking77", "test")
    old = [name for name in train.names if name not in NEW]
    ids = torch.tensor([(old + NEW).index(name) for name in train.names])
    known = ids[train.y] < len(old)
    base = torch.nn.Sequential(lx.fit_softmax(train.x[known], ids[train.y][known], l2=1e-3))
    seen, unseen = (DataLoader(TensorDataset(split.x, ids[split.y]), 256) for split in (train, test))

    module, lost = lx.AddClasses(base, NEW, class_names=old), lx.Cannibalisation()
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(**options).fit(module, seen)
    L.Trainer(callbacks=[lx.LogitDrift(), lost], **options).test(module, unseen, verbose=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    lost.result.plot().savefig(picture, dpi=110)


if __name__ == "__main__":
    auto_cli(main)
