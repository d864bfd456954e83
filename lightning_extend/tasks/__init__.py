"""One object for each kind of target. A new task is one new file here."""

import importlib
import pkgutil

from ..errors import ExtendError, listing
from .task import MISSING, TASKS, Task

__all__ = ["MISSING", "TASKS", "Task", "task_named"]

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


def task_named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise ExtendError(f"task={name!r} is unknown. Choose one of {listing(TASKS)}.")
    return TASKS[name]
