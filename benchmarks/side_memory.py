"""Peak memory of a training run: SideNetwork against fine-tuning everything.

python -m benchmarks.side_memory [--batch N]
"""

import argparse
import logging
from functools import partial
from itertools import accumulate
from typing import Any

import lightning as L
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extend as lx

MODELS = ("resnet18", "resnet50", "vit_small_patch16_224")
STEPS = 2  # the second has the optimizer's state


def peak(run: Any, base: nn.Module) -> float:
    """MiB of tensors alive at once during ``run``, from the allocator's own events, and one copy of the weights."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    alive = accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return (max(alive) + sum(value.nbytes for value in base.state_dict().values())) / 2**20


def fine_tuning(base: nn.Module, batch: tuple[Tensor, Tensor]) -> float:
    optimizer = torch.optim.AdamW(base.train().parameters(), fused=True)

    def run() -> None:
        for _ in range(STEPS):
            F.cross_entropy(base(batch[0]), batch[1]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return peak(run, base)


def side_network(base: nn.Module, batch: tuple[Tensor, Tensor]) -> float:
    """The whole of ``fit``, with the base run at each step: a cache would trade memory for time."""
    module = lx.AddOutput(base, 10, "multiclass", extension=lx.SideNetwork(), cache=False)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=STEPS, accelerator="cpu", enable_model_summary=False, **quiet)
    return peak(lambda: trainer.fit(module, DataLoader([batch], batch_size=None)), base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    batch = torch.randn(options.batch, 3, 224, 224), torch.arange(options.batch) % 10
    for name in MODELS:
        base = timm.create_model(name, num_classes=10).eval()
        floor = peak(partial(torch.no_grad()(base), batch[0]), base)
        side, full = side_network(base, batch), fine_tuning(base, batch)
        print(
            f"{name}, MiB: inference {floor:.0f}, fine-tuning {full:.0f}, side {side:.0f} ({1 - side / full:.0%} less)"
        )


if __name__ == "__main__":
    main()
