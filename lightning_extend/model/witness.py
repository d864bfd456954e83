"""Made-up inputs for a model, and the recipe that makes them again.

A saved file holds the recipe and may hold no example, so the recipe has only shapes, dtypes and ranges that are rounded
to a power of two. Saved files depend on the numbers that ``make_inputs`` and ``uniform`` give, which must never change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batches import Inputs
from ..errors import ExtendError
from ..graph.modes import device_of

Recipe = dict[str, Any]

HALF_PRECISION = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Style:
    """One way to make inputs up. A model that rejects one, or is saturated by it, may take another.

    Attributes:
        scale: Multiplies the floating-point values.
        varied_integers: False makes all of a tensor's integers equal, which suits those that must be in order.
        finds_masks: Whether to take a run of ones and a run of zeros for a mask, whatever its name.
    """

    scale: float = 1.0
    varied_integers: bool = True
    finds_masks: bool = True


STYLES = (Style(), Style(scale=1 / 16, finds_masks=False), Style(varied_integers=False), Style(scale=1 / 1024))


def uniform(size: int, seed: int) -> np.ndarray:
    """Numbers in [0, 1) by SplitMix64, since neither torch nor NumPy promises to keep its random numbers."""
    state = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) / 2.0**53


def centred(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Uniform numbers with a mean of zero and a variance of one."""
    return (uniform(math.prod(shape), seed).reshape(shape) - 0.5) * math.sqrt(12)


def write_recipe(model: nn.Module, example: Inputs, style: Style) -> Recipe:
    """How to make inputs of the example's kind, as JSON values. Raises ExtendError if they cannot be made up."""

    def describe(value: Any, name: str) -> Recipe:
        if isinstance(value, Tensor):
            return _describe_tensor(model, value, name, style)
        if value is None or isinstance(value, int | float):  # A single number is a setting, not an example.
            return {"kind": "setting", "value": value}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"kind": "dict", "items": {key: describe(item, key) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            if value and kind == "list" and all(isinstance(item, int | float) for item in value):
                return {"kind": "numbers", "tensor": describe(torch.tensor(value, device="cpu"), name)}
            return {"kind": kind, "items": [describe(item, name) for item in value]}
        raise ExtendError(f"an input of the type {type(value).__name__} cannot be made up")

    return describe((example.args, example.kwargs), "")


def make_inputs(model: nn.Module, recipe: Recipe) -> Inputs:
    """The recipe's inputs, on the model's device."""
    seeds = count(step=100)  # A tensor uses one more seed for each of its axes.

    def make(part: Recipe) -> Any:
        match part["kind"]:
            case "setting":
                return part["value"]
            case "dict":
                # In sorted order, so that the numbers do not depend on how a file orders its keys.
                made = {key: make(item) for key, item in sorted(part["items"].items())}
                return {key: made[key] for key in part["items"]}
            case "list":
                return [make(item) for item in part["items"]]
            case "tuple":
                return tuple(make(item) for item in part["items"])
            case "numbers":
                return make(part["tensor"]).tolist()
        dtype = _float_dtype(model) if part["dtype"] == "model" else getattr(torch, part["dtype"])
        values = np.array(_make_values(part, next(seeds)))
        return torch.from_numpy(values).to(dtype).to(device_of(model))

    return Inputs(*make(recipe))


def _describe_tensor(model: nn.Module, tensor: Tensor, name: str, style: Style) -> Recipe:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        raise ExtendError("a sparse, nested or complex input cannot be made up")
    recipe: Recipe = {"shape": list(tensor.shape), "dtype": _dtype_name(model, tensor)}
    values = tensor.detach().cpu().double()
    if tensor.ndim == 0:
        return recipe | {"kind": "constant", "value": values.item()}
    # A mask hides nothing, because attention kernels differ in what they leave at a hidden position.
    if name.endswith("attention_mask") and tensor.ndim == 2:
        return recipe | {"kind": "constant", "value": 1}
    if not tensor.numel() or (style.finds_masks and _is_mask(values)):
        return recipe | {"kind": "constant", "value": int((values.flatten()[:1] == 1).any())}
    if tensor.is_floating_point():
        return recipe | _describe_floats(values[values.isfinite()], style)
    recipe |= _describe_integers(values, style)
    if name.endswith("input_ids"):
        recipe["end"] = _end_token(model, values)
    return recipe


def _describe_floats(values: Tensor, style: Style) -> Recipe:
    mean = float(values.mean().nan_to_num())
    deviation = float((values - mean).square().mean().sqrt().nan_to_num())
    spread = 2.0 ** round(math.log2(deviation or abs(mean) or 1))
    centre = round(mean / spread) * spread
    positive = bool((values >= 0).all())
    return {"kind": "floats", "centre": centre * style.scale, "spread": spread * style.scale, "positive": positive}


def _describe_integers(values: Tensor, style: Style) -> Recipe:
    """The range ends at a power of two that the example reaches, so that it holds no invalid id or length."""
    largest = int(values.max())
    high = 2 ** (largest.bit_length() - 1) if largest > 0 else 0
    low = 1 if values.min() >= 1 else 0
    return {"kind": "integers", "low": low if style.varied_integers else high, "high": high}


def _is_mask(values: Tensor) -> bool:
    """Whether each row is a run of one value and then a run of another, of 0, 1 and minus infinity."""
    is_flag = (values == 0) | (values == 1) | values.isneginf()
    if values.ndim < 2 or not is_flag.all():
        return False
    changes = (values[..., 1:] != values[..., :-1]).sum(-1)
    return bool((changes <= 1).all())


def _end_token(model: nn.Module, ids: Tensor) -> int | None:
    """The end-of-text token of a Transformers config, if the example has it. BART and T5 classify at that token."""
    for module in model.modules():
        tokens = getattr(getattr(module, "config", None), "eos_token_id", None)
        for token in tokens if isinstance(tokens, list) else [tokens]:
            if isinstance(token, int) and (ids == token).any():
                return token
    return None


def _float_dtype(model: nn.Module) -> torch.dtype:
    return next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)


def _dtype_name(model: nn.Module, tensor: Tensor) -> str:
    """Floats follow the model's dtype, also where they differed from it only by autocast's leave."""
    own = _float_dtype(model)
    if tensor.is_floating_point() and (tensor.dtype == own or tensor.dtype in HALF_PRECISION or own in HALF_PRECISION):
        return "model"
    return str(tensor.dtype).removeprefix("torch.")


def _make_values(recipe: Recipe, seed: int) -> np.ndarray:
    shape = tuple(recipe["shape"])
    if recipe["kind"] == "constant":
        return np.full(shape, recipe["value"])
    if recipe["kind"] == "floats":
        values = recipe["centre"] + recipe["spread"] * _texture(shape, seed)
        return np.abs(values) if recipe["positive"] else values
    choices = recipe["high"] - recipe["low"] + 1
    integers = recipe["low"] + (uniform(math.prod(shape), seed) * choices).astype(np.int64).reshape(shape)
    if len(shape) == 1:  # These may be lengths, which a packed sequence wants longest first.
        return np.sort(integers)[::-1]
    end = recipe.get("end")
    if end is not None:
        integers[integers == end] = recipe["low"] if end == recipe["high"] else recipe["high"]
        integers[..., -1] = end
    return integers


def _texture(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Noise with a variance of one, and with stripes along each axis: after pooling, all plain noise looks alike."""
    terms = [centred(shape, seed)]
    if len(shape) > 2:
        for axis in range(1, len(shape)):
            stripes = tuple(size if other in (0, axis) else 1 for other, size in enumerate(shape))
            terms.append(centred(stripes, seed + axis))
    return sum(terms[1:], terms[0]) / math.sqrt(len(terms))
