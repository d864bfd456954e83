"""Predictions, written batch by batch."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..batches import tensors_in
from ..callbacks.base import io_of_module
from ..data.tables import create_table, write_rows
from ..model.storage import replacing_file, write_archive, writing
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule
from ..tasks import task_named
from ..tasks.task import Columns, named_columns
from .folder import manifest_of_table
from .outputs import is_listed, keep_a_copy, manifest, replacing_folder, write_json
from .signals import stop_if_terminated

BATCH_FILES = "[0-9]" * 6 + ".pt"


class PredictionWriter(Callback):
    """Writes one CSV row per example. Scores per token or pixel go to one ``torch.save`` file per batch.

    They replace earlier predictions only when the last batch is written.
    """

    def __init__(self, folder: Path, extension: str | None) -> None:
        self.folder = folder
        self.facts = {"extension": extension}
        self.rows = 0  # The rows in the current table, by which those without an id are numbered.
        self.tables: dict[Path, IO[str]] = {}
        self.batch_folders: dict[Path, Path] = {}
        self.drafts = ExitStack()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stop_if_terminated()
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
            draft = self.drafts.enter_context(replacing_file(path))
            self.tables[path] = self.drafts.enter_context(create_table(draft, ["id", *columns]))
            self.rows = 0
        cells = [_cells(column) for column in columns.values()]
        positions = range(self.rows, self.rows + len(cells[0]))
        with writing(path):
            write_rows(self.tables[path], zip(ids or positions, *cells, strict=True))
        self.rows += len(positions)

    def _save_batch(self, folder: Path, batch_idx: int, ids: list[Any] | None, outputs: Any) -> None:
        if folder not in self.batch_folders:
            self.batch_folders[folder] = self.drafts.enter_context(replacing_folder(folder, self.facts, [BATCH_FILES]))
        tensors = {key or "scores": x.cpu() for key, x in tensors_in(outputs).items()}
        with writing(folder):
            path = self.batch_folders[folder] / f"{batch_idx:06}.pt"
            write_archive(torch.save, {"id": ids, "output": tensors or outputs}, path)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stop_if_terminated()
        for path in self.tables:
            if path.is_file() and not is_listed(path, manifest_of_table(path)):
                keep_a_copy(path)
        self.drafts.close()
        for path in self.tables:
            write_json(manifest_of_table(path), manifest(self.facts, self.folder, [path]))
        for path in (*self.tables, *self.batch_folders):
            print(f"Wrote {path}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.drafts.__exit__(type(exception), exception, exception.__traceback__)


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
