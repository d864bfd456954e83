"""Where a step brings labels and scores together by hand, and which tokens it then masks out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .flow import PICKING, REARRANGING, Flow, Operation, Place, Site

COMPARING = {"eq", "ne", "gather", "take_along_dim"}
# These spell class ids out in another form, as a confusion matrix does with ``labels * classes + predictions``.
SPELLING = {"one_hot", "scatter", "mul", "expand", "expand_as"}
RENUMBERING = {"add", "sub", "rsub", "floordiv", "floor_divide", "div", "remainder", "mod"}
REPLACING = {"where", "masked_fill", "setitem", "clamp", "bucketize", "searchsorted", "take"}
MASKING = {"mul", "and", "getitem", "masked_select", "masked_fill"}
NO_PAIRING = {"cat", "stack", "where", "masked_fill", "masked_select", "index_select"}


class Computed(NamedTuple):
    """A tensor that the step made from its batch alone.

    Attributes:
        place: Where it was made. None for a tensor of the batch as it is, or if that was not seen.
        origin: The path of the batch's tensor that was only rearranged to make it.
        is_picked: Whether it is some rows of the batch's labels, which an index chose.
    """

    values: Tensor
    place: Place | None
    origin: str | None
    is_picked: bool = False


class Pairing(NamedTuple):
    """Labels that met a model's output in a hand-written loss or a metric.

    Attributes:
        labels: As they last were class ids.
        is_followed: False if they were not computed from the batch's target, or not visibly.
        is_direct: False if the step renumbered or reordered its predictions to meet them.
    """

    place: Place
    labels: Computed
    calls: frozenset[Place]
    is_followed: bool
    is_direct: bool


class Mask(NamedTuple):
    """The tokens of an unreduced loss that count, or with ``hides`` those that do not."""

    tokens: Computed
    hides: bool


class Pairings:
    """Watches what the step computes outside its layers.

    Args:
        target: The batch's default target, and its path.

    Attributes:
        renamed: The whole numbers that the step itself computed from the labels, one for each.
        masks: For each loss or pairing, the masks that it got. None stands for a sum or mean with no mask.
    """

    def __init__(self, flow: Flow, origins: WeakIdKeyDictionary, target: Tensor | None, path: str | None) -> None:
        self.found: list[Pairing] = []
        self.renamed: list[Computed] = []
        self.masks: dict[Place, list[Mask | None]] = {}
        self._flow = flow
        self._origins = origins
        self._path = path
        self._turns: Counter[Site] = Counter()
        self._made_at = WeakIdKeyDictionary()
        self._labels = WeakIdKeyDictionary()
        self._unreduced = WeakIdKeyDictionary()
        self._renumbered = WeakIdKeyDictionary()
        self._reordered = WeakIdKeyDictionary()
        self._picked = WeakIdKeyDictionary()  # The mask that picked these labels.
        if target is not None:
            self._labels[target] = Computed(target.clone(), None, path)

    def see(self, site: Site, operation: Operation, loss: Place | None) -> Place:
        """Call it before the flow follows the operation. ``loss`` is its place if it is a loss of torch's."""
        place = Place(site, self._turns[site])
        self._turns[site] += 1
        outputs = [x for x in operation.given if self._flow.of([x]).calls]
        data = [x for x in operation.given if not self._flow.of([x]).calls]
        if len(operation.made) != 1:
            return place
        if not outputs:
            self._made_at[operation.made[0]] = place
            self._follow_labels(place, operation)
        elif loss is not None:
            self._unreduced[operation.made[0]] = loss
        else:
            self._follow_loss(operation, outputs, data)
            self._pair(place, operation, outputs, data)
            self._follow_predictions(operation, outputs)
        return place

    def _follow_labels(self, place: Place, operation: Operation) -> None:
        source = next((x for x in operation.given if x in self._labels), None)
        if source is None:
            return
        (made,) = operation.made
        rearranges = operation.name in REARRANGING and len(operation.given) == 1
        is_source = source is operation.given[0]
        is_spelled_out = max(source.numel(), made.numel()) > self._labels[source].values.numel()
        if is_spelled_out or (rearranges and made.numel() == source.numel()):
            is_new = False
        elif made.is_floating_point():  # Smoothed labels, or a weight for each.
            is_new = operation.name in PICKING and is_source and not operation.picks_by_mask
        else:
            is_new = operation.name not in SPELLING and not (operation.picks_by_mask and is_source)
        if is_new:
            origin = self._origins.get(source) if rearranges else None
            is_picked = operation.name in PICKING and is_source and self._labels[source].place is None
            self._labels[made] = Computed(made.detach().clone(), place, origin, is_picked)
            if _renames(operation, source, place.of):
                self.renamed.append(self._labels[made])
        else:
            self._labels[made] = self._labels[source]
            if source in self._picked:
                self._picked[made] = self._picked[source]
            elif operation.picks_by_mask and is_source and operation.given[1].numel() == source.numel():
                self._picked[made] = Mask(self._computed(operation.given[1]), hides=False)

    def _pair(self, place: Place, operation: Operation, outputs: list[Tensor], data: list[Tensor]) -> None:
        lineage = self._flow.of(outputs)
        if self._path is None or self._path in lineage.batch or operation.name in NO_PAIRING:
            return
        if operation.picks_by_mask or (operation.name == "getitem" and len(operation.given) < 3):
            return
        is_reordered = any(x in self._reordered for x in outputs)
        is_renumbered = any(x in self._renumbered for x in outputs)
        is_direct = not is_reordered and not is_renumbered
        for tensor in data:
            if is_reordered and not is_renumbered and tensor in self._labels and self._labels[tensor].is_picked:
                continue  # It takes the same rows of both, which says nothing of the others.
            if tensor in self._labels:
                pairing = Pairing(place, self._labels[tensor], lineage.calls, True, is_direct)
            elif operation.name in COMPARING and tensor.ndim and not tensor.is_floating_point():
                pairing = Pairing(place, self._computed(tensor), lineage.calls, False, is_direct)
            else:
                continue
            self.found.append(pairing)
            if tensor in self._picked:
                self.masks[place] = [self._picked[tensor]]
            else:
                self._unreduced[operation.made[0]] = place

    def _follow_predictions(self, operation: Operation, outputs: list[Tensor]) -> None:
        """Notes where predictions get other class ids, or another order."""
        (made,) = operation.made
        picks = operation.name in PICKING and len(operation.given) == 2 and not operation.picks_by_mask
        looks_up = picks and operation.given[0] is not outputs[0]
        calculates = operation.name in RENUMBERING and not any(x.is_floating_point() for x in outputs)
        if looks_up or calculates or any(x in self._renumbered for x in outputs):
            self._renumbered[made] = True
        if (picks and not looks_up) or any(x in self._reordered for x in outputs):
            self._reordered[made] = True

    def _follow_loss(self, operation: Operation, outputs: list[Tensor], data: list[Tensor]) -> None:
        unreduced = next((x for x in outputs if x in self._unreduced), None)
        if unreduced is None:
            return
        loss = self._unreduced[unreduced]
        mask = next((x for x in data if x.numel() == unreduced.numel() > 1), None)
        if operation.name in MASKING and mask is not None and ((mask == 0) | (mask == 1)).all():
            self.masks.setdefault(loss, []).append(Mask(self._computed(mask), operation.name == "masked_fill"))
            self._unreduced.pop(operation.made[0], None)
        elif operation.made[0].numel() == unreduced.numel():
            self._unreduced[operation.made[0]] = loss
        elif operation.name in ("sum", "mean"):
            self.masks.setdefault(loss, []).append(None)

    def _computed(self, tensor: Tensor) -> Computed:
        return Computed(tensor.detach().clone(), self._made_at.get(tensor), self._origins.get(tensor))


def _renames(operation: Operation, labels: Tensor, site: Site) -> bool:
    """Whether each label becomes another class id. What a metric does with its own copy does not count."""
    (made,) = operation.made
    if made.dtype == torch.bool or made.numel() != labels.numel() or "torchmetrics" in Path(site.file).parts:
        return False
    if operation.name in PICKING:
        return labels is not operation.given[0]
    return operation.name in RENUMBERING | REPLACING
