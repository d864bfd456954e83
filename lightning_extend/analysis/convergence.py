"""SVCCA (Raghu et al. 2017, arXiv:1706.05806) of each layer with another state of itself, on fixed inputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..batches import ModelIO
from ..errors import ExtendError
from ..graph.pooling import token_mask
from ..graph.survey import Survey, canonical
from ..graph.taps import tapped
from ..reporting.result import Result, Table
from ..reporting.text import shorten
from .forward_instead import covering
from .route import STEPS, Route, find_route

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VARIANCE = 0.99  # the share that the kept directions explain
PER_DIRECTION = 10  # examples; with as many directions as examples, any two layers would score 1
POSITIONS = 8  # rows from each example's map or tokens
SETTLED = 0.99


@dataclass(repr=False)
class SimilarityResult(Result):
    """Each layer's SVCCA over time, shallowest layer first.

    Attributes:
        history: For each layer, one score for each of ``times``. 1 is the same subspace.
        directions: How many directions of each layer the latest score compared.
        axis: What ``times`` count.
        against: What each state was compared with.
    """

    history: dict[str, list[float]]
    times: list[int]
    directions: dict[str, int]
    examples: int
    axis: str
    against: str

    title = "Layer convergence"
    key = "svcca"

    @property
    def scores(self) -> dict[str, float]:
        """The latest score of each layer."""
        return {layer: scores[-1] for layer, scores in self.history.items()}

    def scalars(self) -> dict[str, float]:
        return {f"svcca/{layer}": score for layer, score in self.scores.items()}

    def verdict(self) -> str:
        scores = self.scores
        settled = sum(score >= SETTLED for score in scores.values())
        lowest = min(scores, key=scores.__getitem__)
        most = self.examples // PER_DIRECTION
        capped = sum(count == most for count in self.directions.values())
        sentences = [f"{settled} of {len(scores)} layers have an SVCCA of {SETTLED} or more with {self.against}."]
        if settled < len(scores):
            sentences.append(f"{lowest!r} differs most, at {scores[lowest]:.3f}.")
        if capped:
            sentences.append(
                f"For {capped} of the layers, {self.examples:,} examples allow only the top {most} directions."
            )
        return " ".join(sentences)

    def table(self) -> Table:
        rows = [[layer, scores[0], scores[-1], self.directions[layer]] for layer, scores in self.history.items()]
        return Table(["layer", "first", "latest", "directions"], rows)

    def draw(self, figure: "Figure") -> None:
        axes, layers = figure.subplots(), list(self.history)
        image = axes.imshow(list(self.history.values()), aspect="auto", origin="lower", vmax=1, interpolation="nearest")
        rows, columns = (range(0, len(x), math.ceil(len(x) / most)) for x, most in ((layers, 20), (self.times, 10)))
        axes.set_yticks(rows, [shorten(layers[row]) for row in rows])
        axes.set_xticks(columns, [str(self.times[column]) for column in columns])
        axes.set(xlabel=self.axis, ylabel="layer")
        figure.colorbar(image, label=f"SVCCA with {self.against}")


def layer_similarity(
    earlier: nn.Module | Iterable[nn.Module],
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layers: Sequence[str] | None = None,
    examples: int = 512,
    io: ModelIO | None = None,
) -> SimilarityResult:
    """How like each layer of ``model`` the same layer of an earlier state is, or of each of several.

    Args:
        earlier: A model, or a list or generator of them.
        layers: The layers to compare. By default every depth.
        examples: How many to take from the start of ``loader``.
    """
    with isolate_rng():
        fixed = FixedInputs(partial(find_route, io=io), model, loader, layers, examples)
        final = fixed.subspaces()
        states = [earlier] if isinstance(earlier, nn.Module) else earlier
        columns = [similarities(fixed.subspaces(state), final) for state in states]
    if not columns:
        raise ExtendError("There is no earlier model to compare with. Give one, or a list of them.")
    history = {layer: [column[layer] for column in columns] for layer in final}
    directions = {layer: basis.shape[1] for layer, basis in final.items()}
    return SimilarityResult(history, list(range(len(columns))), directions, fixed.examples, "state", "the final state")


class FixedInputs:
    """Some batches, kept on the CPU, and the layers to read on them. ``finder`` is ``find_route`` with its options."""

    def __init__(
        self,
        finder: Callable[..., Route],
        model: nn.Module,
        loader: Iterable[Any],
        layers: Sequence[str] | None,
        examples: int,
    ) -> None:
        if isinstance(layers, str):
            layers = [layers]
        self._find = partial(finder, scores=False, layers=layers or ())
        self.batches: list[Any] = []
        self.examples = 0
        for batch in loader:
            if not self.batches:
                route = self._find(model, batch).with_layers(())
                self.route = covering(route, batch, scores=False, layers=layers or ()).with_layers(())
            self.batches.append(move_data_to_device(batch, torch.device("cpu")))
            self.examples += self.route.size_of(batch)
            if self.examples >= examples:
                break
        if self.examples < 2 * PER_DIRECTION:
            raise ExtendError(
                f"SVCCA on {self.examples} examples would measure only chance. Give a loader with at least "
                f"{2 * PER_DIRECTION}, better several hundred, and raise examples= to match."
            )
        with self.route.aside():
            survey = Survey(self.route.network, self.route.inputs(self.batches[0]))
        self.flipped = {tap: survey.require(tap).flipped for tap in layers or survey.layers()}

    def subspaces(self, model: nn.Module | None = None) -> dict[str, Tensor]:
        """Each layer's main directions, as orthonormal columns with one entry per row of activations."""
        route = self.route
        if model is not None:  # It takes the same way in, so that it gets the same inputs.
            route = self._find(model, self.batches[0], steps=STEPS if route.is_step else ()).with_layers(())
        rows: dict[str, list[Tensor]] = {tap: [] for tap in self.flipped}
        with route.aside(), tapped(route.network, self.flipped) as taps:
            for index, batch in enumerate(self.batches):
                inputs = route.inputs(batch)

                def keep(tap: str, x: Tensor, mask: Tensor | None = inputs.mask, seed: int = index) -> None:
                    rows[tap].append(_sample(canonical(x, self.flipped[tap]), mask, seed))

                taps.record(route.network, inputs, self.flipped, keep, stop=True)
        for tap, parts in rows.items():
            if len({part.shape[1] for part in parts}) > 1:
                raise ExtendError(f"The width of {tap!r} varies between batches. Set layers= to leave it out.")
        return {tap: subspace(torch.cat(rows.pop(tap)), self.examples // PER_DIRECTION) for tap in self.flipped}


def subspace(rows: Tensor, most: int) -> Tensor:
    """The leading left singular vectors of the centred rows. NaN if they are not finite."""
    x = rows.double()
    if not x.isfinite().all():
        return torch.full((len(x), 1), math.nan)
    floor = 1e-12 * x.square().sum()  # what is left of a constant after rounding
    x = x - x.mean(0)
    tall = len(x) > x.shape[1]
    variances, vectors = (part.flip(-1) for part in torch.linalg.eigh(x.T @ x if tall else x @ x.T))
    needed = int((variances.cumsum(0) < VARIANCE * variances.sum()).sum()) + 1
    count = min(needed, most, int((variances > floor).sum()))
    return (x @ vectors[:, :count] / variances[:count].sqrt() if tall else vectors[:, :count]).float()


def similarities(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, float]:
    return {layer: svcca(before[layer], basis) for layer, basis in after.items()}


def svcca(a: Tensor, b: Tensor) -> float:
    """The mean canonical correlation of two subspaces. A constant layer is like only another constant one."""
    if len(a) != len(b):
        raise ExtendError("A layer's positions differ between the two states. Set layers= to those that match.")
    if not a.shape[1] or not b.shape[1]:
        return float(a.shape == b.shape)
    product = a.double().T @ b.double()
    return float(torch.linalg.svdvals(product).clamp(max=1).mean()) if product.isfinite().all() else math.nan


def _sample(x: Tensor, mask: Tensor | None, seed: int) -> Tensor:
    """Rows of channels: each example's vector, or some of its positions, the same each time and never padding."""
    if x.ndim == 2:
        return x.to("cpu", copy=True)
    real = token_mask(x, mask)
    x = x.flatten(2).mT if x.ndim == 4 else x
    order = torch.rand(x.shape[:2], generator=torch.Generator().manual_seed(seed)).to(x.device)
    order, positions = (order if real is None else order - 2 * ~real).topk(min(POSITIONS, x.shape[1]))
    return x[torch.arange(len(x), device=x.device)[:, None], positions][order >= 0].cpu()
