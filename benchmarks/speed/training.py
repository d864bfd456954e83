"""Rows that train for 20 epochs, through Python and through the command."""

import copy
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import lightning as L
import torch

import lightning_extend as lx

from ..draws import device, trainer
from . import command
from .clock import now, race
from .recipes import Plain, one_pass, with_lora
from .subjects import BATCH, CLASSES, SIDE, SMALL, SUBJECTS, Subject

EPOCHS = 20
LEAST_ON_GPU = 3  # Epochs. The first ones load kernels, so no other can be projected from them.


class Watch(L.Callback):
    """Ends a run after some epochs, on the schedule of a whole one. Notes each epoch's time and accuracy."""

    ends: ClassVar[list[float]] = []
    accuracies: ClassVar[list[float]] = []

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.ends[:], self.accuracies[:] = [now()], []

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.ends.append(now())
        self.accuracies.append(float(trainer.callback_metrics.get("val/accuracy", "nan")))
        trainer.should_stop = trainer.current_epoch + 1 >= self.epochs

    @classmethod
    def read(cls, total: int) -> tuple[float, list[float]]:
        """What the epochs that were not run would cost, at the last one's rate; and the accuracies."""
        return (total - len(cls.accuracies)) * (cls.ends[-1] - cls.ends[-2]), list(cls.accuracies)


class Still(L.Callback):
    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, optimizer: Any) -> None:
        optimizer.zero_grad()


def _compare(
    subject: Subject, extension: lx.Extension, ours: int, theirs: int, settings: dict | None = None, **options: Any
) -> dict[str, Any]:
    """``ours`` and ``theirs`` are the epochs that really run. ``settings`` go to the Trainers."""
    base, loaders = subject.base, (subject.train, subject.val)
    options = {"outputs": CLASSES, "task": "multiclass"} | options
    settings = {"max_epochs": EPOCHS} | (settings or {})
    if device().type != "cpu":
        ours, theirs = (min(max(epochs, LEAST_ON_GPU), settings["max_epochs"]) for epochs in (ours, theirs))
    read = partial(Watch.read, settings["max_epochs"])

    def python(epochs: int = ours, **more: Any) -> Any:
        torch.manual_seed(0)
        module = lx.AddOutput(base, extension=extension, **options)
        trainer(**{"callbacks": [Watch(epochs)]} | settings | more).fit(module, *loaders)
        return module if more else read()

    def cli() -> Any:
        watch = {"class_path": f"{__name__}.Watch", "init_args": {"epochs": ours}}
        command.fit(base, *loaders, extension, options, settings | {"callbacks": [watch]})
        return read()

    def baseline() -> Any:
        trainer(callbacks=[Watch(theirs)], **settings).fit(plain, *loaders)
        return read()

    # A step that changes nothing gives the baseline our first weights, and loads what is imported on first use.
    plain = _plain(subject, python(max_steps=1, limit_val_batches=0, callbacks=[Still()]))
    one = one_pass(base, *loaders)
    rivals = {"python": python, "cli": cli, "baseline": baseline}
    runs = race(**rivals | ({"one": one} if ours == EPOCHS else {}))
    *seconds, usual = (runs[name].seconds + runs[name].result[0] for name in rivals)
    figures = {"seconds": seconds, "times faster": [usual / taken for taken in seconds]}
    if ours == EPOCHS:
        figures["passes"] = [taken / runs["one"].seconds for taken in seconds]
    figures[f"accuracy after epoch {theirs}"] = [runs[name].result[1][theirs - 1] for name in rivals]
    return figures | ({"at the end": runs["python"].result[1][-1]} if ours > theirs else {})


def _plain(subject: Subject, start: lx.AddOutput) -> Plain:
    extension: Any = start.extension
    if not isinstance(extension, lx.LoRA):
        return Plain(
            copy.deepcopy(subject.base).requires_grad_(False), start.addition.layout.taps[0], extension.train()
        )
    base: Any = with_lora(subject.base, subject.top)
    base.get_base_model().load_state_dict(extension.twin.state_dict())
    return Plain(base, extension.plan["features"], extension.parts["head"].train(), extension.lr)


def head(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    return _compare(subject, lx.Head(subject.features, [256]), EPOCHS, EPOCHS if rows <= SMALL else 1)


def branch(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    return _compare(subject, lx.Branch(subject.middle), EPOCHS, 5 if rows <= SMALL else 1)


def augmented(data: Path, model: str, rows: int) -> dict[str, Any]:
    """A short run, in which our set-up counts for more, with one validation: cached ones would hide a slow step."""
    side, epochs = (SIDE, 10) if rows <= SMALL else (SIDE // 2, 2)
    subject = SUBJECTS[model](data, rows, augment=True, side=side)
    settings = {"max_epochs": epochs, "check_val_every_n_epoch": epochs}
    return _compare(subject, lx.Head(subject.features, [256]), epochs, epochs, settings)


def lora(data: Path, model: str, rows: int) -> dict[str, Any]:
    side, epochs = (SIDE, EPOCHS) if rows <= SMALL else (SIDE // 2, 2)
    subject = SUBJECTS[model](data, rows, side=side)
    return _compare(subject, lx.LoRA(subject.top), epochs, epochs)


def photos(data: Path, model: str, rows: int) -> dict[str, Any]:
    """JPEG files, decoded and enlarged to 224 px."""
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(data / "flowers.zip").extractall(folder)
        base, photos = SUBJECTS[model](data, 4, side=224), Path(folder, "flowers", "train")
        files = lx.data.ImageFolder(
            photos, batch_size=BATCH, class_names=sorted(path.name for path in photos.iterdir())
        )
        files.attach(lx.AddOutput(base.base, 5, "multiclass"))
        subject = base._replace(train=files.train_dataloader(), val=files.val_dataloader())
        return _compare(subject, lx.Head(hidden=[256]), EPOCHS, 2, outputs=5, cache="dataset")
