"""The model's forward pass during one run, with its frozen half done at most once for each example."""

from typing import NamedTuple

from torch import Tensor

from ..activations.cache import BatchCache, RowCache
from ..activations.rowwise import Rowwise
from ..activations.store import Store
from ..batches import Inputs
from ..extensions.adapted import Adapted
from ..model.addition import Addition
from ..model.distillation import distillation
from ..model.halves import Frozen, Halves, Served
from .addition_goal import AdditionGoal
from .data import Batch
from .state import ModelState

RECORDED = ":recorded"  # No argument can have this name.


class Scores(NamedTuple):
    """What a training step's loss reads. The new scores are not contained, and not joined to the old ones."""

    new: Tensor
    old: Tensor | None
    teacher: Tensor | None  # The old scores before training.


class CachedForward:
    """Until ``speed_up`` is called, it caches nothing and runs each batch as it is."""

    def __init__(self, goal: AdditionGoal, state: ModelState) -> None:
        self.goal, self.state, self.addition = goal, state, state.addition
        self.train_halves = Halves(state.original, state.model, goal.needs_old or goal.distills, for_training=True)
        self.val_halves = Halves(state.original, state.model, state.scored and goal.freezes, for_training=False)
        self.store = Store(goal.memory)
        self.row_cache = RowCache(self.train_halves.first, self.store, on=False)
        self.batch_cache = BatchCache(self.val_halves.first, self.store, on=False)
        self.adapted = Rowwise(_AdaptedPath(self.addition), learns=True)

    def speed_up(self, batch: Batch, keep_rows: bool) -> None:
        """Switches on each cache and quicker shape that gives the same results on ``batch``."""
        goal, state = self.goal, self.state
        if not goal.cache:
            return
        self.batch_cache.on = goal.freezes
        if not goal.freezes and not self.train_halves.needs_old:
            return
        checked = Halves(state.original, state.model, state.scored, for_training=True)
        masks_padding = self.addition.extension.masks_padding or not goal.freezes
        self.row_cache.verify(state.original, batch.inputs, checked.first, masks_padding)
        self.row_cache.on = self.row_cache.on and keep_rows
        # On a GPU, reading the rows' lengths in each step would wait for it.
        may_regroup = self.row_cache.rowwise.apart and batch.inputs.tensors[0].is_cpu
        if isinstance(self.addition.extension, Adapted) and goal.freezes and may_regroup:
            features = self.train_halves.unpack(self.train_halves.first(state.fresh_example())).features
            self.adapted.verify(state.model, _with_recorded(state.fresh_example(), features), self.adapted.work, True)

    def frozen(self, batch: Batch) -> Frozen:
        """The frozen half of a training batch."""
        has_work = self.goal.freezes or self.train_halves.needs_old
        return self.train_halves.unpack(self.row_cache(batch.inputs, batch.host) if has_work else [])

    def scores(self, inputs: Inputs, frozen: Frozen) -> Scores:
        """The half that learns."""
        prepared, old = self.train_halves.current(inputs, frozen, self.state.scored)
        packed = _with_recorded(inputs, prepared.features)
        return Scores(self.addition.score(self.adapted(packed, packed), inputs.mask), old, frozen.old)

    def served(self, batch: Batch) -> Served:
        """What the model gives for a held-out batch, bit for bit."""
        frozen = self.val_halves.unpack(self.batch_cache(batch.inputs, batch.host))
        return self.val_halves.second(batch.inputs, frozen, self.state.scored)

    def distillation(self, scores: Scores, inputs: Inputs) -> Tensor | float:
        goal, classifier = self.goal, self.state.original.classifier
        if not goal.distills or scores.old is None or scores.teacher is None:
            return 0.0
        old_are_labels = goal.needs_old and not goal.task.competes
        softmax = classifier is not None and classifier.classes > 1 and not old_are_labels
        return goal.distill * distillation(scores.old, scores.teacher, softmax, inputs.mask)


def _with_recorded(inputs: Inputs, features: list[Tensor]) -> Inputs:
    """An adapted path starts from recorded activations, which must be cut into pieces along with the inputs."""
    return Inputs(inputs.args, inputs.kwargs | {RECORDED: features})


class _AdaptedPath:
    def __init__(self, addition: Addition) -> None:
        self.addition = addition

    def __call__(self, packed: Inputs) -> list[Tensor]:
        kwargs = dict(packed.kwargs)
        return self.addition.read(kwargs.pop(RECORDED), Inputs(packed.args, kwargs))
