"""Where a step's scores and their target come from, as a trace of one batch shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...batches import ModelIO, tensors_in
from ...errors import ExtendError, listing
from ...graph.classifier import class_axis, class_rows, resized
from ...tasks import MISSING
from .trace import LOSSES, Call, Kind, Place, Trace, Use, without_ignored

# Which of a layer's scores reach the loss.
Part = Literal["all", "all but the last token", "labelled tokens", "resized"]
# How a batch's labels line up with the scores. A causal language model is scored against the next token.
Alignment = Literal["as given", "next token", "without the first token"]


@dataclass(frozen=True)
class ScoreSource:
    """Where to read the scores.

    Attributes:
        place: A layer's call, whose output holds them; or a use, which is given them.
        path: Their path in that output. None leaves it to ``ModelIO``.
        others: The calls of further heads.
    """

    place: Place
    path: str | None = None
    others: tuple[Place, ...] = ()

    @property
    def is_layer(self) -> bool:
        return isinstance(self.place.of, str)


@dataclass(frozen=True)
class TargetSource:
    """Where to read the target.

    Attributes:
        path: Of its tensor in the batch. None leaves it to ``ModelIO``.
        ignored: The class id that the loss leaves out.
        loss: The loss that alone is given the target, if the step computes it from the batch.
        part: Which of the scores that loss is given.
        inner_classes: How many classes a loss inside the model takes, if there is one.
    """

    path: str | None = None
    alignment: Alignment = "as given"
    ignored: int = MISSING
    loss: Place | None = None
    part: Part = "all"
    inner_classes: int | None = None

    def aligned(self, given: Tensor) -> Tensor:
        target = without_ignored(given, self.ignored)
        if self.alignment == "as given":
            return target
        return F.pad(target[:, 1:], (0, 1), value=MISSING) if self.alignment == "next token" else target[:, 1:]

    def placed(self, target: Tensor, scores: Tensor) -> Tensor:
        """A loss's target in the layout of the scores."""
        if self.part == "resized":
            return target
        if self.part == "all but the last token":
            return F.pad(target.reshape(len(scores), -1), (0, 1), value=MISSING)
        if target.numel() == scores.numel():
            return target.reshape(scores.shape)
        return target.reshape(scores.movedim(class_axis(scores), -1).shape[:-1])


@dataclass(frozen=True)
class Match:
    """A use, and the output that it was given. Without a call, the step computes the scores outside any layer."""

    use: Use
    call: Call | None = None
    path: str = ""
    part: Part = "all"


def find_scores(
    trace: Trace, io: ModelIO, head: str | None, size: int, tensors: Mapping[str, Tensor], labels: str | None
) -> tuple[ScoreSource, Match | None]:
    """The source of the scores, and the use that showed it. Raises if the trace does not settle it.

    Args:
        head: The layer that the user named.
        size: The number of examples.
        tensors: Those of the batch, by path.
        labels: The path of the default target among them.
    """
    calls = [call for call in trace.calls if head in (None, call.place.of)]
    final = [call for call in calls if call.final]
    matches = [_match(use, calls, tensors) for use in trace.uses]
    matches = [match for match in matches if match.call or (head is None and _stands_alone(match.use, final, size))]
    if not matches:
        call = calls[-1] if head is not None else _only_head(trace, final)
        return ScoreSource(call.place), None

    best = min(_rank(match, labels) for match in matches)
    matches = [match for match in matches if _rank(match, labels) == best]
    heads = list(dict.fromkeys(match.call.place.of for match in matches if match.call))
    if len(heads) > 1:
        raise _several_heads(heads)
    match = next((match for match in matches if _is_default(match, io)), matches[0])
    source = ScoreSource(match.use.place) if match.call is None else _layer_source(match, io)
    if head is None:
        source = replace(source, others=_other_heads(final, match))
    if match.call is not None and source.path is None and not _is_default(match, io):
        return source, None  # The loss is about another output, and so is its target.
    return source, match


def find_target(
    match: Match, scores: Tensor, tensors: dict[str, Tensor], given: Tensor | None, told: bool
) -> TargetSource:
    """How to get the target that the loss was given.

    Args:
        tensors: Those of the batch.
        given: The target by ``ModelIO``. ``told`` says that the user set that field.
    """
    use = match.use
    assert use.target is not None
    from_loss = TargetSource(loss=use.place, part=match.part)
    plain = TargetSource(ignored=use.ignored)
    if use.within is not None and use.kind == Kind.CLASS_LOSS and use.origin is not None:
        plain = replace(plain, inner_classes=scores.shape[class_axis(scores)])
    if match.part == "labelled tokens":
        return replace(plain, path=use.origin)

    wanted = from_loss.placed(use.target, scores)
    if told:
        candidate = given
    elif use.origin is not None:
        candidate = tensors[use.origin]
    else:
        return TargetSource() if _spells_out(wanted, given) else from_loss
    if candidate is None:
        return TargetSource()
    alignments: list[Alignment] = ["as given"]
    if candidate.ndim == 2 and scores.ndim == 3:
        alignments += ["next token", "without the first token"]
    for alignment in alignments:
        source = replace(plain, alignment=alignment, path=use.origin)
        if _same_values(source.aligned(candidate), wanted):
            return source
    return plain if told else from_loss


def by_example(scores: Tensor, size: int) -> Tensor:
    """Scores that a step flattened for its loss, with the example axis first again if they still divide so."""
    if scores.ndim == 2 and len(scores) > size and len(scores) % size == 0:
        return scores.unflatten(0, (size, -1))
    return scores


def _match(use: Use, calls: list[Call], tensors: Mapping[str, Tensor]) -> Match:
    labels = None if use.origin is None else tensors.get(use.origin)
    for call in reversed(calls):
        if use.made_from and call.final and call.place not in use.made_from and call.place != use.within:
            continue
        for path, output in call.outputs.items():
            part = _part_given(output, use) if output.ndim and output.is_floating_point() else None
            if part is not None:
                return Match(use, call, path, part)
            if labels is not None and _is_given_labelled_tokens(use, output, labels, call.inputs.mask):
                return Match(use, call, path, "labelled tokens")
    return Match(use)


def _part_given(output: Tensor, use: Use) -> Part | None:
    """Which part of a layer's output the use was given, as it is or through a softmax or a sigmoid."""
    parts: dict[Part, Tensor] = {"all": output}
    if output.ndim == 3:
        parts["all but the last token"] = output[:, :-1]
    if output.ndim == use.scores.ndim == 4:
        parts["resized"] = resized(output, use.scores)
    for part, scores in parts.items():
        if scores.numel() != use.scores.numel():
            continue
        if use.kind == Kind.CLASS_LOSS and scores.shape[class_axis(scores)] != use.scores.shape[class_axis(use.scores)]:
            continue
        axis = class_axis(scores)
        if _close(scores, use.scores):
            return part
        if any(_close(x, use.scores) for x in (scores.log_softmax(axis), scores.softmax(axis), scores.sigmoid())):
            return part
    return None


def _is_given_labelled_tokens(use: Use, output: Tensor, labels: Tensor, mask: Tensor | None) -> bool:
    """Whether the step picked out for its loss just the tokens that have a label and are no padding."""
    if use.kind != Kind.CLASS_LOSS or use.target is None or use.target.ndim != 1:
        return False
    if output.ndim != 3 or labels.shape != output.shape[:2]:
        return False
    labels = without_ignored(labels.to(output.device), use.ignored)
    picked = labels != MISSING
    if mask is not None and mask.shape == picked.shape:
        picked &= mask != 0
    counted = use.target != MISSING
    scores = use.scores[counted]
    same_labels = _same_values(labels[picked], use.target[counted])
    return same_labels and output[picked].shape == scores.shape and _close(output[picked], scores)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the values agree, but for the rounding of the coarser dtype."""
    if not theirs.is_floating_point():
        return False
    rounding = max(1e-6, *(2 * torch.finfo(x.dtype).eps for x in (ours, theirs)))
    layouts = [ours, class_rows(ours)] if ours.ndim == 4 else [ours]
    theirs = theirs.float().flatten()
    return any(torch.allclose(x.float().flatten(), theirs, rounding, rounding, equal_nan=True) for x in layouts)


def _stands_alone(use: Use, final: list[Call], size: int) -> bool:
    """Whether a tensor that no layer returned can be the scores."""
    if use.within is None and not any(call.place in use.made_from for call in final):
        return False
    if use.kind in LOSSES:
        return use.target is not None
    return len(use.scores) == size


def _rank(match: Match, labels: str | None) -> tuple[bool, Kind, bool, bool]:
    use = match.use
    distils = use.kind in LOSSES and use.target is None
    return distils, use.kind, labels is None or use.origin != labels, match.call is None


def _is_default(match: Match, io: ModelIO) -> bool:
    """Whether ``io`` would take the same tensor from the output."""
    if match.call is None:
        return False
    try:
        return io.get_scores(match.call.output) is tensors_in(match.call.output).get(match.path)
    except ExtendError:
        return False


def _layer_source(match: Match, io: ModelIO) -> ScoreSource:
    assert match.call is not None
    output = match.call.output
    named = io.scores is not None or (isinstance(output, Mapping) and "old" in output)
    return ScoreSource(match.call.place, None if named else match.path)


def _other_heads(final: list[Call], match: Match) -> tuple[Place, ...]:
    feeding = {place.of for place in match.use.made_from}
    feeding.update(place.of for place in (match.use.within, match.call and match.call.place) if place)
    return tuple(call.place for call in final if call.place.of not in feeding and call.place.turn == 0)


def _only_head(trace: Trace, final: list[Call]) -> Call:
    if trace.error is not None and [call.place.of for call in final] != [""] and len(trace.calls) > 1:
        raise ExtendError(f"It failed before its scores were used, with {trace.error!r}.")
    heads = list(dict.fromkeys(call.place.of for call in final))
    if len(heads) > 1:
        raise _several_heads(heads)
    if final[0].reweighted:
        raise ExtendError(
            f"It combines the output of {heads[0] or 'forward'!r} with further weights, and gives the result to no "
            "loss of torch's, so its scores cannot be found. Put that last step into a layer, or set "
            "io=ModelIO(model=...) to the layer to read."
        )
    return final[0]


def _several_heads(heads: list[str]) -> ExtendError:
    return ExtendError(
        f"It runs the heads {listing(heads)}, and nothing tells which gives the scores. Set io=ModelIO(model=...) to "
        "that one."
    )


def _spells_out(wanted: Tensor, given: Tensor | None) -> bool:
    """Whether the loss's target is the batch's class ids as one-hot or smoothed rows."""
    if given is None or wanted.ndim != given.ndim + 1 or not wanted.is_floating_point():
        return False
    return _same_values(wanted.argmax(class_axis(wanted)), given)


def _same_values(ours: Tensor, theirs: Tensor) -> bool:
    if ours.numel() != theirs.numel():
        return False
    ours, theirs = (x.flatten().cpu().float() for x in (ours.to(theirs.dtype), theirs))
    return torch.allclose(ours, theirs, 0, 0, equal_nan=True)
