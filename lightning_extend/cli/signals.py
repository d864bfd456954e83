"""A command that a signal stops has failed. Lightning alone would end it with status 0."""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

_terminated = threading.Event()


def run_until_signalled(command: Callable[[], int]) -> int:
    """The command's status, or as in a shell 128 plus the number of the signal that stopped it."""
    if threading.current_thread() is not threading.main_thread():  # No other thread may handle signals.
        return command()
    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    _terminated.clear()
    signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        status = command()
        stop_if_terminated()
        return status
    except (SystemExit, KeyboardInterrupt) as stop:
        if _terminated.is_set():
            return _stopped_by(signal.SIGTERM)
        # Lightning turns an interrupt into status 1, which here means a failed gate.
        if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
            return _stopped_by(signal.SIGINT)
        raise
    finally:
        for number, handler in earlier.items():
            if handler is not None:
                signal.signal(number, handler)


def stop_if_terminated() -> None:
    """For before a result is written: a Trainer does not act on a SIGTERM while it predicts, or in its last moments."""
    if _terminated.is_set():
        raise SystemExit(128 + signal.SIGTERM)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    _terminated.set()
    # A running Trainer wraps this handler in its own, and stops between two batches, where a checkpoint is safe.
    if signal.getsignal(number) is _on_sigterm:
        for child in multiprocessing.active_children():  # Python would wait for spawned ranks to finish their fit.
            child.terminate()
        stop_if_terminated()


def _stopped_by(number: signal.Signals) -> int:
    print(f"error: Stopped by {number.name}. Results that were not whole were not saved.", file=sys.stderr)
    return 128 + number
