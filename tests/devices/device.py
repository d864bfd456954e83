"""What the ``device`` fixture gives."""

import dataclasses

import torch

from tests import tiny


@dataclasses.dataclass(frozen=True)
class Device:
    """A device, and the precision of its Trainers."""

    name: str
    precision: str = "32-true"

    def __str__(self):
        return f"{self.name}-{self.precision}" if self.autocasts else self.name

    @property
    def is_real(self):
        return not self.name.startswith("like-")

    @property
    def is_like_mps(self):
        return self.name.endswith("mps")

    @property
    def autocasts(self):
        return self.precision.endswith("mixed")

    @property
    def torch(self):
        if self.is_real:
            return torch.empty(0, device=self.name).device
        from . import simulated

        return simulated.DEVICE

    def trainer(self, **options):
        """``tiny.trainer`` on this device."""
        precision = options.pop("precision", self.precision)
        if self.is_real:
            return tiny.trainer(**{"accelerator": self.name, "devices": 1, "precision": precision} | options)
        from . import simulated

        return tiny.trainer(**simulated.trainer_options(precision) | options)


CPU = Device("cpu")
