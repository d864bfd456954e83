"""Feature rows that may be too many for memory, and may be spread over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..errors import ExtendError
from ..graph.float64 import where_float64_is
from ..graph.modes import full_precision

CHUNK = 2**20  # A chunk of so many numbers stays in a CPU's cache between the forward and the backward product.
GPU_CHUNKS = 32  # A GPU takes so many of those at once.
FEWEST_CHUNK_ROWS = 256
SAMPLE_ROWS = 256  # Rough statistics come from at least so many rows.
MEDIAN_ROWS = 15


class Rows:
    """One rank's share of the features, (examples, width). Every rank must make the same calls.

    Sums over them need float64, so they move to the host from a device that lacks it.
    """

    def __init__(self, features: Tensor, distributed: bool = False) -> None:
        if features.ndim != 2:
            raise ExtendError(f"The features must be (examples, width), not {tuple(features.shape)}. Pool or flatten.")
        self.features = where_float64_is(features.detach())
        self.device = self.features.device
        self.distributed = distributed
        self.origin: Tensor | None = None  # If it is set, every row is read with this taken away.
        self.dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
        self.width = features.shape[1]
        self.total = int(self.sum(torch.tensor(len(features))))
        if not self.total:
            raise ExtendError("There are no examples to fit. Check that the data are not empty.")

    def __len__(self) -> int:
        return len(self.features)

    def parts(self, outputs: int = 0) -> Iterator[slice]:
        """Slices of few enough rows that they, and ``outputs`` numbers for each, take little memory."""
        numbers = CHUNK if self.device.type == "cpu" else CHUNK * GPU_CHUNKS
        size = max(FEWEST_CHUNK_ROWS, numbers // max(self.width, outputs, 1))
        for start in range(0, len(self), size):
            yield slice(start, start + size)

    def chunks(self, outputs: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Each of the ``parts``, with its rows."""
        for part in self.parts(outputs):
            yield part, self._read(self.features[part])

    def select(self, positions: Tensor) -> Tensor:
        """A copy of the rows at these positions."""
        return self._read(self.features.index_select(0, positions))

    def sample(self) -> Tensor:
        """A few hundred of this rank's rows, evenly spaced."""
        return self._read(self.features[:: max(1, len(self) // SAMPLE_ROWS)])

    def _read(self, features: Tensor) -> Tensor:
        features = features.to(self.dtype)
        return features if self.origin is None else features - self.origin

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
        sizes = torch.zeros(dist.get_world_size(), dtype=torch.long)
        sizes[dist.get_rank()] = len(value)
        sizes = self.sum(sizes)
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
        bad_chunk = next(((part, x) for part, x in self.chunks() if not x.sum().isfinite()), None)
        where = ""
        if bad_chunk is not None:
            part, x = bad_chunk
            bad_rows = (~x.sum(1).isfinite()).nonzero()
            if len(bad_rows):
                where = f", first in row {part.start + int(bad_rows[0])}"
        self.require(
            bad_chunk is None,
            f"The features hold NaN or infinite values{where}. Check the inputs, and the model's precision: "
            "float16 overflows easily.",
        )

    @cached_property
    def rough_variance(self) -> Tensor:
        """Each feature's variance in the ``sample``, where no outlier counts for more than ten large rows."""
        x = self.sample()
        few = x[:: max(1, len(x) // MEDIAN_ROWS)]
        median = few.sort(0).values[(len(few) - 1) // 2]  # CUDA refuses median(0) under deterministic=True.
        squares = (x - median).square_()
        size = squares.sum(1)
        counts_for = (10 * size.quantile(0.9) / size).nan_to_num(1).clamp(max=1)
        return counts_for @ squares / len(x)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean and variance."""
        total = torch.zeros(self.width, dtype=torch.float64, device=self.device)
        for _, x in self.chunks():
            total += x.sum(0)
        mean = (self.sum(total) / self.total).to(self.dtype)
        squares = torch.zeros_like(total)
        for _, x in self.chunks():
            squares += (x - mean).square_().sum(0)
        return mean, (self.sum(squares) / self.total).to(self.dtype)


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
    with torch.inference_mode(False), torch.no_grad(), full_precision(features):
        yield


def as_linear(weight: Tensor, bias: Tensor, l2: float, kind: type[nn.Linear] = nn.Linear) -> nn.Linear:
    # It is built on the meta device, as initialising it would draw from the caller's random numbers.
    layer = kind(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.clone(memory_format=torch.contiguous_format))
    layer.l2 = l2  # type: ignore[assignment]
    return layer
