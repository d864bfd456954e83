"""The interface of an extension."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..graph.classifier import Classifier, last_features
from ..graph.survey import Survey


@dataclass
class Site:
    """Where an extension is attached. It exists only while the taps are chosen.

    Attributes:
        survey: The base's layers on an example; ``survey.layers()`` lists the depths.
        features: The tap of the last features: the classifier's input, if there is a classifier.
        dense: Whether scores are wanted per token or pixel.
        picked: The classifier, if it scores every token and the model returns one token's scores, as GPT-2 does.
        depths: The probe's score of each depth, if ``wants_probe`` and there is training data to probe.
        best: The depth that the probe chose.
    """

    survey: Survey
    features: str
    dense: bool = False
    picked: str | None = None
    depths: dict[str, float] = field(default_factory=dict)
    best: str | None = None

    @classmethod
    def of(cls, survey: Survey, classifier: Classifier | None, dense: bool = False) -> "Site":
        picked = classifier.name if classifier is not None and classifier.route == "picked" else None
        return cls(survey, last_features(survey, classifier), dense, picked)


class Extension(nn.Module):
    """A trainable part that reads layers of a frozen base and gives new scores.

    Implement ``choose_taps``, ``build`` and ``forward``. Keep each constructor argument in an attribute of the same
    name, as a JSON value: a saved extension is rebuilt from those, ``plan`` and the shapes, without data.
    Features arrive as vectors (N, D), tokens (N, L, D) or maps (N, C, H, W), with the attention mask or None.
    """

    lr = 1e-2  # the peak rate of the default optimizer
    decays = False  # whether the default optimizer decays its weights in a regression
    masks_padding = False  # True promises that padded tokens never count, so one cached row serves at any padding

    def __init__(self) -> None:
        super().__init__()
        self.plan: dict[str, Any] = {}  # what choose_taps learnt that build needs, as JSON values

    @property
    def wants_probe(self) -> bool:
        """Whether ``choose_taps`` reads ``site.best`` or ``site.depths``."""
        return False

    def choose_taps(self, site: Site) -> list[str]:
        """The layers to read."""
        raise NotImplementedError

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        """Creates the parameters. ``shapes`` has one example's shape at each tap; a sequence's length may vary."""
        raise NotImplementedError

    def prepare(self, features: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        """Work that never changes in training, such as pooling. Its result is cached and given to ``forward``."""
        return features

    def adapt(self, features: list[Tensor], mask: Tensor | None) -> None:
        """Sees the prepared features of some training examples once, before training, to set scales in buffers."""

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        """Scores (N, outputs) from prepared features. The features may be cached: never write to them."""
        raise NotImplementedError

    @property
    def solves_itself(self) -> bool:
        """Whether it has a ``solve`` that takes the place of training, as ``Prototypes`` does."""
        return hasattr(self, "solve")

    def learned(self) -> nn.Module:
        """The part that is trained and saved."""
        return self

    def parameter_groups(self) -> list[tuple[nn.Module, float]]:
        """The learned parts, each with its peak rate."""
        return [(self.learned(), self.lr)]

    def arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in parameters}
