"""Which rows of the labelled history really belong to a new class."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from ..activations.store import MEMORY, Store
from ..batches import ModelIO
from ..errors import ExtendError
from ..graph.classifier import find_classifier, last_features
from ..graph.modes import device_of, evaluating, full_precision, unwrapped
from ..graph.pooling import pool
from ..graph.survey import Survey, canonical
from ..graph.taps import tapped
from ..metrics.scores import check_labels
from ..model.extended import ExtendedModel
from ..model.names import class_names_of
from ..reporting.result import Result, Table, class_labels, shorten
from ..reporting.terminal import progress
from ..solvers.rows import Rows
from ..solvers.softmax import fit_softmax
from ..tasks import MISSING
from .mixture import log_odds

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
    io = io or ModelIO()
    model = unwrapped(io.get_model(unwrapped(base)))
    features, totals, sent, columns = Store(memory / 2).column(), [], [], []
    ids: list[Any] = []
    for _, x, logits in _read(model, io, examples.split(64) if isinstance(examples, Tensor) else examples, "examples"):
        features.append(x)
        totals.append(logits.logsumexp(1))
        sent.append(logits.softmax(1))
    known = features.rows
    for batch, x, logits in _read(model, io, history, "history"):
        scores, predicted = logits.log_softmax(1), logits.argmax(1)
        totals.append(logits.logsumexp(1))
        labels = io.get_target(batch).cpu().flatten() if io.has_target(batch) else predicted
        if labels.shape != predicted.shape or (labels != labels.long()).any():
            raise ExtendError("The history needs one class id for each row. Set io=ModelIO(target=...) to them.")
        labels = labels.long().where(labels != MISSING, predicted)
        check_labels(labels, scores.shape[1])
        if io.get_ids(batch) is None and isinstance(getattr(history, "sampler", None), RandomSampler):
            raise ExtendError(
                "The history is shuffled and has no ids, so no score could be traced to its row. Drop shuffle=True."
            )
        ids += io.get_ids(batch) or range(len(ids), len(ids) + len(x))
        features.append(x)
        columns.append((labels, predicted, scores.gather(1, labels[:, None])[:, 0]))
    labels, predicted, support = map(torch.cat, zip(*columns, strict=True))
    x, shares = features.tensor(), torch.cat(sent).mean(0)
    with full_precision(x):
        hint = ROW * _margins(x, torch.cat(totals), known) - DOUBT * support.clamp(min=-8)
        odds = log_odds(x[known:], labels, x[:known], shares, hint, memory / 2)
    return Audit(odds, ids, labels, predicted, support.exp(), class_labels(class_names_of(model), len(shares)))


def _margins(x: Tensor, totals: Tensor, known: int) -> Tensor:
    """By how much a new row, fitted to the first ``known`` examples against the rest, beats the old logits together."""
    is_known = (torch.arange(len(x)) < known).long()
    l2 = 2e-4 * float(Rows(x).moments()[1].sum())
    row = fit_softmax(x, is_known, l2, fixed_logits=totals[:, None], weight=1 / is_known.bincount(), tol=1e-4)
    return (row.requires_grad_(False)(x)[:, 0] - totals)[known:]


def _read(model: nn.Module, io: ModelIO, loader: Iterable[Any], name: str) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each batch, with the classifier's input and the logits, on the CPU."""
    network = model.base if isinstance(model, ExtendedModel) else model
    tap, device = None, device_of(model)
    for batch in progress(loader, f"Reading the {name}"):
        inputs = io.get_inputs(batch, model).map(lambda x: x.to(device, copy=True))  # a model may write to its input
        if tap is None:
            survey = Survey(network, inputs.rows(slice(3)).map(torch.clone))
            bare = isinstance(model, ExtendedModel) and model.base_names == []
            tap = last_features(survey, None if bare else find_classifier(survey, io))
            flipped = survey.points[tap].flipped
        with evaluating(model), tapped(network, [tap]) as taps:
            output, found = taps.record(model, inputs, [tap])
        x, scores = pool(canonical(found[tap].float(), flipped), inputs.mask).cpu(), io.get_scores(output).float().cpu()
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ExtendError(f"An audit needs one score per row and class; the base gives {tuple(scores.shape)}.")
        if not x.isfinite().all() or not scores.isfinite().all():
            raise ExtendError(f"The base gives NaN or infinite features for a row of the {name}. Check its inputs.")
        yield batch, x, scores
    if tap is None:
        raise ExtendError(f"The loader `{name}` has no rows. An audit needs labelled history and a few known examples.")
