"""The old model that the monitors compare with, run at most once per batch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..batches import Inputs
from ..errors import ExtendError
from ..graph.digest import digest
from ..graph.guard import named_tensors

MAX_STORED_BYTES = 1 << 30


class Snapshot:
    """A module as it is now: its own copy of every weight and buffer, and of each submodule's attributes.

    A deep copy would not do. It fails on an open file or a lock, and its closures and compiled ``forward`` go on
    calling the live module, which would hide any drift.

    Args:
        changed: What ``changed()`` gave when the module's present weights were saved.
    """

    def __init__(self, model: nn.Module, changed: Mapping[str, Tensor]) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise ExtendError(
                "Cannot keep the earlier state of a TorchScript module. Give the old model as reference=."
            )
        self.model = model
        self._states: list[tuple[nn.Module, dict[str, object]]] = []
        memo: dict[int, object] = {}  # keeps tied weights tied
        for module in model.modules():
            state = {key: copy.copy(x) if isinstance(x, dict | list | set) else x for key, x in vars(module).items()}
            state["_parameters"] = copy.deepcopy(module._parameters, memo)
            state["_buffers"] = {key: x if x is None else x.detach().clone() for key, x in module._buffers.items()}
            self._states.append((module, state))
        with self.restored():
            for name, tensor in named_tensors(model).items():
                if name in changed:
                    tensor.data = changed[name].to(tensor, copy=True)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile the module is as it was."""
        live = [(module, vars(module)) for module, _ in self._states]
        try:
            for module, state in self._states:
                object.__setattr__(module, "__dict__", state)
            yield
        finally:
            for module, state in live:
                object.__setattr__(module, "__dict__", state)

    def changed(self) -> dict[str, Tensor]:
        """The earlier values of the tensors that have changed since. A checkpoint holds the others already."""
        live = named_tensors(self.model)
        with self.restored():
            before = named_tensors(self.model)
        return {
            name: tensor.detach()
            for name, tensor in before.items()
            if name not in live or not torch.equal(tensor, live[name].to(tensor))
        }


class Memo:
    """Outputs by the content of a whole batch, because a row's bits depend on the batch around it."""

    def __init__(self) -> None:
        self._stored: dict[str, dict[str, Tensor]] = {}
        self._used: set[str] = set()
        self._bytes = 0

    def get(self, inputs: Inputs, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        leaves, structure = tree_flatten((inputs.args, inputs.kwargs))
        rest = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        if not all(isinstance(leaf, str | int | float | None) for leaf in rest):  # no content to tell it by
            return compute()
        key = f"{structure}{rest}{digest(inputs.tensors)}"
        self._used.add(key)
        if key in self._stored:
            return {name: x.to(inputs.tensors[0].device) for name, x in self._stored[key].items()}
        outputs = compute()
        if self._bytes + _size(outputs) <= MAX_STORED_BYTES:
            self._stored[key] = {name: x.to("cpu", copy=True) for name, x in outputs.items()}
            self._bytes += _size(outputs)
        return outputs

    def sweep(self) -> None:
        """Forgets what the last round did not ask for: shuffled or augmented batches never come back."""
        self._stored = {key: outputs for key, outputs in self._stored.items() if key in self._used}
        self._used, self._bytes = set(), sum(map(_size, self._stored.values()))


def _size(outputs: Mapping[str, Tensor]) -> int:
    return sum(x.nbytes for x in outputs.values())
