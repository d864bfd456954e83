"""Low-rank adaptation (Hu et al., 2021), by peft."""

import re
from typing import Any

from torch import nn

from ..errors import ExtendError, listing
from ..graph.survey import Survey
from ..graph.taps import INPUT
from .adapted import Adapted


class LoRA(Adapted):
    """peft's LoRA on every Linear and convolution inside some layers, on the new output's path only.

    Args:
        layers: Names, globs or last name parts (``"query"``). By default the top quarter of the blocks.
        rank: The rank of each update.
    """

    def targets(self, survey: Survey, layers: list[str]) -> tuple[dict[str, Any], str]:
        modules = dict(survey.model.named_modules())
        if any(hasattr(module, "lora_A") for module in modules.values()):
            raise ExtendError("The base has peft layers of its own. Give base.merge_and_unload(), or use Adapter.")
        inside = [tap for tap in survey.points if any(f"{tap}.".startswith(f"{layer}.") for layer in layers)]
        names = [name for name in inside if name in modules and _adaptable(modules[name])]
        if not names:
            raise ExtendError(f"No Linear or convolution runs inside {listing(layers)}. Name layers that hold one.")
        # Transformers' Conv1D is a Linear that stores its weight transposed.
        return {name: type(modules[name]).__name__ == "Conv1D" for name in names}, names[0] + INPUT

    def adapters(self, targets: dict[str, Any]) -> list[nn.Module]:
        try:
            import peft
        except ImportError as error:
            raise ExtendError("LoRA needs peft. Install this package's 'peft' extra.") from error

        # peft freezes the weights, and they are the base's too.
        flags = {parameter: parameter.requires_grad for parameter in self.twin.parameters()}
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.rank,
            target_modules="|".join(map(re.escape, targets)),
            fan_in_fan_out=any(targets.values()),
        )
        peft.inject_adapter_in_model(config, self.twin)
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        layers: list[Any] = [self.twin.get_submodule(name) for name in targets]
        for layer in layers:
            layer.register_forward_pre_hook(_leave_fast_path)
        return [part["default"] for layer in layers for part in (layer.lora_A, layer.lora_B)]


def _adaptable(layer: nn.Module) -> bool:
    plain = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and getattr(layer, "groups", 1) == 1
    return plain or type(layer).__name__ == "Conv1D"


def _leave_fast_path(layer: nn.Module, args: Any) -> None:
    """torch's fused transformer layer reads its Linears' weights directly, unless one has a hook."""
