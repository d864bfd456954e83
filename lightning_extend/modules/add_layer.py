"""One more layer: the same function at first, then trained, and kept only if it is better."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from ..batches import ModelIO
from ..fitting.data import BatchReader, TrainingData
from ..fitting.layers.evaluation import LayerEvaluation, uncached_scores
from ..fitting.layers.fit import LayerFit
from ..fitting.layers.goal import CacheMode, LayerGoal, LayerState, Trainable
from ..fitting.optimizers import LRSchedulerCallable, OptimizerCallable
from ..graph.modes import private_copy
from ..model.links import Link
from ..model.names import class_names_of
from ..tasks import task_named
from .base import ExtendModule, take_base


class AddLayer(ExtendModule):
    """Inserts a layer into a trained network and trains it. The old outputs move, which is the purpose.

    After ``fit`` the module holds its best validated epoch, or the previous network's function if no epoch beat that.

    Args:
        base: The trained network. It is not changed.
        after: The layer whose output the new one takes; ``"<layer>:input"`` for its input; None for the first layer's.
            A list inserts several layers.
        example: A real input to size the layer from. By default the first training batch.
        block: Your own layer, which must keep its input's shape. It is added to that input through a gate.
        trainable: "layer" trains the new layer alone, and "all" the whole network.
        task: What the scores and targets are: "multiclass", "binary", "multilabel" or "regression".
        distill: The weight of imitating the previous network's scores.
        links: Ties between nodes, during training.
        force: Keep the trained layer even if it does not beat the previous network. Needs no validation data.
        cache: "auto" keeps the frozen work of each example, so that later epochs skip it.
        io: Overrides the rules that read a batch and the output.
        lr: The peak learning rate of all that trains. By default the new layer has one, and trained weights another.
        optimizer: A function from parameters to an optimizer. By default AdamW, with a warm-up and a cosine decay.
        lr_scheduler: A function from the optimizer to a scheduler.
    """

    saved_as = "AddLayer"
    goal: LayerGoal

    def __init__(
        self,
        base: nn.Module,
        after: str | list[str | None] | None,
        example: Any = None,
        *,
        block: nn.Module | None = None,
        trainable: Trainable = "layer",
        task: str = "multiclass",
        distill: float = 0.0,
        links: list[Link] | None = None,
        force: bool = False,
        cache: CacheMode = "auto",
        io: ModelIO | None = None,
        lr: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        if links is not None and not isinstance(links, Sequence):
            links = [links]
        given = take_base(base, io)
        goal = LayerGoal(
            after=list(after) if isinstance(after, list | tuple) else [after],
            block=None if block is None else private_copy(block),
            trainable=trainable,
            task=task_named(task),
            distill=distill,
            links=list(links or ()),
            force=force,
            cache=cache,
            io=given.io,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
        )
        super().__init__(given, goal, LayerState(given.copy, given.copy), lr)
        if example is not None:
            self.build(example)

    @classmethod
    def blank(cls, base: nn.Module, description: dict[str, Any], io: ModelIO, block: nn.Module | None) -> Self:
        places = [layer["place"] for layer in description["layers"]]
        return cls(base, places, block=block, trainable=description["trainable"], task=description["task"], io=io)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def new_fit(self, draft: LayerState, data: TrainingData) -> LayerFit:
        return LayerFit(self.goal, draft, data)

    def new_evaluation(self, reader: BatchReader) -> LayerEvaluation:
        return LayerEvaluation(self.goal, reader, uncached_scores(self.goal, self.state))

    @property
    def class_names(self) -> list[str] | None:
        return class_names_of(self.original)

    @property
    def names(self) -> list[str]:
        """The new layers' names in ``network``."""
        return self.state.names

    @property
    def block(self) -> nn.Module | None:
        return self.goal.block
