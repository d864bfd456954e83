"""What a module is asked to add."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..batches import Inputs, ModelIO
from ..tasks import Task
from .data import TrainingData
from .optimizers import LRSchedulerCallable, OptimizerCallable
from .state import ModelState


@dataclass(frozen=True, kw_only=True, eq=False)
class Goal(ABC):
    """A module's arguments, and the structure that they call for."""

    task: Task
    trainable: str
    distill: float
    cache: Any
    io: ModelIO
    optimizer: OptimizerCallable | None
    lr_scheduler: LRSchedulerCallable | None

    @property
    def freezes(self) -> bool:
        """Whether some of the base's weights must stay as they are."""
        return True

    @abstractmethod
    def build(self, state: ModelState, example: Inputs) -> ModelState:
        """A state with the new part, untrained, and sized from an input."""

    @abstractmethod
    def draft(self, state: ModelState, data: TrainingData) -> ModelState:
        """A state for a fit to work on. It is built, and shares nothing that learns with ``state``."""

    @abstractmethod
    def describe(self, state: ModelState) -> dict[str, Any]:
        """JSON values from which ``rebuild`` restores all but the weights."""

    @abstractmethod
    def rebuild(self, state: ModelState, description: dict[str, Any]) -> ModelState:
        """A state of the described structure. If the parameters of ``state`` fit, it is changed in place."""

    @abstractmethod
    def check_ready(self, state: ModelState) -> None:
        """Refuses a state that has nothing to save or export."""

    @abstractmethod
    def export(self, state: ModelState, native: bool, example: Any) -> tuple[nn.Module, list[str]]:
        """An independent model, and what its user should be told."""

    def network(self, state: ModelState) -> nn.Module:
        """The part of the model whose layers have the names that the user knows."""
        return state.model

    def taps(self, state: ModelState) -> list[str]:
        """The layers of the network that the new part reads."""
        return []
