"""A wider final layer, in the base's own class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..batches import Inputs, ModelIO, bind
from ..errors import ExtendError, listing
from ..extensions.head import Head
from ..graph.classifier import Classifier, class_axis, find_classifier, is_linear
from ..graph.modes import device_of, evaluating, private_copy
from ..graph.noise import repeatable_kernels
from ..graph.survey import Survey
from ..graph.taps import INPUT
from ..tasks import task_named
from .addition import Addition
from .extended import ExtendedModel
from .names import class_names_of


class SplitLinear(nn.Linear):
    """A Linear whose first ``old`` rows are multiplied apart, so that they round as they did before it grew."""

    old: int

    def forward(self, input: Tensor) -> Tensor:
        parts = (slice(None, self.old), slice(self.old, None))
        biases = [None if self.bias is None else self.bias[part] for part in parts]
        return torch.cat([F.linear(input, self.weight[p], b) for p, b in zip(parts, biases, strict=True)], -1)


def widen(model: nn.Module, n: int, example: Any = None, io: ModelIO | None = None) -> nn.Module:
    """A copy of a classifier with ``n`` more rows, for a training loop of your own.

    Each new row starts just below the mean of the old ones, so it wins on no input. The final layer is
    ``io.classifier``, or is traced on ``example``, or else is the last Linear or 1x1 convolution.
    """
    if not isinstance(n, int) or n < 1:
        raise ExtendError(f"n={n!r} is the number of classes to add, so it must be 1 or more.")
    if isinstance(model, ExtendedModel):
        raise ExtendError("This model has additions. Widen its export(native=True), or use AddClasses.")
    wide, io = private_copy(model), io or ModelIO()
    if example is not None:
        inputs = bind(wide, example).map(lambda x: x.to(device_of(wide)))
        name = find_classifier(Survey(wide, inputs), io).name
    else:
        layers: dict[str, Any] = dict(wide.named_modules())
        widths = {
            name: len(layer.weight)
            for name, layer in layers.items()
            if is_linear(layer) and io.classifier in (None, name)
        }
        if not widths:
            raise ExtendError("Found no Linear or 1x1 convolution to widen. Set io=ModelIO(classifier=...) to one.")
        name = list(widths)[-1]
        if len(alike := [other for other in widths if widths[other] == widths[name]]) > 1:
            raise ExtendError(f"Any of {listing(alike)} could be the final layer. Give example= to trace it.")
    layer: Any = wide.get_submodule(name)
    old, names = len(layer.weight), class_names_of(wide)
    bias = None if layer.bias is None else (layer.bias.mean() - 1).expand(n)
    _append_rows(layer, layer.weight.flatten(1).mean(0).expand(n, -1), bias)
    if type(layer) is nn.Linear:
        layer.__class__, layer.old = SplitLinear, old  # type: ignore[assignment]
    _relabel(wide, old + n, names and names + [f"new_{i}" for i in range(n)])
    for copied, module in zip(wide.modules(), model.modules(), strict=False):
        copied.training = module.training
    return wide


def is_plain_rows(addition: Addition, classifier: Classifier) -> bool:
    """Whether the extension is a linear Head on the classifier's input."""
    head = addition.extension
    return type(head) is Head and not head.hidden and addition.layout.taps == [classifier.name + INPUT]


def merge(model: ExtendedModel) -> nn.Module:
    """The base's own class, with the added classes as rows of its final layer."""
    classifier = model.classifier
    for addition in model.additions:
        layout = addition.layout
        if layout.classes is None:
            reason = f"the base's class has no place for the output {layout.name!r}"
        elif classifier is None or classifier.route not in ("direct", "resized"):
            reason = "the base's scores are not the plain output of its final layer"
        elif model.final_layer.bias is None and class_names_of(model.base) is not None:
            reason = "the library builds this final layer with no bias, and the new rows need one"
        elif not is_plain_rows(addition, classifier):
            reason = f"{layout.name!r} is not a linear Head on the classifier's input"
        else:
            continue
        raise ExtendError(f"No native export is possible: {reason}. Export it as a torch.export program or as ONNX.")
    copied: Any = private_copy(model)
    copied.taps.remove(copied.base)
    for addition in copied.additions:
        weight, bias = _linear_rows(addition)
        kept = [addition.layout.classes.index(name) for name in addition.class_names]
        _append_rows(copied.final_layer, weight[kept], bias[kept])
    _relabel(copied.base, len(copied.class_names), copied.class_names)
    are_labels = any(not task_named(addition.layout.task).competes for addition in model.additions)
    if are_labels and hasattr(getattr(copied.base, "config", None), "problem_type"):
        copied.base.config.problem_type = "multi_label_classification"  # Otherwise pipeline() takes a softmax.
    return copied.base


def _linear_rows(addition: Any) -> tuple[Tensor, Tensor]:
    if addition.has_regions:
        return addition.containment.rows()
    (weight, bias), calibration = addition.extension.rows(), addition.calibration
    return weight * calibration.scale[:, None], bias * calibration.scale + calibration.offset - addition.withheld


def merge_recall(model: ExtendedModel) -> dict[str, tuple[float, float]]:
    """For each contained addition, the share of its training examples that it finds, and that its merged rows do."""
    contained = (addition for addition in model.additions if addition.has_regions)
    return {addition.layout.name: tuple(addition.containment.recall.tolist()) for addition in contained}


def merge_rounding(model: ExtendedModel, merged: nn.Module, inputs: Inputs | None) -> tuple[float, float]:
    """The largest change that rounding makes to an old and to an added score. Without inputs, on random features.

    A contained class is left out, as its merged row is another function.
    """
    assert model.classifier is not None
    name, old = model.classifier.name, model.classifier.classes
    with evaluating(model), repeatable_kernels():
        if inputs is not None:
            before, after = (model.io.get_scores(inputs.map(torch.clone).run(each)) for each in (model, merged))
        else:
            layer: Any = model.base.get_submodule(name)
            shape = (64, *layer.weight.shape[1:])
            features = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(layer.weight)
            before, after = layer(features), merged.get_submodule(name)(features)
            if not model.additions[-1].extension.plan["dense"]:
                before, after = before.flatten(1), after.flatten(1)
            before = model.assemble(before, {name + INPUT: features}, Inputs((features,), {}))
    change = (after.cpu().double() - before.cpu().double()).abs().movedim(class_axis(before), 0)
    plain = [not addition.has_regions for addition in model.additions for _ in addition.class_names]
    added = change[old:][torch.tensor(plain, dtype=torch.bool)]
    return float(change[:old].max()), float(added.max()) if len(added) else 0.0


@torch.no_grad()
def _append_rows(layer: Any, weight: Tensor, bias: Tensor | None) -> None:
    old, learns = layer.weight, layer.weight.requires_grad
    layer.weight = nn.Parameter(torch.cat([old, weight.reshape(-1, *old.shape[1:]).to(old)]), learns)
    if bias is not None:
        kept = old.new_zeros(len(old)) if layer.bias is None else layer.bias
        layer.bias = nn.Parameter(torch.cat([kept, bias.to(old)]), learns)
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(layer.weight))


def _relabel(model: Any, count: int, names: list[str] | None) -> None:
    """A wider layer with a stale config saves, and then fails to load."""
    names = names if names and len(names) == count else [str(i) for i in range(count)]
    for module in model.modules():
        for attribute in {"num_classes", "num_labels"} & set(vars(module)):
            setattr(module, attribute, count)
    if hasattr(getattr(model, "config", None), "id2label"):
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: i for i, name in enumerate(names)}
    if hasattr(model, "pretrained_cfg"):
        kept = {key: value for key, value in model.pretrained_cfg.items() if key != "label_descriptions"}
        model.pretrained_cfg = model.default_cfg = kept | {"num_classes": count, "label_names": names}
    model.class_names = names
