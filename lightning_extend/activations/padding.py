"""Where the right padding of a batch of sequences begins, and a batch that shows whether it matters."""

import torch

from ..batches import Inputs

SHORT = 8  # tokens in the trial row: a base that needs more should fail in the trial, not in training


def ends(inputs: Inputs, along: list[bool]) -> list[int]:
    """Each row's length. ``along`` marks the tensors with a token axis.

    The mask speaks for the ids and positions. Any other tensor may be a second text, so it counts to its last non-zero.
    """
    own = [inputs.named("input_ids", inputs.tensors[0]), inputs.named("position_ids")]
    rest = [x for x, cut in zip(inputs.tensors, along, strict=True) if cut and all(x is not y for y in own)]
    real = torch.stack([(x != 0).reshape(*x.shape[:2], -1).any(2) for x in (inputs.named("attention_mask"), *rest)])
    return (real.any(0) * torch.arange(1, inputs.width + 1, device=real.device)).amax(1).clamp(min=1).tolist()


def trial(example: Inputs, along: list[bool]) -> tuple[Inputs, int]:
    """A short row and one that all but fills the batch, made from the example's two; and the short one's length.

    Each keeps its last token and gets real padding, since a base may look for either.
    """
    width, lengths, mask = example.width, ends(example, along), example.mask
    shortest = lengths.index(min(lengths))
    wanted = [min(lengths[0], (width + 1) // 2, SHORT), width - 1]
    places = []
    for row, (end, length) in enumerate(zip(lengths, wanted, strict=True)):
        text = [(row, min(i, max(end - 2, 0))) for i in range(length - 1)] + [(row, end - 1)]
        places.append(text + [(shortest, width - 1)] * (width - length))
    rows, columns = torch.tensor(places, device=example.tensors[0].device).unbind(2)
    real = torch.arange(width, device=rows.device) < rows.new_tensor(wanted)[:, None]
    cut = {id(x) for x, has in zip(example.tensors, along, strict=True) if has}
    return example.map(
        lambda x: x[rows, columns] * real if x is mask else x[rows, columns] if id(x) in cut else x
    ), wanted[0]
