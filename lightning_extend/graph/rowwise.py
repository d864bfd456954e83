"""Running a batch in the shape that is quickest, where a row's result does not depend on its batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor

from ..batches import Inputs
from .products import QuickProducts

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

    def __init__(self, work: Work) -> None:
        self.work = work
        self.apart = self.reshapes = self._channels_last = False
        self._products: QuickProducts | None = None
        self.along: list[bool] = []
        self.tokens: list[bool] = []

    def verify(self, example: Inputs, work: Work, masks_padding: bool) -> None:
        """``work`` gives our results first, then any others that padding or the batch must not change."""
        self.apart, self.along = False, []
        if any(x.ndim == 0 or len(x) != example.size for x in example.tensors):
            return
        self._products = QuickProducts() if example.tensors[0].is_cpu else None
        mask, width, length = example.mask, 0, 0
        if mask is not None and mask.ndim == 2 and mask.shape[1] > 1:
            # The first row gets much padding in its batch and none alone, so a base that counts it shows that.
            width, length = mask.shape[1], min(_ends(mask)[0], (mask.shape[1] + 1) // 2)
            real = torch.arange(width, device=mask.device) < length
            example = example.map(lambda x: x * real if x is mask else x)
        together = work(example.map(torch.clone))
        along = [x.ndim > 1 and x.shape[1] == width for x in example.tensors]
        for self.along in [along, []] if width else [[]]:
            for self._channels_last in dict.fromkeys([any(map(_is_image, example.tensors)), False]):
                with suppress(Exception):  # the base's own code, which may need one length, layout or size of batch
                    alone = work(self._piece(example, [0], length))
                    self.tokens = [a.shape[1:] != b.shape[1:] for a, b in zip(together, alone, strict=True)]
                    pairs = zip(together, alone, self.tokens, strict=True)
                    self.apart = self.reshapes = (masks_padding or not any(self.tokens)) and all(
                        (not cut or a.shape[1] == width) and _close(a[:1, :length] if cut else a[:1], b, example)
                        for a, b, cut in pairs
                    )
                if self.apart:
                    return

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
        return _ends(mask) if all(x.shape[1:2] == mask.shape[1:] for x in cut) else None

    def pieces(self, inputs: Inputs, lengths: list[int], rows: list[int]) -> list[tuple[list[int], list[Tensor]]]:
        """The results for some rows of a batch, each piece with the rows that it holds."""
        if self.reshapes:
            try:
                groups = _groups(inputs, lengths, rows)
                parts = (self._piece(inputs, group, max(lengths[row] for row in group)) for group in groups)
                with self._products or nullcontext():
                    results = list(map(self.work, parts))
                if self._products and not self._products.used:  # looking at every operation has a price
                    self._products = None
                return list(zip(groups, results, strict=True))
            except Exception:  # the base's own code, which may need lengths that the example did not try
                self.reshapes = False
        return [(rows, self.work(inputs if len(rows) == inputs.size else inputs.rows(rows)))]

    def join(self, rows: Sequence[Row], lengths: list[int], device: torch.device, width: int) -> list[Tensor]:
        """The rows as a batch. Token axes are padded with zeros to ``width``."""
        batch = []
        for index, like in enumerate(rows[0][0]):
            parts = [block[index][position] for block, position in rows]
            if self.along and self.tokens[index]:
                padded = like.new_zeros((len(rows), width, *like.shape[2:]), device=device)
                for row, part, length in zip(padded, parts, lengths, strict=True):
                    row[:length] = part[:length]
                batch.append(padded)
            else:
                batch.append(torch.stack([part.to(device) for part in parts]).contiguous())
        return batch

    def __call__(self, inputs: Inputs, host: Inputs) -> list[Tensor]:
        """``host`` is the same input before it moved to the device."""
        lengths = self.lengths(host) if self.apart else None
        if lengths is None:
            return self.work(inputs)
        pieces = self.pieces(inputs, lengths, list(range(len(lengths))))
        if len(pieces) == 1 and not (self.along and any(self.tokens)):
            return [x.contiguous() for x in pieces[0][1]]
        found = {row: (block, position) for rows, block in pieces for position, row in enumerate(rows)}
        return self.join([found[row] for row in sorted(found)], lengths, inputs.tensors[0].device, inputs.width)

    def _piece(self, inputs: Inputs, rows: list[int], length: int) -> Inputs:
        along = {id(x) for x, cut in zip(inputs.tensors, self.along, strict=False) if cut}
        piece = inputs.map(lambda x: x[:, :length] if id(x) in along else x)
        # A list of positions would have to be copied to a card, which waits for it.
        piece = piece.rows(slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[-1] + 1)) else rows)
        layouts = torch.contiguous_format, torch.channels_last
        return piece.map(lambda x: x.clone(memory_format=layouts[self._channels_last and _is_image(x)]))


def _ends(mask: Tensor) -> list[int]:
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=1).tolist()


def _is_image(x: Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.is_floating_point() and 1 < x.shape[1] <= x.shape[3]


def _groups(inputs: Inputs, lengths: list[int], rows: list[int]) -> list[list[int]]:
    """Rows of like length together, wherever that saves more padding than one more call costs."""
    cpu = inputs.tensors[0].is_cpu
    call = CALL["cpu"] * torch.get_num_threads() if cpu else CALL["other"]
    most = max(2, PIECE * inputs.size // max(1, sum(x.numel() for x in inputs.tensors))) if cpu else len(rows)

    def split(rows: list[int]) -> list[list[int]]:
        saved, at = max(((lengths[rows[-1]] - lengths[row]) * count, count) for count, row in enumerate(rows, 1))
        if saved <= call and len(rows) <= most:
            return [sorted(rows)]
        at = at if saved > call else len(rows) // 2
        return split(rows[:at]) + split(rows[at:])

    return split(sorted(rows, key=lengths.__getitem__))


def _close(together: Tensor, alone: Tensor, inputs: Inputs) -> bool:
    # Half precision rounds differently for each shape of batch.
    half = torch.is_autocast_enabled(inputs.tensors[0].device.type) or any(
        x.itemsize < 4 for x in inputs.tensors if x.is_floating_point()
    )
    a, b = together.double(), alone.double()
    return a.shape == b.shape and bool((a - b).norm() <= (5e-2 if half else 1e-3) * a.norm())
