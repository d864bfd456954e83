"""The labelled rows of a fit of new classes, and a fair sample of each class's."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...graph.classifier import class_rows
from ...runtime.ranks import gather
from ...solvers.folds import scrambled
from ...tasks import MISSING
from .problem import ClassProblem

PIXELS = 128  # kept of each class in each image: neighbours add little, and all of them would not fit
CLASS_ROWS = 256
OLD_ROWS, NEW_ROWS = 8192, 65_536  # Many classes share these.


class LabelledRows(NamedTuple):
    """One entry for each labelled example, token or sampled pixel."""

    features: list[Tensor]
    old: Tensor
    y: Tensor
    examples: Tensor  # The place of each one's example in its batch, on the host.


def rows_with_labels(features: list[Tensor], old: Tensor, labels: Tensor) -> LabelledRows:
    if old.ndim == 4:
        return _labelled_pixels(features, old, labels)
    where = (labels != MISSING).nonzero(as_tuple=True)
    return LabelledRows([x[where] for x in features], old[where], labels[where], where[0].cpu())


def _labelled_pixels(features: list[Tensor], old: Tensor, labels: Tensor) -> LabelledRows:
    none = labels.flatten()[:0]
    parts = [(*(class_rows(x)[:0] for x in features), class_rows(old)[:0], none, none)]
    for index, image in enumerate(labels):
        places = [(image == label).nonzero() for label in image.unique() if label != MISSING]
        for place in places:
            place = place[torch.linspace(0, len(place) - 1, min(PIXELS, len(place)), device=place.device).long()]
            # The scores are a bilinear enlargement of a linear map, so the features can be enlarged in their place.
            grid = ((place + 0.5) / place.new_tensor(image.shape) * 2 - 1).flip(1)[None, None]
            sampled = (
                class_rows(F.grid_sample(x[index][None], grid.to(x.dtype), padding_mode="border", align_corners=False))
                for x in features
            )
            row, column = place.T
            parts.append((*sampled, old[index][:, row, column].T, image[row, column], torch.full_like(row, index)))
    *joined, scores, y, examples = map(torch.cat, zip(*parts, strict=True))
    return LabelledRows(joined, scores, y, examples.cpu())


def draw_order(keys: Tensor, examples: Tensor, view: int = 0) -> Tensor:
    """A random number for each row that follows from its example's content, so no order or sharding changes it."""
    place = torch.arange(len(examples)) - torch.searchsorted(examples, examples)
    return scrambled(scrambled(keys[examples]) + place + (view << 32))


class ClassSample(NamedTuple):
    """Some rows of each class, on the host, and the same on every rank."""

    classifier_input: Tensor
    y: Tensor
    keys: Tensor  # Rows of one example share one.
    top: Tensor  # The top old score.
    x: Tensor | None  # The extension's features, in a solved fit.

    @classmethod
    def of(cls, columns: dict[str, Tensor], problem: ClassProblem) -> "ClassSample":
        old, new = problem.num_old, problem.num_new
        quotas = torch.tensor([OLD_ROWS // old] * old + [NEW_ROWS // new] * new).clamp(2, CLASS_ROWS)
        wanted = {name: rows for name, rows in columns.items() if name not in ("old", "traffic", "weight")}
        shares = gather(_first_of_each(wanted, quotas), problem.trainer)
        rows = shares[0]
        if len(shares) > 1:
            rows = _first_of_each({name: torch.cat([share[name] for share in shares]) for name in wanted}, quotas)
        classifier_input = rows["classifier_input" if "classifier_input" in rows else "x"]
        return cls(classifier_input, rows["y"], rows["keys"], rows["top"], rows.get("x"))


def _first_of_each(columns: dict[str, Tensor], quotas: Tensor) -> dict[str, Tensor]:
    order = columns["order"].argsort(stable=True)
    labels, by_class = columns["y"][order].sort(stable=True)
    place = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
    chosen = order[by_class][place < quotas[labels]]
    return {name: rows[chosen] for name, rows in columns.items()}
