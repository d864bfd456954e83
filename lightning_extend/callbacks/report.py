"""Every finding of a run on one page."""

from datetime import UTC, datetime
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from ..errors import ExtendError
from ..reporting.result import Result, Status
from .base import AnyCallback

# The questions that a reviewer asks first, by the key of the result that answers each.
_FIRST = {"drift": 0, "cannibalisation": 1, "forgetting": 2}


class Report(AnyCallback):
    """Writes one self-contained HTML page when ``fit``, ``validate`` or ``test`` ends, or fails.

    It shows the ``result`` of every callback in the Trainer, and the module's ``results``.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._ready = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.path.is_dir():
            raise ExtendError(
                f"Report needs a file's path, and {self.path} is a folder. Try {self.path / 'report.html'}."
            )
        if not hasattr(pl_module, "results") and not any(hasattr(c, "result") for c in trainer.callbacks):  # type: ignore[attr-defined]
            raise ExtendError("Report has nothing to show. Add a callback that measures, such as LogitDrift().")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._ready = trainer.is_global_zero and stage != "predict"

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._write(trainer, pl_module, [])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # An earlier run's page must not stand for this one. Only our own messages are known to be free of user data.
        cause = (
            f"{type(exception).__name__}: {exception}"
            if isinstance(exception, ExtendError)
            else type(exception).__name__
        )
        self._write(
            trainer,
            pl_module,
            [("fail", "The run did not finish", f"Any findings below are from before it stopped with {cause}")],
        )

    def _write(self, trainer: Trainer, pl_module: LightningModule, notes: list[tuple[Status, str, str]]) -> None:
        from ..reporting.page import page

        if not self._ready:
            return
        self._ready = False
        own = getattr(pl_module, "results", None)
        found = [getattr(callback, "result", None) for callback in trainer.callbacks]  # type: ignore[attr-defined]
        found += own if isinstance(own, list) else []
        # A callback may hold the very result that the module has.
        results = list({id(result): result for result in found if isinstance(result, Result)}.values())
        results.sort(key=lambda result: _FIRST.get(result.key, len(_FIRST)))
        keys = {result.key for result in results}
        if "drift" not in keys:
            notes.append(("info", "Drift of the old outputs", "Not measured: LogitDrift has no finding."))
        if "cannibalisation" not in keys and hasattr(pl_module, "num_old"):
            notes.append(("warn", "What the old classes lose", "Untested: Cannibalisation has no finding."))
        facts = [type(pl_module).__name__, f"{getattr(trainer.state.fn, 'value', 'run')}, step {trainer.global_step:,}"]
        facts.append(f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(page(results, facts, notes), encoding="utf-8")
        draft.replace(self.path)
