"""Where each new class lies among the classifier's features, judged from its own examples and the old rows alone.

The constants were fitted together on the training splits of Banking77, CIFAR-100, MNIST and the flower photos, under
several kinds of base. docs/benchmarks/containment.md has the method. A saved region's scores depend on them, so a
change needs a new format.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..graph.float64 import principal_axes

RANK = 32
ROWS_PER_DIRECTION = 3  # With fewer, the directions would give the examples away.
FOLDS = 5
LENGTH_WEIGHT = 0.5
NOISE = 1e-5  # Squared distances below this are rounding.
RIVAL_SHRINKAGE = 10.0
USUAL_SPREAD, PRIOR_ROWS = 0.4, 3
LONE_DISTANCE = 0.15
FEW, FEW_DISTANCE = 3, 0.5
SATURATION = 3.0  # In units of an input's mean feature.
STRETCH = 8.0

# The log-odds of being a member, where the base chooses a class that the data did not show.
START = 3.45
PER_DEVIATION = 2.4  # Standard deviations by which the input is farther out than a usual member.
PER_TIGHTNESS, TIGHTEST = 0.5, 4.5  # A small region holds few strangers, so it may reach farther.
PER_APPROACH = 10.5
PER_CONFIDENCE, USUAL_CONFIDENCE, CONFIDENCE_RANGE = 0.73, 3.5, (-3.0, 8.0)
PER_LENGTH = 2.6  # A network gives longer features to what it knows.
DOUBT = 2.75  # Divided by the number of examples.
PER_COSINE, COSINE, COSINE_SHARE = 20.0, 0.41, 0.9
# Where the data did show that class, the extension has learnt the border, and the region gives it more room.
ALLOWANCE = 3.0
# However the odds stand, an outlier is refused.
OUTLIER, OUTLIER_EXAMPLES = 3.0, 6  # Standard deviations, of which that many examples earn half.


class Evidence(NamedTuple):
    """What is measured of each input, (inputs, classes)."""

    log_distance: Tensor  # From the class's centre, in the class's own metric.
    approach: Tensor  # How far it lies along the way from the centre to the old class that the base chose.


def embed(features: Tensor) -> Tensor:
    """Features as a direction and a length, in which unrelated inputs are far apart.

    Large features saturate, so that a few cannot decide. Rectified features all share a positive level, which is
    taken out, except where there are so few features that the level is one of the few things known.
    """
    size = features.abs().mean(-1, keepdim=True) + 1e-12
    even = (features / (SATURATION * size)).tanh()
    return torch.cat([_direction(even), LENGTH_WEIGHT * size.log()], -1)


def _direction(rows: Tensor) -> Tensor:
    width = rows.shape[-1]
    return F.normalize(rows - rows.mean(-1, keepdim=True) * width / (width + 8), dim=-1)


def cosines(points: Tensor, others: Tensor, stretch: Tensor) -> Tensor:
    """Between embedded points, where the directions in ``stretch`` count for more than the rest."""

    def stretched(rows: Tensor) -> Tensor:
        return F.normalize(torch.cat([rows[:, :-1], rows[:, :-1] @ stretch.T], 1))

    return stretched(points) @ stretched(others).T


def _stretch(weight: Tensor) -> Tensor:
    """The directions that the old classes read. Those that none reads carry style more than content."""
    rows = weight - weight.mean(0)
    singular, directions = principal_axes(rows)
    used = singular.square() / (rows.square().sum(1).mean() + 1e-24)
    return ((1 + STRETCH * used).sqrt() - 1).sqrt()[:, None] * directions


class Choice(NamedTuple):
    """The base's decision on each input."""

    winner: Tensor
    row: Tensor  # The winner's weights, as a point beside the embedded features.
    confidence: Tensor  # Its log-odds against the other old classes.

    @classmethod
    def of(cls, features: Tensor, weight: Tensor, bias: Tensor | None) -> "Choice":
        logits = F.linear(features, weight, bias)
        top, winner = logits.max(1)
        others = (logits - top[:, None]).exp().sum(1) - 1
        confidence = (-others.clamp(min=1e-6).log()).clamp(*CONFIDENCE_RANGE)
        return cls(winner, _direction(weight[winner] - weight.mean(0)), confidence)


def measure(points: Tensor, choice: Choice, centres: Tensor, axes: Tensor, variances: Tensor) -> Evidence:
    """``axes`` are (classes, rank, width). ``variances`` are along them, in units of the variance of one feature."""

    def along(rows: Tensor) -> Tensor:
        return (rows @ axes.flatten(0, 1).T).unflatten(1, axes.shape[:2])

    heading = F.pad(centres[:, :-1], (0, 1))
    radius = heading.norm(dim=1).clamp(min=1e-6)
    offset = along(points) - (axes * centres[:, None]).sum(2)
    plain = points.square().sum(1, keepdim=True) - 2 * points @ centres.T + centres.square().sum(1)
    distance = plain - (offset.square() * variances / (variances + 1)).sum(2)
    toward_centre = points @ heading.T

    # The old class is taken to lie along its own weights, as far out as the new one does.
    rival = F.pad(choice.row, (0, 1))
    overlap = rival @ heading.T
    way = radius[:, None] * along(rival) - (axes * heading[:, None]).sum(2)
    discount = variances / (variances + RIVAL_SHRINKAGE)
    progress = radius * ((points * rival).sum(1, keepdim=True) - overlap) - toward_centre + radius.square()
    progress = progress - (offset * way * discount).sum(2)
    length = 2 * radius * (radius - overlap) - (way.square() * discount).sum(2)
    approach = progress / length.clamp(min=1e-2)
    return Evidence((distance.clamp(min=0) + NOISE).log(), approach)


class Regions(nn.Module):
    """For each new class, the log-odds that an input is one of its members.

    A region is a centre and the main axes of the class's examples. It keeps no example.
    """

    centres: Tensor
    headings: Tensor  # Each centre, drawn towards those of like new classes.
    kinship: Tensor  # The cosine between a centre and its heading.
    axes: Tensor
    variances: Tensor
    usual: Tensor  # (classes, 3): the mean log-distance, cosine and base's confidence of unseen members.
    spread: Tensor  # (classes, 2): the standard deviation of the first two.
    examples: Tensor
    stretch: Tensor
    defended: Tensor  # 1 for each of the base's classes that the data showed, else 0.

    def __init__(self, classes: int, old: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(classes, width + 1))
        self.register_buffer("headings", torch.zeros(classes, width + 1))
        self.register_buffer("kinship", torch.ones(classes))
        self.register_buffer("axes", torch.zeros(classes, rank, width + 1))
        self.register_buffer("variances", torch.zeros(classes, rank))
        self.register_buffer("usual", torch.zeros(classes, 3))
        self.register_buffer("spread", torch.ones(classes, 2))
        self.register_buffer("examples", torch.ones(classes))
        self.register_buffer("stretch", torch.zeros(min(old, width), width))
        self.register_buffer("defended", torch.zeros(old))

    def forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """``features`` are rows of the classifier's input, and ``weight`` and ``bias`` are that layer's."""
        points, choice = embed(features), Choice.of(features, weight, bias)
        found = measure(points, choice, self.centres, self.axes, self.variances)
        usual_distance, usual_cosine, usual_confidence = self.usual.unbind(1)
        distance_spread, cosine_spread = self.spread.unbind(1)
        cosine = cosines(points, self.headings, self.stretch) / self.kinship
        deviation = (found.log_distance - usual_distance) / distance_spread

        reach = OUTLIER * self.examples / (self.examples + OUTLIER_EXAMPLES)
        outlying_cosine = (usual_cosine - reach * cosine_spread).clamp(max=COSINE)
        inlying = torch.minimum(PER_DEVIATION * (reach - deviation), PER_COSINE * (cosine - outlying_cosine))

        # A base that is sure of the class's own examples says nothing by being sure.
        confidence = choice.confidence[:, None] - (usual_confidence - USUAL_CONFIDENCE).clamp(min=0)
        longer = (points[:, -1:] - self.centres[:, -1]) / LENGTH_WEIGHT
        like_new = PER_TIGHTNESS * (-found.log_distance).clamp(max=TIGHTEST) - PER_DEVIATION * deviation
        like_old = PER_APPROACH * found.approach + PER_CONFIDENCE * confidence + PER_LENGTH * longer
        # A broad class would reach inputs that share little with it but their blur or their style.
        aligned = PER_COSINE * (cosine - (COSINE_SHARE * usual_cosine).clamp(max=COSINE))
        odds = torch.minimum(START - DOUBT / self.examples + like_new - like_old, aligned)
        # Old examples are mostly ones that the base is sure of, so they say least where it is not.
        allowance = self.defended[choice.winner] * (ALLOWANCE + choice.confidence.relu())
        return torch.minimum(odds + allowance[:, None], inlying)

    @torch.no_grad()
    def fit(
        self,
        features: Tensor,
        columns: Tensor,
        examples: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pair_distance: float | None = None,
    ) -> None:
        """
        Args:
            columns: Each row's class.
            examples: Rows with the same number are views or parts of one example.
            pair_distance: The usual log-distance between two members of an old class, to guide a class of few examples.
        """
        self.stretch.copy_(_stretch(weight))
        for column in range(len(self.centres)):
            own = columns == column
            self._fit_class(column, features[own], examples[own], weight, bias, pair_distance)
        # What several new classes share, as roses and tulips do, tells them from other inputs best.
        likeness = cosines(self.centres, self.centres, self.stretch).relu().square()
        self.headings.copy_(likeness @ F.pad(F.normalize(self.centres[:, :-1]), (0, 1)))
        self.kinship.copy_(cosines(self.centres, self.headings, self.stretch).diagonal().clamp(min=0.1))

    def _fit_class(
        self,
        column: int,
        features: Tensor,
        examples: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pair_distance: float | None,
    ) -> None:
        points, choice, rank = embed(features), Choice.of(features, weight, bias), self.axes.shape[1]
        self.centres[column], self.axes[column], self.variances[column] = _shape(points, rank)

        # Its size is taken from examples that had no part in its shape.
        distinct, groups = examples.unique(return_inverse=True)
        self.examples[column] = len(distinct)
        if len(distinct) == 1:
            groups = torch.arange(len(points), device=points.device)
        # Training has drawn each old class together, so a new one is no tighter than they are.
        expected = max(_lone_distance(features[0], weight), -math.inf if pair_distance is None else pair_distance)
        if (points == points[0]).all():
            self.usual[column] = points.new_tensor([expected, 1 - math.exp(expected) / 2, choice.confidence[0]])
            self.spread[column] = points.new_tensor([USUAL_SPREAD, USUAL_SPREAD / 3])
            return
        unseen = []
        for fold in (groups % FOLDS).unique():
            held = groups % FOLDS == fold
            centre, axes, variances = (part[None] for part in _shape(points[~held], rank))
            found = measure(points[held], Choice(*(part[held] for part in choice)), centre, axes, variances)
            unseen.append(torch.cat([found.log_distance, cosines(points[held], centre, self.stretch)], 1))
        figures, count = torch.cat(unseen), int(groups.max())
        prior = figures.new_tensor([USUAL_SPREAD, USUAL_SPREAD / 3])
        variance = (count * figures.var(0) + PRIOR_ROWS * prior.square()) / (count + PRIOR_ROWS)
        self.usual[column] = torch.cat([figures.mean(0), choice.confidence.mean()[None]])
        self.spread[column] = variance.sqrt().clamp(max=1)
        if len(distinct) == 1:  # Its views lie closer together than a class does.
            self.usual[column, 0].clamp_(min=expected)
            self.usual[column, 1].clamp_(max=1 - math.exp(expected) / 2)
        elif len(distinct) <= FEW:  # Two odd examples must not make a region that holds everything.
            self.usual[column, 0].clamp_(max=max(expected, math.log(FEW_DISTANCE)))

    def forget(self, column: int) -> None:
        for statistic in (self.centres, self.headings, self.axes, self.variances, self.usual):
            statistic[column] = 0
        self.spread[column] = 1


def rank_for(rows: int, width: int) -> int:
    """How many axes to make room for, if the largest class has that many rows."""
    return max(1, min(RANK, rows // ROWS_PER_DIRECTION, width))


def usual_pair_distance(features: Tensor, labels: Tensor, examples: Tensor) -> float | None:
    """The usual log-distance between two examples of one class, from rows sorted by class. None without a pair."""
    pairs = (labels.diff() == 0) & (examples.diff() != 0)
    if not pairs.any():
        return None
    return float((embed(features).diff(dim=0)[pairs].square().sum(1) + NOISE).log().median())


def _shape(points: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, main axes and variances. Axes that there are too few rows for are zero."""
    centre = points.mean(0)
    singular, axes = principal_axes(points - centre)
    variances = singular.square() * points.shape[1] / (singular.square().sum() + NOISE)
    kept = min(rank, len(points) // ROWS_PER_DIRECTION, len(axes))
    return centre, F.pad(axes[:kept], (0, 0, 0, rank - kept)), F.pad(variances[:kept], (0, rank - kept))


def _lone_distance(features: Tensor, weight: Tensor) -> float:
    """The log-distance of a member from a single example, with no other class to judge by.

    Under some bases all inputs lie close together. The distance that takes the base from one sure decision to
    another is then the better guide.
    """
    per_logit = 1 / ((weight - weight.mean(0)).norm(dim=1).mean() * features.norm() + 1e-12)
    return math.log(min(LONE_DISTANCE, float(CONFIDENCE_RANGE[1] * per_logit) ** 2) + NOISE)
