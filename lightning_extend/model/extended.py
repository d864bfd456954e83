"""A base and its additions as one plain module."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..batches import TARGET_KEYS, Inputs, ModelIO, bind
from ..errors import ExtendError, listing
from ..extensions.adapted import Adapted
from ..graph.classifier import Classifier, class_axis, resized
from ..graph.modes import follow_device, private_copy
from ..graph.taps import Taps
from ..torch_internals import ConversionHook, is_exporting, set_children
from .addition import Addition, Prepared

ALL = slice(None)


class Outputs(dict[str, Any]):
    """``.old`` is what the base returns, and each added output has its own name."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no output {name!r}, only {listing(self)}.")
        return self[name]


class ExtendedModel(ConversionHook):
    """Runs the base once, and each addition on what it read there.

    With added classes it returns the joined scores. With added outputs it returns ``Outputs``, which an exported
    program gives as a plain dict. The base stays in eval mode whatever calls ``train``.
    """

    def __init__(self, base: nn.Module, io: ModelIO, base_names: list[str] | None) -> None:
        super().__init__()
        self.base = base
        self.additions: Any = nn.ModuleList()
        self.io = ModelIO(scores=io.scores, classifier=io.classifier)
        self.base_names = base_names  # empty for a bare encoder, None if unknown
        self.classifier: Classifier | None = None
        self.takes_mapping = False  # whether the base's one argument is a mapping
        self.taps = Taps(base)

    @property
    def receiver(self) -> nn.Module:
        return getattr(self.base, "receiver", self.base)

    @property
    def class_names(self) -> list[str] | None:
        if self.base_names is None:
            return None
        return self.base_names + [name for addition in self.additions for name in addition.class_names]

    def train(self, mode: bool = True) -> Self:
        if not mode:
            super().train(False)
        self.training = mode
        return self

    def after_conversion(self) -> None:
        follow_device(self)

    def with_addition(self, addition: Addition) -> "ExtendedModel":
        """A model that shares this one's base and additions, and has one more."""
        self.taps.add(self.base, addition.layout.taps + addition.classifier_taps)
        model = copy.copy(self)
        set_children(model, {"base": self.base, "additions": nn.ModuleList([*self.additions, addition]).eval()})
        return model

    def remove_class(self, name: str) -> "ExtendedModel":
        """A copy without an added class. Other scores keep their values, and later classes move down one id."""
        model: Any = private_copy(self)
        for addition in model.additions:
            if name in addition.class_names:
                addition.remove_class(name)
                for keeper in model.additions:  # A later addition may have been the first to store its rows.
                    keeper.erase_replay(name)
                return model
        added = [known for addition in self.additions for known in addition.class_names]
        raise ExtendError(f"{name!r} is not an added class. Those are {listing(added) or 'none'}.")

    def record(self, inputs: Inputs, more: Sequence[str] = ()) -> tuple[Any, dict[str, Tensor]]:
        """One pass of the base: its output, and every addition's taps."""
        taps = [tap for addition in self.additions for tap in addition.taps]
        if any(isinstance(addition.extension, Adapted) for addition in self.additions):
            inputs = inputs.map(torch.clone)  # The base may edit them, and an adapted path reads them next.
        return self.taps.record(self.base, inputs, [*taps, *more])

    def run_earlier(self, inputs: Inputs, more: Sequence[str] = ()) -> tuple[Any, dict[str, Tensor]]:
        """As ``record``, with every addition but the last applied to the output."""
        output, found = self.record(inputs, more)
        return self.assemble(output, found, inputs, slice(-1)), found

    def run(self, inputs: Inputs, freeze_earlier: bool = False) -> Any:
        """The forward pass. Under grad mode some layers take other kernels, which ``freeze_earlier`` prevents."""
        with torch.no_grad() if freeze_earlier else nullcontext():
            earlier, found = self.run_earlier(inputs)
        return self.assemble(earlier, found, inputs, slice(-1, None))

    def assemble(self, output: Any, found: Mapping[str, Tensor], inputs: Inputs, part: slice = ALL) -> Any:
        """Applies the additions, or a part of them, to the output so far."""
        named = dict(output) if isinstance(output, Outputs) else {"old": output}
        output, additions = named.pop("old"), list(self.additions)
        with_classes = [addition for addition in additions if addition.layout.classes]
        for addition in additions[part]:
            prepared = addition.prepare(found, inputs.mask)
            if addition.layout.classes is None:
                named[addition.layout.name] = self.score(addition, prepared, None, inputs)
            elif addition is with_classes[0] and self.base_names == []:  # A bare encoder has no scores to join.
                output = self.score(addition, prepared, None, inputs)
            else:
                output = self.score(addition, prepared, self.io.get_scores(output), inputs)
        return Outputs(old=output, **named) if named else output

    def score(self, addition: Addition, prepared: Prepared, old: Tensor | None, inputs: Inputs) -> Tensor:
        """One addition's scores, contained and joined to the ``old`` ones if there are any."""
        new = addition(prepared.features, inputs)
        if old is None:
            return new
        if addition.has_regions:
            assert prepared.classifier_input is not None
            new = self.contain(addition, new, old, prepared.classifier_input)
        return join(old, new)

    @property
    def final_layer(self) -> Any:
        assert self.classifier is not None
        return self.base.get_submodule(self.classifier.name)

    def contain(self, addition: Addition, new: Tensor, old: Tensor, classifier_input: Tensor) -> Tensor:
        """Only the base's own scores count, so that an earlier addition can be removed without moving this one."""
        base = old.narrow(class_axis(old), 0, len(self.base_names or ()))
        return addition.contain(new, base, classifier_input, self.final_layer)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """A call's arguments for the base. A whole mapping batch may stand for them."""
        if kwargs or (len(args) == 1 and (self.takes_mapping or not isinstance(args[0], Mapping))):
            return Inputs(args, {name: value for name, value in kwargs.items() if name not in TARGET_KEYS})
        return bind(self, args[0] if len(args) == 1 else args)

    # torch.export and ONNX need the usual text arguments by name.
    def forward(
        self,
        x: Any = None,
        *more: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        text = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        kwargs = {name: value for name, value in text.items() if value is not None} | kwargs
        output = self.run(self.inputs(() if x is None else (x, *more), kwargs))
        return _as_dicts(output) if is_exporting() else output


def _as_dicts(output: Any) -> Any:
    """An exported program must load without this package, or the base's."""
    if isinstance(output, Outputs):
        return dict(output) | {"old": _as_dicts(output.old)}
    return dict(output) if isinstance(output, Mapping) else output


def join(old: Tensor, new: Tensor) -> Tensor:
    """Old and new scores are computed apart: one wider matrix product would round the old ones differently."""
    return torch.cat([old, resized(new, old).to(old.dtype)], class_axis(old))
