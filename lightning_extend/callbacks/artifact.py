"""The trained extension as a W&B artifact."""

import re
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ..errors import ExtendError
from ..modules.base import ExtendModule
from ..runtime.internals import is_a
from .base import AnyCallback


class ExtensionArtifact(AnyCallback):
    """Logs what ``module.save`` writes as a W&B artifact of type ``model`` when ``fit`` ends. It works offline."""

    def __init__(self, name: str = "extension") -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
            raise ExtendError(f"W&B allows only letters, digits, '-', '_' and '.' in an artifact's name, not {name!r}.")
        self.name = name

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not isinstance(pl_module, ExtendModule):
            raise ExtendError(
                "ExtensionArtifact logs the extension of AddClasses, AddOutput or AddLayer. "
                "For another module, use WandbLogger(log_model=True)."
            )
        if stage == "fit" and not trainer.fast_dev_run and not _wandb_loggers(trainer):  # type: ignore[attr-defined]
            raise ExtendError("ExtensionArtifact needs a WandbLogger. Give the Trainer one as logger=.")

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        import wandb

        if stage != "fit" or not trainer.is_global_zero or not pl_module.fitted:  # The Tuner's fit trains nothing.
            return
        for logger in _wandb_loggers(trainer):
            artifact = wandb.Artifact(self.name, type="model")
            with TemporaryDirectory() as folder:
                pl_module.save(folder)
                artifact.add_dir(folder)  # which copies the files
                logger.experiment.log_artifact(artifact)


def _wandb_loggers(trainer: Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "WandbLogger")]
