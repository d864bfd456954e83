"""Random "one class is new" tasks on stored features, and tables of figures over draws."""

import argparse
import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset

from .common import ENCODERS

# The penalty of a base's head, as cross-validation chooses it for all of a data set's classes.
L2 = {"banking77": 1e-4, "cifar100": 1.6e-3}
QUIET: dict[str, Any] = {"accelerator": "cpu", "num_sanity_val_steps": 0} | dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def arguments(description: str | None, draws: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=list(ENCODERS), default=list(ENCODERS))
    parser.add_argument("--draws", type=int, default=draws)
    parser.add_argument("--seed", type=int, default=0, help="of the first draw")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    return parser.parse_args()


def new_last(labels: Tensor, new: int) -> Tensor:
    """The labels with the class ``new`` moved to the end."""
    return torch.where(labels == new, labels.max(), labels - (labels > new).long())


def loader(x: Tensor, y: Tensor, size: int = 1024, shuffle: bool = False) -> DataLoader:
    batches = BatchSampler((RandomSampler if shuffle else SequentialSampler)(range(len(y))), size, drop_last=False)
    return DataLoader(TensorDataset(x, y), None, sampler=batches)


def device() -> torch.device:
    """Where the Trainers run."""
    return torch.device(QUIET["accelerator"])


def trainer(**options: Any) -> L.Trainer:
    return L.Trainer(**{"max_epochs": 1} | QUIET | options)


def mean(values: Sequence[float] | Tensor, digits: int = 1, scale: float = 100) -> str:
    """The mean and its standard error."""
    values = scale * torch.as_tensor(values, dtype=torch.float64)
    return f"{values.mean():.{digits}f} ± {values.std() / len(values) ** 0.5:.{digits}f}"


def markdown(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
