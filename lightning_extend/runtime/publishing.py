"""A result's scalars to every logger, and its table and figure to W&B."""

import io
import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from ..reporting.result import Result
from ..reporting.text import printable
from .internals import current_hook, is_a, logged_step


def publish(result: Result, trainer: Trainer, pl_module: LightningModule) -> None:
    """Logs a result from any hook, at the step that ``self.log`` would use. Nothing is logged in the sanity check.

    Call it on every rank with the same result, so that ``EarlyStopping`` and ``ModelCheckpoint`` can monitor it.
    """
    if trainer.sanity_checking:
        return
    scalars = {printable(key): float(value) for key, value in result.scalars().items() if not math.isnan(value)}
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in scalars.items()})
    if trainer.state.fn != "fit" and current_hook(pl_module) in ("on_validation_epoch_end", "on_test_epoch_end"):
        # validate and test return only what went through self.log. They print it as markup, so class names stay out.
        headline = {key: scalars.pop(key) for key in list(scalars) if "/class/" not in key}
        # The ranks agree already: this pair of flags neither syncs nor warns.
        pl_module.log_dict(headline, sync_dist=True, rank_zero_only=True)
    if not trainer.is_global_zero:
        return
    step = logged_step(trainer)
    with isolate_rng():  # A logger may draw random file names.
        for logger in trainer.loggers:
            row: dict[str, Any] = dict(scalars)
            if is_a(logger, "WandbLogger"):
                row |= _media(result)
            if row:
                logger.log_metrics(row | {"epoch": trainer.current_epoch}, step)


def _media(result: Result) -> dict[str, Any]:
    import wandb
    from PIL import Image

    from ..reporting.figures import render

    table, figure = result.table(), result.plot()
    media: dict[str, Any] = {}
    if table.rows:
        media[f"tables/{result.key}"] = wandb.Table(columns=list(table.columns), data=table.values())
    if figure.axes:
        media[f"charts/{result.key}"] = wandb.Image(Image.open(io.BytesIO(render(figure, "png"))))
    return media
