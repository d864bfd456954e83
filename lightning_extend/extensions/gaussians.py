"""One Gaussian per class, each fitted from that class's examples alone."""

import torch
from torch import Tensor, nn

from ..graph.float64 import principal_axes, where_float64_is

# A class's own spread is added to the shared one with the weight n / (n + PRIOR_ROWS).
PRIOR_ROWS = 200
# Without these two, a class with many examples would take those of a class with few.
VOLUME_WEIGHT = 1.5
MEAN_ERROR = 0.7
ABSENT = 1e9  # the distance to a class with no examples


class Gaussians(nn.Module):
    """Squared distances to each class, on whitened features. A class keeps its mean and ``rank`` directions."""

    means: Tensor
    directions: Tensor
    gains: Tensor
    offsets: Tensor

    def __init__(self, classes: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("directions", torch.zeros(classes, rank, width))
        self.register_buffer("gains", torch.zeros(classes))
        self.register_buffer("offsets", torch.full((classes,), ABSENT))

    def fit(self, z: Tensor, labels: Tensor) -> None:
        """Labels outside 0 to classes - 1 are left out."""
        for label in range(len(self.means)):
            self.forget(label)
            rows = z[labels == label]
            if not len(rows):
                continue
            mean = rows.mean(0)
            singular, directions = principal_axes(rows - mean)
            rank = min(self.directions.shape[1], len(singular))
            extra = singular[:rank].square() / (len(rows) + PRIOR_ROWS)
            self.means[label] = mean
            self.directions[label, :rank] = directions[:rank] * (extra / (1 + extra)).sqrt()[:, None]
            self.gains[label] = 1 / (1 + MEAN_ERROR / len(rows))
            self.offsets[label] = VOLUME_WEIGHT * extra.log1p().sum()

    def forget(self, label: int) -> None:
        self.means[label], self.directions[label], self.gains[label], self.offsets[label] = 0, 0, 0, ABSENT

    def forward(self, z: Tensor) -> Tensor:
        plain = z.square().sum(1, keepdim=True) - 2 * z @ self.means.T + self.means.square().sum(1)
        along = (z @ self.directions.flatten(0, 1).T).unflatten(1, self.directions.shape[:2])
        along = along - (self.directions * self.means[:, None]).sum(2)
        return (plain - along.square().sum(2)) * self.gains + self.offsets


def whitener(x: Tensor, labels: Tensor) -> Tensor:
    """The matrix that makes the spread within classes round, shrunk towards no change when examples are few."""
    _, ids, counts = labels.unique(return_inverse=True, return_counts=True)
    residuals = torch.cat([rows - rows.mean(0) for rows in x[ids.argsort(stable=True)].split(counts.tolist())])
    scatter = where_float64_is(residuals.T @ residuals).double()
    width, freedom = x.shape[1], len(x) - len(counts)
    # One imagined example, a quarter of the way across the unit sphere, sets the scale if there are no others.
    variance = (scatter.trace() + 0.25) / (freedom + 1) / width
    shrink = max(0.2, 4 * width / (4 * width + freedom))
    values, vectors = torch.linalg.eigh(scatter / max(freedom, 1))
    return (vectors / ((1 - shrink) * values.clamp(min=0) + shrink * variance).sqrt()).to(x.dtype).to(x.device)
