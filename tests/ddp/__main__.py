"""Runs the cases of the named files, or all, in one pair of processes: starting a pair takes longer than any case."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    root, names = Path(sys.argv[1]), sys.argv[2:]
    torch.set_num_threads(1)
    for name in names or [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]:
        # A list, as a warning adds to the module's globals.
        for key, case in list(vars(importlib.import_module(f"tests.ddp.{name}")).items()):
            if key.startswith("case_"):
                folder = root / f"{name}-{key}"
                folder.mkdir(parents=True, exist_ok=True)
                os.chdir(folder)
                torch.manual_seed(0)
                case(folder)
                print(f"passed {name}.{key}\n", end="", flush=True)  # one write, or the ranks' lines interleave
