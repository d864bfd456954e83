"""Writes and reads real offline W&B runs.

logger = offline_wandb.logger()
tiny.trainer(logger=logger).fit(...)
run = offline_wandb.read(logger)
run.values("drift/max"), run.steps("drift/max"), run.table("tables/drift"), run.keys, run.artifacts
"""

import json
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

BLOCK, HEADER = 32768, 7


@dataclass
class Run:
    files: Path
    history: list = field(default_factory=list)  # one dict per row; a table or an image is a dict with a "path"
    artifacts: list = field(default_factory=list)  # dicts of name, type and files; each logged table is one too
    step_metrics: dict = field(default_factory=dict)  # the x axis of each name or glob that define_metric was given
    summary_keys: set = field(default_factory=set)  # those that were set apart from the history

    @property
    def keys(self):
        return {key for row in self.history for key in row}

    def values(self, key):
        return [row[key] for row in self.history if key in row]

    def steps(self, key):
        return [row["trainer/global_step"] for row in self.history if key in row]

    def file(self, key):
        """The latest table or image under a key."""
        return self.files / self.values(key)[-1]["path"]

    def table(self, key):
        """The latest table under a key, as one dict per row."""
        table = json.loads(self.file(key).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def logger(folder=".", **options):
    import wandb

    wandb.finish()  # a run that a failed test left open would be reused
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off")
    return WandbLogger(project="tests", save_dir=Path(folder).resolve(), offline=True, settings=settings, **options)


def read(source="."):
    """Finishes the open run, and reads that of a logger, or the latest one under a folder."""
    import wandb

    folder = Path(source.experiment.dir).parent if hasattr(source, "experiment") else Path(source)
    wandb.finish()
    path = max(folder.rglob("run-*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    run = Run(path.parent / "files")
    for record in _records(path):
        if record.HasField("history"):
            run.history.append(_row(record.history.item))
        elif record.HasField("metric"):
            run.step_metrics[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        elif record.HasField("summary"):
            run.summary_keys |= set(_row(record.summary.update))
        elif record.HasField("artifact"):
            files = {entry.path: Path(entry.local_path) for entry in record.artifact.manifest.contents}
            run.artifacts.append({"name": record.artifact.name, "type": record.artifact.type, "files": files})
    return run


def _records(path):
    """An older wandb is still writing the file when ``finish`` returns."""
    from wandb.proto.wandb_internal_pb2 import Record

    for _ in range(300):
        records = [Record.FromString(payload) for payload in _payloads(path.read_bytes())]
        if any(record.HasField("exit") for record in records):
            return records
        time.sleep(0.1)
    raise TimeoutError(f"wandb did not finish {path}.")


def _payloads(data):
    """The file is a LevelDB log: records, cut into chunks that never cross a block."""
    position, parts = HEADER, []
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        if position > len(data):
            return
        parts.append(data[position - length : position])
        if kind in (1, 4):  # a whole record, or the last chunk of one
            yield b"".join(parts)
            parts = []


def _row(items):
    row = {}
    for item in items:
        *parents, last = item.nested_key or [item.key]
        place = row
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = json.loads(item.value_json)
    return row
