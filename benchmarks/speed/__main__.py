"""Prints one line per job, each a ratio from one process on one thread, in CPU seconds."""

import argparse
import contextlib
import fnmatch
import io
import logging
import warnings
from pathlib import Path

import torch

from . import resources, training
from .training import SMALL

MODELS, SIZES = ("resnet", "vit", "bert"), (SMALL, 10 * SMALL)
JOBS = [
    *((training.add_class, model, SMALL) for model in ("resnet", "distilbert")),
    *((training.head, model, rows) for rows in SIZES for model in MODELS),
    (training.photos_cli, "resnet", SMALL),
    *((training.augmented, model, SMALL) for model in MODELS[:2]),
    *((training.branch, model, rows) for rows in SIZES for model in MODELS),
    *((training.lora, model, rows) for rows in SIZES for model in MODELS),
    *((resources.serving, model, SMALL) for model in MODELS),
    *((resources.scale, "linear", rows) for rows in (100_000, 1_000_000)),
    (resources.importing, "none", 0),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data sets")
    parser.add_argument("only", nargs="*", default=["*"], help="globs of job/model/rows, such as 'head/*/400'")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for job, model, rows in JOBS:
        name = f"{job.__name__}/{model}/{rows}"
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
            with contextlib.redirect_stdout(io.StringIO()):
                figures = job(args.data, model, rows)
            print(
                name,
                *(f"{key}: {value:.3g}" for key, value in figures.items() if value is not None),
                sep=" | ",
                flush=True,
            )
