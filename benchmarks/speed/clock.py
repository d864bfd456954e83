"""Timing rivals against each other on a machine whose speed wanders. Linux only."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

_rivals: dict[str, Callable[[], Any]] = {}  # a fork inherits them, so they need not pickle


class Timed(NamedTuple):
    seconds: float
    result: Any


def timed(work: Callable[[], Any]) -> Timed:
    """In CPU seconds."""
    start = time.process_time()
    result = work()
    return Timed(time.process_time() - start, result)


def _run(name: str, core: int) -> Timed:
    os.sched_setaffinity(0, {core})
    return timed(_rivals[name])


def race(**rivals: Callable[[], Any]) -> dict[str, Timed]:
    """Each rival runs in its own process, and all take turns on one core, so a slow spell hits them alike."""
    _rivals.update(rivals)
    with ProcessPoolExecutor(len(rivals), multiprocessing.get_context("fork")) as pool:
        running = {name: pool.submit(_run, name, max(os.sched_getaffinity(0))) for name in rivals}
    _rivals.clear()
    return {name: run.result() for name, run in running.items()}
