"""Where a step's scores come from, as a trace of one batch shows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...batches import ModelIO, tensors_in
from ...errors import ExtendError, listing
from ...graph.classifier import class_axis, class_rows, resized
from ...tasks import MISSING, is_missing
from .flow import Lineage, Place
from .trace import LOSSES, Call, Kind, Trace, Use, without_ignored

# Which of a layer's scores reach the loss.
Part = Literal["all", "all but the last token", "labelled tokens", "resized"]

RUN_FORWARD = "Set io=ModelIO(inputs=...) to the inputs as the model takes them, so that its forward runs instead."
LOG_SUM_TOLERANCE = 5e-2  # Of log-probabilities in bfloat16, or with a small number added before the logarithm.


@dataclass(frozen=True)
class ScoreSource:
    """Where to read the scores.

    Attributes:
        place: A layer's call, whose output holds them; or a use, which is given them.
        path: Their path in that output. None leaves it to ``ModelIO``.
        others: The calls of further heads.
        probabilities: Whether each is its own label's probability.
    """

    place: Place
    path: str | None = None
    others: tuple[Place, ...] = ()
    probabilities: bool = False

    @property
    def is_layer(self) -> bool:
        return isinstance(self.place.of, str)


@dataclass(frozen=True)
class Match:
    """A use, and the output that it was given. Without a call, the step computes the scores outside any layer.

    Attributes:
        use: None if the step only calls the layer.
        loss: The loss that was given something made from these scores, such as the scores less a margin.
    """

    use: Use | None
    call: Call | None = None
    path: str = ""
    part: Part = "all"
    loss: Use | None = None

    @property
    def evidence(self) -> Use | None:
        """The use that says what the scores are for."""
        return self.loss or self.use

    @property
    def place(self) -> Place:
        return self._holder.place

    @property
    def scores(self) -> Tensor | None:
        """None if no rule finds them in the layer's output."""
        holder = self._holder
        return holder.outputs.get(self.path) if isinstance(holder, Call) else holder.scores

    @property
    def lineage(self) -> Lineage:
        holder = self._holder
        if isinstance(holder, Use):
            return holder.lineage
        return holder.lineages.get(self.path, holder.fed.joined(Lineage(calls=frozenset([holder.place]))))

    @property
    def _holder(self) -> Call | Use:
        holder = self.call or self.use
        assert holder is not None
        return holder


class NoWholeScores(ExtendError):
    """No one tensor of the step holds the batch's scores. The module's forward may give them.

    Attributes:
        matches: What the step has in their place.
        are_parts: Whether those are the scores, in parts. Otherwise they only have their shape.
    """

    def __init__(self, problem: str, matches: list[Match], are_parts: bool) -> None:
        super().__init__(f"{problem} {RUN_FORWARD}")
        self.matches = matches
        self.are_parts = are_parts


def find_scores(
    trace: Trace,
    io: ModelIO,
    head: str | None,
    size: int,
    tensors: Mapping[str, Tensor],
    labels: str | None,
    served: Callable[[list[Match]], list[Match]] = lambda matches: [],
) -> tuple[ScoreSource, Match]:
    """The source of the scores, and what showed it. Raises if the trace does not settle it.

    Args:
        head: The layer that the user named.
        size: The number of examples.
        tensors: Those of the batch, by path.
        labels: The path of the default target among them.
        served: Of the matches of several heads, those whose head the module's forward runs.
    """
    calls = [call for call in trace.calls if head in (None, call.place.of)]
    final = [call for call in calls if call.final]
    answers = _label_paths(trace, tensors, labels)
    matches = [_match(use, calls, tensors) for use in trace.uses]
    matches = [match for match in matches if match.call or (head is None and _stands_alone(match, final, size))]
    outputs = [_output_of(call, io) for call in (final if head is None else calls)]
    matches = _undistorted(matches, outputs, answers)
    is_used = bool(matches)
    if is_used:
        best = min(_rank(match, labels) for match in matches)
        matches = [match for match in matches if _rank(match, labels) == best]
    else:
        matches = outputs
        if head is None:
            _check_unused(trace, final)

    matches = _of_one_head(matches, served)
    matches = [match for match in matches if _is_default(match, io)] or matches
    true = [match for match in matches if not _is_distorted(match, answers)]
    if not true:
        problem = "What it gives its loss is computed from the labels, or is no log-probability, so it is no score."
        raise NoWholeScores(problem, matches, are_parts=False)
    match = _of_whole_clean_batch(true, size)

    if match.call is None:
        source = ScoreSource(match.place)
    elif match.use is None:
        source = ScoreSource(match.place)
        if head is None and match.call.reweighted:
            raise _reweighted(match.call)
    else:
        source = _layer_source(match, io)
    if head is None and is_used:
        source = replace(source, others=_other_heads(final, match))
    if match.call is not None and match.use is not None and source.path is None and not _is_default(match, io):
        return source, _output_of(match.call, io)  # The loss is about another output, and so is its target.
    return replace(source, probabilities=_are_probabilities(match, tensors.get(labels or ""))), match


def _output_of(call: Call, io: ModelIO) -> Match:
    """The tensor that ``io`` takes from a call's output."""
    matches = (Match(None, call, path) for path in call.outputs)
    return next((match for match in matches if _is_default(match, io)), Match(None, call))


def _label_paths(trace: Trace, tensors: Mapping[str, Tensor], labels: str | None) -> set[str]:
    """The batch's tensors that no score may be computed from. A decoder may read the tokens that it is to predict."""
    losses = [use for use in trace.uses if use.kind in (Kind.CLASS_LOSS, Kind.LABEL_LOSS)]
    paths = {path for use in losses if len(use.labels) == 1 for path in use.labels}
    final = {call.place for call in trace.calls if call.final}
    if labels is not None and any(pairing.is_followed and pairing.calls & final for pairing in trace.pairings.found):
        paths.add(labels)

    def holds_labels(x: Tensor) -> bool:
        return x.ndim > 0 and (x.numel() == len(x) or (x.ndim > 2 and not x.is_floating_point()))

    return {path for path in paths if path in tensors and holds_labels(tensors[path])}


def _is_distorted(match: Match, answers: set[str]) -> bool:
    """Whether the tensor contains the labels, as a margin puts them in, or is a focal loss's weighted logarithm."""
    read = match.lineage.batch
    if read & answers and read - answers:
        return True
    use = match.use
    if match.call is not None or use is None or use.place.of is not F.nll_loss:
        return False
    return bool((use.scores.float().logsumexp(class_axis(use.scores)).abs() > LOG_SUM_TOLERANCE).any())


def _undistorted(matches: list[Match], outputs: list[Match], answers: set[str]) -> list[Match]:
    """Each loss of distorted scores goes back to the true ones of the same head, if the step has them."""
    true = [match for match in [*matches, *outputs] if not _is_distorted(match, answers)]
    found = []
    for match in matches:
        assert match.use is not None and match.scores is not None
        if not _is_distorted(match, answers):
            found.append(match)
        elif match.use.kind in LOSSES:
            same_head = (other for other in true if _layers_in(other) == _layers_in(match))
            same_shape = [x for x in same_head if x.scores is not None and x.scores.numel() == match.scores.numel()]
            same_pass = [other for other in same_shape if other.lineage.calls == match.lineage.calls]
            found.append(replace((same_pass or same_shape)[0], loss=match.use) if same_shape else match)
    return found


def _layers_in(match: Match) -> set[str]:
    return {place.of for place in match.lineage.calls}


def _of_one_head(matches: list[Match], served: Callable[[list[Match]], list[Match]]) -> list[Match]:
    """Of several heads, the one that the module's own forward runs."""

    def heads_of(some: list[Match]) -> list[str]:
        return list(dict.fromkeys(match.call.place.of for match in some if match.call))

    if len(heads_of(matches)) < 2:
        return matches
    own = [match for match in matches if match.place.of == ""] or served(matches)
    if len(heads_of(own)) != 1:
        raise ExtendError(
            f"It runs the heads {listing(heads_of(matches))}, and nothing tells which gives the scores. Set "
            "io=ModelIO(model=...) to that one."
        )
    return own


def _of_whole_clean_batch(matches: list[Match], size: int) -> Match:
    """Of a head's several passes, the one on the whole batch whose inputs all the others only changed further."""
    passes = list({match.place: match for match in reversed(matches)}.values())[::-1]
    if len(passes) == 1 or any(match.scores is None for match in passes):
        return passes[0]
    whole = [match for match in passes if _is_whole(match, passes, size)]
    if not whole:
        raise NoWholeScores("It scores the batch in parts.", passes, are_parts=True)
    for match in whole:
        if all(other is match or _is_no_cleaner(other, match) for other in whole):
            return match
    raise ExtendError(f"It scores the batch several times, and nothing tells which pass counts. {RUN_FORWARD}")


def _is_whole(match: Match, passes: list[Match], size: int) -> bool:
    assert match.scores is not None
    use = match.evidence
    if use is not None and use.target is not None and match.call is None and len(match.scores) > size:
        # Flattened tokens do not show how many examples they are of, but a part is smaller than the whole.
        return all(other.scores is not None and len(other.scores) <= len(match.scores) for other in passes)
    return len(match.scores) >= size


def _is_no_cleaner(other: Match, match: Match) -> bool:
    assert other.scores is not None and match.scores is not None
    if other.scores.shape == match.scores.shape and close(other.scores, match.scores):
        return True
    theirs, ours = (None if x.evidence is None else x.evidence.target for x in (other, match))
    if theirs is not None and ours is not None and not same_values(theirs, ours):
        return False
    if other.lineage.calls == match.lineage.calls:  # Both come from one pass.
        return True
    if other.call is not None and match.call is not None and _have_same_inputs(other.call, match.call):
        return True
    if not match.lineage.batch:
        return False
    is_same_data = other.lineage.batch >= match.lineage.batch
    return not other.lineage.batch or (is_same_data and other.lineage.edits > match.lineage.edits)


def _have_same_inputs(one: Call, other: Call) -> bool:
    ours, theirs = one.inputs.tensors, other.inputs.tensors
    return one.fed == other.fed and len(ours) == len(theirs) and all(map(same_values, ours, theirs))


def _are_probabilities(match: Match, labels: Tensor | None) -> bool:
    """Whether a sigmoid made the scores for labels of 0 and 1, or ``binary_cross_entropy`` got them as they are."""
    use, scores = match.use, match.scores
    if scores is None:
        return False
    if match.lineage.is_sigmoid and labels is not None and _has_a_flag_for_each(labels, scores):
        return True
    if use is None or use.place.of is not F.binary_cross_entropy:
        return False
    if scores.numel() != use.scores.numel():
        return bool(((scores >= 0) & (scores <= 1)).all())
    return close(scores, use.scores)


def _has_a_flag_for_each(labels: Tensor, scores: Tensor) -> bool:
    """An old model has fewer scores than there are labels, so the sizes need not agree."""
    is_alike = labels.numel() == scores.numel() or labels.ndim == scores.ndim
    return is_alike and bool(((labels == 0) | (labels == 1) | is_missing(labels)).all())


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
            part = part_given(output, use.scores, has_classes=use.kind == Kind.CLASS_LOSS)
            if part is not None:
                return Match(use, call, path, part)
            if labels is not None and _is_given_labelled_tokens(use, output, labels, call.inputs.mask):
                return Match(use, call, path, "labelled tokens")
    return Match(use)


def part_given(output: Tensor, given: Tensor, has_classes: bool) -> Part | None:
    """Which part of a layer's output was given on, as it is or through a softmax or a sigmoid."""
    if not output.ndim or not output.is_floating_point():
        return None
    parts: dict[Part, Tensor] = {"all": output}
    if output.ndim == 3:
        parts["all but the last token"] = output[:, :-1]
    if output.ndim == given.ndim == 4:
        parts["resized"] = resized(output, given)
    for part, scores in parts.items():
        axis = class_axis(scores)
        if scores.numel() != given.numel() or (has_classes and scores.shape[axis] != given.shape[class_axis(given)]):
            continue
        if close(scores, given):
            return part
        if any(close(x, given) for x in (scores.log_softmax(axis), scores.softmax(axis), scores.sigmoid())):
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
    same_labels = same_values(labels[picked], use.target[counted])
    return same_labels and output[picked].shape == scores.shape and close(output[picked], scores)


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the values agree, but for the rounding of the coarser dtype."""
    if not theirs.is_floating_point():
        return False
    rounding = max(1e-6, *(2 * torch.finfo(x.dtype).eps for x in (ours, theirs)))
    layouts = [ours, class_rows(ours)] if ours.ndim == 4 else [ours]
    theirs = theirs.float().flatten()
    return any(torch.allclose(x.float().flatten(), theirs, rounding, rounding, equal_nan=True) for x in layouts)


def _stands_alone(match: Match, final: list[Call], size: int) -> bool:
    """Whether a tensor that no layer returned can be the scores."""
    use = match.use
    assert use is not None
    if use.within is None and not any(call.place in use.made_from for call in final):
        return False
    if use.kind in LOSSES:
        return use.target is not None
    return len(use.scores) == size


def _rank(match: Match, labels: str | None) -> tuple[bool, Kind, bool, bool]:
    use = match.evidence
    assert use is not None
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
    use = match.evidence
    assert use is not None
    feeding = {place.of for place in use.made_from}
    feeding.update(place.of for place in (use.within, match.call and match.call.place) if place)
    return tuple(call.place for call in final if call.place.of not in feeding and call.place.turn == 0)


def _check_unused(trace: Trace, final: list[Call]) -> None:
    may_have_stopped_short = len(trace.calls) > 1 or trace.failed_in_layer
    if trace.error is not None and [call.place.of for call in final] != [""] and may_have_stopped_short:
        raise ExtendError(f"It failed before its scores were used, with {trace.error!r}.")


def _reweighted(call: Call) -> ExtendError:
    return ExtendError(
        f"It combines the output of {call.place.of or 'forward'!r} with further weights, and gives the result to no "
        "loss of torch's, so its scores cannot be found. Put that last step into a layer, or set "
        "io=ModelIO(model=...) to the layer to read."
    )


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    if ours.numel() != theirs.numel():
        return False
    ours, theirs = (x.flatten().cpu().float() for x in (ours.to(theirs.dtype), theirs))
    return torch.allclose(ours, theirs, 0, 0, equal_nan=True)
