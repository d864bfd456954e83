"""Which rows of the labelled history really belong to a new class."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from ..activations.store import MEMORY, Store
from ..batches import ModelIO, peek
from ..errors import ExtendError
from ..graph.classifier import find_classifier, is_linear, last_features
from ..graph.modes import full_precision
from ..graph.pooling import pool
from ..graph.survey import Survey, canonical
from ..model.extended import ExtendedModel
from ..model.names import class_names_of
from ..reporting.result import Result, Table
from ..reporting.terminal import progress
from ..reporting.text import class_labels, shorten
from ..solvers.rows import Rows
from ..solvers.softmax import fit_softmax
from ..tasks import MULTICLASS
from .forward_instead import covering, forward_in_place_of
from .labels import target_in_batch
from .mixture import log_odds
from .route import Route, find_route, model_in
from .row_order import RowOrder, require_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOUBT = 0.25  # log-odds per nat by which the old model doubts a row's label
ROW = 0.5  # the weight of a plain new row's opinion, which errs differently from the mixture's
LISTED = 1000


@dataclass(repr=False)
class Audit(Result):
    """One entry per row of the history, in the loader's order.

    Attributes:
        scores: Higher is likelier to be of the new class. Rough log-odds: rank by them, and review from the top.
        ids: The batches' row ids, or else positions.
        labels: The class that each row is filed under.
        predictions: The old model's class.
        confidence: The old model's probability for the label.
    """

    title = "Label audit"
    key = "audit"

    scores: Tensor
    ids: list[Any]
    labels: Tensor
    predictions: Tensor
    confidence: Tensor
    class_names: list[str]

    def verdict(self) -> str:
        counts = self.labels[self.scores > 0].bincount(minlength=1)
        found = f"{int(counts.sum()):,} of {len(self.scores):,} rows look more like the new class than their own"
        if counts.any():
            found += f", {int(counts.max()):,} of them filed under {shorten(self.class_names[int(counts.argmax())])}"
        return found + ". That count is rough: review from the top until such rows run out."

    def scalars(self) -> dict[str, float]:
        return {"audit/suspects": int((self.scores > 0).sum())}

    def table(self) -> Table:
        top, names = self.scores.argsort(descending=True, stable=True)[:LISTED].tolist(), self.class_names
        rows = [
            (self.ids[i], self.scores[i], names[self.labels[i]], names[self.predictions[i]], self.confidence[i])
            for i in top
        ]
        columns = ["id", "score", "label", "old prediction", "old p(label)"]
        return Table(columns, rows, percent=["old p(label)"], brief=10)

    def draw(self, figure: "Figure") -> None:
        axes, scores = figure.subplots(), self.scores.topk(min(LISTED, len(self.scores))).values
        axes.plot(range(1, len(scores) + 1), scores)
        axes.axhline(0, color="grey", linestyle="--")
        axes.set(xlabel="rows reviewed, from the top", ylabel="score (rough log-odds of the new class)")


def audit_labels(
    base: nn.Module, history: Iterable[Any], examples: Iterable[Any], io: ModelIO | None = None, memory: float = MEMORY
) -> Audit:
    """Ranks the rows of ``history`` by how likely they are to be of the class that ``examples`` shows.

    Args:
        base: The old classifier. It runs once on each row, and is not changed.
        history: Batches labelled with the old classes, unshuffled. A row with no label counts as the base predicts.
        examples: Batches of the new class. Their labels are not read. About 15 rows are enough.
        io: Overrides how batches and outputs are read.
        memory: GiB of memory for features. More goes to temporary files.
    """
    first, history_batches = peek(progress(history, "Reading the history"))
    if first is None:
        raise _no_rows("history")
    reader = _Reader(find_route(base, first, io), first)
    io = reader.route.io
    if io.get_ids(first) is None and isinstance(getattr(history, "sampler", None), RandomSampler):
        raise ExtendError(
            "The history is shuffled and has no ids, so no score could be traced to its row. Drop shuffle=True."
        )

    features = Store(memory / 2).column()
    totals, sent, columns = [], [], []
    ids: list[Any] = []
    example_batches = examples.split(64) if isinstance(examples, Tensor) else examples
    with reader.route.aside():
        for batch in progress(example_batches, "Reading the examples"):
            x, logits, _ = reader.read(batch, "examples")
            features.append(x)
            totals.append(logits.logsumexp(1))
            sent.append(logits.softmax(1))
        known = features.rows
        if not known:
            raise _no_rows("examples")
        for batch in history_batches:
            x, logits, target = reader.read(batch, "history")
            features.append(x)
            totals.append(logits.logsumexp(1))
            ids += io.get_ids(batch) or range(len(ids), len(ids) + len(x))
            columns.append(_filed(logits, target))

    labels, predicted, support = map(torch.cat, zip(*columns, strict=True))
    x = features.tensor()
    shares = torch.cat(sent).mean(0)
    with full_precision(x):
        hint = ROW * _margins(x, torch.cat(totals), known) - DOUBT * support.clamp(min=-8)
        odds = log_odds(x[known:], labels, x[:known], shares, hint, memory / 2)
    names = class_labels(class_names_of(reader.model), len(shares))
    return Audit(odds, ids, labels, predicted, support.exp(), names)


def _filed(logits: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's label, the old model's class, and its log-probability for the label."""
    predicted = logits.argmax(1)
    labels = predicted if target is None else target.cpu().flatten()
    if labels.shape != predicted.shape or (labels != labels.long()).any():
        raise ExtendError("The history needs one class id for each row. Set io=ModelIO(target=...) to them.")
    labels = MULTICLASS.convert(labels)
    MULTICLASS.check(labels, logits.shape[1])
    labels = labels.where(MULTICLASS.present(labels), predicted)
    return labels, predicted, logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def _margins(x: Tensor, totals: Tensor, known: int) -> Tensor:
    """By how much a new row, fitted to the first ``known`` examples against the rest, beats the old logits together."""
    is_known = (torch.arange(len(x)) < known).long()
    l2 = 2e-4 * float(Rows(x).moments()[1].sum())
    row = fit_softmax(x, is_known, l2, fixed_logits=totals[:, None], weight=1 / is_known.bincount(), tol=1e-4)
    return (row.requires_grad_(False)(x)[:, 0] - totals)[known:]


class _Reader:
    """Reads the classifier's input beside the logits."""

    def __init__(self, found: Route, batch: Any) -> None:
        route = covering(found, batch)
        scores = route.read(batch).scores if route.is_step else None
        if scores is not None and len(scores) != route.size_of(batch):
            route = forward_in_place_of(route, batch, "does not score every row of its batch")
        self._target_of = None if route is found else target_in_batch(found, batch)
        self.model = model_in(route.module, route.io)
        inputs = route.inputs(batch).rows(slice(3))
        with route.aside():
            if isinstance(self.model, ExtendedModel) and not route.is_step:
                owner, io = self.model.base, route.io
                survey = Survey(owner, inputs)
            else:
                owner, io = self.model, replace(route.io, scores=route.scores_in)
                survey = Survey(route.layers_of(owner), inputs)
                if io.classifier is None and route.plan.scores is not None and not route.plan.scores.is_layer:
                    io = replace(io, classifier=_only_head(survey, io))
            is_bare = isinstance(self.model, ExtendedModel) and self.model.base_names == []
            tap = last_features(survey, None if is_bare else find_classifier(survey, io))
        self.flipped = survey.points[tap].flipped
        prefix = next(name for name, module in route.module.named_modules() if module is owner)
        self.tap = ".".join(part for part in (prefix, tap) if part)
        self.route = route.with_layers([self.tap])
        self._order = RowOrder(self.route, lambda batch: [x for x in self._read(batch) if x is not None])

    def read(self, batch: Any, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features and logits on the CPU, and the target, in the batch's order. ``name`` is the loader's."""
        features, logits, targets = zip(*map(self._read, self._order.pieces(batch)), strict=True)
        x, scores = torch.cat(features), torch.cat(logits)
        require_rows([x, scores], self.route.size_of(batch), self.route)
        if not x.isfinite().all() or not scores.isfinite().all():
            raise ExtendError(f"The base gives NaN or infinite features for a row of the {name}. Check its inputs.")
        return x, scores, None if targets[0] is None else torch.cat(targets)

    def _read(self, batch: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        reading = self.route.read(batch)
        assert reading.scores is not None
        x = pool(canonical(reading.layers[self.tap].float(), self.flipped), reading.mask).cpu()
        scores = reading.scores.float().cpu()
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ExtendError(f"An audit needs one score per row and class; the base gives {tuple(scores.shape)}.")
        if self._target_of is not None and reading.target is not None:
            return x, scores, self._target_of(batch)
        return x, scores, reading.target


def _only_head(survey: Survey, io: ModelIO) -> str | None:
    """For a step that scales or reorders its logits: the one layer that has a row for each class, if there is one."""
    classes = io.get_scores(survey.output).shape[-1]
    layers: dict[str, Any] = {name: layer for name, layer in survey.model.named_modules() if name in survey.points}
    heads = [name for name, layer in layers.items() if is_linear(layer) and len(layer.weight) == classes]
    return heads[0] if len(heads) == 1 else None


def _no_rows(name: str) -> ExtendError:
    return ExtendError(f"The loader `{name}` has no rows. An audit needs labelled history and a few known examples.")
