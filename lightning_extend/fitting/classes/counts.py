"""Whether the data can add a class without emptying an old one, and how its rows are weighted."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ...errors import ExtendError, listing
from ...runtime.ranks import gather
from .numbering import check_numbering

SENT_SHARE = 1 / 3  # An absent old class is at risk if the base sends it so much of a new one.
ENOUGH = 5  # Examples with which an old class defends itself, and a new one shows how far it reaches.


def classes_of_examples(labels: Tensor, examples: Tensor, classes: int) -> Tensor:
    """The labels of tokens or pixels, with each class once for each example that holds it."""
    return (examples.cpu() * classes + labels.cpu()).unique() % classes


class ClassCounts:
    """Counts, by class, of labelled rows, of old traffic, and of where the base sends the labelled rows.

    Args:
        known: Old classes that the extension knows from an earlier addition, and so needs no examples of.
        contained: Whether containment guards the old classes that the data lack. A bare encoder has none.

    Attributes:
        labelled: The labels. An example may have one for each token or pixel.
        examples: The examples that hold such a label.
        distinct: How many of those differ from each other, up to ``ENOUGH``.
        drawn: The labels, each weighted by how often the sampler draws its example.
        viewed: The same, over every view.
        traffic: The rows of old traffic that the base gives to the class, and ``confident`` those that it is sure of.
        followed: The labels whose rows the base has scored.
        sent: For each new class, how many of its rows the base gives to each old one.
        votes: For each label and old class, how many rows of the label the base clearly gives to the class.
    """

    SUMMED = ("labelled", "examples", "drawn", "traffic", "confident", "followed", "sent", "votes")

    def __init__(
        self,
        names: list[str],
        num_old: int,
        may_take: set[int],
        known: Sequence[int] = (),
        contained: bool = True,
        trainable: str = "extension",
    ) -> None:
        self.names, self.num_old, self.may_take = names, num_old, may_take
        self.known, self.contained, self.trainable = list(known), contained, trainable
        self.labelled, self.examples, self.distinct = torch.zeros(3, len(names), dtype=torch.long)
        # Under the -true precisions torch's default dtype is another, in which counts would round.
        self.drawn, self.viewed = torch.zeros(2, len(names), dtype=torch.float32)
        self.traffic, self.confident, self.followed = torch.zeros(3, len(names), dtype=torch.long)
        self.sent = torch.zeros(len(names) - num_old, max(num_old, 1), dtype=torch.long)
        self.votes: Counter[tuple[int, int]] = Counter()
        self._keys: defaultdict[int, set[int]] = defaultdict(set)

    def _by_class(self, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        return labels.cpu().bincount(weights, minlength=len(self.names))

    def count(self, labels: Tensor, weights: Tensor | None = None, examples: Tensor | None = None) -> None:
        """``examples`` says which example each label is of, if one may have several."""
        self.labelled += self._by_class(labels)
        self.drawn += self._by_class(labels, weights)
        if examples is not None:
            labels = classes_of_examples(labels, examples, len(self.names))
        self.examples += self._by_class(labels)

    def lacks_variety(self, labels: Tensor) -> Tensor:
        return self.distinct[labels.cpu()] < ENOUGH

    def tell_apart(self, labels: Tensor, keys: Tensor) -> None:
        """Copies of an example show no more than it does. ``keys`` has each label's example."""
        pairs = torch.stack([labels.cpu(), keys], 1)[self.lacks_variety(labels)]
        if len(pairs):
            for label, key in pairs.unique(dim=0).tolist():
                self._note(label, {key})

    def _note(self, label: int, keys: set[int]) -> None:
        self._keys[label] |= keys
        self.distinct[label] = min(ENOUGH, len(self._keys[label]))

    def count_views(self, labels: Tensor, weights: Tensor) -> None:
        self.viewed += self._by_class(labels, weights)

    def sum_views(self, trainer: Trainer) -> None:
        self.viewed = torch.stack(gather(self.viewed.clone(), trainer)).sum(0)

    def follow(self, labels: Tensor, scores: Tensor) -> None:
        """``scores`` are the base's, one row per label."""
        if not self.num_old:
            return
        labels, (probability, chosen) = labels.cpu(), (x.cpu() for x in scores.float().softmax(1).max(1))
        new = labels >= self.num_old
        self.followed += self._by_class(labels)
        self.sent.index_put_((labels[new] - self.num_old, chosen[new]), torch.tensor(1), accumulate=True)
        # An untrained base also sends like inputs to one class, but barely prefers it.
        clear = max(1.5 / self.num_old, min(0.5, 2 / self.num_old**0.5))
        pairs, counts = (labels * self.num_old + chosen)[probability >= clear].unique(return_counts=True)
        self.votes.update(
            {divmod(pair, self.num_old): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)}
        )

    def label_traffic(self, scores: Tensor, keys: Tensor) -> None:
        """The base's own predictions stand in for labels. ``keys`` has each row's example."""
        probability, labels = (x.cpu() for x in scores.float().softmax(1).max(1))
        sure = probability >= max(0.5, 1.5 / self.num_old)
        self.traffic += self._by_class(labels)
        self.confident += self._by_class(labels[sure])
        guards = sure & ~torch.isin(labels, torch.tensor(list(self.may_take), dtype=torch.long))
        self.tell_apart(labels[guards], keys[guards])

    @property
    def old_shown(self) -> int:
        """How many old classes have a row that the new classes must leave alone."""
        traffic = self.traffic.clone()
        traffic[list(self.may_take)] = 0
        return int((self.labelled + traffic)[: self.num_old].count_nonzero())

    @property
    def has_old_rows(self) -> bool:
        return self.old_shown > 0

    def defended(self) -> Tensor:
        """Which old classes the extension has seen enough of to leave them alone."""
        defended = self.distinct[: self.num_old] >= ENOUGH
        defended[self.known] = True
        return defended

    def check(self, trainer: Trainer) -> None:
        """Adds up the ranks' counts, and refuses data that would teach the wrong thing."""
        for name in self.SUMMED:
            first, *others = gather(copy.deepcopy(getattr(self, name)), trainer)
            setattr(self, name, sum(others, first))
        for share in gather(dict(self._keys), trainer):
            for label, keys in share.items():
                self._note(label, keys)
        names, old = self.names, self.num_old
        few = self.distinct[old:] < ENOUGH
        self.examples[old:][few] = self.distinct[old:][few]
        absent = [name for name, count in zip(names[old:], self.labelled[old:], strict=True) if not count]
        if absent:
            raise ExtendError(
                f"The training data has no example of {listing(absent)}. The base has {old} classes, so the new "
                f"ones have the ids from {old} on: join labels by name, not by a folder's own numbering. "
                "If the base is an encoder with no classes yet, give class_names=[]."
            )
        check_numbering(self.votes, self.followed.tolist(), names, old)
        self._check_exposed()
        if self.trainable != "extension" and self.num_old and not self.has_old_rows:
            raise ExtendError(
                f"trainable={self.trainable!r} moves the old weights, and the training data has no example of any old "
                "class to hold them. Add some, labelled or as old_traffic=, or use trainable='extension'."
            )

    def _check_exposed(self) -> None:
        names, seen = self.names, self.labelled + self.confident
        shares = self.sent / self.sent.sum(1, keepdim=True).clamp(min=1)
        risks = {
            old: f"{names[old]!r} (the base gives it {shares[new, old]:.0%} of {names[self.num_old + new]!r})"
            for new, old in (shares >= SENT_SHARE - 1e-6).nonzero().tolist()
        }
        if not self.contained:
            risks = {old: f"{names[old]!r} (added earlier)" for old in range(self.num_old)} | risks
        spared = {*self.may_take, *self.known}
        if exposed := {old: risk for old, risk in risks.items() if not seen[old] and old not in spared}:
            raise ExtendError(
                f"The new classes could empty old classes that have no example in the data: "
                f"{'; '.join(exposed.values())}. Nothing else can tell them apart. Add examples of them, labelled or "
                f"as old_traffic=, or accept that with may_take={[names[old] for old in exposed]!r}."
            )

    def weights(self, as_given: bool = False) -> tuple[Tensor, Tensor]:
        """Per class, the weight of a labelled row and of a traffic row. The mean over drawn labelled rows is 1.

        Every class weighs the same, except a new one with more examples than the old ones have: a few rows each
        understate how far those reach, so it weighs less, down to a third. Traffic may spread thinly over hundreds of
        classes, so none of its rows counts for more than a row of a new class.

        With ``as_given`` the old classes keep their proportions, and a new one weighs as much as their mean.
        """
        old, new = slice(None, self.num_old), slice(self.num_old, None)
        labelled = (self.labelled > 0) / self.drawn.clamp(min=1e-12)
        shown = (self.labelled + self.traffic)[old][self.labelled[old] > 0]
        if len(shown) and as_given:
            labelled[old] = len(shown) / self.drawn[old].sum()
        elif len(shown):
            labelled[new] *= (shown.float().mean() / self.labelled[new]).sqrt().clamp(1 / 3, 1)
        traffic = 1 / self.traffic.float().clamp(min=float(self.labelled[new].float().mean()))
        traffic[list(self.may_take)] = 0
        scale = self.drawn.sum() / (self.drawn * labelled).sum()
        return labelled * scale, traffic * scale
