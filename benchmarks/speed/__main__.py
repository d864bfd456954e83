"""Prints the speed table. Each figure is a ratio of times within one job: CPU seconds on one thread, or real
seconds with a GPU."""

import argparse
import contextlib
import fnmatch
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from ..draws import QUIET
from . import classes, probe, resources, solver, training
from .subjects import SMALL

MODELS, SIZES = ("resnet", "vit", "bert"), (SMALL, 10 * SMALL)
JOBS = [
    *(
        (job, model, rows)
        for rows in SIZES
        for job in (training.head, training.augmented, training.branch, training.lora)
        for model in MODELS
    ),
    *((training.photos, model, SMALL) for model in MODELS[:2]),
    *((classes.add_class, model, SMALL) for model in ("resnet", "distilbert")),
    *((solver.solver, name, rows) for name in ("banking77", "cifar100") for rows in (1000, 2000, 10_000)),
    *((probe.probe, model, SMALL) for model in MODELS),
    *((resources.serving, model, SMALL) for model in (*MODELS, "bert12")),
    *((resources.side_memory, model, 32) for model in MODELS),
    *((resources.scale, "linear", rows) for rows in (100_000, 1_000_000)),
    (resources.importing, "none", 0),
]
CPU_ONLY = (solver.solver, resources.side_memory, resources.importing)
GPU_JOBS = [
    *((job, model, rows) for job, model, rows in JOBS if job not in CPU_ONLY),
    *((job, "vitb", 4 * SMALL) for job in (training.head, training.augmented, training.branch, training.lora)),
]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return f"{value:.3g}" if isinstance(value, float) and value < 1000 else str(value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data sets")
    parser.add_argument("only", nargs="*", default=["*"], help="globs of job/model/rows, such as 'head/*/400'")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    args = parser.parse_args()
    QUIET["accelerator"] = args.device
    if args.device == "cpu":
        torch.set_num_threads(1)
        threadpool_limits(1)
    else:
        QUIET["devices"] = 1
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Lists are in the order Python, command, baseline.")
    for job, model, rows in JOBS if args.device == "cpu" else GPU_JOBS:
        name = f"{job.__name__}/{model}/{rows}"
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
            with contextlib.redirect_stdout(io.StringIO()):
                figures = job(args.data, model, rows)
            print(name.ljust(26), *(f"{key}: {_shown(value)}" for key, value in figures.items()), sep=" | ", flush=True)
