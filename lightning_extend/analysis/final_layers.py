"""The linear layers that make a model's scores, and the features that they read."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..activations.store import Store
from ..batches import tensors_in
from ..errors import ExtendError, listing
from ..graph.classifier import class_rows, is_linear
from ..graph.pooling import token_mask
from ..graph.taps import INPUT, first_tensor, tapped
from .route import Reading, Route

ROWS = 16  # enough rows of noise that no match is by chance
SQUASHES = (torch.sigmoid, lambda x: x.softmax(-1), lambda x: x.log_softmax(-1))
Weights = tuple[Tensor, Tensor]


@dataclass
class Block:
    """Some columns of the scores: a layer's output, times ``scale``, plus ``offset``. Its weights include both."""

    name: str
    layer: Any
    columns: slice
    scale: Tensor
    offset: Tensor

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

    Args:
        route: To the scores. If the user did not name those, another tensor of the same output may take their place.
        learning: The parameters that may change. Columns that others make are left as they are.
    """

    def __init__(self, route: Route, batch: Any, named: bool, learning: Collection[nn.Parameter]) -> None:
        self.route = route
        self.example = batch
        self._named = named
        allowed = set(map(id, learning))
        self._layers: dict[str, Any] = {
            name: module
            for name, module in route.network.named_modules()
            if is_linear(module) and all(id(p) in allowed for p in module.parameters())
        }
        self.find()

    def find(self) -> None:
        """Call it again if the constants may have changed."""
        with self.route.aside():
            trials = [self._trial(seed) for seed in range(math.ceil(ROWS / self.route.size_of(self.example)))]
        outputs = [output for output, _ in trials]
        noise = {name: torch.cat([seen[name] for _, seen in trials]) for name in trials[0][1]}
        heads = self._heads(outputs, noise)
        if len(heads) != 1:
            raise ExtendError(
                f"Found {'several heads' if heads else 'no final Linear layer that is being trained'} to re-fit. "
                "Set layer= to the classifier's name, or io=ModelIO(scores=...) to its logits. Frozen and protected "
                "layers are never changed; the last that learns is "
                f"{listing(list(noise)[-1:]) or 'none, so unfreeze the new head'}."
            )
        ((path, (self.blocks, self.classes)),) = heads.items()
        if path is not None:
            self.route = self.route.with_path(path)
        self.rest = torch.ones(self.classes, dtype=torch.bool)
        shared = [id(p) for module in self.route.network.modules() for p in module.parameters(recurse=False)]
        for block in self.blocks:
            self.rest[block.columns] = False
            if shared.count(id(block.layer.weight)) != 1:
                raise ExtendError(
                    f"The weights of {block.name!r} are tied to another layer's, or computed from others, so it cannot "
                    "be re-fitted alone. Set layer= to a plain Linear."
                )

    def _heads(self, outputs: list[Any], noise: dict[str, Tensor]) -> dict[str | None, tuple[list[Block], int]]:
        """The blocks and the width of the route's own scores, under None. Failing that, those of other outputs."""

        def located(scores: list[Tensor]) -> tuple[list[Block], int]:
            rows = torch.cat([_rows(x)[:ROWS] for x in scores])
            blocks = [self._locate(name, x, rows) for name, x in noise.items()]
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

    def _trial(self, seed: int) -> tuple[Any, dict[str, Tensor]]:
        """The scores' source, and the first rows of noise of each plain layer that ran once."""
        seen: dict[str, list[Tensor | None]] = {}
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
            seen.setdefault(name, []).append(_rows(first, layer)[:ROWS].clone() if is_plain else None)
            return output

        with tapped(self.route.network, self._layers) as taps:
            output = taps.listen(self.route.network, self.route.inputs(self.example), listener)
        return output, {name: xs[0] for name, xs in seen.items() if len(xs) == 1 and xs[0] is not None}

    def _locate(self, name: str, noise: Tensor, scores: Tensor) -> Block | None:
        if len(noise) != len(scores) or noise.shape[1] > scores.shape[1] or not scores.is_floating_point():
            return None
        width, rounding = noise.shape[1], max(1e-5, *(2 * torch.finfo(x.dtype).eps for x in (noise, scores)))
        noise, scores = noise.double().cpu(), scores.double().cpu()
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
        return Block(name, self._layers[name], columns, scale.float(), offset.float())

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
        given = self.route.target_of(reading)
        target = self._target(self.route.io.get_target(batch) if given is None else given, scores)
        labelled = target >= 0 if target.ndim == 1 else ~target.isnan().all(1)
        real = token_mask(scores, reading.mask)
        if real is not None:
            labelled &= real.flatten()
        if weights is None:
            weights = torch.ones(len(scores))
        weights = weights.float().to(scores.device).repeat_interleave(len(target) // len(weights))
        inputs = [_rows(reading.layers[block.name + INPUT], block.layer) for block in self.blocks]
        return [column[labelled] for column in (*inputs, _rows(scores)[:, self.rest], target, weights)]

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


def _rows(x: Any, layer: nn.Module | None = None) -> Tensor:
    if isinstance(layer, nn.Linear):
        return x.reshape(-1, x.shape[-1])
    return x.reshape(-1, 1) if x.ndim < 2 else class_rows(x)
