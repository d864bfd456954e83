"""Running a batch in the shape that is quickest, where a row's result does not depend on its batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..batches import Inputs
from ..graph.products import quick
from ..logs import Fallbacks
from .padding import along_tokens, unpadded_lengths
from .row_check import RowPlan, Work, described, find_plan, has_rows, is_out_of_memory
from .store import sent_to

Row = tuple[list[Tensor], int]  # The results of a piece, and the row's position in them.
PIECE = 2**21  # Input numbers in one call on a CPU. More only raises the peak of memory.

# What one more call of the model costs, in tokens.
CALL_COST_PER_CPU_THREAD = 48
CALL_COST_ON_GPU = 8192


class Rowwise:
    """Splits a batch into pieces without needless padding, and gives a CPU its quickest layout and kernels.

    That changes a result by rounding only. Until ``verify`` has shown so, batches run as they are.

    Args:
        learns: Whether the work keeps its activations for a backward pass, so that smaller pieces save no memory.

    Attributes:
        plan: What ``verify`` found.
        apart: Whether a row gives the same result in any batch.
        reshapes: Whether batches are split and trimmed.
    """

    def __init__(self, work: Work, learns: bool = False) -> None:
        self.work = work
        self.learns = learns
        self.plan = RowPlan()
        self.apart = False
        self.reshapes = False
        self._linears: list[nn.Linear] = []
        self._name = "regrouping the rows above the adapters" if learns else "caching and regrouping training rows"
        self._fallbacks = Fallbacks()

    def verify(self, model: nn.Module, example: Inputs, work: Work, masks_padding: bool) -> None:
        """``work`` runs ``model``. It gives our results first, then any that padding or the batch must not change.

        ``example`` is a whole batch, from which two telling rows are picked.
        """
        plan = find_plan(model, example, work, masks_padding, self._name)
        self.plan = plan or RowPlan()
        self.apart = self.reshapes = plan is not None
        self._linears = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.weight.is_cpu]

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        if not self.apart:
            return self.work(inputs)
        lengths = self.lengths(host)
        if lengths is None:
            reason = "they hold more than numbers and tensors with a row for each example, laid out as in the first"
            self._fallbacks.give_up(f"{self._name} in some batches", reason)
            return self.work(inputs)

        pieces = self.pieces(inputs, lengths, list(range(len(lengths))))
        if len(pieces) == 1 and not self.plan.along:
            _, results = pieces[0]
            return [result.contiguous() for result in results]
        found = {row: (results, position) for rows, results in pieces for position, row in enumerate(rows)}
        joined = self.join([found[row] for row in sorted(found)], lengths, inputs.tensors[0].device, inputs.width)
        return self.work(inputs) if joined is None else joined

    def drops_padding(self, host: Inputs) -> bool:
        """Whether all of a batch's padding is left out of its rows."""
        return host.mask is not None and self.lengths(host) == host.mask.count_nonzero(-1).tolist()

    def lengths(self, host: Inputs) -> list[int] | None:
        """Each row's tokens up to its right padding, or zeros if padding matters. None if there are no such rows."""
        if not has_rows(host) or not all(isinstance(leaf, int | float | None) for leaf in host.others):
            return None
        along = self.plan.along
        if not along:
            return [0] * host.size
        mask = host.mask
        if mask is None or len(host.tensors) != len(along):
            return None
        if any(tensor.shape[1:2] != mask.shape[1:] for tensor in along_tokens(host, along)):
            return None
        return unpadded_lengths(host, along)

    def pieces(self, inputs: Inputs, lengths: list[int], rows: list[int]) -> list[tuple[list[int], list[Tensor]]]:
        """The results for some rows of a batch, each piece with the rows that it holds."""
        failure = None
        if self.reshapes:
            try:
                return self._reshaped(inputs, lengths, rows)
            except Exception as error:  # The user's model may need lengths that the trial did not have.
                if is_out_of_memory(error):
                    raise
                failure = described(error)
        results = self.work(inputs if len(rows) == inputs.size else inputs.rows(rows))
        if failure is not None:  # The rows ran as they came, so the fault lay in the pieces.
            self.reshapes = False
            self._fallbacks.give_up("running batches in pieces", f"the model raised {failure} on one")
        return [(rows, results)]

    def kernels(self) -> AbstractContextManager[object]:
        """The quickest for this work. A backward pass needs them too, as checkpointing repeats the forward."""
        return quick(self._linears if self.reshapes else [])

    def join(self, rows: Sequence[Row], lengths: list[int], device: torch.device, width: int) -> list[Tensor] | None:
        """The rows as a batch, with token axes padded with zeros to ``width``. None if their shapes prove to differ."""
        batch = []
        first_results, _ = rows[0]
        for index in range(len(first_results)):
            parts = [results[index][position] for results, position in rows]
            has_tokens = bool(self.plan.along) and self.plan.tokens[index]
            if len({part.shape[1:] if has_tokens else part.shape for part in parts}) > 1:
                self.apart = False
                self._fallbacks.give_up(self._name, "the shape of a row's result depends on its batch")
                return None
            if len({part.device for part in parts}) > 1:
                parts = [sent_to(part, device) for part in parts]
            joined = _padded(parts, lengths, width) if has_tokens else torch.stack(parts)
            batch.append(sent_to(joined.contiguous(), device))
        return batch

    def _reshaped(self, inputs: Inputs, lengths: list[int], rows: list[int]) -> list[tuple[list[int], list[Tensor]]]:
        pieces = []
        with self.kernels():
            for group in _groups(inputs, lengths, rows, small=not self.learns):
                longest = max(lengths[row] for row in group)
                pieces.append((group, self.work(self.plan.piece(inputs, group, longest))))
        return pieces


def _padded(parts: list[Tensor], lengths: list[int], width: int) -> Tensor:
    """``pad_sequence`` pads to the longest row, so a row of the whole width is added and then taken off."""
    trimmed = [part[:length] for part, length in zip(parts, lengths, strict=True)]
    whole_width = parts[0].new_zeros(width, *parts[0].shape[1:])
    return pad_sequence([*trimmed, whole_width], batch_first=True)[:-1]


def _groups(inputs: Inputs, lengths: list[int], rows: list[int], small: bool) -> list[list[int]]:
    """Rows of like length together, wherever that saves more padding than one more call costs."""
    on_cpu = inputs.tensors[0].is_cpu
    call_cost = CALL_COST_PER_CPU_THREAD * torch.get_num_threads() if on_cpu else CALL_COST_ON_GPU
    most_rows = len(rows)
    if on_cpu and small:
        numbers = max(1, sum(tensor.numel() for tensor in inputs.tensors))
        most_rows = max(2, PIECE * inputs.size // numbers)

    def split(by_length: list[int]) -> list[list[int]]:
        longest = lengths[by_length[-1]]
        # Running the first ``count`` rows apart saves each of them the tokens up to the longest row.
        saved, count = max(((longest - lengths[row]) * count, count) for count, row in enumerate(by_length, 1))
        if saved <= call_cost:
            if len(by_length) <= most_rows:
                return [sorted(by_length)]
            count = len(by_length) // 2
        return split(by_length[:count]) + split(by_length[count:])

    return split(sorted(rows, key=lengths.__getitem__))
