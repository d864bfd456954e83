"""One addition: an extension, the taps that it reads, and the scale of its scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batches import Inputs
from ..extensions.adapted import Adapted
from ..extensions.extension import Extension
from ..extensions.head import Head, channels, per_score
from ..extensions.saving import construct
from ..graph.classifier import class_axis, resized
from ..graph.digest import digest
from ..graph.float64 import require_float64
from ..graph.survey import canonical
from .containment import Containment, contained

# Float32 serves an output while its rounding is below this share of the targets' spread.
ROUNDING = 1e-4


@dataclass
class Layout:
    """All that an addition's structure depends on, as JSON values.

    ``classes`` names the columns that join the old scores; without it the addition is an output called ``name``.
    """

    name: str
    task: str
    outputs: int
    classes: list[str] | None
    trainable: str
    base: str
    taps: list[str]
    flipped: list[bool]
    shapes: list[list[int]]
    extension: dict[str, Any]
    removed: list[str] = field(default_factory=list)
    replay: list[str] = field(default_factory=list)  # the class of each stored feature row
    classifier_input: dict[str, Any] | None = None  # its taps, flipped, dense and width, if classes compete
    containment: dict[str, Any] | None = None  # the arguments of the Containment, once it is fitted
    double: bool = False  # whether the scores are float64, as their offset dwarfs their spread


class Prepared(NamedTuple):
    """What an addition reads of one pass of the base."""

    features: list[Tensor]
    classifier_input: Tensor | None  # For its regions.


class Calibration(nn.Module):
    """The data's share of an addition: scores are ``extension * scale + offset - shift``."""

    scale: Tensor
    offset: Tensor
    replay: Tensor
    budget: Tensor  # the limit that the shift was calibrated for, or zero

    def __init__(self, outputs: int, replay: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(outputs))
        self.register_buffer("offset", torch.zeros(outputs))
        self.shift = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("budget", torch.zeros(()))
        self.register_buffer("replay", torch.zeros(replay))

    @torch.no_grad()
    def reset(self) -> None:
        self.scale.fill_(1)
        self.offset.zero_()
        self.shift.zero_()
        self.budget.zero_()


class Addition(nn.Module):
    """``extension`` is one that has chosen the layout's taps and is not built yet. By default the layout's own."""

    # What the replay rows were before some were erased. Extensions that were saved on top of this know it by that.
    replay_digest: str | None = None

    def __init__(self, layout: Layout, base: nn.Module, extension: Extension | None = None) -> None:
        super().__init__()
        self.layout = layout
        self.extension = construct(layout.extension) if extension is None else extension
        self.extension.plan = layout.extension["plan"]
        if isinstance(self.extension, Adapted):
            self.extension.attach(base)
        self.extension.build([tuple(shape) for shape in layout.shapes], layout.outputs)
        rows = len(layout.replay)
        self.calibration = Calibration(layout.outputs, (rows, channels(tuple(layout.shapes[0])) if rows else 0))
        like = next((p for p in base.parameters() if p.is_floating_point()), torch.empty(0))
        # A half-precision base still gets an extension that can be trained.
        for part in (self.extension.learned(), self.calibration):
            part.to(like.device, torch.promote_types(like.dtype, torch.float32))
        self.containment: Containment | None
        self.set_containment(layout.containment)
        self.set_double(layout.double)

    def set_double(self, double: bool) -> None:
        calibration = self.calibration
        if double:
            require_float64(calibration.offset.device)
        self.layout.double = double
        calibration.offset = calibration.offset.to(torch.float64 if double else calibration.scale.dtype)

    def set_units(self, offset: Tensor, scale: Tensor, given: torch.dtype) -> None:
        """Makes the extension's scores stand for standardised targets, which come in the dtype ``given``."""
        rounding = offset.abs() * torch.finfo(torch.float32).eps
        self.set_double(given == torch.float64 and bool((rounding > ROUNDING * scale).any()))
        for buffer, value in ((self.calibration.offset, offset), (self.calibration.scale, scale)):
            buffer.copy_(value.to(buffer.dtype))

    def remove_class(self, name: str) -> None:
        """Leaves the class out of the scores, and erases what was kept of its examples."""
        assert self.layout.classes is not None
        self.layout.removed.append(name)
        for part in (self.extension, self.containment):
            if part is not None and hasattr(part, "forget"):
                part.forget(self.layout.classes.index(name))  # type: ignore[operator]

    def erase_replay(self, name: str) -> None:
        kept = [index for index, other in enumerate(self.layout.replay) if other != name]
        if len(kept) < len(self.layout.replay):
            self.replay_digest = self.replay_digest or digest([self.calibration.replay])
            self.layout.replay = [self.layout.replay[index] for index in kept]
            self.calibration.replay = self.calibration.replay[kept]

    def set_containment(self, arguments: dict[str, Any] | None) -> None:
        """Gives it a blank containment of that shape, or none."""
        self.layout.containment = arguments
        self.containment = None if arguments is None else Containment(**arguments).to(self.calibration.scale)

    @property
    def has_regions(self) -> bool:
        return self.containment is not None and self.containment.regions is not None and self.containment.active

    @property
    def classifier_taps(self) -> list[str]:
        return self.layout.classifier_input["taps"] if self.layout.classifier_input else []

    @property
    def taps(self) -> list[str]:
        """All that a forward pass must record for it."""
        return self.layout.taps + self.classifier_taps if self.has_regions else self.layout.taps

    @property
    def reads_classifier_input(self) -> bool:
        """Whether the extension's prepared features are the classifier's input."""
        return type(self.extension) is Head and self.layout.taps == self.classifier_taps

    @property
    def withheld(self) -> Tensor:
        """What is taken off the fitted logits: the budget's shift, and what containment lowers."""
        shift = self.calibration.shift
        return shift if self.containment is None else shift + self.containment.lowered

    @property
    def class_names(self) -> list[str]:
        return [name for name in self.layout.classes or () if name not in self.layout.removed]

    def prepare(self, found: Mapping[str, Tensor], mask: Tensor | None) -> Prepared:
        """The frozen part of the work, from the recorded taps."""
        classifier_input = self.classifier_input(found, mask) if self.has_regions else None
        return Prepared(self.features(found, mask), classifier_input)

    def features(self, found: Mapping[str, Tensor], mask: Tensor | None) -> list[Tensor]:
        features = [found[tap] for tap in self.layout.taps]
        if isinstance(self.extension, Adapted):
            return features
        return list(self.extension.prepare(self._canonical(features, self.layout.flipped), mask))

    def classifier_input(self, found: Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
        """What the base's final layer read for each of its scores, from the recorded taps."""
        site = self.layout.classifier_input
        assert site is not None
        return per_score(self._canonical([found[tap] for tap in site["taps"]], site["flipped"]), mask, site["dense"])

    def _canonical(self, features: list[Tensor], flipped: list[bool]) -> list[Tensor]:
        dtype = self.calibration.scale.dtype
        return [canonical(x, flip).to(dtype) for x, flip in zip(features, flipped, strict=True)]

    def read(self, features: list[Tensor], inputs: Inputs) -> list[Tensor]:
        """What the extension's ``forward`` takes."""
        if isinstance(self.extension, Adapted):
            return [x.to(self.calibration.scale.dtype) for x in self.extension.through(features, inputs)]
        return features

    def forward(self, features: list[Tensor], inputs: Inputs) -> Tensor:
        return self.score(self.read(features, inputs), inputs.mask)

    def score(self, read: list[Tensor], mask: Tensor | None) -> Tensor:
        scores = self.extension(read, mask)
        axis, calibration = class_axis(scores), self.calibration
        scores = scores.movedim(axis, -1) * calibration.scale + (calibration.offset - self.withheld)
        return self._without_removed(scores.movedim(-1, axis))

    def contain(self, new: Tensor, base: Tensor, classifier_input: Tensor, classifier: nn.Module) -> Tensor:
        """The extension's scores, held below the ``base``'s best outside their classes' regions."""
        assert self.containment is not None
        membership = resized(self._without_removed(self.containment.membership(classifier_input, classifier)), base)
        # The budget comes last, so that it lowers every score by the same amount.
        shift, top = self.calibration.shift, base.amax(class_axis(base), keepdim=True).to(new.dtype)
        lead = resized(new, base) + shift
        if not self.containment.relative:
            lead = lead - top
        return top + contained(lead, membership, several=self.layout.outputs > 1) - shift

    def _without_removed(self, scores: Tensor) -> Tensor:
        if not self.layout.removed:
            return scores
        axis, names = class_axis(scores), self.layout.classes or ()
        kept = [index for index, name in enumerate(names) if name not in self.layout.removed]
        return scores.movedim(axis, -1)[..., kept].movedim(-1, axis)
