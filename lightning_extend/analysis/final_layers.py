"""The linear layers that make a model's scores, and the features that they read."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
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
from .calling import Call, steps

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


class FinalLayers:
    """Found by experiment: each layer that may learn returns noise, and the noise is looked for in the scores.

    Args:
        layer: The submodule whose output is the scores. By default they are in the model's output.
        learning: The parameters that may change. Columns that others make are left as they are.
    """

    def __init__(self, call: Call, batch: Any, layer: str | None, learning: Collection[nn.Parameter]) -> None:
        self.call, self.layer, self.example, self.path = call, layer, batch, None
        allowed = set(map(id, learning))
        self._layers: dict[str, Any] = {
            name: module
            for name, module in call.model.named_modules()
            if is_linear(module) and all(id(p) in allowed for p in module.parameters())
        }
        self.find()

    def find(self) -> None:
        """Call it again if the constants may have changed."""
        call, batch, layer = self.call, self.example, self.layer
        with call.aside():
            trials = [self._trial(seed) for seed in range(math.ceil(ROWS / call.inputs(batch).size))]
        noise = {name: torch.cat([seen[name] for _, seen in trials]) for name in trials[0][1]}
        options = {}
        for self.path in (None, *(() if layer or call.io.scores is not None else tensors_in(trials[0][0]))):
            try:
                scores = torch.cat([_rows(self._scores(output))[:ROWS] for output, _ in trials])
            except ExtendError:
                if call.io.scores is not None:
                    raise
                continue
            blocks = [block for name, x in noise.items() if (block := self._locate(name, x, scores))]
            if blocks and (self.path is None or None not in options):
                options[self.path] = (sorted(blocks, key=lambda block: -len(block.offset)), scores.shape[1])
        if len(options) != 1:
            raise ExtendError(
                f"Found {'several heads' if options else 'no final Linear layer that is being trained'} to re-fit. "
                "Set layer= to the classifier's name, or io=ModelIO(scores=...) to its logits. Frozen and protected "
                "layers are never changed; the last that learns is "
                f"{listing(list(noise)[-1:]) or 'none, so unfreeze the new head'}."
            )
        ((self.path, (self.blocks, self.classes)),) = options.items()
        self.rest = torch.ones(self.classes, dtype=torch.bool)
        shared = [id(p) for module in call.model.modules() for p in module.parameters(recurse=False)]
        for block in self.blocks:
            self.rest[block.columns] = False
            if shared.count(id(block.layer.weight)) != 1:
                raise ExtendError(
                    f"The weights of {block.name!r} are tied to another layer's, or computed from others, so it cannot "
                    "be re-fitted alone. Set layer= to a plain Linear."
                )

    def follow_validation(self, batch: Any) -> None:
        """If ``validation_step`` prepares its inputs, a re-fit without that would be for a model that nobody runs."""
        step, tap = steps(self.call.module, self.call.io).get("validation_step"), self.blocks[0].name + INPUT

        def features(call: Call) -> Tensor:
            with call.aside(), tapped(call.model, [tap]) as taps:
                return taps.record(call.model, call.inputs(batch).map(Tensor.clone), [tap], stop=True)[1][tap].float()

        ours = theirs = features(self.call)
        # A step that needs its loop, or never reaches the layer, says nothing.
        with self.call.aside(), suppress(Exception):
            theirs = ours if step is None else features(step)
        if step is None or (ours.shape == theirs.shape and (ours - theirs).norm() <= 0.01 * ours.norm()):
            return
        if self.layer is None and len(self.blocks[0].offset) < self.classes:
            raise ExtendError("validation_step changes the inputs of the model. Set io=ModelIO(inputs=...) to match.")
        self.call, self.layer = step, self.layer or self.blocks[0].name
        self.find()

    def _trial(self, seed: int) -> tuple[Any, dict[str, Tensor]]:
        """The scores' source, and the first rows of noise of each plain layer that ran once."""
        seen: dict[str, list[Tensor | None]] = {}
        outputs, generator = [], torch.Generator().manual_seed(seed)

        def listener(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = forward(*args, **kwargs)
            if name in self._layers:
                layer, x = self._layers[name], first_tensor((args, kwargs))
                real, x = _rows(output, layer)[:ROWS].float(), _rows(x, layer)[:ROWS]
                mine = F.linear(x.to(layer.weight), layer.weight.flatten(1), layer.bias).float()
                plain = (mine - real).norm() <= 0.05 * real.norm()  # a subclass may normalise, or add an adapter
                first = output[: math.ceil(ROWS * len(layer.weight) / max(1, output[:1].numel()))]
                first.copy_(4 * torch.randn(first.shape, generator=generator))
                seen.setdefault(name, []).append(_rows(first, layer)[:ROWS].clone() if plain else None)
            if name == self.layer:
                outputs.append(output)
            return output

        with tapped(self.call.model, [*self._layers, *([self.layer] if self.layer else [])]) as taps:
            outputs.append(taps.listen(self.call.model, self.call.inputs(self.example).map(Tensor.clone), listener))
        return outputs[0], {name: xs[0] for name, xs in seen.items() if len(xs) == 1 and xs[0] is not None}

    def _scores(self, output: Any) -> Tensor:
        return self.call.io.get_scores(output) if self.path is None else tensors_in(output)[self.path]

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

    def read(self, batches: Iterable[Any]) -> Features:
        """One inference pass."""
        tables = [Store().column() for _ in range(len(self.blocks) + 2)]
        wanted = [block.name + INPUT for block in self.blocks] + ([self.layer] if self.layer else [])
        with self.call.aside(), tapped(self.call.model, wanted) as taps:
            for batch, counts in _or_blank(batches, self.example):
                inputs = self.call.inputs(batch)
                output, found = taps.record(self.call.model, inputs, wanted, stop=bool(self.layer))
                scores = found[self.layer] if self.layer else self._scores(output)
                columns = [_rows(found[block.name + INPUT], block.layer) for block in self.blocks]
                columns += [_rows(scores)[:, self.rest], self._target(batch, scores)]
                keep = columns[-1] >= 0 if columns[-1].ndim == 1 else ~columns[-1].isnan().all(1)
                if (real := token_mask(scores, inputs.mask)) is not None:
                    keep &= real.flatten()
                for table, column in zip(tables, columns, strict=True):
                    table.append(column[keep & counts])
        *features, rest, target = (table.tensor() for table in tables)
        return Features(features, rest, target)

    def _target(self, batch: Any, scores: Tensor) -> Tensor:
        """Class ids (rows,), negative where there is no label, or a number for each score (rows, classes)."""
        target = self.call.io.get_target(batch).to(scores.device)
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


def _or_blank(batches: Iterable[Any], example: Any) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether its rows count. A rank with no batch still needs to learn the shapes."""
    empty = True
    for batch in batches:
        empty = False
        yield batch, True
    if empty:
        yield example, False
