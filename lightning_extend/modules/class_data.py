"""Whether the data can add a class without emptying an old one, and how its rows are weighted."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..errors import ExtendError, listing, nearest
from ..model.losses import check_labels
from ..model.names import spellings
from ..runtime.ranks import gather
from .numbering import check_numbering

SENT_SHARE = 1 / 3
ENOUGH = 5  # Examples with which an old class defends itself, and a new one shows how far it reaches.


def check_names(old: Sequence[str], new: Sequence[str]) -> None:
    if isinstance(new, str) or not new or not all(isinstance(name, str) and name.strip() for name in new):
        raise ExtendError(f"The new classes must be a list of names, such as ['refund'], not {new!r}.")
    known = list(old)
    for name in new:
        for index, other in enumerate(known):
            if spellings(name, synonyms=False) & spellings(other, synonyms=index < len(old)):
                where = f"already the base's class {index}" if index < len(old) else "listed twice"
                raise ExtendError(f"The class {name!r} is {where} ({other!r}). Leave it out, or give it another name.")
        known.append(name)


def class_ids(wanted: Sequence[str | int], names: Sequence[str], argument: str) -> set[int]:
    ids: set[int] = set()
    for name in [wanted] if isinstance(wanted, str) else wanted:
        exact = [i for i, known in enumerate(names) if name in (i, known)]
        found = exact or [i for i, known in enumerate(names) if spellings(str(name), synonyms=False) & spellings(known)]
        if not found:
            raise ExtendError(f"{argument} lists {name!r}, an unknown class. Did you mean {nearest(str(name), names)}?")
        ids.update(found)
    return ids


def check_labels_vary(target: Tensor, names: Sequence[str], trainer: Trainer) -> None:
    """``target`` has a column for each new label of a multilabel task."""
    target = torch.cat(gather(target.clone(), trainer))
    check_labels(target, "multilabel", len(names))
    for name, column in zip(names, target.T, strict=True):
        if not (column > 0.5).any() or not (column < 0.5).any():
            raise ExtendError(f"The label {name!r} needs examples both with and without it. Add the missing kind.")


class Tally:
    """Counts, by class, of labelled rows, of old traffic, and of where the base sends the labelled rows.

    Args:
        known: Old classes that the extension knows from an earlier addition, and so needs no examples of.
        contained: Whether containment guards the old classes that the data lack. A bare encoder has none.
    """

    COUNTS = ("labelled", "examples", "traffic", "confident", "followed", "sent", "votes")

    def __init__(
        self, names: list[str], old: int, may_take: set[int], known: Sequence[int] = (), contained: bool = True
    ) -> None:
        self.names, self.old, self.may_take, self.known, self.contained = names, old, may_take, list(known), contained
        # An example has many labelled tokens or pixels, and ``viewed`` counts those of every view.
        self.labelled, self.examples, self.viewed = torch.zeros(3, len(names), dtype=torch.long)
        self.traffic, self.confident, self.followed = torch.zeros(3, len(names), dtype=torch.long)
        self.sent = torch.zeros(len(names) - old, max(old, 1), dtype=torch.long)
        self.votes: Counter[tuple[int, int]] = Counter()
        self._keys: defaultdict[int, set[int]] = defaultdict(set)
        self.distinct = torch.zeros(len(names), dtype=torch.long)  # Different examples, up to ENOUGH.

    def _by_class(self, labels: Tensor) -> Tensor:
        return labels.cpu().bincount(minlength=len(self.names))

    def count(self, labels: Tensor, examples: Tensor | None = None) -> None:
        """``examples`` says which example each label is of, if one may have several."""
        self.labelled += self._by_class(labels)
        if examples is not None:
            labels = (examples.cpu() * len(self.names) + labels.cpu()).unique() % len(self.names)
        self.examples += self._by_class(labels)

    def tell_apart(self, labels: Tensor, keys: Callable[[], Tensor]) -> None:
        """Copies of an example show no more than it does. ``keys`` gives each label's example, if that is needed."""
        labels = labels.cpu()
        if (short := self.distinct[labels] < ENOUGH).any():
            for label, key in torch.stack([labels, keys()], 1)[short].unique(dim=0).tolist():
                self._note(label, {key})

    def _note(self, label: int, keys: set[int]) -> None:
        self._keys[label] |= keys
        self.distinct[label] = min(ENOUGH, len(self._keys[label]))

    def count_views(self, labels: Tensor) -> None:
        self.viewed += self._by_class(labels)

    def follow(self, labels: Tensor, scores: Tensor) -> None:
        """``scores`` are the base's, one row per label."""
        if not self.old:
            return
        labels, (probability, chosen) = labels.cpu(), (x.cpu() for x in scores.float().softmax(1).max(1))
        new = labels >= self.old
        self.followed += self._by_class(labels)
        self.sent.index_put_((labels[new] - self.old, chosen[new]), torch.tensor(1), accumulate=True)
        # An untrained base also sends like inputs to one class, but barely prefers it.
        clear = max(1.5 / self.old, min(0.5, 2 / self.old**0.5))
        pairs, counts = (labels * self.old + chosen)[probability >= clear].unique(return_counts=True)
        self.votes.update({divmod(pair, self.old): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)})

    def label_traffic(self, scores: Tensor, keys: Tensor) -> None:
        """The base's own predictions stand in for labels. ``keys`` has each row's example."""
        probability, labels = (x.cpu() for x in scores.float().softmax(1).max(1))
        sure = probability >= max(0.5, 1.5 / self.old)
        self.traffic += self._by_class(labels)
        self.confident += self._by_class(labels[sure])
        guards = sure & ~torch.isin(labels, torch.tensor(list(self.may_take), dtype=torch.long))
        self.tell_apart(labels[guards], lambda: keys[guards])

    @property
    def old_shown(self) -> int:
        """How many old classes have a row that the new classes must leave alone."""
        traffic = self.traffic.clone()
        traffic[list(self.may_take)] = 0
        return int((self.labelled + traffic)[: self.old].count_nonzero())

    @property
    def has_old_rows(self) -> bool:
        return self.old_shown > 0

    def defended(self) -> Tensor:
        """Which old classes the extension has seen enough of to leave them alone."""
        defended = self.distinct[: self.old] >= ENOUGH
        defended[self.known] = True
        return defended

    def check(self, trainer: Trainer) -> None:
        """Adds up the ranks' counts, and refuses data that would teach the wrong thing."""
        for name in self.COUNTS:
            first, *others = gather(copy.deepcopy(getattr(self, name)), trainer)
            setattr(self, name, sum(others, first))
        for share in gather(dict(self._keys), trainer):
            for label, keys in share.items():
                self._note(label, keys)
        few = self.distinct[self.old :] < ENOUGH
        self.examples[self.old :][few] = self.distinct[self.old :][few]
        names = self.names
        if absent := [
            name for name, count in zip(names[self.old :], self.labelled[self.old :], strict=True) if not count
        ]:
            raise ExtendError(
                f"The training data has no example of {listing(absent)}. The base has {self.old} classes, so the new "
                f"ones have the ids from {self.old} on: join labels by name, not by a folder's own numbering. "
                "If the base is an encoder with no classes yet, give class_names=[]."
            )
        check_numbering(self.votes, self.followed.tolist(), names, self.old)
        self._check_exposed()

    def _check_exposed(self) -> None:
        names, seen = self.names, self.labelled + self.confident
        shares = self.sent / self.sent.sum(1, keepdim=True).clamp(min=1)
        risks = {
            old: f"{names[old]!r} (the base gives it {shares[new, old]:.0%} of {names[self.old + new]!r})"
            for new, old in (shares >= SENT_SHARE - 1e-6).nonzero().tolist()
        }
        if not self.contained:
            risks = {old: f"{names[old]!r} (added earlier)" for old in range(self.old)} | risks
        spared = {*self.may_take, *self.known}
        if exposed := {old: risk for old, risk in risks.items() if not seen[old] and old not in spared}:
            raise ExtendError(
                f"The new classes could empty old classes that have no example in the data: "
                f"{'; '.join(exposed.values())}. Nothing else can tell them apart. Add examples of them, labelled or "
                f"as old_traffic=, or accept that with may_take={[names[old] for old in exposed]!r}."
            )

    def weights(self, as_given: bool = False) -> tuple[Tensor, Tensor]:
        """Per class, the weight of a labelled row and of a traffic row. The mean over labelled rows is 1.

        Every class weighs the same, except a new one with more examples than the old ones have: a few rows each
        understate how far those reach, so it weighs less, down to a third. Traffic may spread thinly over hundreds of
        classes, so none of its rows counts for more than a row of a new class.

        With ``as_given`` the old classes keep their proportions, and a new one weighs as much as their mean.
        """
        labelled = (self.labelled > 0) / self.labelled.clamp(min=1)
        shown = (self.labelled + self.traffic)[: self.old][self.labelled[: self.old] > 0]
        if len(shown) and as_given:
            labelled[: self.old] = len(shown) / self.labelled[: self.old].sum()
        elif len(shown):
            labelled[self.old :] *= (shown.float().mean() * labelled[self.old :]).sqrt().clamp(1 / 3, 1)
        traffic = 1 / self.traffic.clamp(min=float(self.labelled[self.old :].float().mean()))
        traffic[list(self.may_take)] = 0
        scale = self.labelled.sum() / (self.labelled * labelled).sum()
        return labelled * scale, traffic * scale
