"""What Adapter and LoRA share: a second path through the top of the base, for the new output alone."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ..batches import Inputs
from ..errors import ExtendError, nearest
from ..graph.cut import find_cut, run_above, twin
from ..graph.survey import Survey, canonical
from ..graph.taps import Taps
from .extension import Extension, Site
from .head import Head


class Adapted(Extension):
    """The path is a twin of the base on the same weights, so the old path is never edited or switched.

    It starts from the activations that the old path recorded below the first adapted layer, and ends in a linear head.
    """

    lr = 2e-3
    masks_padding = True

    def __init__(self, layers: str | Sequence[str] | None = None, rank: int = 8) -> None:
        super().__init__()
        if not isinstance(rank, int) or rank < 1:
            raise ExtendError(f"rank={rank!r} must be a positive whole number.")
        self.layers = [layers] if isinstance(layers, str) else layers and list(layers)
        self.rank = rank

    def targets(self, survey: Survey, layers: list[str]) -> tuple[dict[str, Any], str]:
        """What ``adapters`` needs to know of each layer to adapt, and the last tap that adapting leaves unchanged."""
        raise NotImplementedError

    def adapters(self, targets: dict[str, Any]) -> list[nn.Module]:
        """Puts the adapters into ``self.twin`` and returns their trainable parts."""
        raise NotImplementedError

    def choose_taps(self, site: Site) -> list[str]:
        survey, order = site.survey, list(site.survey.points)
        below = [name for name in order[: order.index(site.features)] if name and ":" not in name]
        layers = _matching(self.layers, below) if self.layers else _top_quarter(survey, below)
        targets, unchanged = self.targets(survey, layers)
        cut, point = find_cut(survey, unchanged, site.features), survey.require(site.features)
        shape = canonical(survey.read([site.features])[1][site.features], point.flipped).shape[1:]
        self.plan |= {"targets": targets, "cut": cut, "dense": site.dense}
        self.plan |= {"features": site.features, "flipped": point.flipped, "shape": list(shape)}
        return cut["recorded"]

    def attach(self, base: nn.Module) -> None:
        self.twin = twin(base).eval()

    def build(self, shapes: Sequence[tuple[int, ...]], outputs: int) -> None:
        head = Head()
        head.plan = self.plan
        if "lr" in vars(self):  # A rate that the user has set holds for all that learns.
            head.lr = self.lr
        head.build([tuple(self.plan["shape"])], outputs)
        self.parts: Any = nn.ModuleDict({"head": head, "adapters": nn.ModuleList(self.adapters(self.plan["targets"]))})
        self.taps = Taps(self.twin, [*self.plan["cut"]["skipped"], self.plan["features"]])

    @property
    def out(self) -> nn.Linear:
        return self.parts["head"].out

    def learned(self) -> nn.Module:
        return self.parts

    def parameter_groups(self) -> list[tuple[nn.Module, float]]:
        return [(self.parts["head"], self.parts["head"].lr), (self.parts["adapters"], self.lr)]

    def through(self, recorded: list[Tensor], inputs: Inputs) -> list[Tensor]:
        """The adapted features, ready for ``forward``."""
        cut = self.plan["cut"]
        named = dict(zip(cut["recorded"], recorded, strict=True))
        features = run_above(self.taps, self.twin, inputs, cut, named, self.plan["features"])
        return self.parts["head"].prepare([canonical(features, self.plan["flipped"])], inputs.mask)

    def adapt(self, features: list[Tensor], mask: Tensor | None) -> None:
        self.parts["head"].adapt(features, mask)

    def forward(self, features: list[Tensor], mask: Tensor | None) -> Tensor:
        return self.parts["head"](features, mask)


def _matching(patterns: Sequence[str], names: list[str]) -> list[str]:
    """A pattern is a layer's name, a glob, or the last part of a name, as in peft."""
    chosen: set[str] = set()
    for pattern in patterns:
        globbed = [name for name in names if fnmatchcase(name, pattern)]
        # A container that is never called itself stands for its children.
        inside = [name for name in names if name.rpartition(".")[0] == pattern]
        found = globbed or inside or [name for name in names if name.endswith("." + pattern)]
        if not found:
            raise ExtendError(
                f"No layer {pattern!r} runs before the final features. The nearest names are {nearest(pattern, names)}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen and not any(name.startswith(f"{other}.") for other in chosen)]


def _top_quarter(survey: Survey, below: list[str]) -> list[str]:
    """Of the repeated blocks if there are any, else of the layers with a weight matrix."""
    modules = {name: survey.model.get_submodule(name) for name in survey.layers() if name in below}
    weighted = [name for name, module in modules.items() if any(p.ndim > 1 for p in module.parameters())]
    kinds = [type(modules[name]) for name in weighted]
    blocks = [name for name in weighted if list(modules[name].children()) and kinds.count(type(modules[name])) > 1]
    if not weighted:
        raise ExtendError("The base has no layer with weights below its final features to adapt. Use a Head.")
    chosen = blocks or weighted
    return chosen[-max(1, round(len(chosen) / 4)) :]
