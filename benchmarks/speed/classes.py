"""The row of a solved fit."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import lightning_extend as lx

from ..common import RESNET, SST2, read_texts
from ..draws import trainer
from .clock import race
from .recipes import one_pass
from .subjects import BATCH, padded


def _flowers(data: Path) -> tuple[torch.nn.Module, list[str], list[DataLoader]]:
    from PIL import Image
    from timm.data import create_transform, resolve_model_data_config

    base, new = lx.data.timm_model(RESNET).eval(), ["dandelion", "roses", "sunflowers", "tulips"]
    prepare, ids = (
        create_transform(**resolve_model_data_config(base)),
        {"daisy": 985} | {n: 1000 + i for i, n in enumerate(new)},
    )
    with zipfile.ZipFile(data / "flowers.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")]
        splits = [
            [
                (prepare(Image.open(archive.open(name))), ids[name.split("/")[2]])
                for name in names
                if f"/{split}/" in name
            ]
            for split in ("train", "test")
        ]
    return base, new, [DataLoader(rows, BATCH) for rows in splits]


def _reviews(data: Path) -> tuple[torch.nn.Module, list[str], list[DataLoader]]:
    from transformers import AutoTokenizer

    tokenizer, (reviews, labels, _) = AutoTokenizer.from_pretrained(SST2), read_texts(data / "reviews" / "kitchen.csv")
    queries = [(text, torch.tensor(2)) for text in read_texts(data / "banking77" / "train.csv")[0][::10]]
    pairs = [*zip(reviews, labels, strict=True), *queries]
    chosen = [pairs[i] for i in torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))[:300]]
    rows = [(torch.tensor(tokenizer(text, truncation=True, max_length=64)["input_ids"]), y) for text, y in chosen]
    loaders = [DataLoader(part, BATCH, collate_fn=padded) for part in (rows[:240], rows[240:])]
    return lx.data.transformers_model(SST2).eval(), ["query"], loaders


def add_class(data: Path, model: str, rows: int) -> dict[str, Any]:
    """A default AddClasses fit on tensors in memory, alone and with both monitors."""
    base, new, loaders = {"resnet": _flowers, "distilbert": _reviews}[model](data)

    def fit(*callbacks: Any) -> float:
        (run := trainer(callbacks=list(callbacks))).fit(lx.AddClasses(base, new), *loaders)
        return float(run.callback_metrics["val/accuracy"])

    watched = partial(fit, lx.Cannibalisation(), lx.LogitDrift())
    ours, watched, one = race(ours=fit, watched=watched, one=one_pass(base, *loaders)).values()
    passes = {"passes": ours.seconds / one.seconds, "passes with monitors": watched.seconds / one.seconds}
    return {"seconds": ours.seconds} | passes | {"accuracy": ours.result}
