"""What a kind of addition brings to a fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from ..batches import Inputs
from .data import Batch, TrainingData
from .forward import CachedForward, Scores
from .sample import Sample


class Learner(ABC):
    """Serves one fit. A solved fit calls ``solve``; one by gradient steps calls ``study``, and then ``loss``."""

    def __init__(self, forward: CachedForward, data: TrainingData) -> None:
        self.forward, self.data, self.trainer = forward, data, data.trainer
        self.state, self.addition = forward.state, forward.addition

    def check_settings(self, solved: bool) -> None:  # noqa: B027
        """Refuses, before any pass, arguments that this fit cannot honour."""

    @abstractmethod
    def solve(self, batches: Iterator[Batch]) -> None:
        """Gives the addition its final weights."""

    @abstractmethod
    def study(self, batches: Iterator[Batch], sample: Sample, resumed: bool) -> None:
        """Checks the training labels, and takes from them what gradient steps need."""

    @abstractmethod
    def loss(self, scores: Scores, target: Tensor, inputs: Inputs) -> Tensor: ...

    def start_epoch(self) -> None:  # noqa: B027
        """Before each epoch of gradient steps."""

    def calibrate(self) -> None:  # noqa: B027
        """Brings whatever follows from the weights up to date, in the addition and in the state's findings."""
