"""Rows on serving, memory, scale and start-up. Memory is read from Linux's /proc."""

import resource
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_extend as lx

from ..draws import device, trainer
from .clock import timed
from .recipes import IO, Plain, inputs_of, with_lora
from .subjects import CLASSES, SUBJECTS


@torch.no_grad()
def serving(data: Path, model: str, rows: int) -> dict[str, Any]:
    subject = SUBJECTS[model](data, rows)
    batches = [inputs_of(batch, subject.base) for batch in subject.val]
    module = lx.AddOutput(subject.base, CLASSES, "multiclass", extension=lx.LoRA(subject.top))
    with torch.enable_grad():
        trainer(max_steps=1).fit(module, subject.train)
    ours = module.export().to(device())
    peer: Any = with_lora(subject.base, subject.top).to(device())

    def off_then_on(inputs: Any) -> None:
        with peer.disable_adapter():
            inputs.run(peer)
        inputs.run(peer)

    times = [(timed(lambda x=x: x.run(ours)), timed(lambda x=x: off_then_on(x))) for x in batches * 3]
    return {"times faster": statistics.median(b.seconds / a.seconds for a, b in times)}


def _tensor_peak(run: Callable[[], Any], base: nn.Module) -> float:
    """MiB of tensors alive at once during ``run``, from the allocator's own events, and one copy of the weights."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    alive = accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return (max(alive) + sum(value.nbytes for value in base.state_dict().values())) / 2**20


def side_memory(data: Path, model: str, rows: int) -> dict[str, Any]:
    """Two steps, the second with the optimizer's state, on one batch of ``rows``. The cache is on disk."""
    subject = SUBJECTS[model](data, rows, side=224)
    loader = DataLoader([subject.train.collate_fn(subject.train.dataset)], batch_size=None)
    module = lx.AddOutput(subject.base, CLASSES, "multiclass", extension=lx.SideNetwork(), memory=0)
    ours = _tensor_peak(lambda: trainer(max_epochs=2).fit(module, loader), subject.base)
    example = IO.get_inputs(next(iter(loader)), subject.base)
    head = lx.AddOutput(subject.base, CLASSES, "multiclass", extension=lx.Head(subject.features), example=example)
    plain = Plain(subject.base.train(), subject.features, head.extension, rate=5e-5)
    usual = _tensor_peak(lambda: trainer(max_epochs=2).fit(plain, loader), subject.base)
    return {"MiB, ours and fine-tuning": [ours, usual], "share saved": 1 - ours / usual}


def _own_memory() -> float:
    """GiB that the system could not take back: mapped files are left out."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 2**20


def _peak(work: Callable[[], Any]) -> float:
    """How far memory rose during the work."""
    readings, done = [_own_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(_own_memory())

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return max(readings) - readings[0]


class _Clusters(Dataset[Any]):
    """Batches of 1,000 points, drawn as they are read, around 1,001 centres."""

    def __init__(self, rows: int, seed: int) -> None:
        self.rows, self.seed = rows, seed
        self.centres = torch.randn(1001, 512, generator=torch.Generator().manual_seed(0)) / 4

    def __len__(self) -> int:
        return self.rows // 1000

    def __getitem__(self, index: int) -> Any:
        generator = torch.Generator().manual_seed(self.seed + index)
        labels = torch.randint(1001, (1000,), generator=generator)
        return self.centres[labels] + torch.randn(1000, 512, generator=generator), labels


def scale(data: Path, model: str, rows: int) -> dict[str, Any]:
    """One more class beside 1,000, on 512 features, with a budget of 1 GiB."""
    train, base, run = _Clusters(rows, 1), nn.Sequential(nn.Identity(), nn.Linear(512, 1000)), trainer()
    base[1].weight.data, base[1].bias.data = train.centres[:1000], -train.centres[:1000].square().sum(1) / 2
    loaders, seconds = [DataLoader(part, batch_size=None) for part in (train, _Clusters(10_000, 10**6))], []
    peak = _peak(lambda: seconds.append(timed(lambda: run.fit(lx.AddClasses(base, ["new"], memory=1), *loaders))))
    return {"seconds": seconds[0].seconds, "GiB": peak, "accuracy": float(run.callback_metrics["val/accuracy"])}


def importing(data: Path, model: str, rows: int) -> dict[str, Any]:
    def seconds(code: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-c", code], check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    bare = "import lightning_extend as lx"
    codes = ["import lightning", bare, f"{bare}; lx.AddClasses, lx.Cannibalisation, lx.LogitDrift"]
    peer, alone, used = (min(column) for column in zip(*([seconds(c) for c in codes] for _ in range(3)), strict=True))
    return {"seconds": alone, "share of import lightning": alone / peer, "share with first use": used / peer}
