"""The linear layers that make a model's scores, and the features that they read."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..activations.store import Store
from ..batches import has_forward, tensors_in
from ..errors import ExtendError, listing
from ..graph.classifier import class_rows, is_linear, resized
from ..graph.noise import is_noise
from ..graph.pooling import token_mask
from ..graph.state import restoring
from ..graph.taps import INPUT, first_tensor, tapped
from ..logs import give_up
from .forward_instead import forward_in_place_of
from .labels import target_in_batch
from .route import Reading, Route
from .row_order import name_of, require_rows

ROWS = 16  # enough rows of noise that no match is by chance
SQUASHES = (torch.sigmoid, lambda x: x.softmax(-1), lambda x: x.log_softmax(-1))
Weights = tuple[Tensor, Tensor]
Noise = dict[tuple[str, int], Tensor]  # The first rows that each call of a layer was made to return.


class _NoHead(ExtendError):
    """The scores are not the output of a layer that may learn."""


@dataclass
class Block:
    """Some columns of the scores: a layer's output, times ``scale``, plus ``offset``. Its weights include both.

    ``turn`` says which of the layer's calls it is, from 0.
    """

    name: str
    layer: Any
    columns: slice
    scale: Tensor
    offset: Tensor
    turn: int

    @property
    def features(self) -> str:
        """The name of its input among a reading's layers."""
        return self.name + INPUT + (f" (call {self.turn + 1})" if self.turn else "")

    @property
    def parameters(self) -> list[Tensor]:
        return [p for p in (self.layer.weight, self.layer.bias) if p is not None]

    def weights(self, own: list[Tensor] | None = None) -> Weights:
        weight, *bias = (x.detach().float().cpu() for x in own or self.parameters)
        return weight.flatten(1) * self.scale[:, None], self.offset + self.scale * sum(bias)

    def own(self, weight: Tensor, bias: Tensor) -> list[Tensor]:
        """The nearest values that the layer's parameters can hold."""
        values = (weight.cpu() / self.scale[:, None], (bias.cpu() - self.offset) / self.scale)
        return [x.detach().reshape(p.shape).to(p) for p, x in zip(self.parameters, values, strict=False)]

    def rounded(self, weight: Tensor, bias: Tensor) -> Weights:
        return self.weights(self.own(weight, bias))

    def set(self, weight: Tensor, bias: Tensor) -> None:
        for parameter, value in zip(self.parameters, self.own(weight, bias), strict=True):
            parameter.detach().copy_(value)


@dataclass
class Features:
    """One row per labelled example, token or pixel: each block's input, the other columns' scores, and the target."""

    inputs: list[Tensor]
    rest: Tensor
    target: Tensor
    weight: Tensor  # How often a sampler draws the row, 1 on average.


class FinalLayers:
    """Found by experiment: each layer that may learn returns noise, and the noise is looked for in the scores.

    A step may average several calls, pick rows or enlarge a map. The features then come from the module's forward, or
    from the smaller map, and the accuracy still from the step's own scores.

    Args:
        route: To the scores. If the user did not name those, another tensor of the same output may take their place.
        layer: The head that the user named.
        learning: The parameters that may change. Columns that others make are left as they are.

    Attributes:
        judge: The route to the scores whose accuracy counts, if the features alone do not give those.
    """

    def __init__(self, route: Route, batch: Any, layer: str | None, learning: Collection[nn.Parameter]) -> None:
        self.route = route
        self.example = batch
        self.judge: Route | None = None
        self._named = layer is not None or route.io.scores is not None
        self._reads_one_layer = layer is not None or route.io.model is not None
        self._step_target: Callable[[Any], Tensor] | None = None
        allowed = set(map(id, learning))
        self._layers: dict[str, Any] = {
            name: module
            for name, module in route.network.named_modules()
            if is_linear(module) and all(id(p) in allowed for p in module.parameters())
        }
        try:
            self.find()
        except _NoHead as refusal:
            if not route.is_step or not self._changes_scores(route, self._as_wide_as_the_scores()):
                raise
            self._find_in_forward(route, layer, refusal)

    def _as_wide_as_the_scores(self) -> list[str]:
        scores = self.route.read(self.example).scores
        return [name for name, layer in self._layers.items() if len(layer.weight) == _rows(scores).shape[1]]

    def _changes_scores(self, route: Route, names: Collection[str]) -> bool:
        """Whether the scores depend on these layers."""
        generator = torch.Generator().manual_seed(0)
        before = route.read(self.example).scores
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(restoring(self._layers[name], parameters=True))
                weight = self._layers[name].weight.detach()
                weight += torch.randn(weight.shape, generator=generator).to(weight)
            after = route.read(self.example).scores
        return before is not None and after is not None and not is_noise(before, after, route.module)

    def _find_in_forward(self, step: Route, layer: str | None, refusal: _NoHead) -> None:
        cause = "does not take its scores from one call of a plain final layer, row for row"
        try:
            self.route = forward_in_place_of(step, self.example, cause, head=layer)
        except ExtendError as error:
            if self._reads_one_layer or has_forward(step.module):
                raise
            raise ExtendError(f"{error} Set layer= if one head's own output is what should be re-fitted.") from error
        self.find()
        if not self._changes_scores(step, [block.name for block in self.blocks]):
            raise refusal
        self._step_target = target_in_batch(step, self.example)
        if self._reads_one_layer and step.plan.scores is not None and step.plan.scores.is_layer:
            self.judge = None
            give_up(f"the accuracy of {name_of(step)}, and gives that of its forward", "the step runs the head again")
        else:
            self.judge = step

    def find(self) -> None:
        """Call it again if the constants may have changed."""
        with self.route.aside():
            trials = [self._trial(seed) for seed in range(math.ceil(ROWS / self.route.size_of(self.example)))]
        outputs = [output for output, _, _ in trials]
        _, first, self._rows_of_calls = trials[0]
        noise = {call: torch.cat([seen[call] for _, seen, _ in trials]) for call in first}
        heads = self._heads(outputs, noise)
        if len(heads) != 1:
            raise (ExtendError if heads else _NoHead)(
                f"Found {'several heads' if heads else 'no final Linear layer that is being trained'} to re-fit. "
                "Set layer= to the classifier's name, or io=ModelIO(scores=...) to its logits. Frozen and protected "
                "layers are never changed; the last that learns is "
                f"{listing([name for name, _ in noise][-1:]) or 'none, so unfreeze the new head'}."
            )
        ((path, (self.blocks, self.classes)),) = heads.items()
        if path is not None:
            self.route = self.route.with_path(path)
        if self.judge is None and any((block.name, 1) in noise for block in self.blocks):
            self.judge = self.route  # One call may feed another.
        self.rest = torch.ones(self.classes, dtype=torch.bool)
        shared = [id(p) for module in self.route.network.modules() for p in module.parameters(recurse=False)]
        for block in self.blocks:
            self.rest[block.columns] = False
            if shared.count(id(block.layer.weight)) != 1:
                raise ExtendError(
                    f"The weights of {block.name!r} are tied to another layer's, or computed from others, so it cannot "
                    "be re-fitted alone. Set layer= to a plain Linear."
                )

    def _heads(self, outputs: list[Any], noise: Noise) -> dict[str | None, tuple[list[Block], int]]:
        """The blocks and the width of the route's own scores, under None. Failing that, those of other outputs."""

        def located(scores: list[Tensor]) -> tuple[list[Block], int]:
            rows = torch.cat([_rows(x)[:ROWS] for x in scores])
            calls = [call for call in noise if self._rows_of_calls[call] == len(_rows(scores[0]))]
            blocks = [self._locate(*call, noise[call], rows) for call in calls]
            return sorted(filter(None, blocks), key=lambda block: -len(block.offset)), rows.shape[1]

        try:
            own = located([self.route.scores_in(output) for output in outputs])
        except ExtendError:  # No rule says which output the scores are.
            if self._named:
                raise
        else:
            if own[0] or self._named:
                return {None: own} if own[0] else {}
        found = {path: located([tensors_in(output)[path] for output in outputs]) for path in tensors_in(outputs[0])}
        return {path: head for path, head in found.items() if head[0]}

    def _trial(self, seed: int) -> tuple[Any, Noise, dict[tuple[str, int], int]]:
        """The scores' source, the noise of each call of a plain layer, and how many rows that call had."""
        seen: Noise = {}
        sizes: dict[tuple[str, int], int] = {}
        turns: Counter[str] = Counter()
        generator = torch.Generator().manual_seed(seed)

        def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = forward(*args, **kwargs)
            layer = self._layers[name]
            x = _rows(first_tensor((args, kwargs)), layer)[:ROWS]
            real = _rows(output, layer)[:ROWS].float()
            expected = F.linear(x.to(layer.weight), layer.weight.flatten(1), layer.bias).float()
            is_plain = (expected - real).norm() <= 0.05 * real.norm()  # A subclass may normalise, or add an adapter.
            first = output[: math.ceil(ROWS * len(layer.weight) / max(1, output[:1].numel()))]
            first.copy_(4 * torch.randn(first.shape, generator=generator))
            if is_plain:
                seen[name, turns[name]] = _rows(first, layer)[:ROWS].clone()
                sizes[name, turns[name]] = len(_rows(output, layer))
            turns[name] += 1
            return output

        with tapped(self.route.network, self._layers) as taps:
            output = taps.listen(self.route.network, self.route.inputs(self.example), listener)
        # Of a layer that the user named, no loss need have shown which call gives the scores.
        if self._reads_one_layer or not self.route.is_step:
            seen = {call: rows for call, rows in seen.items() if turns[call[0]] == 1}
        return output, seen, sizes

    def _locate(self, name: str, turn: int, noise: Tensor, scores: Tensor) -> Block | None:
        if len(noise) != len(scores) or noise.shape[1] > scores.shape[1] or not scores.is_floating_point():
            return None
        width, rounding = noise.shape[1], max(1e-5, *(2 * torch.finfo(x.dtype).eps for x in (noise, scores)))
        noise, scores = noise.cpu().double(), scores.cpu().double()
        for squash in SQUASHES if width == scores.shape[1] else ():
            if (squash(noise) - scores).abs().max() <= rounding * scores.abs().max() and scores.std(0).any():
                scores = noise
        x, y = noise - noise.mean(0), scores - scores.mean(0)
        start = int((x[:, 0] @ F.normalize(y, dim=0))[: y.shape[1] - width + 1].abs().argmax())
        columns = slice(start, start + width)
        scale = (x * y[:, columns]).sum(0) / x.square().sum(0)
        tolerance = rounding * scores[:, columns].abs().max()
        if not (y[:, columns] - scale * x).abs().max() <= tolerance < scale.abs().min():
            return None
        offset = (scores[:, columns] - scale * noise).mean(0)
        return Block(name, self._layers[name], columns, scale.float(), offset.float(), turn)

    def read(self, batches: Iterable[tuple[Any, Tensor | None]]) -> Features:
        """One inference pass over batches, each with its examples' weights or None."""
        route = self.route.with_layers([block.name + INPUT for block in self.blocks])
        store = Store()
        stored = [store.column() for _ in range(len(self.blocks) + 3)]
        with route.aside():
            for batch, weights in batches:
                for kept, column in zip(stored, self._columns(route.read(batch), batch, weights), strict=True):
                    kept.append(column)
            if not stored[0].rows:  # A rank with no batch still needs to learn the shapes.
                blank = self._columns(route.read(self.example), self.example, None)
                for kept, column in zip(stored, blank, strict=True):
                    kept.append(column[:0])
        *features, rest, target, weight = (kept.tensor() for kept in stored)
        return Features(features, rest, target, weight)

    def _columns(self, reading: Reading, batch: Any, weights: Tensor | None) -> list[Tensor]:
        """The fields of ``Features``, for the rows of a batch that have a label."""
        scores = reading.scores
        assert scores is not None
        given = self._given(self.route, reading, batch)
        if self.route.is_step and scores.ndim == 2 and given.ndim == 1 and len(scores) < len(given):
            require_rows([scores], len(given), self.route)
        if _is_enlarged(scores, given) and (self.route.is_step or self.judge is not None):
            # Each position of the map is fitted to the label at its centre.
            self.judge = self.judge or self.route
            given = F.interpolate(given[:, None].float(), scores.shape[2:], mode="nearest-exact")[:, 0]
        target = self._target(given, scores)
        labelled = _labelled(target, scores, reading.mask)
        if weights is None:
            weights = torch.ones(len(scores))
        weights = weights.float().to(scores.device).repeat_interleave(len(target) // len(weights))
        inputs = [_rows(reading.layers[block.features], block.layer) for block in self.blocks]
        if any(len(x) != len(target) for x in inputs):
            raise ExtendError(
                f"On this batch {name_of(self.route)} scores other rows than its final layer gets, which it did not on "
                "the first. Set layer= to that layer, so that its own output is read."
            )
        return [column[labelled] for column in (*inputs, _rows(scores)[:, self.rest], target, weights)]

    def _given(self, route: Route, reading: Reading, batch: Any) -> Tensor:
        if not route.is_step and self._step_target is not None:
            return self._step_target(batch)
        given = route.target_of(reading)
        return route.io.get_target(batch) if given is None else given

    def judged(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The judge's scores and their target, for the rows of a batch that have a label."""
        assert self.judge is not None
        reading = self.judge.read(batch)
        scores, given = reading.scores, self._given(self.judge, reading, batch)
        assert scores is not None
        if _is_enlarged(scores, given):
            scores = resized(scores, given[:, None])
        target = self._target(given, scores)
        labelled = _labelled(target, scores, reading.mask)
        return _rows(scores)[labelled].cpu(), target[labelled].cpu()

    def _target(self, target: Tensor, scores: Tensor) -> Tensor:
        """Class ids (rows,), negative where there is no label, or a number for each score (rows, classes)."""
        target = target.to(scores.device)
        if target.numel() == scores.numel():
            target = _rows(target.reshape(scores.shape)).float()
            if not ((target < 0) | (target > 1)).any():
                return target
        elif target.numel() * self.classes == scores.numel():
            ids = target.flatten().long()
            if ((ids == target.flatten()) & (ids < self.classes)).all():
                return ids
        raise ExtendError(
            f"The target, of shape {tuple(target.shape)}, does not hold classes or 0/1 labels for the "
            f"{self.classes} scores of {listing(block.name for block in self.blocks)}. A re-fit is for classifiers; "
            "set io=ModelIO(target=...) to this head's labels."
        )

    def scores(self, features: Features, weights: list[Weights]) -> Iterator[Tensor]:
        """The scores that these weights give, some rows at a time."""
        parts = zip(features.rest.split(4096), *(x.split(4096) for x in features.inputs), strict=True)
        for rest, *inputs in parts:
            scores = torch.empty(len(rest), self.classes, dtype=torch.float32)
            scores[:, self.rest] = rest.float()
            for block, x, (weight, bias) in zip(self.blocks, inputs, weights, strict=True):
                scores[:, block.columns] = F.linear(x.float(), weight, bias)
            yield scores


def _is_enlarged(scores: Tensor, target: Tensor) -> bool:
    """Whether the labels are those of a larger map than the scores."""
    return scores.ndim == 4 and target.ndim == 3 and scores.shape[2:].numel() < target.shape[1:].numel()


def _labelled(target: Tensor, scores: Tensor, mask: Tensor | None) -> Tensor:
    """Which rows have a label and are no padding."""
    labelled = target >= 0 if target.ndim == 1 else ~target.isnan().all(1)
    real = token_mask(scores, mask)
    return labelled if real is None else labelled & real.flatten()


def _rows(x: Any, layer: nn.Module | None = None) -> Tensor:
    if isinstance(layer, nn.Linear):
        return x.reshape(-1, x.shape[-1])
    return x.reshape(-1, 1) if x.ndim < 2 else class_rows(x)
