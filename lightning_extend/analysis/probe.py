"""Which depth of a network still holds a new target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import length_hint
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from ..batches import ModelIO
from ..errors import ExtendError, listing
from ..extensions.branch import Branch, finest
from ..extensions.extension import Extension, Site
from ..extensions.head import Head
from ..graph.modes import evaluating, unwrapped
from ..reporting.result import Result, Status, Table, shorten
from ..reporting.terminal import progress
from .holdout import MIN_ROWS, TASKS, Holdout, infer_task
from .sample import Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STREAM = 32  # a loader with no length may never end, so only this many samples' worth of it is read
FEW = 50  # examples per class; with ten, a branch fell ten points short of a solved head on its own tap
MARGIN = 0.02  # scores closer than this count as equal, however many rows tell them apart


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
        few: Whether a multiclass target has too few examples of each class to train a branch.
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
        top = max(self.scores.values())
        # A flattened map is probed whole, and a map only through its summary, so the map may trail a little.
        good = [d for d in self.depths.values() if d.close or (top < 0.9 and d.score > 0.75 * top)]
        return self.task == "regression" and any(depth.needs_position for depth in good)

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
        for name, d in self.depths.items():
            figures = [None if v is None else round(v, 3) + 0.0 for v in (d.score, d.stderr, d.pooled, d.placed)]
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
    max_rows: int = 2048,
) -> ProbeResult:
    """Scores each depth of a model on a new target, in one pass and with closed-form probes.

    Args:
        task: "regression", "binary", "multiclass" or "multilabel". By default it is read from the targets.
        layers: The taps to score. By default the stem's layers, each block, the pooling and the classifier's input.
        max_rows: The size of the sample that is kept, drawn evenly from the whole loader.
    """
    if task is not None and task not in TASKS:
        raise ExtendError(f"task={task!r} is not one of {listing(TASKS)}.")
    if max_rows < MIN_ROWS:
        raise ExtendError(f"max_rows={max_rows} is too few to hold any out. Give at least {MIN_ROWS}.")
    io = io or ModelIO()
    sample = Sample(unwrapped(io.get_model(unwrapped(model))), io, task, layers, max_rows)
    # Once a loader in random order has filled the sample, the rest adds nothing.
    shuffled = getattr(loader, "shuffled", False) or isinstance(getattr(loader, "sampler", None), RandomSampler)
    enough = max_rows if shuffled else math.inf if length_hint(loader) else STREAM * max_rows
    with torch.random.fork_rng(devices=[]), evaluating(sample.model):
        for batch in progress(loader, "Probing depths"):
            sample.add(batch)
            if sample.seen >= enough:
                break
    if not sample.seen:
        raise ExtendError("The loader gave no labelled example to probe. Check the data and its targets.")
    with torch.autocast("cpu", enabled=False):
        return _scored(sample)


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
    # A probe cannot tell whole pixels from halves, so a position is also read at full resolution.
    # The last features add context, and all that a head would have had.
    return Branch([*[finest(site.survey)] * result.located, result.best, result.features])


def _scored(sample: Sample) -> ProbeResult:
    count = min(sample.seen, sample.size)
    summaries = {tap: [view[:count] for view in sample.summaries[tap]] for tap in sample.flipped}
    for tap, views in summaries.items():
        if not all(view.isfinite().all() for view in views):
            raise ExtendError(f"The layer {tap!r} gives NaN or infinite values. Check the inputs and the precision.")
    rows = _distinct(torch.cat([*next(iter(summaries.values())), *summaries[sample.features]], 1))
    targets = sample.targets[rows]
    task = sample.task or infer_task(targets, sample.dtype)
    holdout = Holdout(targets, task)
    losses = {tap: [holdout.losses(v[rows]) for v in views if v.shape[1]] for tap, views in summaries.items()}
    least = {tap: min(views, key=torch.mean) for tap, views in losses.items()}
    top = min(least.values(), key=torch.mean)
    depths = {
        tap: Depth(
            pooled=1 - float(pooled.mean()),
            placed=1 - float(placed[0].mean()) if placed else None,
            stderr=_stderr(least[tap] - least[tap].mean() * holdout.guess),  # of a ratio, to first order
            close=not _clearly_worse(least[tap], top, 2),
            needs_position=_clearly_worse(pooled, least[tap], 3),
        )
        for tap, (pooled, *placed) in losses.items()
    }
    # Three standard errors, because the top score is the luckiest of many.
    learnable = _clearly_worse(holdout.guess, top, 3)
    few = task == "multiclass" and count < min(sample.size, FEW * len(targets.unique()))
    return ProbeResult(depths, sample.features, task, len(rows), learnable, few)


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
