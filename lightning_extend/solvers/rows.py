"""Feature rows that may be too many for memory, and may be spread over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..errors import ExtendError

CHUNK = 2**20  # numbers in one chunk on a CPU: it stays in cache between the forward and the backward product


class Rows:
    """One rank's share of the features, (examples, width). Every rank must make the same calls."""

    def __init__(self, features: Tensor, distributed: bool = False) -> None:
        if features.ndim != 2:
            raise ExtendError(f"The features must be (examples, width), not {tuple(features.shape)}. Pool or flatten.")
        self.features, self.device, self.distributed = features.detach(), features.device, distributed
        self.dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
        self.width = features.shape[1]
        self.total = int(self.sum(torch.tensor(len(features))))
        if not self.total:
            raise ExtendError("There are no examples to fit. Check that the data are not empty.")

    def __len__(self) -> int:
        return len(self.features)

    def chunks(self, outputs: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Slices and their rows, few enough that the rows and ``outputs`` numbers for each take little memory."""
        size = max(256, CHUNK * (1 if self.device.type == "cpu" else 32) // max(self.width, outputs, 1))
        for start in range(0, len(self), size):
            yield slice(start, start + size), self.features[start : start + size].to(self.dtype)

    def sum(self, value: Tensor) -> Tensor:
        """The sum over ranks."""
        if not self.distributed:
            return value
        shared = value.to("cuda" if dist.get_backend() == "nccl" else value.device, copy=True).contiguous()
        dist.all_reduce(shared)
        return shared.to(value.device)

    def gather(self, value: Tensor) -> tuple[Tensor, slice]:
        """The ranks' values end to end, and where this rank's are."""
        if not self.distributed:
            return value, slice(None)
        sizes = self.sum(len(value) * (torch.arange(dist.get_world_size()) == dist.get_rank()))
        start = int(sizes[: dist.get_rank()].sum())
        mine = slice(start, start + len(value))
        joined = value.new_zeros(int(sizes.sum()), *value.shape[1:])
        joined[mine] = value
        return self.sum(joined), mine

    def require(self, condition: bool | Tensor, message: str) -> None:
        """Raises on every rank if the condition fails on one, so that none is left waiting."""
        if self.sum(torch.tensor(int(not condition))):
            raise ExtendError(message)

    def aligned(self, name: str, values: Tensor) -> Tensor:
        """``values`` on the features' device, if there is one for each row."""
        values = torch.as_tensor(values).detach()
        message = f"{name} has the shape {tuple(values.shape)}, but there are {len(self)} examples. Give one for each."
        self.require(values.shape[:1] == (len(self),), message)
        return values.to(self.device)

    def require_finite(self) -> None:
        # A sum is finite only if its terms are, and costs far less than testing each of them.
        bad = [part.start + (~x.sum(1).isfinite()).nonzero() for part, x in self.chunks() if not x.sum().isfinite()]
        where = f", first in row {int(bad[0][0])}" if bad and len(bad[0]) else ""
        self.require(
            not bad,
            f"The features hold NaN or infinite values{where}. Check the inputs, and the model's precision: "
            "float16 overflows easily.",
        )

    @cached_property
    def rough_variance(self) -> Tensor:
        """Each feature's, in a few hundred of this rank's rows, of which no outlier counts for more than ten."""
        x = self.features[:: max(1, len(self) // 256)].to(self.dtype)
        squares = (x - x[:: max(1, len(x) // 15)].median(0).values).square_()
        total = squares.sum(1)
        return (10 * total.quantile(0.9) / total).nan_to_num(1).clamp(max=1) @ squares / len(x)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean and variance."""
        zero = torch.zeros(self.width, dtype=torch.float64, device=self.device)
        mean = (self.sum(sum((x.sum(0) for _, x in self.chunks()), zero)) / self.total).to(self.dtype)
        squares = self.sum(sum(((x - mean).square_().sum(0) for _, x in self.chunks()), zero))
        return mean, (squares / self.total).to(self.dtype)


@dataclass
class Columns:
    """Targets as (examples, targets) with zeros for the missing ones, and where they are known."""

    values: Tensor
    known: Tensor

    @classmethod
    def of(cls, rows: Rows, targets: Tensor, dtype: torch.dtype) -> "Columns":
        targets = rows.aligned("targets", targets).to(dtype)
        targets = targets[:, None] if targets.ndim == 1 else targets.flatten(1)
        rows.require(not targets.isinf().any(), "A target is infinite. Mark a missing one with NaN.")
        known = ~targets.isnan()
        empty = (rows.sum(known.sum(0)) == 0).nonzero().flatten().tolist()
        if empty:
            raise ExtendError(f"Target {empty[0]} is missing (NaN) in every example. Label some, or leave it out.")
        return cls(targets.nan_to_num(0), known)


def shares(rows: Rows, weight: Tensor | None, known: Tensor) -> Tensor:
    """The weights as (targets, examples), summing to one for each target over all ranks."""
    share = known.to(rows.dtype)
    if weight is not None:
        weight = rows.aligned("weight", weight).to(rows.dtype)
        fits = weight.shape[1:] in ((), (1,), known.shape[1:])
        rows.require(fits, f"weight has the shape {tuple(weight.shape)}. Give one number for each example.")
        rows.require((weight.isfinite() & (weight >= 0)).all(), "A weight is negative, NaN or infinite. Correct it.")
        share = share * (weight[:, None] if weight.ndim == 1 else weight)
    total = rows.sum(share.sum(0, dtype=torch.float64))
    if not total.all():
        raise ExtendError("Every weight is zero, so there is nothing to fit. Give some examples a positive weight.")
    return (share / total.to(rows.dtype)).T.contiguous()


@contextmanager
def solving(features: Tensor, l2: float | None) -> Iterator[None]:
    """Full precision and ordinary tensors, whatever mode the caller is in."""
    if l2 is not None and not 0 <= l2 < float("inf"):
        raise ExtendError(f"l2 is {l2}. Give a penalty of zero or more, or None to cross-validate it.")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        yield


def as_linear(weight: Tensor, bias: Tensor, l2: float) -> nn.Linear:
    # Built on the meta device, as initialising it would draw from the caller's random numbers.
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = (nn.Parameter(x.clone(memory_format=torch.contiguous_format)) for x in (weight, bias))
    layer.l2 = l2  # type: ignore[assignment]
    return layer
