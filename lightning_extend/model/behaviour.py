"""Knowing a base by what it computes.

Equal weights do not make an equal model: an activation, an active adapter or a non-persistent buffer is in no state
dict. So a save also holds a sketch of what the base gives for two made-up rows, and a load runs those rows again.

Another device rounds differently, and some models magnify that, as when a mixture of experts routes a token elsewhere.
A difference beyond the usual tolerance is therefore held against how far this model moves when its products are
jittered on purpose. Only a difference that the jitter cannot explain is refused.
"""

import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..batches import Inputs, tensors_in
from ..errors import ExtendError
from ..graph.modes import device_of, evaluating
from ..graph.noise import repeatable_kernels
from ..graph.random_state import RandomState
from ..graph.state import restoring, uncompiled
from ..graph.taps import tapped
from ..logs import give_up
from .names import class_names_of, is_encoder
from .witness import STYLES, Recipe, centred, make_inputs, uniform, write_recipe

# Saved files depend on these three.
ROWS = 2
PROJECTIONS = 12  # They give the distance between two rows to within about a fifth.
SAMPLED = 2**15  # A longer row is sketched from this many of its values.

# A GPU may multiply float32 numbers as TF32, which keeps ten bits after the point.
TF32_ROUNDING = 2.0**-11
# These were checked on 74 architectures from timm, torchvision and Transformers, under simulated TF32 and in bfloat16.
TOLERANCE = 10  # in roundings of a tensor's spread
JITTER = 2  # the jitter's standard deviation, in roundings
JITTER_MARGIN = 2  # A jittered run explains a difference up to this many times its own.
JITTERED_RUNS = 16

# The functions whose first operand is jittered, by name, since each has several spellings in torch.
PRODUCTS = re.compile(
    r"linear|conv(_transpose)?\dd|_*r?matmul_*|(add|b|badd|grouped_)?b?mm|einsum|lstm|gru|.*attention.*"
)

UNNAMED = "-"


class Sketch(TypedDict):
    """A few numbers that stand for a tensor. ``rows`` has the random projections of each example's values."""

    shape: list[int]
    spread: float
    magnitude: float
    rows: list[list[float]]


def describe_behaviour(model: nn.Module, example: Inputs, taps: Sequence[str] = ()) -> dict[str, Any] | None:
    """What the model computes, at its outputs and at ``taps``, as JSON values that hold nothing of ``example``.

    Returns None, and logs why, if no inputs can be made up that the model takes and responds to.
    """
    taps = list(dict.fromkeys(taps))
    problems = []
    best: tuple[float, Recipe, dict[str, Sketch]] | None = None
    for style in STYLES:
        try:
            recipe = write_recipe(model, example.example(), style)
            with _undisturbed(model):
                random_state = RandomState.now(device_of(model))
                sketches = _observe(model, recipe, taps)
                # Some models draw numbers that eval mode then ignores, so only a second run can tell.
                if not random_state.is_current(device_of(model)) and sketches != _observe(model, recipe, taps):
                    raise ExtendError("it gives another output each time, even in eval mode")
        except ExtendError as error:
            problems.append(str(error))
            continue
        response = _response(sketches)
        if response > 0 and (best is None or response > best[0]):
            best = (response, recipe, sketches)
        if response > TOLERANCE * TF32_ROUNDING:
            break
    if best is None:
        reason = problems[0] if problems else "it gives the same output for all made-up inputs"
        give_up("recording what the base computes, so a load will check only its weights", reason)
        return None
    _, recipe, sketches = best
    rounding = _rounding(model)
    return {"inputs": recipe, "taps": taps, "rounding": rounding, "sketches": sketches, "classes": _class_marks(model)}


def check_behaviour(model: nn.Module, described: dict[str, Any]) -> None:
    """Raises ExtendError unless the model computes what ``describe_behaviour`` recorded, up to rounding."""
    difference = _difference_in_classes(model, described["classes"])
    if difference is None:
        with _undisturbed(model):
            difference = _difference_in_values(model, described)
    if difference is not None:
        raise ExtendError(
            f"This base is not the one that the extension was trained on, though its weights may be: {difference}. "
            "Build it as it was built then. Look for another activation or config value, another active adapter, a "
            "buffer that is not saved, layers in another order, or a class that was added, removed or renamed."
        )


def _class_marks(model: nn.Module) -> str | None:
    """A short hash of each class's name, in order, with a dash for a class that has only a number."""
    names = None if is_encoder(model) else class_names_of(model)
    if names is None:
        return None
    marks = []
    for index, name in enumerate(names):
        is_unnamed = name in (str(index), f"LABEL_{index}")
        marks.append(UNNAMED if is_unnamed else xxhash.xxh32_hexdigest(name.encode())[:6])
    return " ".join(marks)


def _difference_in_classes(model: nn.Module, saved: str | None) -> str | None:
    present = _class_marks(model)
    if saved is None or present is None:
        return None
    before, now = saved.split(), present.split()
    if len(before) != len(now):
        return f"it has {len(now)} classes, not {len(before)}"
    for index, (name, old, new) in enumerate(zip(class_names_of(model) or (), before, now, strict=True)):
        if old != new and UNNAMED not in (old, new):
            earlier = f"was class {before.index(new)}" if new in before else "had another name"
            return f"its class {index}, {name!r}, {earlier}"
    return None


def _difference_in_values(model: nn.Module, described: Mapping[str, Any]) -> str | None:
    saved, recipe, taps = described["sketches"], described["inputs"], described["taps"]
    rounding = max(described["rounding"], _rounding(model))
    try:
        now = _observe(model, recipe, taps)
    except ExtendError as error:
        return str(error)

    unexplained: dict[tuple[str, int], float] = {}
    for name, sketch in saved.items():
        if name not in now:
            return f"{name} is missing"
        for row in range(len(sketch["rows"])):
            distance = _distance(sketch, now[name], row)
            if distance > _tolerance(sketch, rounding):
                unexplained[name, row] = distance

    for seed in range(JITTERED_RUNS):
        if not unexplained:
            break
        with _Jitter(JITTER * rounding, seed):
            jittered = _observe(model, recipe, taps)
        for (name, row), distance in list(unexplained.items()):
            if name in jittered and distance <= JITTER_MARGIN * _distance(now[name], jittered[name], row):
                del unexplained[name, row]
    if not unexplained:
        return None

    (name, _), distance = next(iter(unexplained.items()))
    if saved[name]["shape"] != now[name]["shape"]:
        return f"{name} has the shape {tuple(now[name]['shape'])}, not {tuple(saved[name]['shape'])}"
    return f"on made-up inputs {name} differs by {distance:.2g}, where its values spread by {saved[name]['spread']:.2g}"


def _rounding(model: nn.Module) -> float:
    """The relative error of one rounding, on the coarsest device that may run the model."""
    dtypes = {x.dtype for x in model.parameters() if x.is_floating_point()}
    return max([TF32_ROUNDING, *(torch.finfo(dtype).eps / 2 for dtype in dtypes)])


def _tolerance(sketch: Sketch, rounding: float) -> float:
    """It follows the spread, since a common offset must not hide a change; but an offset is rounded too."""
    stored_rounding = rounding if rounding > TF32_ROUNDING else torch.finfo(torch.float32).eps
    return TOLERANCE * rounding * sketch["spread"] + 2 * stored_rounding * sketch["magnitude"]


def _distance(first: Sketch, second: Sketch, row: int) -> float:
    """An estimate of the root mean square difference between the two tensors' values for one example."""
    if first["shape"] != second["shape"]:
        return math.inf
    return math.dist(first["rows"][row], second["rows"][row]) / math.sqrt(PROJECTIONS)


def _response(sketches: Mapping[str, Sketch]) -> float:
    """How much the two rows differ, as a share of the spread, in the tensor where they differ most."""
    shares = [0.0]
    for sketch in sketches.values():
        if len(sketch["rows"]) == ROWS and sketch["spread"] > 0:
            shares.append(math.dist(*sketch["rows"]) / math.sqrt(PROJECTIONS) / sketch["spread"])
    return max(shares)


def _observe(model: nn.Module, recipe: Recipe, taps: Sequence[str]) -> dict[str, Sketch]:
    """One forward pass, sketched at each tap and output. If it fails, the ExtendError has the reason as a clause."""
    inputs = make_inputs(model, recipe)
    try:
        with restoring(model), evaluating(model), tapped(model, taps) as installed, _IndicesInRange():
            output, found = installed.record(model, inputs, taps)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        raise ExtendError(f"on made-up inputs it raised {error!r:.200}") from error
    tensors = {f"the layer {tap!r}": found[tap] for tap in taps}
    for path, tensor in tensors_in(output).items():
        tensors[f"the output {path!r}" if path else "the output"] = tensor
    return {name: _sketch(name, tensor) for name, tensor in tensors.items()}


def _sketch(name: str, tensor: Tensor) -> Sketch:
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    rows = ROWS if tensor.shape[:1] == (ROWS,) else 1
    flat = tensor.detach().to_dense().reshape(rows, tensor.numel() // rows)
    if flat.shape[1] > SAMPLED:
        positions = (uniform(SAMPLED, seed=0) * flat.shape[1]).astype(np.int64)
        flat = flat[:, torch.from_numpy(positions).to(flat.device)]
    values = flat.cpu().double().numpy()
    if np.isnan(values).any():
        raise ExtendError(f"on made-up inputs {name} holds NaN")
    if not values.size:
        values = np.zeros((rows, 1))
    # A model marks what it rules out with the lowest number there is, which would drown all the others.
    largest = torch.finfo(tensor.dtype).max / 2 if tensor.is_floating_point() else math.inf
    values = np.where(np.abs(values) < largest, values, 0)
    projected = values @ centred((values.shape[1], PROJECTIONS), seed=1) / math.sqrt(values.shape[1])
    return Sketch(
        shape=list(tensor.shape),
        spread=_shortened(values.std()),
        magnitude=_shortened(np.abs(values).mean()),
        rows=[[_shortened(value) for value in row] for row in projected],
    )


def _shortened(value: float) -> float:
    return float(f"{value:.9g}")


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Sets the caller's modes aside, and afterwards puts the random numbers back."""
    device = device_of(model)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        accelerators = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(uncompiled(model))
        stack.enter_context(repeatable_kernels())
        yield


class _IndicesInRange(TorchFunctionMode):
    """Wraps an index that is too large for its table.

    Columns of categories have tables of different sizes, and on a GPU one bad index ends all work in the process.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if func in (F.embedding, F.embedding_bag):
            args[0] = args[0] % len(args[1])
        elif func is F.one_hot and args:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes > 0:
                args[0] = args[0] % classes
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor):
            table, index = args
            if index.dtype in (torch.int32, torch.int64) and table.numel():
                args[1] = index % len(table)
        return func(*args, **kwargs)


class _Jitter(TorchFunctionMode):
    """Gives the first operand of each matrix product a random relative error, as coarser rounding would."""

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()
        self.size = size
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = list(args)
        if PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            for position, x in enumerate(args):
                if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.layout == torch.strided:
                    noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float32).to(x.device)
                    args[position] = (x * (1 + self.size * noise)).to(x.dtype)
                    break
        return func(*args, **(kwargs or {}))
