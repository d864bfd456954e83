"""Runs the study's 600 trainings: ``python -m examples.forgetting.train DATA OUT``.

Each finished run is a file in OUT, so the same command resumes an interrupted study.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import torch

from .networks import ACTIVATIONS, draw
from .tasks import PAIRS, Task
from .training import run


def study(pairs: dict[str, tuple[Task, Task]], out: Path, settings: int, seconds: float = float("inf")) -> int:
    """Does the runs that ``out`` lacks, for at most about ``seconds``. Returns how many are left."""
    deadline, left = time.monotonic() + seconds, 0
    for seed, pair, activation, dropout in product(range(settings), pairs, ACTIVATIONS, (False, True)):
        path = out / pair / f"{activation}-{'dropout' if dropout else 'sgd'}-{seed}.json"
        if path.exists():
            continue
        if time.monotonic() > deadline:
            left += 1
            continue
        start = time.process_time()
        record = run(draw(activation, dropout, seed), *pairs[pair])
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(record | {"seconds": time.process_time() - start}))
        partial.replace(path)
    return left


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/{train,test}.npz and reviews/{kitchen,dvd}.csv")
    parser.add_argument("out", type=Path)
    parser.add_argument("--settings", type=int, default=25, help="random settings per method")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="pause after this long")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    tasks = {name: load(args.data) for name, load in PAIRS.items()}
    print(study(tasks, args.out, args.settings, args.seconds), "runs left")
