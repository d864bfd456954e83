"""Trainer settings that would move a frozen network."""

import torch
from lightning.pytorch import Trainer

from ..errors import ExtendError, OutputMovedError
from .internals import callbacks_of, is_a

CASTS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


def refuse_sharding(trainer: Trainer) -> None:
    if is_a(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"):
        raise ExtendError(
            f"{type(trainer.strategy).__name__} is not supported: it shards and casts the weights. Use strategy='ddp'."
        )


def refuse_settings(trainer: Trainer, registered: bool, dtype: torch.dtype = torch.float32) -> None:
    """Raises for a setting that would change frozen weights of this dtype.

    ``registered`` weights are parameters of the LightningModule, which weight averaging also reaches.
    """
    refuse_sharding(trainer)
    if CASTS.get(trainer.precision, dtype) != dtype:
        raise OutputMovedError(
            f"Trainer(precision={trainer.precision!r}) casts the frozen weights, which moves the old outputs. "
            "Use precision='bf16-mixed', '16-mixed' or '32-true'."
        )
    if not registered or trainer.state.fn != "fit":
        return
    for callback in callbacks_of(trainer):
        if is_a(callback, "StochasticWeightAveraging", "EMAWeightAveraging"):
            raise OutputMovedError(
                f"{type(callback).__name__} rewrites frozen weights or statistics, which moves the old outputs. "
                "Use WeightAveraging(), with multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(decay) for an EMA."
            )
