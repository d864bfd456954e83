"""Which depth of a network still holds a new target."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from ..batches import ModelIO, peek
from ..errors import ExtendError
from ..extensions.branch import Branch, finest
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..reporting.result import Result, Status, Table
from ..reporting.terminal import progress
from ..reporting.text import shorten
from ..tasks import task_named, task_of_targets
from .forward_instead import covering, forward_in_place_of
from .holdout import MIN_ROWS, Holdout
from .labels import labels_of
from .route import Route, find_route
from .sample import Reservoir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 2048
STREAM = 32  # A loader with no length may never end, so only this many reservoirs' worth of it is read.
MARGIN = 0.02  # Scores closer than this count as equal, however many rows tell them apart.


@dataclass(frozen=True)
class Depth:
    """One layer's scores, without and with position. ``close``: the better one is not clearly below the top score."""

    pooled: float
    placed: float | None
    stderr: float
    close: bool
    needs_position: bool

    @property
    def score(self) -> float:
        return self.pooled if self.placed is None else max(self.pooled, self.placed)


@dataclass(repr=False)
class ProbeResult(Result):
    """Each depth's score, shallowest first: 1 - error / error of guessing, on held-out rows.

    Attributes:
        features: The layer that the classifier reads, or the last one.
        learnable: Whether the top score is clearly above guessing.
        few: Whether there are too few examples to train a branch for this task.
    """

    depths: dict[str, Depth]
    features: str
    task: str
    rows: int
    learnable: bool
    few: bool

    title = "Depth probe"
    key = "probe"

    @property
    def scores(self) -> dict[str, float]:
        return {name: depth.score for name, depth in self.depths.items()}

    @property
    def best(self) -> str:
        """The deepest layer that is not clearly worse than the top score."""
        return [name for name, depth in self.depths.items() if depth.close][-1]

    @property
    def located(self) -> bool:
        """Whether the target is a quantity that the best layers tell by where things are."""
        if task_named(self.task).decides:
            return False
        top = max(self.scores.values())
        # A flattened map is probed whole, and a map only through its summary, so the map may trail a little.
        good = [depth for depth in self.depths.values() if depth.close or (top < 0.9 and depth.score > 0.75 * top)]
        return any(depth.needs_position for depth in good)

    @property
    def head_suffices(self) -> bool:
        return self.depths[self.features].close and not self.located

    @property
    def early_head(self) -> bool:
        """Whether a solved head on the best depth, which is what its probe measured, is safer than a branch."""
        return self.few and not self.depths[self.best].needs_position

    def verdict(self) -> str:
        best, last = (f"{shorten(name, 60)!r} ({self.scores[name]:.2f})" for name in (self.best, self.features))
        if not self.learnable:
            return f"No depth beats guessing on {self.rows:,} rows: the top score is {max(self.scores.values()):.2f}."
        if self.head_suffices:
            return f"The last features, {last}, hold the target as well as any depth: a Head suffices."
        if self.depths[self.features].close:
            return f"The target is a position, which the last features, {last}, only approximate: use a Branch."
        advice = "with so few examples, use a Head there" if self.early_head else "use a Branch"
        return f"The target is best read at {best}. The last features, {last}, hold less of it: {advice}."

    def status(self) -> Status:
        return "info" if self.learnable else "fail"

    def scalars(self) -> dict[str, float]:
        return {f"probe/{name}": score for name, score in self.scores.items()}

    def table(self) -> Table:
        rows: list[list[Any]] = []
        for name, depth in self.depths.items():
            figures = map(_rounded, (depth.score, depth.stderr, depth.pooled, depth.placed))
            rows.append([name, *figures, "best" if name == self.best else ""])
        return Table(["layer", "score", "standard error", "pooled", "with position", "choice"], rows, brief=64)

    def draw(self, figure: "Figure") -> None:
        axes, depths = figure.subplots(), self.depths.values()
        placed = [math.nan if depth.placed is None else depth.placed for depth in depths]
        axes.plot([depth.pooled for depth in depths], "o-", label="pooled")
        if not all(map(math.isnan, placed)):
            axes.plot(placed, "s-", label="with position")
        axes.axhline(0, color="grey", linestyle=":", label="guessing")
        axes.axvline(list(self.depths).index(self.best), color="green", alpha=0.15, linewidth=12, label="best")
        names = [name if len(name) <= 24 else "…" + name[-23:] for name in self.depths]
        axes.set_xticks(range(len(names)), map(shorten, names), rotation=45, ha="right", fontsize=8)
        axes.set(ylabel="1 - error / error of guessing", title=self.title)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)


def probe_depths(
    model: nn.Module,
    loader: Iterable[Any],
    task: str | None = None,
    *,
    io: ModelIO | None = None,
    layers: list[str] | None = None,
    max_rows: int = MAX_ROWS,
) -> ProbeResult:
    """Scores each depth of a model on a new target, in one pass and with closed-form probes.

    A LightningModule is run through its own validation step, which prepares its inputs and names its target.

    Args:
        task: "regression", "binary", "multiclass" or "multilabel". By default it is read from the targets.
        layers: The taps to score. By default the stem's layers, each block, the pooling and the classifier's input.
        max_rows: The size of the sample that is kept, drawn evenly from the whole loader.
    """
    return probe_along(partial(find_route, model, io=io), loader, task, layers, max_rows)


def probe_base(base: nn.Module, loader: Iterable[Any], task: str | None, io: ModelIO) -> ProbeResult:
    """As ``probe_depths``, for a base. That is served through its forward even if it is a LightningModule."""
    return probe_along(partial(find_route, base, io=io, steps=()), loader, task, None, MAX_ROWS)


def probe_along(
    route_for: Callable[..., Route], loader: Iterable[Any], task: str | None, layers: list[str] | None, max_rows: int
) -> ProbeResult:
    """``route_for`` is ``find_route``, with all but the batch and ``scores`` given."""
    given_task = None if task is None else task_named(task)
    if max_rows < MIN_ROWS:
        raise ExtendError(f"max_rows={max_rows} is too few to hold any out. Give at least {MIN_ROWS}.")
    enough = _rows_to_read(loader, max_rows)
    with torch.random.fork_rng(devices=[]):
        first, batches = peek(progress(loader, "Probing depths"))
        if first is None:
            raise ExtendError("The loader gave no labelled example to probe. Check the data and its targets.")
        reservoir = Reservoir(*_way_in(route_for, first), given_task, layers, max_rows)
        with reservoir.route.aside():
            for batch in batches:
                reservoir.add(batch)
                if reservoir.seen >= enough:
                    break
    if not reservoir.seen:
        raise ExtendError("The loader gave no labelled example to probe. Check the data and its targets.")
    with torch.autocast("cpu", enabled=False):
        return _scored(reservoir)


def _way_in(route_for: Callable[..., Route], batch: Any) -> tuple[Route, Callable[[Any], Tensor]]:
    """The route to the layers, and the function that gives a batch's target."""
    route = route_for(batch, scores=False)
    if not route.is_step:
        return route, route.io.get_target
    scored = _to_the_scores(route_for, batch, route)
    source = None if scored is None else scored.plan.scores
    if source is not None and source.is_layer and source.place.turn > 0:
        cause = "takes its scores from a later call than the first, which is the one that a probe reads"
        route = forward_in_place_of(route, batch, cause, scores=False)
    else:
        route = covering(route, batch, scores=False)
    return route, route.io.get_target if scored is None else labels_of(scored, batch, route.is_step)


def _to_the_scores(route_for: Callable[..., Route], batch: Any, step: Route) -> Route | None:
    """The same step's route to its scores. A probe needs none: the module may be an encoder, or have several heads."""
    try:
        scored = route_for(batch, steps=[step.entry.name])
        scored.read(batch)
    except (ExtendError, RuntimeError):  # The target may be a new one, whose shape does not fit the step's loss.
        return None
    return scored if scored.is_step else None


def _rows_to_read(loader: Iterable[Any], max_rows: int) -> float:
    shuffled = getattr(loader, "shuffled", False) or isinstance(getattr(loader, "sampler", None), RandomSampler)
    if shuffled:  # Once a loader in random order has filled the reservoir, the rest adds nothing.
        return max_rows
    return math.inf if length_hint(loader) else STREAM * max_rows


def choose_extension(result: ProbeResult, site: Site) -> Extension:
    """A head if the last features suffice, else a branch where the information still exists."""
    if not result.learnable:
        raise ExtendError(
            f"{result.verdict()} Check that the targets belong to their inputs. A probe is only a lower bound, so "
            "to train regardless, give an extension, such as extension=Branch() or SideNetwork()."
        )
    if result.head_suffices:
        return Head()
    if result.early_head:
        return Head(result.best)
    # The last features add context, and all that a head would have had.
    taps = [result.best, result.features]
    if result.located:  # A probe cannot tell whole pixels from halves, so a position is also read at full resolution.
        taps.insert(0, finest(site.survey))
    return Branch(taps)


def _scored(reservoir: Reservoir) -> ProbeResult:
    filled = min(reservoir.seen, reservoir.size)
    summaries = {tap: [view[:filled] for view in reservoir.summaries[tap]] for tap in reservoir.flipped}
    for tap, views in summaries.items():
        if not all(view.isfinite().all() for view in views):
            raise ExtendError(f"The layer {tap!r} gives NaN or infinite values. Check the inputs and the precision.")
    shallowest = next(iter(summaries))
    rows = _distinct(torch.cat([*summaries[shallowest], *summaries[reservoir.features]], 1))
    targets = reservoir.targets[rows]
    task = reservoir.task or task_of_targets(targets, reservoir.dtype)

    holdout = Holdout(targets, task)
    losses = {tap: [holdout.losses(view[rows]) for view in views if view.shape[1]] for tap, views in summaries.items()}
    top = min((loss for views in losses.values() for loss in views), key=torch.mean)
    depths = {tap: _depth(views, top, holdout.guess) for tap, views in losses.items()}
    # Three standard errors, because the top score is the luckiest of many.
    learnable = _clearly_worse(holdout.guess, top, 3)
    few = filled < min(reservoir.size, task.rows_for_a_branch(targets))
    return ProbeResult(depths, reservoir.features, task.name, len(rows), learnable, few)


def _depth(losses: list[Tensor], top: Tensor, guess: Tensor) -> Depth:
    """From each row's loss on a layer's pooled summary and, if it has positions, on its positional one."""
    pooled, *placed = losses
    least = min(losses, key=torch.mean)
    return Depth(
        pooled=1 - float(pooled.mean()),
        placed=1 - float(placed[0].mean()) if placed else None,
        stderr=_stderr(least - least.mean() * guess),  # That of a ratio, to first order.
        close=not _clearly_worse(least, top, 2),
        needs_position=_clearly_worse(pooled, least, 3),
    )


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 3) + 0.0  # Adding zero turns -0.0 into 0.0.


def _distinct(summaries: Tensor) -> Tensor:
    """One row of each input, since a copy would give a held-out row away. Data that is mostly copies stays whole."""
    rows = torch.arange(len(summaries))
    unique, which = summaries.bfloat16().float().unique(dim=0, return_inverse=True)
    if 4 * len(unique) < len(rows):
        return rows
    return rows.new_zeros(len(unique)).scatter_reduce(0, which, rows, "amin", include_self=False).sort().values


def _stderr(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values))


def _clearly_worse(losses: Tensor, other: Tensor, errors: float) -> bool:
    return float((losses - other).mean()) > max(MARGIN, errors * _stderr(losses - other))
