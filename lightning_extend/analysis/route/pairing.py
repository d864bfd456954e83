"""Where a step brings labels and scores together by hand, and which tokens it then masks out."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .flow import PICKING, REARRANGING, Flow, Operation, Place, Site

COMPARING = {"eq", "ne", "gather", "take_along_dim"}
# These spell class ids out in another form, as a confusion matrix does with ``labels * classes + predictions``.
SPELLING = {"one_hot", "scatter", "mul", "expand", "expand_as"}
RENUMBERING = {"add", "sub", "rsub", "floordiv", "floor_divide", "div", "remainder", "mod"}
MASKING = {"mul", "and", "getitem", "masked_select", "masked_fill"}
NO_PAIRING = {"cat", "stack", "where", "masked_fill", "masked_select", "index_select"}


class Computed(NamedTuple):
    """A tensor that the step made from its batch alone.

    Attributes:
        place: Where it was made. None for a tensor of the batch as it is, or if that was not seen.
        origin: The path of the batch's tensor that was only rearranged to make it.
    """

    values: Tensor
    place: Place | None
    origin: str | None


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
        masks: For each loss or pairing, the masks that it got. None stands for a sum or mean with no mask.
    """

    def __init__(self, flow: Flow, origins: WeakIdKeyDictionary, target: Tensor | None, path: str | None) -> None:
        self.found: list[Pairing] = []
        self.masks: dict[Place, list[Mask | None]] = {}
        self._flow = flow
        self._origins = origins
        self._path = path
        self._turns: Counter[Site] = Counter()
        self._made_at = WeakIdKeyDictionary()
        self._labels = WeakIdKeyDictionary()
        self._unreduced = WeakIdKeyDictionary()
        self._indirect = WeakIdKeyDictionary()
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
            if self._renumbers(operation, outputs) or any(x in self._indirect for x in outputs):
                self._indirect[operation.made[0]] = True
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
            self._labels[made] = Computed(made.detach().clone(), place, origin)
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
        is_direct = not any(x in self._indirect for x in outputs)
        for tensor in data:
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

    def _renumbers(self, operation: Operation, outputs: list[Tensor]) -> bool:
        """Whether predictions get other class ids, or another order."""
        if operation.name in PICKING:
            return len(operation.given) == 2 and not operation.picks_by_mask
        return operation.name in RENUMBERING and not any(x.is_floating_point() for x in outputs)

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
