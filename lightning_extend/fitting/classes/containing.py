"""Fitting the containment of new classes: one mechanism, whatever the extension and however it is trained."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ...analysis.containment import ContainmentResult, NewClass
from ...analysis.traffic import TrafficTaken
from ...extensions.head import Head
from ...graph.modes import device_of, full_precision
from ...model.containment import Containment, rows_of
from ...model.linear_rows import contained_row
from ...model.native import is_plain_rows
from ...model.regions import Regions, rank_for, usual_pair_distance
from .counts import ENOUGH, ClassCounts
from .problem import ClassProblem
from .sampling import ClassSample

# A new class is inseparable from an old one if it takes that class's rows nearly as often as it finds its own.
NEARLY = 2 / 3
FEWEST_ROWS, NOTICED = 20, 0.15  # It takes that many rows of the old class, and that share of them lost, to tell.
LEFT = 0.01  # The share that it may still take once it is lowered.
MARGINS = 2**24  # More are thinned.
LEAD = 2.0


def lift(margins: Tensor) -> float:
    """What makes every new example beat the old logits, where no old example has set the new logits' level."""
    return max(0.0, LEAD - float(margins.min()))


class ContainmentBuilder:
    """Decides from the counts whether the classes need regions, and then fills the addition's ``Containment``."""

    def __init__(self, problem: ClassProblem, counts: ClassCounts) -> None:
        self.problem, self.counts = problem, counts
        extension, few = problem.addition.extension, bool((counts.examples[counts.num_old :] < ENOUGH).any())
        linear = type(extension) is Head and not extension.hidden and "knee" not in extension.plan
        self.needs_regions = few or not linear or not bool(counts.defended().all())
        self.relative = False  # A solver sets it.
        self._inseparable: dict[int, int] = {}
        self._own_leads: list[Tensor] = []  # Of each new class's training rows, before anything is withheld.
        self._members: tuple[Tensor, Tensor] | None = None

    @property
    def is_alone(self) -> bool:
        """Whether the extension can only tell the new classes apart, so that the regions alone guard the old ones."""
        return not self.counts.has_old_rows and not any(
            label < self.problem.base_classes for label in self.counts.known
        )

    @property
    def for_rarity(self) -> float:
        """The change of log-odds from equal classes, which the fit assumes, to the classes' ``share`` of traffic."""
        share, new = self.problem.goal.share, self.problem.num_new
        return 0.0 if share is None else -math.log(share / (1 - new * share) * self.counts.num_old)

    def fit(self, sample: ClassSample | None) -> None:
        """Without regions it needs no sample."""
        problem, new = self.problem, self.problem.num_new
        classifier, site = problem.model.classifier, problem.addition.layout.classifier_input
        assert classifier is not None and site is not None
        shape = {"classes": new, "old": classifier.classes, "width": site["width"], "relative": self.relative}
        shape |= {"rank": None, "native": False}
        if self.needs_regions:
            assert sample is not None
            merges = classifier.route in ("direct", "resized") and is_plain_rows(problem.addition, classifier)
            shape |= {"rank": self._rank(sample), "native": merges}
        fitted = Containment(**shape)
        fitted.lowered.fill_(self.for_rarity)
        if sample is not None and self.needs_regions:
            with full_precision(sample.classifier_input):
                self._fit_regions(fitted, sample)
        if problem.addition.layout.containment != shape:
            problem.state.set_containment(shape)
        self._containment.load_state_dict(fitted.state_dict())

    @property
    def _containment(self) -> Containment:
        assert self.problem.addition.containment is not None
        return self.problem.addition.containment

    def regions_of(self, sample: ClassSample) -> Regions:
        """The new classes' regions, on the host."""
        features, labels, old = sample.classifier_input.float(), sample.y, self.counts.num_old
        weight, bias = rows_of(self.problem.model.final_layer, features)
        regions = Regions(self.problem.num_new, len(weight), self._rank(sample), features.shape[1])
        new, usual = labels >= old, None
        if (self.counts.examples[old:] < ENOUGH).any():
            usual = usual_pair_distance(features[~new], labels[~new], sample.keys[~new])
        regions.fit(features[new], labels[new] - old, sample.keys[new], weight, bias, pair_distance=usual)
        defended = self.counts.defended()
        # The base's choice says nothing of a class that was added to it, so an undefended one may lie anywhere.
        if defended[len(weight) :].all():
            regions.defended.copy_(defended[: len(weight)])
        return regions

    def _fit_regions(self, fitted: Containment, sample: ClassSample) -> None:
        features, labels, old = sample.classifier_input.float(), sample.y, self.counts.num_old
        fitted.regions = regions = self.regions_of(sample)
        self._members = features[labels >= old], labels[labels >= old] - old
        if fitted.native:
            layer = rows_of(self.problem.model.final_layer, features)
            guarded = (labels < old) & ~torch.isin(labels, torch.tensor(list(self.counts.may_take), dtype=torch.long))
            for column in range(len(regions.centres)):
                row = contained_row(regions, column, features[labels == old + column], features[guarded], *layer)
                fitted.row_weight[column], fitted.row_bias[column] = row

    def _rank(self, sample: ClassSample) -> int:
        return rank_for(int(sample.y.bincount()[self.counts.num_old :].max()), sample.classifier_input.shape[1])

    @property
    def needs_strays(self) -> bool:
        """Whether plain rows must learn to leave strays alone."""
        problem = self.problem
        return not self.needs_regions and problem.goal.is_exact and problem.addition.reads_classifier_input

    def separate(self, margins: Tensor, labels: Tensor) -> None:
        """Lowers each class that the extension cannot tell from an old one, until it leaves that class alone.

        ``margins`` are each new class's lead over the old scores on training rows, before any lowering.
        """
        old, step = self.counts.num_old, margins.numel() // MARGINS + 1
        margins, labels = margins[::step].float(), labels[::step]
        self._own_leads = [margins[labels == old + column, column] for column in range(margins.shape[1])]
        margins = margins - self.for_rarity
        sizes = labels.bincount(minlength=len(self.counts.names))
        won = (
            margins.new_zeros(len(sizes), margins.shape[1]).index_add_(0, labels, (margins > 0).float())
            / sizes[:, None]
        )
        lost, recall = won[:old], won[old:].diagonal()
        confused = (lost >= NOTICED) & (lost >= NEARLY * recall) & (sizes[:old, None] >= FEWEST_ROWS)
        confused[list(self.counts.may_take)] = False
        lowered, self._inseparable = margins.new_zeros(margins.shape[1]), {}
        for victim, column in confused.nonzero().tolist():
            needed = margins[labels == victim, column].quantile(1 - LEFT, interpolation="higher") + 1e-2
            if needed > lowered[column]:
                lowered[column], self._inseparable[column] = needed, victim
        self._containment.lowered.copy_(lowered + self.for_rarity)

    def measure_recall(self) -> None:
        """Notes what a native export would cost, with the shifts as they now are."""
        problem, containment = self.problem, self.problem.addition.containment
        if containment is None or not containment.native or self._members is None:
            return
        features, columns = (x.to(device_of(problem.addition)) for x in self._members)
        features = features.to(containment.lowered)
        with full_precision(features):
            base = F.linear(features, *rows_of(problem.model.final_layer, features))
            served = problem.model.contain(problem.addition, problem.addition.score([features], None), base, features)
            for index, new in enumerate([served, F.linear(features, *containment.rows())]):
                found = (new.argmax(1) == columns) & (new.amax(1) > base.amax(1))
                containment.recall[index] = found.float().mean()

    def _finds(self) -> list[float | None]:
        """For each class, a share of its training rows that it finds at most. None where that is not known."""
        addition, new = self.problem.addition, self.problem.num_new
        if not self._own_leads:
            return [None] * new
        withheld, shift = addition.withheld.detach().cpu().expand(new), float(addition.calibration.shift.detach())
        shares = [(leads > withheld[column]).float().mean() for column, leads in enumerate(self._own_leads)]
        if self._members is not None and new == 1:  # Then the region's odds cap the lead that the shift comes off.
            features = self._members[0].to(self._containment.lowered)
            odds = self._containment.membership(features, self.problem.model.final_layer)
            shares = [torch.minimum(shares[0], (odds > shift).float().mean().cpu())]
        return [None if share.isnan() else float(share) for share in shares]

    def result(self, traffic: TrafficTaken | None) -> ContainmentResult:
        counts, old = self.counts, self.counts.num_old
        views = (counts.viewed / counts.drawn.clamp(min=1e-12)).round().long().clamp(min=1)
        containment = self.problem.addition.containment
        amounts = [0.0] * self.problem.num_new if containment is None else containment.lowered.tolist()
        finds = self._finds()
        classes = [
            NewClass(
                counts.names[old + column],
                int(counts.examples[old + column]),
                int(views[old + column]),
                lowered,
                counts.names[self._inseparable[column]] if column in self._inseparable else None,
                finds[column],
            )
            for column, lowered in enumerate(amounts)
        ]
        unseen = [
            name for name, defended in zip(counts.names, counts.defended().tolist(), strict=False) if not defended
        ]
        return ContainmentResult(classes, self.needs_regions, unseen, traffic)
