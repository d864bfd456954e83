"""Whether the data can add a class without emptying an old one, and how its rows are weighted."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..errors import ExtendError, listing, nearest
from ..model.losses import check_labels
from ..model.names import spellings
from .ranks import gather

SENT_SHARE = 1 / 3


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
    """Counts, by class, of labelled rows, of old traffic, and of where the base sends the new classes' examples.

    ``earlier`` are the ids of classes added before. With ``needs_old`` each of them must have examples.
    """

    def __init__(self, names: list[str], old: int, may_take: set[int], earlier: range, needs_old: bool) -> None:
        self.names, self.old, self.may_take, self.earlier, self.needs_old = names, old, may_take, earlier, needs_old
        self.labelled, self.traffic, self.confident = torch.zeros(3, len(names), dtype=torch.long)
        self.sent = torch.zeros(len(names) - old, max(old, 1), dtype=torch.long)

    def count(self, labels: Tensor) -> None:
        self.labelled += labels.cpu().bincount(minlength=len(self.names))

    def follow(self, labels: Tensor, scores: Tensor) -> None:
        """``scores`` are the base's, one row per label."""
        new = labels >= self.old
        if self.old and new.any():
            where = (labels[new].cpu() - self.old, scores[new].argmax(1).cpu())
            self.sent.index_put_(where, torch.tensor(1), accumulate=True)

    def label_traffic(self, scores: Tensor) -> None:
        """The base's own predictions stand in for labels."""
        probability, labels = (x.cpu() for x in scores.float().softmax(1).max(1))
        self.traffic += labels.bincount(minlength=len(self.names))
        self.confident += labels[probability >= max(0.5, 1.5 / self.old)].bincount(minlength=len(self.names))

    def check(self, trainer: Trainer) -> None:
        """Adds up the ranks' counts, and refuses data that would teach the wrong thing."""
        for name in ("labelled", "traffic", "confident", "sent"):
            setattr(self, name, sum(gather(getattr(self, name).clone(), trainer)))
        names, earlier, seen = self.names, self.earlier, self.labelled + self.confident
        if absent := [
            name for name, count in zip(names[self.old :], self.labelled[self.old :], strict=True) if not count
        ]:
            raise ExtendError(
                f"The training data has no example of {listing(absent)}. The base has {self.old} classes, so the new "
                f"ones have the ids from {self.old} on: join labels by name, not by a folder's own numbering. "
                "If the base is an encoder with no classes yet, give class_names=[]."
            )
        if not self.needs_old:
            return
        if not (self.labelled + self.traffic)[: self.old].any():
            raise ExtendError(
                "The training data has no example of any old class, so the new class would take every input. "
                "Add labelled old examples, or unlabelled old inputs as old_traffic=."
            )
        shares = self.sent / self.sent.sum(1, keepdim=True).clamp(min=1)
        risks = {
            old: f"{names[old]!r} (the base gives it {shares[new, old]:.0%} of {names[self.old + new]!r})"
            for new, old in (shares >= SENT_SHARE - 1e-6).nonzero().tolist()
        }
        risks = {old: f"{names[old]!r} (added earlier)" for old in earlier} | risks
        if exposed := [risk for old, risk in risks.items() if not seen[old] and old not in self.may_take]:
            raise ExtendError(
                f"The new classes could empty old classes that have no example in the data: {'; '.join(exposed)}. "
                "Add examples of them, or list them in may_take=."
                + (" Earlier additions can keep their own with replay=." if any(not seen[i] for i in earlier) else "")
            )

    def weights(self) -> tuple[Tensor, Tensor]:
        """Per class, the weight of a labelled row and of a traffic row. The mean over labelled rows is 1.

        Every class weighs the same, except a new one with more examples than the old ones have: a few rows each
        understate how far those reach, so it weighs less, down to a third. Traffic may spread thinly over hundreds of
        classes, so none of its rows counts for more than a row of a new class.
        """
        labelled = (self.labelled > 0) / self.labelled.clamp(min=1)
        shown = (self.labelled + self.traffic)[: self.old][self.labelled[: self.old] > 0]
        if len(shown):
            labelled[self.old :] *= (shown.float().mean() * labelled[self.old :]).sqrt().clamp(1 / 3, 1)
        traffic = 1 / self.traffic.clamp(min=float(self.labelled[self.old :].float().mean()))
        traffic[list(self.may_take)] = 0
        scale = self.labelled.sum() / (self.labelled * labelled).sum()
        return labelled * scale, traffic * scale
