"""Classes from examples alone, with no training."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ExtendError, listing
from ..graph.modes import full_precision
from ..graph.pooling import pool
from ..graph.taps import INPUT, layer_of
from ..solvers.softmax import fit_softmax
from .extension import Extension, Site
from .gaussians import ABSENT, Gaussians, whitener
from .head import channels

FOLDS = 5
OLD_DIRECTIONS = 4096  # shared among the old classes, so that a thousand of them stay small
CHUNK = 4096


class Prototypes(Extension):
    """Scores each new class by the distance to its examples: their mean, and the directions in which they vary.

    The first call fixes the metric and the calibration, and later ones reuse both. So no score ever moves, and a
    later class needs only its own examples. On a classifier, old examples in the first call sharpen the borders.

    Args:
        tap: The layer to read, averaged over its positions. By default the classifier's input, or an encoder's output.
        rank: The directions kept for each class. With 0, a class is its mean.
    """

    whitening: Tensor
    temperature: Tensor
    link: Tensor  # what all new classes share: the weights of the old prototypes' score, the old logits' and one

    def __init__(self, tap: str | None = None, rank: int = 32) -> None:
        super().__init__()
        if not isinstance(rank, int) or rank < 0:
            raise ExtendError(f"rank={rank!r} must be a number of directions, 0 or more.")
        self.tap, self.rank = tap, rank

    def choose_taps(self, site: Site) -> list[str]:
        if site.dense:
            raise ExtendError("Prototypes gives one score per example, not per token or pixel. Use Head().")
        self.plan["tap"] = site.features if self.tap is None else self.tap
        classifier = layer_of(site.features)
        reads_logits = site.features.endswith(INPUT) and bool(classifier)
        return [self.plan["tap"], *[classifier] * reads_logits]

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        width, old = channels(shapes[0]) + 1, channels(shapes[1]) if len(shapes) > 1 else 1
        rank = min(self.rank, width)
        self.new = Gaussians(outputs, rank, width)
        self.old = Gaussians(old, min(rank, OLD_DIRECTIONS // old), width)
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("link", torch.zeros(3))

    def prepare(self, features: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        """The features on the unit sphere, then their length, then the old logits' log-sum-exp."""
        x = pool(features[0], mask)
        # The root evens out features that are mostly near zero. The shift keeps rounding errors small at zero.
        x = x / (x.abs() + x.abs().mean(1, keepdim=True) / 100 + 1e-20).sqrt()
        length = x.norm(dim=1, keepdim=True).clamp(min=1e-3)
        level = pool(features[1], mask).logsumexp(1, keepdim=True) if len(features) > 1 else torch.zeros_like(length)
        return [torch.cat([x / length, length.log() * 3 / math.sqrt(x.shape[1]), level], 1)]

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        with full_precision(features[0]):
            z, level = features[0][:, :-1] @ self.whitening, features[0][:, -1:]
            rival = (-self.temperature * self.old(z)).logsumexp(1, keepdim=True)
            return self.link[0] * rival + self.link[1] * level + self.link[2] - self.temperature * self.new(z)

    @torch.no_grad()
    def solve(self, features: Tensor, labels: Tensor, old_scores: Tensor, earlier: Sequence[Extension]) -> None:
        """Takes the place of training. ``labels`` count the ``old_scores``' classes first."""
        if labels.ndim != 1 or labels.is_floating_point():
            raise ExtendError("Prototypes needs one class id per example. For any other task use Head().")
        known, first = labels >= 0, old_scores.shape[1]
        base_scores = old_scores[:, : len(self.old.means)].to(features)
        level = base_scores.logsumexp(1) if first else torch.zeros_like(features[:, 0])
        table = torch.cat([labels[:, None].to(features), features, level[:, None]], 1)[known.to(features.device)]
        if not table.isfinite().all():
            raise ExtendError("The model gave NaN or infinite features. Check the inputs and the precision.")
        # Sorted and without copies, so that the order of the examples cannot change a bit.
        table = table.cpu().unique(dim=0).to(self.whitening)
        labels, x = table[:, 0].long(), table[:, 1:-2]
        if missing := sorted(set(range(first, first + len(self.new.means))) - set(labels.tolist())):
            raise ExtendError(f"No example has the label {listing(missing)}. Each class needs at least one.")
        peers = self._peers(earlier)
        with full_precision(x):
            if peers:
                self._inherit(peers[-1])
            else:
                self._calibrate(x, labels, first, tapped=table[:, -2], level=table[:, -1])
            self.new.fit(x @ self.whitening, labels - first)

    def known_classes(self, earlier: Sequence[Extension]) -> list[int]:
        """The ids of the base's classes whose prototypes it would take over from these earlier additions."""
        peers = self._peers(earlier)
        return (peers[-1].old.offsets < ABSENT).nonzero()[:, 0].tolist() if peers else []

    def _peers(self, earlier: Sequence[Extension]) -> list["Prototypes"]:
        return [other for other in earlier if isinstance(other, Prototypes) and other.plan["tap"] == self.plan["tap"]]

    def forget(self, column: int) -> None:
        """Erases a class's mean and directions."""
        self.new.forget(column)

    def _inherit(self, peer: "Prototypes") -> None:
        if peer.old.directions.shape != self.old.directions.shape:
            raise ExtendError(f"The earlier Prototypes has rank={peer.rank}. Give the same, so that scores compare.")
        self.load_state_dict({k: v for k, v in peer.state_dict().items() if not k.startswith("new.")}, strict=False)

    def _calibrate(self, x: Tensor, labels: Tensor, first: int, tapped: Tensor, level: Tensor) -> None:
        """Sets what later additions share, from distances of rows that were left out of their prototypes."""
        count = len(self.old.means)
        if first and not tapped.any():
            raise ExtendError(
                "This encoder's earlier classes are no Prototypes on this tap. Add these as you did those."
            )
        self.whitening.copy_(whitener(x, labels))
        z = x @ self.whitening
        old_labels = labels.where(labels < first, -1)
        old, new = _held_out(self.old, z, old_labels), _held_out(self.new, z, labels - first)
        self.old.fit(z, old_labels)
        columns = torch.where(labels >= first, labels - first + count, labels.where(labels < count, -1))
        distances = torch.cat([old, new], 1)
        own = distances.gather(1, columns.clamp(min=0)[:, None])[:, 0]
        judged = (columns >= 0) & (own < ABSENT)
        temperature = _temperature(distances[judged], columns[judged], 1 / math.sqrt(z.shape[1]))
        self.temperature.fill_(temperature)
        # Scores that are log-probabilities, for one, do not follow the tapped logits.
        slope = 1.0 if (level - tapped).std(correction=0) <= level.std(correction=0) else 0.0
        if not first:
            self.link.copy_(torch.tensor([0, 0, temperature * z.shape[1]]))  # a typical member scores about zero
            return
        if not (labels < min(first, count)).any():
            # With no old prototype to measure against, every member beats the old classes. Containment does the rest.
            farthest = max([z.shape[1], *own[judged].tolist()])
            self.link.copy_(torch.tensor([0, slope, 2 * temperature * farthest]))
            return
        # The prototypes give the odds of new against old, and the old logits share out the rest as they did.
        rival, ours = (-temperature * old).logsumexp(1), (-temperature * new).logsumexp(1)
        usable = (judged | (labels < first)) & (old.amin(1) < ABSENT) & (new.amin(1) < ABSENT)
        terms = torch.stack([rival, tapped], 1)[usable]
        correction = _correction(terms, (ours - rival)[usable], labels[usable], first)
        self.link.copy_(correction + x.new_tensor([-1, slope, float((level - slope * tapped).mean())]))


def _held_out(template: Gaussians, z: Tensor, labels: Tensor) -> Tensor:
    """Each row's distances to classes that were fitted without it."""
    model, fold = copy.deepcopy(template), torch.arange(len(z), device=z.device) % FOLDS
    distances = z.new_empty(len(z), len(model.means))
    for k in range(min(FOLDS, len(z))):
        model.fit(z[fold != k], labels[fold != k])
        distances[fold == k] = torch.cat([model(rows) for rows in z[fold == k].split(CHUNK)])
    return distances


def _temperature(distances: Tensor, columns: Tensor, usual: float) -> float:
    """The scale with the least cross-entropy. A weak pull to the usual one decides if the data cannot."""

    def cost(step: float) -> float:
        logits = -usual * math.exp(step) * distances
        return float((logits.logsumexp(1) - logits.gather(1, columns[:, None])[:, 0]).sum()) + step**2

    return usual * math.exp(min((step / 10 for step in range(-40, 31)), key=cost))


def _correction(terms: Tensor, odds: Tensor, labels: Tensor, first: int) -> Tensor:
    """The weights of ``terms``, and a bias, that best correct the log-odds of being new, with all classes equal."""
    is_new = labels >= first
    fewest = min(int(is_new.sum()), int((~is_new).sum()))
    if fewest < FOLDS:
        return terms.new_zeros(3)
    centre, scale = terms.mean(0), terms.std(0).clamp(min=1e-3)
    _, ids, counts = labels.unique(return_inverse=True, return_counts=True)
    l2 = 1 / (fewest * len(counts))
    fixed = -odds.clamp(-20, 20)[:, None]
    layer = fit_softmax((terms - centre) / scale, is_new.long(), l2, fixed_logits=fixed, weight=1 / counts[ids])
    weight = layer.weight[0] / scale
    return torch.cat([weight, layer.bias - weight @ centre])
