"""Finding the layer that makes a model's scores."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..batches import ModelIO
from ..errors import ExtendError, listing
from .survey import Survey
from .taps import INPUT

Route = Literal["direct", "resized", "picked", "indirect"]


class ReturnsProbabilities(ExtendError):
    """The model is a classifier, but hides its logits."""


@dataclass(frozen=True)
class Classifier:
    """The final layer, and the way from its output to the scores.

    ``direct``: they are the same. ``resized``: a map, enlarged bilinearly. ``picked``: those of one token.
    ``indirect``: pooled or normalised.
    """

    name: str
    classes: int
    route: Route


def is_linear(layer: nn.Module) -> bool:
    """Whether the layer has one row of weights per class."""
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size == (1, 1) and layer.groups == 1 and layer.stride == (1, 1)
    return isinstance(layer, nn.Linear)


def class_axis(scores: Tensor) -> int:
    """Scores are (N, K), (N, tokens, K) or (N, K, H, W)."""
    return 1 if scores.ndim == 4 else -1


def class_rows(scores: Tensor) -> Tensor:
    """Scores or features with one row per example, token or pixel."""
    scores = scores.movedim(class_axis(scores), -1)
    return scores.reshape(-1, scores.shape[-1])


def resized(scores: Tensor, like: Tensor) -> Tensor:
    if scores.ndim == like.ndim == 4 and scores.shape[2:] != like.shape[2:]:
        return F.interpolate(scores, like.shape[2:], mode="bilinear")
    return scores


def find_classifier(survey: Survey, io: ModelIO) -> Classifier:
    scores = io.get_scores(survey.output)
    if not 2 <= scores.ndim <= 4:
        raise ExtendError(f"The scores have the shape {tuple(scores.shape)}; a classifier gives one per class.")
    classes = scores.shape[class_axis(scores)]
    names = _candidates(survey, io, classes)
    output, outputs = survey.read(names)
    scores = io.get_scores(output)  # of the same pass, in case the model does not repeat itself
    for name in names:
        route = _route(outputs[name], scores)
        if route is not None:
            return Classifier(name, classes, route)
    if not names:
        raise ExtendError(
            f"Found no Linear or 1x1 convolution with {classes} outputs, run once, that makes the scores. Only such a "
            "head has one row per class. Set io=ModelIO(classifier=...) or ModelIO(scores=...) if the model has one."
        )
    if any(_close(squash(outputs[names[0]]), scores) for squash in (torch.sigmoid, _softmax)):
        raise ReturnsProbabilities(
            f"The model returns probabilities, not the logits of {names[0]!r}. "
            "Remove its final softmax or sigmoid, or set io=ModelIO(scores=...) to its logits."
        )
    if io.classifier is None and outputs[names[0]].ndim <= scores.ndim:
        raise ExtendError(
            f"The scores are not the output of {listing(names)}: something changes them afterwards. "
            "If they are still logits, set io=ModelIO(classifier=...) to that layer."
        )
    return Classifier(names[0], classes, "indirect")


def _candidates(survey: Survey, io: ModelIO, classes: int) -> list[str]:
    """The layers that run once and have a row for each class, last first; of the named one alone, if there is one."""
    names = list(reversed(survey.points))
    if io.classifier is not None:
        survey.require(io.classifier)
        names = [io.classifier]
    modules: dict[str, Any] = dict(survey.model.named_modules())
    linear = [name for name in names if name in modules and is_linear(modules[name])]
    return [name for name in linear if len(modules[name].weight) == classes and not survey.problem(name)]


def _route(output: Tensor, scores: Tensor) -> Route | None:
    if _close(output, scores):
        return "direct"
    if _close(resized(output, scores), scores):
        return "resized"
    if output.ndim == 3 and scores.ndim == 2:
        token_gives_scores = (output == scores[:, None]).all(2)
        if token_gives_scores.any(1).all():
            return "picked"
    if _close(output.log_softmax(class_axis(output)), scores):
        return "indirect"
    return None


def _softmax(output: Tensor) -> Tensor:
    return output.softmax(class_axis(output))


def _close(output: Tensor, scores: Tensor) -> bool:
    if output.numel() != scores.numel():
        return False
    return torch.allclose(output.reshape(scores.shape).float(), scores.float(), rtol=1e-5, atol=1e-6, equal_nan=True)


def last_features(survey: Survey, classifier: Classifier | None) -> str:
    """The tap of a model's last features: what its head reads, or the output itself if it is an encoder."""
    if classifier is not None:
        return classifier.name + INPUT
    if survey.problem(""):
        return survey.layers()[-1]
    modules = dict(survey.model.named_modules())
    shape = survey.points[""].shape or ()
    # The model may still have a head, with a softmax or another function after it, or one of several.
    for name in reversed(survey.points):
        fits = len(shape) <= 2 and survey.points[name].shape in (shape, (*shape, 1))
        if fits and isinstance(modules.get(name), nn.Linear) and not survey.problem(name):
            return name + INPUT
    return ""
