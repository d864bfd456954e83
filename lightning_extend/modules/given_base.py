"""The base that a module was given: its private copy, and whether that still has the given weights."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Inputs, ModelIO
from ..errors import OutputMovedError, listing
from ..fitting.data import blaming_inputs
from ..fitting.state import ModelState
from ..graph.copying import check_independent
from ..graph.guard import named_tensors
from ..graph.modes import device_of, private_copy
from ..graph.taps import layer_of
from ..model.behaviour import describe_behaviour
from ..model.extended import ExtendedModel
from ..model.identity import fingerprint, moved_tensors


class GivenBase:
    """Made once, by the module's constructor.

    Attributes:
        copy: The private copy, with the class names that the base came with.
        given_io: As the user gave it. Its ``model`` field says where in their module the network is.
        io: The same for the network itself.
    """

    def __init__(self, network: nn.Module, io: ModelIO) -> None:
        self.given_io, self.io = io, replace(io, model=None)
        self.copy = private_copy(network)
        self.fingerprint = fingerprint(self.copy)
        floats = (x.dtype for x in named_tensors(self.copy).values() if x.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self._callers: weakref.ref[nn.Module] | None = weakref.ref(network)
        self._is_independent = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_callers": None}

    def callers_own(self) -> nn.Module | None:
        """The network that the copy was made from, while its owner keeps it."""
        return None if self._callers is None else self._callers()

    def check_independent(self, inputs: Inputs) -> None:
        """Before the copy first runs: it must not reach the caller's layers by a route that copying missed."""
        network = self.callers_own()
        if network is not None and not self._is_independent:
            example = inputs.example().map(self._as_the_copy_takes)
            with blaming_inputs():
                check_independent(self.copy, network, example)
            self._is_independent = True

    def _as_the_copy_takes(self, x: Tensor) -> Tensor:
        """The Trainer may have cast the batch for a draft of another dtype."""
        return x.to(device_of(self.copy), self.dtype if x.is_floating_point() else x.dtype)

    def describe_behaviour(self, example: Inputs, taps: list[str]) -> dict[str, Any] | None:
        if isinstance(self.copy, ExtendedModel):  # The taps are layers of the network inside it.
            taps = [f"base.{tap}" if layer_of(tap) else f"base{tap}" for tap in taps]
        return describe_behaviour(self.copy, example, taps)

    def check_unchanged(self, state: ModelState) -> None:
        moved = moved_tensors(state.original, state.model, state.learned)
        if moved or fingerprint(state.original) != self.fingerprint:
            which = f"the frozen weights {listing(moved, 3)}" if moved else "its frozen weights"
            raise OutputMovedError(
                f"Since this module was made, {which} were edited or cast, so its old outputs are no longer the "
                "base's. Make it anew, or load a save of it, and edit or cast only what export() returns."
            )

    def unchanged(self, state: ModelState) -> nn.Module:
        """A model with the given weights. Raises if there is none left."""
        if fingerprint(state.original) == self.fingerprint:
            return state.original
        network = self.callers_own()
        if network is None or fingerprint(network) != self.fingerprint:
            self.check_unchanged(state)
        assert network is not None
        return private_copy(network)
