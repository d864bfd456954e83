"""Timing rivals against each other on a machine whose speed wanders. Linux only."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..draws import device

TURN = 0.25  # seconds: long enough that refilling the CPU's caches does not count


class Timed(NamedTuple):
    seconds: float
    result: Any


def now() -> float:
    """CPU seconds. With a GPU, the time on the clock once its work is done."""
    if device().type == "cpu":
        return time.process_time()
    torch.get_device_module(device()).synchronize()
    return time.perf_counter()


def timed(work: Callable[[], Any]) -> Timed:
    start = now()
    result = work()
    return Timed(now() - start, result)


def race(**rivals: Callable[[], Any]) -> dict[str, Timed]:
    if device().type == "cpu":
        return _taking_turns(rivals)
    # A forked process cannot use the GPU.
    return {name: timed(work) for name, work in rivals.items()}


def _taking_turns(rivals: dict[str, Callable[[], Any]]) -> dict[str, Timed]:
    """Each rival runs in its own process, and they take turns, so that a slow spell hits them alike."""
    context = multiprocessing.get_context("fork")
    results, running = {name: context.SimpleQueue() for name in rivals}, []
    try:
        for name, work in rivals.items():
            running.append(context.Process(target=lambda name=name, work=work: results[name].put(timed(work))))
            running[-1].start()
            os.kill(running[-1].pid, signal.SIGSTOP)
        while alive := [process for process in running if process.is_alive()]:
            for process in alive:
                os.kill(process.pid, signal.SIGCONT)
                process.join(TURN)
                if process.is_alive():
                    os.kill(process.pid, signal.SIGSTOP)
    finally:
        for process in running:
            process.kill()
    if failed := [name for name, result in results.items() if result.empty()]:
        raise RuntimeError(f"{failed} failed.")
    return {name: result.get() for name, result in results.items()}
