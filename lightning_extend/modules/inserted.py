"""The structure of AddLayer: a private network with new layers in it, and which of its weights train."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..batches import Inputs, ModelIO
from ..errors import ExtendError, check_choice, listing
from ..graph.modes import device_of, evaluating, private_copy
from ..graph.surgery import Insertion, attach, insert, reached
from ..graph.taps import layer_of
from ..model.extended import ExtendedModel
from ..model.losses import Task
from ..model.names import class_names_of
from ..runtime.loaders import Pass, train_loader, val_loaders
from .base import ExtendModule
from .optimizers import BASE_LR, LRSchedulerCallable, OptimizerCallable

Trainable = Literal["layer", "all"]
LAYER_LR = 1e-3


class Inserted(ExtendModule):
    """``model`` is ``original`` itself until an example, a batch or a saved description gives the layers a size."""

    block: nn.Module | None

    def __init__(
        self,
        base: nn.Module,
        after: str | list[str | None] | None,
        block: nn.Module | None,
        trainable: Trainable,
        task: Task,
        io: ModelIO | None,
        optimizer: OptimizerCallable | None,
        lr_scheduler: LRSchedulerCallable | None,
    ) -> None:
        check_choice("trainable", trainable, Trainable)
        check_choice("task", task, Task)
        super().__init__(base, io, optimizer, lr_scheduler)
        self.after = list(after) if isinstance(after, list | tuple) else [after]
        self.trainable, self.task, self.class_names = trainable, task, class_names_of(self.original)
        object.__setattr__(self, "block", None if block is None else private_copy(block))  # a pattern, not a child
        self.insertions: list[Insertion] = []
        self._untrained: dict[str, Tensor] = {}

    @property
    def names(self) -> list[str]:
        """The new layers' names in ``network``."""
        return [insertion.name for insertion in self.insertions]

    @property
    def trained(self) -> bool:
        state = self.model.state_dict()
        return any(isinstance(x, Tensor) and not x.equal(state[key].cpu()) for key, x in self._untrained.items())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _insert(self, inputs: Inputs) -> None:
        model = private_copy(self.original)
        outputs = lambda output: [self.io.get_scores(output)]  # noqa: E731
        self._adopt(model, [insert(model, place, inputs, self.block, outputs) for place in self.after])

    def _adopt(self, model: nn.Module, insertions: list[Insertion]) -> None:
        self.model, self.insertions = model, insertions
        layers = nn.ModuleList(map(model.get_submodule, self.names))
        self._untrained = {
            f"{name}.{key}": x
            for name, layer in zip(self.names, layers, strict=True)
            for key, x in snapshot(layer).items()
        }
        # An ExtendedModel keeps its parts out of train mode.
        whole = dict(model.named_children()) if isinstance(model, ExtendedModel) else {"network": model}
        self.learn(**whole if self.trainable == "all" else {"layers": layers})

    def describe(self) -> dict[str, Any]:
        return {"trainable": self.trainable, "task": self.task, "layers": list(map(asdict, self.insertions))}

    def rebuild(self, description: dict[str, Any]) -> None:
        if description["trainable"] != self.trainable:
            raise ExtendError(f"This was saved with trainable={description['trainable']!r}. Give the module the same.")
        insertions = [Insertion(**layer) for layer in description["layers"]]
        given = None if self.block is None else type(self.block).__name__
        if wanted := {insertion.shape["block"] for insertion in insertions} - {given}:
            raise ExtendError(
                f"This was saved with your own block, a {listing(wanted)}, and code is never saved. Give one as block=."
                if None not in wanted
                else "This was saved with the built-in layer. Leave block= out."
            )
        if insertions != self.insertions or self.model is self.original:
            model = private_copy(self.original)
            for insertion in insertions:
                attach(model, insertion, self.block)
            self._adopt(model, insertions)
            if self._fitting:  # a checkpoint is restored after configure_model
                self.configure_model()

    def assume(self, network: nn.Module, insertions: list[Insertion]) -> None:
        """Takes the layers and weights of a network that grew from the same base."""
        self.after = [insertion.place for insertion in insertions]
        self.rebuild(self.describe() | {"layers": list(map(asdict, insertions))})
        self.model.load_state_dict(network.state_dict())

    def _sample(self) -> Any:
        loader = train_loader(self.trainer) if self._fitting else next(iter(val_loaders(self.trainer).values()), None)
        batches = list(Pass([] if loader is None else loader, self.trainer, shard=False, shuffle=True, limit=1))
        if not batches:
            raise ExtendError("There is no batch to size the new layer from. Give example=, or data to fit on.")
        return batches[0]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainable == "all" and getattr(self.trainer.strategy, "_layer_sync", None):
            layers = self.model.named_modules()
            norms = {name for name, layer in layers if isinstance(layer, _BatchNorm)}
            hosts = {layer_of(place) for place in self.after if isinstance(place, str)} & norms
            if hosts:
                raise ExtendError(
                    f"sync_batchnorm replaces {listing(sorted(hosts))}, and the new layer would go with it. "
                    "Insert after the next layer, or leave sync_batchnorm off."
                )

    def prepare_model(self) -> None:
        if self.model is not self.original and not self._fitting:
            return
        inputs = self.io.get_inputs(self._sample(), self.original).map(lambda x: x.to(device_of(self.original)))
        if self.model is self.original:
            self._insert(inputs)
        if self._fitting:
            # Weights that the scores do not depend on stay out too: DDP would wait for their gradients.
            self.model.requires_grad_(False)
            weights = [p.requires_grad_() for p in self.learned.parameters() if p.is_floating_point()]
            with evaluating(self.model):
                used = reached(lambda x: [self.io.get_scores(x.run(self.model))], inputs, weights)
            for weight, trains in zip(weights, used, strict=True):
                weight.requires_grad_(trains)
            if not any(used):
                raise ExtendError("There is nothing to train. Give after= a place, and block= a layer with weights.")

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        new = {id(p) for name in self.names for p in self.model.get_submodule(name).parameters()}
        weights = [p for p in self.learned.parameters() if p.requires_grad]
        return [([p for p in weights if id(p) in new], LAYER_LR), ([p for p in weights if id(p) not in new], BASE_LR)]

    def revert(self) -> None:
        """Goes back to the previous network's function."""
        self.model.load_state_dict(self.original.state_dict() | self._untrained)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        _restore_flags(self.model, self.original)

    def _finish(self) -> None:
        if self.model is self.original:
            raise ExtendError("The new layer does not exist yet. Give example=, or fit first.")

    def save(self, path: str | Path) -> None:
        self._finish()
        super().save(path)

    def export(self, native: bool = False) -> nn.Module:
        """An independent model of the base's own class, in eval mode: to serve, or as the base of the next addition."""
        if native:
            raise ExtendError("The base's own code has no place for a new layer. Export as a program or as ONNX.")
        self._finish()
        return _restore_flags(super().export(), self.original)


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {key: x.to("cpu", copy=True) if isinstance(x, Tensor) else x for key, x in module.state_dict().items()}


def _restore_flags(model: nn.Module, original: nn.Module) -> nn.Module:
    """The flags select kernels, and so change output bits, even under ``no_grad``."""
    flags = {name: p.requires_grad for name, p in original.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags.get(name, True))
    return model
