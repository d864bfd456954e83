"""Rows that train for 20 epochs, or fit once."""

import copy
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.cli import main

from ..common import RESNET, SST2, read_texts
from .recipes import Plain, infer, timed, trainer, with_lora
from .subjects import BATCH, CLASSES, SUBJECTS, Subject, padded

EPOCHS, SMALL = 20, 400


def _race(subject: Subject, extension: lx.Extension, rows: int, classes: int = CLASSES) -> dict[str, Any]:
    """At the large size the baseline, whose epochs all cost the same, runs one of them and is scaled to 20."""
    base, loaders = subject.base, (subject.train, subject.val)
    ours, epochs = trainer(EPOCHS), EPOCHS if rows <= SMALL else 1
    one_pass = timed(lambda: infer(base, *loaders))
    torch.manual_seed(0)
    seconds = timed(lambda: ours.fit(lx.AddOutput(base, classes, "multiclass", extension=extension), *loaders))
    torch.manual_seed(0)
    plain, theirs = _plain(subject, extension, classes), trainer(epochs)
    baseline = timed(lambda: theirs.fit(plain, *loaders)) * EPOCHS / epochs
    return {
        "seconds": seconds,
        "times faster": baseline / seconds,
        "passes": seconds / one_pass,
        "accuracy": float(ours.callback_metrics["val/accuracy"]),
        "baseline accuracy": float(theirs.callback_metrics["val/accuracy"]) if epochs == EPOCHS else None,
    }


def _plain(subject: Subject, extension: lx.Extension, classes: int) -> Plain:
    lora = isinstance(extension, lx.LoRA)
    example = lx.ModelIO().get_inputs(next(iter(subject.val)), subject.base)
    shape = lx.Head(subject.features) if lora else extension
    sized = lx.AddOutput(subject.base, classes, "multiclass", extension=shape, example=example)
    base = with_lora(subject.base, subject.top) if lora else copy.deepcopy(subject.base).requires_grad_(False)
    return Plain(base, sized.addition.layout.taps[0], sized.extension.train(), extension.lr * lora)


def head(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    return _race(subject, lx.Head(subject.features, [256]), rows)


def augmented(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows, augment=True)
    return _race(subject, lx.Head(subject.features, [256]), rows)


def branch(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    return _race(subject, lx.Branch(subject.middle), rows)


def lora(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    return _race(subject, lx.LoRA(subject.top), rows)


def photos_cli(data: Path, model: str, rows: int) -> dict[str, Any]:
    """The whole command on photos at 224 px: loading the base, checking the files, the fit and the save."""
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(data / "flowers.zip").extractall(folder)
        files = {"train": f"{folder}/flowers/train", "batch_size": BATCH}
        names = sorted(path.name for path in Path(files["train"]).iterdir())
        arguments = {
            "base": {"class_path": "lightning_extend.data.timm_model", "init_args": {"name": RESNET}},
            "extension": {"class_path": "lightning_extend.Head", "init_args": {"hidden": [256]}},
        } | {"outputs": names, "task": "multiclass", "cache": "dataset"}
        job = {
            "output": f"{folder}/run",
            "model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments},
            "data": {"class_path": "lightning_extend.data.ImageFolder", "init_args": files},
            "trainer": {
                "max_epochs": EPOCHS,
                "logger": False,
                "enable_progress_bar": False,
                "enable_checkpointing": False,
            },
        }
        Path(folder, "job.yaml").write_text(yaml.safe_dump(job))
        seconds = timed(lambda: main(["fit", "--config", f"{folder}/job.yaml"]))
        base, photos, ours = lx.data.timm_model(RESNET).eval(), lx.data.ImageFolder(**files), trainer(1)
        saved = next(Path(folder, "run").rglob("extension.json")).parent
        accuracy = ours.validate(lx.load(saved, base), photos, verbose=False)[0]["val/accuracy"]
        subject = Subject(base, photos.train_dataloader(), photos.val_dataloader(), "fc:input", "", [])
        plain, theirs = _plain(subject, lx.Head(hidden=[256]), len(names)), trainer(EPOCHS)
        baseline = timed(lambda: theirs.fit(plain, subject.train, subject.val))
    return {
        "seconds": seconds,
        "times faster": baseline / seconds,
        "passes": seconds * EPOCHS / baseline,
        "accuracy": accuracy,
        "baseline accuracy": float(theirs.callback_metrics["val/accuracy"]),
    }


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
    one_pass, ours = timed(lambda: infer(base, *loaders)), trainer(1)
    seconds = timed(lambda: ours.fit(lx.AddClasses(base, new), *loaders))
    watched = trainer(1, callbacks=[lx.Cannibalisation(), lx.LogitDrift()])
    return {
        "seconds": seconds,
        "passes": seconds / one_pass,
        "passes with monitors": timed(lambda: watched.fit(lx.AddClasses(base, new), *loaders)) / one_pass,
        "accuracy": float(ours.callback_metrics["val/accuracy"]),
    }
