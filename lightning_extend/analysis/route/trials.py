"""Further runs on the traced batch, for what one trace cannot show. A plain step needs none."""

from typing import Any

import torch
from torch import Tensor, nn

from ...batches import Inputs, ModelIO, has_forward
from ...errors import ExtendError
from ...graph.noise import is_noise
from .entries import Forward, Step, aside
from .sources import Match, NoWholeScores, by_example, part_given, same_values
from .trace import Trace

# Two runs agree if they differ by less than this share of what a wrong order of the rows would change.
AGREEMENT = 0.02
# Augmentation leaves a batch's mean within so many standard deviations, and its spread within this factor. Mixing two
# examples divides the spread by 1.41 at most, and the usual normalisations multiply it by 2 or more.
AUGMENTED_SHIFT, AUGMENTED_SPREAD = 0.5, 1.7


def traced(module: nn.Module, entry: Any, inputs: Inputs, head: str | None, labels: str | None = None) -> Trace:
    with aside(module, parameters=entry.name == "training_step"), torch.compiler.set_stance("force_eager"):
        return Trace(module, entry, inputs, head, labels)


def served_by_forward(module: nn.Module, trace: Trace, io: ModelIO, matches: list[Match]) -> list[Match]:
    """The matches of the head that the module's forward runs, or else of the one whose output it returns."""
    if not has_forward(module):
        return []
    served = traced(module, Forward(module, io), trace.first.inputs.map(Tensor.clone), None)
    if served.error is not None:
        return []
    running = [match for match in matches if served.turns[match.place.of]]
    if len({match.place.of for match in running}) == 1:
        return running
    outputs = list(served.first.outputs.values())

    def is_returned(scores: Tensor | None) -> bool:
        return scores is not None and any(part_given(scores, output, False) == "all" for output in outputs)

    def is_returned_with_noise(scores: Tensor | None) -> bool:
        return scores is not None and any(is_noise(scores, output, module) for output in outputs)

    returned = [match for match in running if is_returned(match.scores)]
    return returned or [match for match in running if is_returned_with_noise(match.scores)]


def forward_gives(
    module: nn.Module, io: ModelIO, batch: Any, lack: NoWholeScores, trace: Trace, labels: str | None
) -> bool:
    """Whether the forward, on the batch as it is, gives the scores that the step never holds whole or undistorted."""
    uses = [match.evidence for match in lack.matches if match.evidence is not None]
    if any(use.target is not None and (use.origin is None or use.origin != labels) for use in uses):
        return False
    if any(pairing.labels.origin is None for pairing in trace.pairings.found):
        return False
    try:
        entry = Forward(io.get_model(module), io)
        inputs = entry.inputs(batch)
        served = traced(module, entry, inputs.map(Tensor.clone), None)
        if served.error is not None or not served.calls:
            return False
        scores = io.get_scores(served.first.output)
    except ExtendError:  # There is no forward, or no rule finds its inputs or its scores.
        return False
    parts = [match.scores for match in lack.matches if match.scores is not None]
    if lack.are_parts:
        joined = torch.cat([part.flatten() for part in parts]).sort().values
        return _agree(joined, scores.flatten().sort().values, scores.flatten().flip(0))
    fed = trace.first_of(lack.matches[0].lineage).inputs.tensors
    is_unprepared = all(any(same_values(x, other) for other in fed) for x in inputs.tensors)
    return is_unprepared and all(part.shape == scores.shape for part in parts)


def only_augments(module: nn.Module, io: ModelIO, batch: Any, trace: Trace) -> bool:
    """Whether the step's first layer gets inputs on the same scale from the forward, on the batch as it is."""
    entry = Forward(io.get_model(module), io)
    inputs = entry.inputs(batch)
    layer = trace.first.place.of
    served = traced(module, entry, inputs.map(Tensor.clone), layer)
    plain = next((call.inputs for call in served.calls if call.place.of == layer), inputs)
    # The first tensor is the example. Any other, such as a mask or the labels, may be given by only one of the two.
    return all(map(_on_one_scale, trace.first.inputs.tensors[:1], plain.tensors))


def _on_one_scale(ours: Tensor, theirs: Tensor) -> bool:
    if not ours.is_floating_point() and not theirs.is_floating_point():  # Token ids have no scale.
        return True
    (spread, mean), (other_spread, other_mean) = (torch.std_mean(x.float().cpu()) for x in (ours, theirs))
    narrow, wide = sorted([spread, other_spread])
    return bool(wide <= AUGMENTED_SPREAD * narrow and (mean - other_mean).abs() <= AUGMENTED_SHIFT * wide)


def keeps_rows(module: nn.Module, step: Step, batch: Any, match: Match, head: str | None) -> bool:
    """False if row i of the scores is seen not to be about example i of the batch."""
    if not match.lineage.edits and match.lineage.batch:
        return True
    inputs = step.arguments(batch)
    size = inputs.size
    if match.scores is None or size < 3 or not all(len(x) == size for x in inputs.tensors if x.ndim):
        return True
    scores = by_example(match.scores, size)
    if len(scores) != size:
        return True

    def scores_of(rows: list[int]) -> Tensor | None:
        trace = traced(module, step, inputs.rows(rows), head)
        found = [call.outputs.get(match.path) for call in trace.calls if call.place == match.place]
        found += [use.scores for use in trace.uses if use.place == match.place]
        return None if not found or found[0] is None else by_example(found[0], size)

    # The scores move with their examples, also where the step normalises by the whole batch.
    order = [1, 0, *range(3, size), 2]  # Neither a rotation nor a reversal, by which a step may pair its examples.
    shuffled = scores_of(order)
    if shuffled is None or _agree(shuffled, scores[order], scores):
        return True
    # Noise stays with its position. There, some rows must keep their scores when the others are replaced.
    half = size // 2
    mixed = scores_of([*range(half), *[0] * (size - half)])
    return mixed is None or _agree(mixed[:half], scores[:half], scores[-half:])


def _agree(found: Tensor, expected: Tensor, wrong: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if not found.is_floating_point():
        return torch.equal(found, expected)
    rounding = max(1e-5, 2 * torch.finfo(found.dtype).eps)
    found, expected, wrong = (x.float().nan_to_num(0, 0, 0) for x in (found, expected, wrong))
    return bool((found - expected).norm() <= AGREEMENT * (wrong - expected).norm() + rounding * expected.norm())
