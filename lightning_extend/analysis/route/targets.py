"""Where the target of a step's scores comes from, as a trace of one batch shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...errors import ExtendError
from ...graph.classifier import class_axis
from ...tasks import MISSING
from .flow import Place
from .pairing import Mask, Pairing
from .sources import Match, Part, by_example, same_values
from .trace import Kind, Trace, without_ignored

# How a batch's labels line up with the scores. A causal language model is scored against the next token.
Alignment = Literal["as given", "next token", "without the first token"]


class Doubt(ExtendError):
    """The scores were found, but their target was not. That matters only to those who count with it."""

    def __init__(self, problem: str) -> None:
        remedy = "Set io=ModelIO(target=...) to a function that gives the label of each row of the scores, or -100."
        super().__init__(f"{problem} {remedy}")


@dataclass(frozen=True)
class MaskSource:
    """Where to read the mask that the step lays over its tokens' losses: in the batch, or where the step makes it.

    Attributes:
        hides: Whether it marks the tokens to leave out, and not those that count.
    """

    path: str | None
    place: Place | None
    hides: bool

    def applied(self, target: Tensor, mask: Tensor) -> Tensor:
        hidden = mask != 0 if self.hides else mask == 0
        if hidden.numel() == target.numel():
            hidden = hidden.reshape(target.shape)
        else:  # The target has a value for each class.
            hidden = hidden.unsqueeze(class_axis(target))
        return (target if target.is_floating_point() else target.long()).masked_fill(hidden, MISSING)


@dataclass(frozen=True)
class TargetSource:
    """Where to read the target.

    Attributes:
        path: Of its tensor in the batch. None leaves it to ``ModelIO``.
        ignored: The class id that the loss leaves out.
        loss: If the step computes the target, the loss that is given it, or else the function that makes it.
        part: Which of the scores that target is for.
        inner_classes: How many classes a loss inside the model takes, if there is one.
    """

    path: str | None = None
    alignment: Alignment = "as given"
    ignored: int = MISSING
    loss: Place | None = None
    part: Part = "all"
    inner_classes: int | None = None
    mask: MaskSource | None = None

    @property
    def places(self) -> list[Place]:
        """Where the step computes what the batch does not hold."""
        places = [self.loss, None if self.mask is None else self.mask.place]
        return [place for place in places if place is not None]

    def aligned(self, given: Tensor) -> Tensor:
        return self.shifted(without_ignored(given, self.ignored), MISSING)

    def shifted(self, tokens: Tensor, fill: int) -> Tensor:
        if self.alignment == "as given":
            return tokens
        return F.pad(tokens[:, 1:], (0, 1), value=fill) if self.alignment == "next token" else tokens[:, 1:]

    def placed(self, target: Tensor, scores: Tensor) -> Tensor:
        """A loss's target in the layout of the scores."""
        if self.part == "resized":
            return target
        if self.part == "all but the last token":
            return F.pad(target.reshape(len(scores), -1), (0, 1), value=MISSING)
        if target.numel() == scores.numel():
            return target.reshape(scores.shape)
        if not _fits(target, scores, self.part):
            raise Doubt(f"A step computes {target.numel()} labels for scores of the shape {tuple(scores.shape)}.")
        return target.reshape(scores.movedim(class_axis(scores), -1).shape[:-1])

    def completed(self, given: Tensor | None, computed: Mapping[Place, Tensor], scores: Tensor) -> Tensor | None:
        """The target of one run, from the batch's and what the step computed at ``places``."""
        target = given if self.loss is None else self.placed(computed[self.loss], scores)
        if target is None or self.mask is None or self.mask.place is None:
            return target
        mask = computed[self.mask.place].float()
        return self.mask.applied(target, mask if mask.numel() == target.numel() else self.placed(mask, scores))


def from_loss(match: Match) -> TargetSource | None:
    """The source that reads the target where a loss of torch's is given it, if there is such a loss."""
    use = match.evidence
    return None if use is None or use.target is None else TargetSource(loss=use.place, part=match.part)


def find_target(
    trace: Trace,
    match: Match,
    size: int,
    tensors: Mapping[str, Tensor],
    given: Tensor | None,
    told: bool,
    is_function: bool,
) -> TargetSource:
    """How to get the target that the step holds its scores against. Raises ``Doubt`` if it has one out of reach.

    Args:
        tensors: Those of the batch.
        given: The target by ``ModelIO``. ``told`` says that the user set that field, and ``is_function`` to what.
    """
    scores = match.scores
    if scores is None:
        return TargetSource()
    if match.call is None:
        scores = by_example(scores, size)
    if from_loss(match) is not None:
        assert match.evidence is not None
        source = _of_loss(match, scores, tensors, given, told)
        masks = trace.pairings.masks.get(match.evidence.place, [None])
    elif given is None or is_function:
        return TargetSource()
    else:
        pairing = _pairing_of(trace, match, scores, given)
        if pairing is None:
            return TargetSource()
        source = _of_pairing(pairing, match.part, scores, given)
        own = [other for other in trace.pairings.found if other.is_followed and other.calls == pairing.calls]
        masks = [mask for other in own for mask in trace.pairings.masks.get(other.place, [None])]
    if is_function or scores.ndim < 3 or match.part == "labelled tokens":
        return source
    return _with_mask(source, masks, match.part, scores, tensors, given)


def _of_loss(
    match: Match, scores: Tensor, tensors: Mapping[str, Tensor], given: Tensor | None, told: bool
) -> TargetSource:
    use, computed = match.evidence, from_loss(match)
    assert use is not None and use.target is not None and computed is not None
    plain = TargetSource(ignored=use.ignored)
    if use.within is not None and use.kind == Kind.CLASS_LOSS and use.origin is not None:
        plain = replace(plain, inner_classes=scores.shape[class_axis(scores)])
    if match.part == "labelled tokens":
        return replace(plain, path=use.origin)

    wanted = computed.placed(use.target, scores)
    if told:
        candidate = given
    elif use.origin is not None:
        candidate = tensors[use.origin]
    else:
        return TargetSource() if _spells_out(wanted, given) else computed
    if candidate is None:
        return TargetSource()
    return _lined_up(replace(plain, path=use.origin), candidate, wanted, scores) or (plain if told else computed)


def _lined_up(source: TargetSource, given: Tensor, wanted: Tensor, scores: Tensor) -> TargetSource | None:
    """The source with the alignment that makes the wanted target of the batch's."""
    alignments: list[Alignment] = ["as given"]
    if given.ndim == 2 and scores.ndim == 3:
        alignments += ["next token", "without the first token"]
    sources = (replace(source, alignment=alignment) for alignment in alignments)
    return next((found for found in sources if same_values(found.aligned(given), wanted)), None)


def _pairing_of(trace: Trace, match: Match, scores: Tensor, given: Tensor) -> Pairing | None:
    """Where a hand-written loss or a metric holds these scores against labels. None if nothing does."""
    layers = {place.of for place in match.lineage.calls}
    pairings = [pairing for pairing in trace.pairings.found if layers <= {place.of for place in pairing.calls}]
    if scores.ndim > 1 and scores.shape[class_axis(scores)] > 1:
        # Truth values are a mask, unless there is one for each score.
        pairings = [x for x in pairings if x.labels.values.dtype != torch.bool or _has_shape_of(x, scores)]
    pairings = [x for x in pairings if x.is_followed or _fits(x.labels.values, scores, match.part)]
    if not pairings:
        if any(not same_values(labels.values, given) for labels in trace.pairings.renamed):
            raise Doubt("It computes other labels from the batch's, and it cannot be seen what they are for.")
        return None
    direct = [pairing for pairing in pairings if pairing.is_direct]
    if not direct:
        raise Doubt("It renumbers or reorders its predictions before it compares them with the labels.")
    followed = [pairing for pairing in direct if pairing.is_followed]
    if not followed:
        if any(same_values(pairing.labels.values, given) for pairing in direct):
            return None
        raise Doubt("It compares its predictions with other labels than the batch's target.")
    for pairing in followed:
        if pairing.labels.place is None:
            return pairing
    fitting = [pairing for pairing in followed if _fits(pairing.labels.values, scores, match.part)]
    if not fitting and all(x.labels.origin is not None and _fits(given, scores, "all") for x in followed):
        return None if scores.ndim < 3 else followed[0]  # It takes the labels in parts, or shifts its tokens'.
    if not fitting or not all(same_values(x.labels.values, fitting[0].labels.values) for x in fitting):
        raise Doubt("It computes labels from the batch's that do not give one for each row of its scores.")
    return fitting[0]


def _has_shape_of(pairing: Pairing, scores: Tensor) -> bool:
    return pairing.labels.values.numel() == scores.numel()


def _of_pairing(pairing: Pairing, part: Part, scores: Tensor, given: Tensor) -> TargetSource:
    labels = pairing.labels
    if labels.place is None:
        return TargetSource()
    if not _fits(labels.values, scores, part):
        part = "all but the last token"
        if not _fits(labels.values, scores, part) or not same_values(labels.values, given[:, 1:]):
            raise Doubt("It holds its scores against a part of the labels only.")
    computed = TargetSource(loss=labels.place, part=part)
    if labels.origin is None:
        return computed
    return _lined_up(TargetSource(), given, computed.placed(labels.values, scores), scores) or computed


def _with_mask(
    source: TargetSource,
    found: list[Mask | None],
    part: Part,
    scores: Tensor,
    tensors: Mapping[str, Tensor],
    given: Tensor | None,
) -> TargetSource:
    """Tokens whose loss the step masks out have no label, unless it also sums the losses of all."""
    masks = [mask for mask in found if mask is not None]
    if not masks or len(masks) < len(found):
        return source
    tokens, hides = masks[0]
    if any(mask.hides != hides or not same_values(mask.tokens.values, tokens.values) for mask in masks):
        counted = [(mask.tokens.values.flatten() != 0) != mask.hides for mask in masks]
        if len({len(x) for x in counted}) == 1 and torch.stack(counted).any(0).all():
            return source
        raise Doubt("It lays several masks over its tokens' losses.")
    if source.alignment == "next token":
        part = "all but the last token" if _fits(tokens.values, scores, "all but the last token") else "all"
    source = replace(source, part=part)
    is_for_pixels = scores.ndim == 4 and given is not None and tokens.values.numel() == given.numel()
    if not is_for_pixels and not _fits(tokens.values, scores, part):
        raise Doubt("It lays a mask over its tokens' losses that does not have their shape.")
    if source.loss is None and tokens.origin is not None:
        wanted = tokens.values.float() if is_for_pixels else source.placed(tokens.values.float(), scores)
        in_batch = source.shifted(tensors[tokens.origin].float(), MISSING)
        if same_values(in_batch, wanted):
            return replace(source, mask=MaskSource(tokens.origin, None, hides))
    if tokens.place is None:
        raise Doubt("It lays a mask over its tokens' losses, and it cannot be seen where that is made.")
    return replace(source, mask=MaskSource(None, tokens.place, hides))


def _fits(labels: Tensor, scores: Tensor, part: Part) -> bool:
    """Whether there is a label for each row of that part of the scores, or for each score."""
    if part == "resized" or (scores.ndim == 4 and labels.ndim == 3):
        return len(labels) == len(scores) and labels.ndim >= 3
    if part == "all but the last token":
        return scores.ndim == 3 and labels.numel() == scores[:, 1:, 0].numel()
    return scores.numel() in (labels.numel(), labels.numel() * scores.shape[class_axis(scores)])


def _spells_out(wanted: Tensor, given: Tensor | None) -> bool:
    """Whether the loss's target is the batch's class ids as one-hot or smoothed rows."""
    if given is None or wanted.ndim != given.ndim + 1 or not wanted.is_floating_point():
        return False
    return same_values(wanted.argmax(class_axis(wanted)), given)
