"""Every finding of a run on one page."""

from datetime import UTC, datetime
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from ..errors import ExtendError
from ..model.storage import replacing_file
from ..modules.add_classes import AddClasses
from ..reporting.result import Result, Status
from ..runtime.internals import callbacks_of
from .base import AnyCallback, ResultCallback

_Note = tuple[Status, str, str]

# The questions that a reviewer asks first, by the key of the result that answers each.
_FIRST = {"drift": 0, "cannibalisation": 1, "forgetting": 2}


class Report(AnyCallback):
    """Writes one self-contained HTML page when ``fit``, ``validate`` or ``test`` ends, or fails.

    It shows the ``result`` of every callback in the Trainer, and the module's ``results``.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._is_set_up = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.path.is_dir():
            raise ExtendError(
                f"Report needs a file's path, and {self.path} is a folder. Try {self.path / 'report.html'}."
            )
        if not hasattr(pl_module, "results") and not any(hasattr(c, "result") for c in callbacks_of(trainer)):
            raise ExtendError("Report has nothing to show. Add a callback that measures, such as LogitDrift().")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._is_set_up = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_set_up = False
        self._write(trainer, pl_module, _results(trainer, pl_module), [])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """An earlier run's page must not stand for this one."""
        # Only our own messages are known to be free of user data.
        cause = type(exception).__name__
        if isinstance(exception, ExtendError):
            cause += f": {exception}"
        note: _Note = ("fail", "The run did not finish", f"Any findings below are from before it stopped with {cause}")
        # Until all callbacks are set up, some still hold the findings of an earlier run.
        all_set_up = self._is_set_up and all(callback.is_about(pl_module) for callback in _ours(trainer))
        if self._is_set_up or self.path.is_file():
            self._write(trainer, pl_module, _results(trainer, pl_module) if all_set_up else [], [note])
        self._is_set_up = False

    def _write(self, trainer: Trainer, pl_module: LightningModule, results: list[Result], notes: list[_Note]) -> None:
        from ..reporting.page import page

        if not trainer.is_global_zero or trainer.state.fn == "predict":
            return
        keys = {result.key for result in results}
        if "drift" not in keys:
            notes.append(("info", "Drift of the old outputs", "Not measured: LogitDrift has no finding."))
        if "cannibalisation" not in keys and isinstance(pl_module, AddClasses):
            notes.append(("warn", "What the old classes lose", "Untested: Cannibalisation has no finding."))
        facts = [
            type(pl_module).__name__,
            f"{getattr(trainer.state.fn, 'value', 'run')}, step {trainer.global_step:,}",
            f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        ]
        with replacing_file(self.path) as draft:
            draft.write_text(page(results, facts, notes), encoding="utf-8")


def _ours(trainer: Trainer) -> list[ResultCallback]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, ResultCallback)]


def _results(trainer: Trainer, pl_module: LightningModule) -> list[Result]:
    found = [getattr(callback, "result", None) for callback in callbacks_of(trainer)]
    own = getattr(pl_module, "results", None)
    if isinstance(own, list):
        found += own
    # A callback may hold the very result that the module has.
    distinct = {id(result): result for result in found if isinstance(result, Result)}
    return sorted(distinct.values(), key=lambda result: _FIRST.get(result.key, len(_FIRST)))
