"""Where the right padding of a batch of sequences begins, and a batch that shows whether it matters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..batches import Inputs

SHORT = 8  # Tokens in the trial row. A base that needs more should fail in the trial, not in training.


def along_tokens(inputs: Inputs, along: Sequence[bool]) -> list[Tensor]:
    """The tensors that ``along`` marks as having a token axis."""
    return [tensor for tensor, has_tokens in zip(inputs.tensors, along, strict=False) if has_tokens]


def unpadded_lengths(inputs: Inputs, along: Sequence[bool]) -> list[int]:
    """Each row's length.

    The mask speaks for the ids and positions. Any other tensor may be a second text, so it counts to its last non-zero.
    """
    under_mask = {id(inputs.named("input_ids", inputs.tensors[0])), id(inputs.named("position_ids"))}
    others = [tensor for tensor in along_tokens(inputs, along) if id(tensor) not in under_mask]
    mask = inputs.named("attention_mask")
    non_zero = [(tensor != 0).reshape(*tensor.shape[:2], -1).any(2) for tensor in (mask, *others)]
    real = torch.stack(non_zero).any(0)
    counts = torch.arange(1, inputs.width + 1, device=real.device)
    return (real * counts).amax(1).clamp(min=1).tolist()


def padded_trial(pair: Inputs, along: Sequence[bool]) -> tuple[Inputs, int]:
    """A short row and one that all but fills the batch, made from the pair; and the short one's length.

    Each keeps its last token and gets real padding, since a base may look for either.
    """
    width = pair.width
    lengths = unpadded_lengths(pair, along)
    trial_lengths = [min(lengths[0], (width + 1) // 2, SHORT), width - 1]
    padding = (lengths.index(min(lengths)), width - 1)

    sources = []  # For each token of the trial, its row and column in the pair.
    for row, (length, trial_length) in enumerate(zip(lengths, trial_lengths, strict=True)):
        before_last = max(length - 2, 0)
        text = [(row, min(column, before_last)) for column in range(trial_length - 1)]
        text.append((row, length - 1))
        sources.append(text + [padding] * (width - trial_length))
    rows, columns = torch.tensor(sources, device=pair.tensors[0].device).unbind(2)
    real = torch.arange(width, device=rows.device) < rows.new_tensor(trial_lengths)[:, None]
    with_tokens = {id(tensor) for tensor in along_tokens(pair, along)}

    def rearranged(tensor: Tensor) -> Tensor:
        if tensor is pair.mask:
            return tensor[rows, columns] * real
        return tensor[rows, columns] if id(tensor) in with_tokens else tensor

    return pair.map(rearranged), trial_lengths[0]
