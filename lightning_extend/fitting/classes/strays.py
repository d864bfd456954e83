"""Made-up features of inputs that belong to no class, which plain rows must learn to leave alone.

An input that the base does not know gives a little of several classes, and no real old row lies there.
"""

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn import functional as F

from ...model.containment import rows_of
from .containing import ContainmentBuilder
from .sampling import ClassSample

BLENDS, ROWS_IN_BLEND = 1024, 8
STRAYS_WEIGHT = 1.5  # Together they weigh as much as that many classes.
CHECKED_ROWS = 256


def make_strays(containing: ContainmentBuilder, sample: ClassSample) -> tuple[Tensor, Tensor]:
    """Faint blends of old rows that lie outside every new class's region, and the base's scores for them."""
    features = sample.classifier_input.float()
    layer = rows_of(containing.problem.model.final_layer, features)
    blends = _blends(features[sample.y < containing.counts.num_old])
    blends = blends[containing.regions_of(sample)(blends, *layer).amax(1) < 0]

    logits, real = F.linear(blends, *layer), F.linear(features[:CHECKED_ROWS], *layer)
    for scored in (lambda rows: rows, lambda rows: rows.log_softmax(1)):
        # A median, as an earlier addition may have raised the top score of some rows.
        if (scored(real).amax(1) - sample.top[:CHECKED_ROWS]).abs().median() <= 0.05 * real.std() + 1e-3:
            return blends, scored(logits)
    rank_zero_warn(
        "The base changes its final layer's logits in a way that cannot be followed, so the new rows were not "
        "taught to refuse inputs of no class. Give some as old_traffic=."
    )
    return blends[:0], logits[:0]


def _blends(rows: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    parts = torch.randint(len(rows), (BLENDS, ROWS_IN_BLEND), generator=generator)
    # A high power leaves one or two rows in a blend, and a low one all of them.
    powers = torch.randint(1, 12, (BLENDS, 1), generator=generator)
    shares = F.normalize(torch.rand(parts.shape, generator=generator) ** powers, p=1)
    strength = 0.1 + 0.9 * torch.rand(BLENDS, 1, generator=generator)
    return (rows[parts] * shares[..., None]).sum(1) * strength
