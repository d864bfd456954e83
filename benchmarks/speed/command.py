"""A job through ``lightning-extend fit``, on the very model and loaders that the Python job gets."""

import tempfile
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from torch import nn

import lightning_extend as lx
from lightning_extend.cli import main

from ..draws import QUIET

GIVEN: dict[str, Any] = {}


def base() -> nn.Module:
    return GIVEN["base"]


class Data(L.LightningDataModule):
    def val_dataloader(self) -> Any:
        return GIVEN["val"]

    def train_dataloader(self) -> Any:
        return GIVEN["train"]


def fit(model: nn.Module, train: Any, val: Any, extension: lx.Extension, options: dict, trainer: dict) -> None:
    """Reads a YAML job, fits and saves."""
    GIVEN.update(base=model, train=train, val=val)
    described = {"class_path": f"lightning_extend.{type(extension).__name__}", "init_args": extension.arguments()}
    arguments = {"base": {"class_path": f"{__name__}.base"}, "extension": described} | options
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "output": folder,
            "model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments},
            "data": {"class_path": f"{__name__}.Data"},
            "trainer": QUIET | trainer,
        }
        Path(folder, "job.yaml").write_text(yaml.safe_dump(job))
        if main(["fit", "--config", f"{folder}/job.yaml"]):
            raise RuntimeError("The command failed.")
