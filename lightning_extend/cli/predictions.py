"""Predictions, written batch by batch."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..batches import ModelIO, tensors_in
from ..data.tables import create_table, write_rows
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule


class PredictionWriter(Callback):
    """Writes one CSV row per example. Scores per token or pixel go to one ``torch.save`` file per batch."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.rows = folder, 0
        self.tables: dict[str, IO[str]] = {}
        self.written: dict[Path, None] = {}

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        name = "predictions" + (f"-loader{dataloader_idx}" if dataloader_idx else "")
        name += f"-rank{trainer.global_rank}" if trainer.world_size > 1 else ""
        ids = getattr(pl_module, "io", ModelIO()).get_ids(batch) if isinstance(batch, Mapping | tuple | list) else None
        columns = _columns(pl_module, outputs)
        if not columns:
            path = self.folder / name
            path.mkdir(parents=True, exist_ok=True)
            tensors = {key or "scores": x.cpu() for key, x in tensors_in(outputs).items()}
            torch.save({"id": ids, "output": tensors or outputs}, path / f"{batch_idx:06}.pt")
        else:
            path = self.folder / f"{name}.csv"
            if name not in self.tables:
                self.tables[name], self.rows = create_table(path, ["id", *columns]), 0
            size = len(next(iter(columns.values())))
            write_rows(
                self.tables[name], zip(ids or range(self.rows, self.rows + size), *columns.values(), strict=True)
            )
            self.rows += size
        self.written[path] = None

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for table in self.tables.values():
            table.close()
        for path in self.written:
            print(f"Wrote {path}")


def _columns(module: Any, outputs: Any) -> dict[str, list[Any]]:
    """A batch's columns by name, or none if its outputs are no table."""
    if not isinstance(module, ExtendModule):  # what they mean is not known, so they stay as they are
        tensors = tensors_in(outputs)
        if any(x.ndim not in (1, 2) for x in tensors.values()) or len({len(x) for x in tensors.values()}) > 1:
            return {}
        return {name: column for key, x in tensors.items() for name, column in _named(x, None, key or "output").items()}
    if isinstance(module, AddOutput):
        scores, names = outputs[module.name], module.output_names
    else:
        scores, names = module.io.get_scores(outputs), module.class_names
    if scores.ndim > 2:
        return {}
    if module.task != "multiclass":
        return _named(scores if module.task == "regression" else scores.float().sigmoid(), names, "output")
    probability, best = scores.float().softmax(-1).max(-1)
    return {"prediction": [names[i] if names else i for i in best.tolist()], "probability": _numbers(probability)}


def _named(values: Tensor, names: list[str] | None, stem: str) -> dict[str, list[Any]]:
    columns = values.reshape(len(values), -1).T
    if not names or len(set(names)) < len(names):
        names = [stem] if len(columns) == 1 else [f"{stem}_{i}" for i in range(len(columns))]
    return {name: _numbers(column) for name, column in zip(names, columns, strict=True)}


def _numbers(column: Tensor) -> list[Any]:
    return [float(f"{value:.7g}") for value in column.tolist()] if column.is_floating_point() else column.tolist()
