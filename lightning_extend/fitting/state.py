"""All that a module holds and a fit can change. A fit works on a draft of it, which replaces it on success."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from ..analysis.budget import Budget
from ..analysis.containment import ContainmentResult
from ..analysis.growth import Growth
from ..analysis.probe import ProbeResult
from ..analysis.traffic import TrafficTaken
from ..batches import Inputs
from ..errors import ExtendError
from ..graph.modes import device_of, private_copy
from ..model.addition import Addition
from ..reporting.result import Result


@dataclass(eq=False)
class ModelState:
    """A model, and what is known about it.

    Attributes:
        original: A private copy of the model before this addition. Training never changes it.
        model: The model with the addition, or ``original`` itself until an input has given the addition a size.
        learned: The parts of ``model`` that are trained and saved.
        fitted: Whether they have seen training data.
        solved: Whether they were fitted in closed form.
        scored: Whether there are scores in the base's output.
        log_probabilities: Whether those are log-probabilities.
        behaviour: What the base computes on made-up inputs, by which a saved file knows it.
        example: Two training rows, on which a native export measures its rounding.
        last_step: The Trainer's step at which its last fit ended.
    """

    original: Any
    model: Any
    learned: nn.ModuleDict = field(default_factory=nn.ModuleDict)
    fitted: bool = False
    solved: bool = False
    scored: bool = False
    log_probabilities: bool = False
    behaviour: dict[str, Any] | None = None
    example: Inputs | None = None
    last_step: int | None = None

    probe: ProbeResult | None = None
    budget: Budget | None = None
    containment: ContainmentResult | None = None
    traffic: TrafficTaken | None = None
    growth: Growth | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A pickled module travels, and the user's data must not go with it.
        return vars(self) | {"example": None}

    @property
    def built(self) -> bool:
        return self.model is not self.original

    @property
    def addition(self) -> Addition:
        if not self.built:
            raise ExtendError("The module has seen no input yet, so it has no extension. Fit it, or give example=.")
        return self.model.additions[-1]

    @property
    def findings(self) -> list[Result]:
        """What the fit found out, to be logged and printed when it ends."""
        containment = self.containment if self.containment and self.containment.matters else None
        return [result for result in (self.budget, containment, self.growth) if result is not None]

    def private_copy(self) -> Self:
        """A state that shares no tensor with this one."""
        copies: Any = private_copy(nn.ModuleList([self.original, self.model, self.learned]))
        return replace(self, original=copies[0], model=copies[1], learned=copies[2])

    def move_example(self) -> None:
        """To the model's device."""
        if self.example is not None:
            with torch.inference_mode(False):
                self.example = self.example.map(lambda x: x.to(device_of(self.model)))

    def fresh_example(self) -> Inputs:
        """A copy, as a base may edit its inputs."""
        assert self.example is not None
        return self.example.map(torch.clone)

    def set_containment(self, arguments: dict[str, Any] | None) -> None:
        """Gives the addition a blank containment of that shape, or none. It is saved with what was learned."""
        self.addition.set_containment(arguments)
        if self.addition.containment is not None:
            self.learned["containment"] = self.addition.containment.train(self.learned.training)
        elif "containment" in self.learned:
            del self.learned["containment"]
