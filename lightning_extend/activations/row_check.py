"""Finds out whether a row gives the same result in any batch, and in which shapes it may be run."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..batches import Inputs
from ..graph.digest import digest
from ..graph.modes import full_precision
from ..graph.state import restoring
from ..logs import give_up
from .padding import along_tokens, padded_trial

Work = Callable[[Inputs], list[Tensor]]

# The relative change of a result that rounding explains. A GPU's float32 products may keep only ten bits.
HALF_PRECISION_TOLERANCE = 5e-2
GPU_TOLERANCE = 1e-2
CPU_TOLERANCE = 1e-3
CLEARLY_SMALLER = 0.75  # One trial row's largest value is at most this share of the other's.


@dataclass(frozen=True)
class RowPlan:
    """How rows may be run apart from their batch.

    Attributes:
        along: Which inputs have a token axis whose right padding does not matter. Empty if none has.
        channels_last: Whether images may have that layout.
        tokens: Which results have the token axis.
    """

    along: tuple[bool, ...] = ()
    channels_last: bool = False
    tokens: tuple[bool, ...] = ()

    def piece(self, inputs: Inputs, rows: list[int], length: int) -> Inputs:
        """A copy of those rows, with ``length`` tokens."""
        with_tokens = {id(tensor) for tensor in along_tokens(inputs, self.along)}
        trimmed = inputs.map(lambda tensor: tensor[:, :length] if id(tensor) in with_tokens else tensor)
        # A list of positions would have to be copied to a GPU, which waits for it.
        is_run = rows == list(range(rows[0], rows[-1] + 1))
        return trimmed.rows(slice(rows[0], rows[-1] + 1) if is_run else rows).map(self._laid_out)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if self.channels_last and _is_image(tensor):
            return tensor.clone(memory_format=torch.channels_last)
        return tensor.clone(memory_format=torch.contiguous_format)


class _UnsafeError(Exception):
    """A plan failed its trial. The message is a clause that says why."""


def find_plan(model: nn.Module, batch: Inputs, work: Work, masks_padding: bool, what: str) -> RowPlan | None:
    """The quickest plan that changes no result beyond rounding, or None. What had to be given up is logged.

    Args:
        work: Runs ``model``.
        masks_padding: Whether the reader of a result with a token axis ignores its padding.
        what: The name, for the log, of all that a plan allows.
    """
    if not has_rows(batch):
        give_up(what, "one of the inputs does not have a row for each example")
        return None

    failures: dict[RowPlan, str] = {}
    for candidate in _candidates(batch):
        try:
            plan = _tried(candidate, model, batch, work)
        except _UnsafeError as failure:
            failures[candidate] = str(failure)
            continue
        if masks_padding or not any(plan.tokens):
            _report_slower_plan(plan, failures)
            return plan
    give_up(what, failures[RowPlan()])
    return None


def has_rows(inputs: Inputs) -> bool:
    size = inputs.size
    return all(tensor.ndim and len(tensor) == size for tensor in inputs.tensors)


def is_out_of_memory(error: Exception) -> bool:
    """Torch has a class for it on CUDA only. On a CPU and on MPS it raises a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(x in str(error) for x in ("out of memory", "can't allocate memory"))


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line})"


def _candidates(batch: Inputs) -> Iterator[RowPlan]:
    """From the quickest to the plainest."""
    token_axes: list[tuple[bool, ...]] = [()]
    if _is_padded_text(batch):
        token_axes.insert(0, tuple(tensor.ndim > 1 and tensor.shape[1] == batch.width for tensor in batch.tensors))
    has_images = any(_is_image(tensor) for tensor in batch.tensors)
    for along in token_axes:
        if has_images:
            yield RowPlan(along, channels_last=True)
        yield RowPlan(along)


def _report_slower_plan(plan: RowPlan, failures: dict[RowPlan, str]) -> None:
    for candidate, reason in failures.items():
        if candidate.along and not plan.along and not candidate.channels_last:
            give_up("leaving out the padding", reason)
        elif candidate.along == plan.along and not plan.channels_last:
            give_up("the channels-last layout", reason)


def _tried(candidate: RowPlan, model: nn.Module, batch: Inputs, work: Work) -> RowPlan:
    """The candidate, with what the trial showed of its results."""
    trial, length = _trial_batch(batch, candidate)
    # Padding can matter by less than half precision rounds, so it is tried without autocast.
    exact = full_precision(batch.tensors[0]) if candidate.along else nullcontext()
    # Without a known padding either row may be the one that the other stretches.
    rows = [0] if candidate.along else [0, 1]
    failure = None
    layers = list(model.modules())
    with restoring(model), exact:
        tolerance = _tolerance(model, batch.tensors[0])
        try:
            together = work(trial.map(torch.clone))
            alone = [work(candidate.piece(trial, [row], length)) for row in rows]
        except Exception as error:  # The user's model may need one length, layout or batch size, and raise anything.
            if is_out_of_memory(error):
                raise
            failure = f"the model raised {described(error)} on trial rows"
        if list(model.modules()) != layers:  # BigBird does so on a short text.
            failure = "the model replaced some of its own layers on trial rows"
    if failure is not None:
        raise _UnsafeError(failure)

    tokens = tuple(whole.shape[1:] != own.shape[1:] for whole, own in zip(together, alone[0], strict=True))
    for row, results in zip(rows, alone, strict=True):
        for whole, own, has_tokens in zip(together, results, tokens, strict=True):
            if whole.shape[:1] != (2,) or (has_tokens and not (candidate.along and whole.shape[1] == trial.width)):
                raise _UnsafeError("the shape of a row's result depends on its batch")
            _check_same(whole[[row], :length] if has_tokens else whole[[row]], own, tolerance)
    return replace(candidate, tokens=tokens)


def _check_same(in_batch: Tensor, alone: Tensor, tolerance: float) -> None:
    if in_batch.shape != alone.shape:
        raise _UnsafeError("the shape of a row's result depends on its batch")
    in_batch = in_batch.cpu().double()
    if not in_batch.isfinite().all():
        raise _UnsafeError("the results on trial rows are not finite")
    if not (in_batch - alone.cpu()).norm() <= tolerance * in_batch.norm():
        raise _UnsafeError("a row gives another result alone than in a batch")


def _trial_batch(batch: Inputs, candidate: RowPlan) -> tuple[Inputs, int]:
    """Two rows that differ, the first with the smaller values; and its length, if the candidate trims padding.

    Copies would agree under batch statistics, and rows with the same largest value under ``x / x.max()``.
    """
    trial = _unlike_pair(batch)
    length = 0
    if candidate.along:
        trial, length = padded_trial(trial, candidate.along)
    first, second = _peaks(trial).tolist()
    if first > CLEARLY_SMALLER * second:
        trial = _with_first_row_halved(trial, _is_continuous)
    if _row_key(trial, 0) == _row_key(trial, 1):
        trial = _with_first_row_halved(trial, lambda tensor: tensor.dtype != torch.bool)
    if _row_key(trial, 0) == _row_key(trial, 1):
        raise _UnsafeError("the first batch has no two different rows that could show a dependence on the batch")
    return trial, length


def _unlike_pair(batch: Inputs) -> Inputs:
    peaks = _peaks(batch)
    # Of texts, the shortest supplies real padding.
    ranking = batch.named("attention_mask").count_nonzero(1) if _is_padded_text(batch) else peaks
    first = int(ranking.argmin())
    first_key = _row_key(batch, first)
    by_peak = peaks.argsort(descending=True, stable=True).tolist()
    second = next((row for row in by_peak if _row_key(batch, row) != first_key), first)
    return batch.rows([first, second])


def _peaks(inputs: Inputs) -> Tensor:
    """Each row's largest absolute value in the first continuous input. Ones if there is none."""
    for tensor in inputs.tensors:
        if tensor is not inputs.mask and _is_continuous(tensor) and tensor.numel():
            return tensor.detach().reshape(len(tensor), -1).abs().amax(1).cpu().double()
    return torch.ones(inputs.size, device="cpu")


def _with_first_row_halved(pair: Inputs, chosen: Callable[[Tensor], bool]) -> Inputs:
    """Halving keeps a value in nearly any range that a model may demand."""

    def halved(tensor: Tensor) -> Tensor:
        if tensor is pair.mask or not chosen(tensor):
            return tensor
        return torch.cat([tensor[:1] / 2 if tensor.is_floating_point() else tensor[:1] // 2, tensor[1:]])

    return pair.map(halved)


def _row_key(inputs: Inputs, row: int) -> str:
    return digest(tensor[row] for tensor in inputs.tensors)


def _is_continuous(tensor: Tensor) -> bool:
    """Whether it holds measurements or pixels, and no ids."""
    return tensor.is_floating_point() or tensor.dtype == torch.uint8


def _is_padded_text(inputs: Inputs) -> bool:
    return inputs.mask is not None and inputs.mask.ndim == 2 and inputs.width > 1


def _is_image(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.ndim == 4 and tensor.is_floating_point() and 1 < tensor.shape[1] <= tensor.shape[3]


def _tolerance(model: nn.Module, like: Tensor) -> float:
    has_half_weights = any(parameter.itemsize < 4 for parameter in model.parameters())
    if has_half_weights or torch.is_autocast_enabled(like.device.type):
        return HALF_PRECISION_TOLERANCE
    return CPU_TOLERANCE if like.is_cpu else GPU_TOLERANCE
