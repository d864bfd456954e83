"""Running a batch in the shape that is quickest, where a row's result does not depend on its batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..batches import Inputs
from ..graph.modes import full_precision, restored
from ..graph.products import quick
from .padding import ends, trial

Work = Callable[[Inputs], list[Tensor]]
Row = tuple[list[Tensor], int]  # the results of a piece, and the row's position in them
PIECE = 2**21  # input numbers in one call on a CPU: more only raises the peak of memory
CALL = {"cpu": 48, "other": 8192}  # what one more call costs, in tokens; on a CPU, for each thread


class Rowwise:
    """Splits a batch into pieces without needless padding, and gives a CPU its quickest layout and kernels.

    That changes a result by rounding only. Until ``verify`` has shown so, batches run as they are.

    Attributes:
        apart: Whether a row gives the same result in any batch.
        reshapes: Whether batches are split and trimmed.
        along: Which inputs have a token axis whose right padding does not matter. Empty if none has.
        tokens: Which results have that axis.
    """

    def __init__(self, work: Work, learns: bool = False) -> None:
        """Work that ``learns`` keeps its activations for the backward pass, so smaller pieces save it no memory."""
        self.work, self.learns = work, learns
        self.apart = self.reshapes = self._channels_last = False
        self._linears: list[nn.Linear] = []
        self.along: list[bool] = []
        self.tokens: list[bool] = []

    def verify(self, model: nn.Module, example: Inputs, work: Work, masks_padding: bool) -> None:
        """``work`` runs ``model``. It gives our results first, then any that padding or the batch must not change."""
        self.apart, self.along, example = False, [], example.example()
        if any(x.ndim == 0 or len(x) != example.size for x in example.tensors):
            return
        self._linears = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.weight.is_cpu]
        masked = example.mask is not None and example.mask.ndim == 2 and example.width > 1
        along = [x.ndim > 1 and x.shape[1] == example.width for x in example.tensors]
        for self.along in [along, []] if masked else [[]]:
            for self._channels_last in dict.fromkeys([any(map(_is_image, example.tensors)), False]):
                # Padding can matter by less than half precision rounds, so it is tried without autocast.
                exact = full_precision(example.tensors[0]) if self.along else nullcontext()
                # The base's own code may need one length, layout or size of batch, or swap its layers on a short text.
                with restored(model) as changed, suppress(Exception), exact:
                    same = self._same_alone(example, work, _tolerance(model, example.tensors[0]))
                    self.apart = same and (masks_padding or not any(self.tokens))
                self.apart = self.reshapes = self.apart and not changed
                if self.apart:
                    return

    def _same_alone(self, example: Inputs, work: Work, tolerance: float) -> bool:
        batch, length = trial(example, self.along) if self.along else (example, 0)
        together = work(batch.map(torch.clone))
        # Without a known padding either row may be the one that the other stretches.
        for row in [0] if self.along else [0, 1]:
            alone = work(self._piece(batch, [row], length))
            self.tokens = [a.shape[1:] != b.shape[1:] for a, b in zip(together, alone, strict=True)]
            for a, b, cut in zip(together, alone, self.tokens, strict=True):
                own = (a[[row], :length] if cut else a[[row]]).double()
                fits = own.shape == b.shape and (not cut or a.shape[1] == batch.width)
                if not (fits and (own - b).norm() <= tolerance * own.norm()):
                    return False
        return True

    def drops_padding(self, host: Inputs) -> bool:
        """Whether all of a batch's padding is left out of its rows."""
        return host.mask is not None and self.lengths(host) == host.mask.count_nonzero(-1).tolist()

    def lengths(self, host: Inputs) -> list[int] | None:
        """Each row's tokens up to its right padding, or zeros if padding matters. None if there are no such rows."""
        size, tensors, mask = host.size, host.tensors, host.mask
        if any(x.ndim == 0 or len(x) != size for x in tensors):
            return None
        if not all(isinstance(leaf, int | float | None) for leaf in host.others):
            return None
        if not self.along:
            return [0] * size
        if mask is None or len(tensors) != len(self.along):
            return None
        cut = (x for x, along in zip(tensors, self.along, strict=True) if along)
        return ends(host, self.along) if all(x.shape[1:2] == mask.shape[1:] for x in cut) else None

    def pieces(self, inputs: Inputs, lengths: list[int], rows: list[int]) -> list[tuple[list[int], list[Tensor]]]:
        """The results for some rows of a batch, each piece with the rows that it holds."""
        if self.reshapes:
            try:
                groups = _groups(inputs, lengths, rows, small=not self.learns)
                parts = (self._piece(inputs, group, max(lengths[row] for row in group)) for group in groups)
                with self.kernels():
                    return list(zip(groups, map(self.work, parts), strict=True))
            except Exception:  # the base's own code, which may need lengths that the example did not try
                self.reshapes = False
        return [(rows, self.work(inputs if len(rows) == inputs.size else inputs.rows(rows)))]

    def kernels(self) -> AbstractContextManager[object]:
        """The quickest for this work. A backward pass needs them too, as checkpointing repeats the forward."""
        return quick(self._linears if self.reshapes else [])

    def join(self, rows: Sequence[Row], lengths: list[int], device: torch.device, width: int) -> list[Tensor] | None:
        """The rows as a batch, with token axes padded with zeros to ``width``. None if their shapes prove to differ."""
        batch = []
        for index in range(len(rows[0][0])):
            parts, cut = [block[index][position] for block, position in rows], bool(self.along) and self.tokens[index]
            if len({part.shape[cut:] for part in parts}) > 1:
                self.apart = False
                return None
            if len({part.device for part in parts}) > 1:
                parts = [part.to(device, non_blocking=True) for part in parts]
            if cut:
                parts = [part[:length] for part, length in zip(parts, lengths, strict=True)]
                joined = pad_sequence([*parts, parts[0].new_zeros(width, *parts[0].shape[1:])], batch_first=True)[:-1]
            else:
                joined = torch.stack(parts)
            batch.append(joined.contiguous().to(device, non_blocking=True))
        return batch

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        lengths = self.lengths(host) if self.apart else None
        if lengths is None:
            return self.work(inputs)
        pieces = self.pieces(inputs, lengths, list(range(len(lengths))))
        if len(pieces) == 1 and not self.along:
            return [x.contiguous() for x in pieces[0][1]]
        found = {row: (block, position) for rows, block in pieces for position, row in enumerate(rows)}
        rows = [found[row] for row in sorted(found)]
        return self.join(rows, lengths, inputs.tensors[0].device, inputs.width) or self.work(inputs)

    def _piece(self, inputs: Inputs, rows: list[int], length: int) -> Inputs:
        along = {id(x) for x, cut in zip(inputs.tensors, self.along, strict=False) if cut}
        piece = inputs.map(lambda x: x[:, :length] if id(x) in along else x)
        # A list of positions would have to be copied to a card, which waits for it.
        piece = piece.rows(slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[-1] + 1)) else rows)
        layouts = torch.contiguous_format, torch.channels_last
        return piece.map(lambda x: x.clone(memory_format=layouts[self._channels_last and _is_image(x)]))


def _is_image(x: Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.is_floating_point() and 1 < x.shape[1] <= x.shape[3]


def _groups(inputs: Inputs, lengths: list[int], rows: list[int], small: bool) -> list[list[int]]:
    """Rows of like length together, wherever that saves more padding than one more call costs."""
    cpu = inputs.tensors[0].is_cpu
    call = CALL["cpu"] * torch.get_num_threads() if cpu else CALL["other"]
    numbers = max(1, sum(x.numel() for x in inputs.tensors))
    most = max(2, PIECE * inputs.size // numbers) if cpu and small else len(rows)

    def split(rows: list[int]) -> list[list[int]]:
        saved, at = max(((lengths[rows[-1]] - lengths[row]) * count, count) for count, row in enumerate(rows, 1))
        if saved <= call and len(rows) <= most:
            return [sorted(rows)]
        at = at if saved > call else len(rows) // 2
        return split(rows[:at]) + split(rows[at:])

    return split(sorted(rows, key=lengths.__getitem__))


def _tolerance(model: nn.Module, like: Tensor) -> float:
    """The relative change that rounding explains. A card's float32 products may keep only ten bits."""
    half = torch.is_autocast_enabled(like.device.type) or any(p.itemsize < 4 for p in model.parameters())
    return 5e-2 if half else 1e-3 if like.is_cpu else 1e-2
