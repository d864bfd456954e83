"""Predictions, written batch by batch."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..batches import tensors_in
from ..callbacks.base import io_of_module
from ..data.tables import create_table, write_rows
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..tasks import task_named
from ..tasks.task import Columns, named_columns


class PredictionWriter(Callback):
    """Writes one CSV row per example. Scores per token or pixel go to one ``torch.save`` file per batch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows = 0  # The rows in the current table, by which those without an id are numbered.
        self.tables: dict[Path, IO[str]] = {}
        self.written: list[Path] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        name = "predictions"
        if dataloader_idx:
            name += f"-loader{dataloader_idx}"
        if trainer.world_size > 1:
            name += f"-rank{trainer.global_rank}"
        ids = io_of_module(pl_module).get_ids(batch) if isinstance(batch, Mapping | tuple | list) else None
        columns = _our_columns(pl_module, outputs) if isinstance(pl_module, ExtendModule) else _plain_columns(outputs)
        if columns:
            self._append_rows(self.folder / f"{name}.csv", ids, columns)
        else:
            self._save_batch(self.folder / name, batch_idx, ids, outputs)

    def _append_rows(self, path: Path, ids: list[Any] | None, columns: Columns) -> None:
        if path not in self.tables:
            self.tables[path] = create_table(path, ["id", *columns])
            self.written.append(path)
            self.rows = 0
        cells = [_cells(column) for column in columns.values()]
        positions = range(self.rows, self.rows + len(cells[0]))
        write_rows(self.tables[path], zip(ids or positions, *cells, strict=True))
        self.rows += len(positions)

    def _save_batch(self, folder: Path, batch_idx: int, ids: list[Any] | None, outputs: Any) -> None:
        if folder not in self.written:
            folder.mkdir(parents=True, exist_ok=True)
            self.written.append(folder)
        tensors = {key or "scores": x.cpu() for key, x in tensors_in(outputs).items()}
        torch.save({"id": ids, "output": tensors or outputs}, folder / f"{batch_idx:06}.pt")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for table in self.tables.values():
            table.close()
        for path in self.written:
            print(f"Wrote {path}")


def _our_columns(module: ExtendModule, outputs: Any) -> Columns:
    """A batch's predictions as its task gives them, or no columns for scores per token or pixel."""
    if isinstance(module, AddOutput):
        scores, names = outputs[module.name], module.output_names
    else:
        scores, names = module.io.get_scores(outputs), module.class_names
    return {} if scores.ndim > 2 else task_named(module.task).prediction_columns(scores, names)


def _plain_columns(outputs: Any) -> Columns:
    """Outputs of unknown meaning as they are, or no columns if they are no table."""
    tensors = tensors_in(outputs)
    if any(x.ndim not in (1, 2) for x in tensors.values()) or len({len(x) for x in tensors.values()}) > 1:
        return {}
    columns: Columns = {}
    for key, x in tensors.items():
        columns |= named_columns(x, None, key or "output")
    return columns


def _cells(column: Tensor | list[Any]) -> list[Any]:
    if not isinstance(column, Tensor):
        return column
    return [float(f"{value:.7g}") for value in column.tolist()] if column.is_floating_point() else column.tolist()
