"""What a user would write without this package, given the same new network, optimizer and schedule."""

import copy
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.batches import Inputs
from lightning_extend.fitting import optimizers
from lightning_extend.graph.taps import INPUT, first_tensor, layer_of

from ..draws import device

IO = lx.ModelIO()


def inputs_of(batch: Any, model: nn.Module) -> Inputs:
    return IO.get_inputs(batch, model).map(lambda x: x.to(device()))


def one_pass(base: nn.Module, *loaders: Any) -> Callable[[], None]:
    """A plain pass over the loaders, ready to be timed. On a GPU it has run once, which loads the base's kernels."""
    base = copy.deepcopy(base).to(device())

    @torch.no_grad()
    def run() -> None:
        for loader in loaders:
            for batch in loader:
                inputs_of(batch, base).run(base)

    if device().type != "cpu":
        run()
    return run


def with_lora(base: nn.Module, blocks: list[str]) -> nn.Module:
    import peft

    linear = [name for name, layer in base.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    targets = [name for name in linear if name.startswith(tuple(f"{block}." for block in blocks))]
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=8, lora_alpha=8, target_modules=targets)).eval()


class Plain(L.LightningModule):
    """Runs all of ``base`` at each step, and reads one layer with a forward hook. ``rate`` is that of its adapters."""

    def __init__(self, base: nn.Module, tap: str, head: lx.Extension, rate: float = 0.0) -> None:
        super().__init__()
        self.base, self.head, self.rate = base, head, rate
        self.inner = [base.get_base_model() if hasattr(base, "get_base_model") else base]
        self.inner[0].get_submodule(layer_of(tap)).register_forward_hook(
            lambda layer, args, output: setattr(self, "seen", first_tensor(args if tap.endswith(INPUT) else output))
        )

    def forward(self, batch: Any) -> Tensor:
        inputs = IO.get_inputs(batch, self.inner[0])
        with torch.set_grad_enabled(self.rate > 0 and torch.is_grad_enabled()):
            inputs.run(self.base)
        return self.head(self.head.prepare([self.seen], inputs.mask), inputs.mask)

    def training_step(self, batch: Any) -> Tensor:
        return F.cross_entropy(self(batch), IO.get_target(batch))

    def validation_step(self, batch: Any) -> None:
        target = IO.get_target(batch)
        self.log("val/accuracy", (self(batch).argmax(1) == target).float().mean(), batch_size=len(target))

    def configure_optimizers(self) -> Any:
        adapted = [p for p in self.base.parameters() if p.requires_grad and self.rate]
        groups = [(list(self.head.parameters()), self.head.lr), (adapted, self.rate)]
        return optimizers.configure(self.trainer, groups, None, None)
