"""A fit by gradient steps, on cached activations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtendError
from ..extensions.adapted import Adapted
from ..graph.modes import full_precision
from ..logs import give_up
from ..runtime.fit_loop import temporarily
from ..runtime.loaders import ranks_have_own_rows
from ..runtime.ranks import gather
from . import optimizers
from .addition_fit import AdditionFit
from .addition_goal import AdditionGoal
from .data import STUDIED_LOADERS, Batch, TrainingData
from .fixed_data import FixedData, RowIndices
from .learner import Learner
from .sample import take_sample
from .state import ModelState

ANCHOR = 1e-3  # How hard old rows are pulled back, relative to the features' mean square.


class GradientFit(AdditionFit):
    """Reads the labels and fills the cache when the fit starts. The Trainer then takes its steps as usual."""

    def __init__(self, goal: AdditionGoal, state: ModelState, data: TrainingData, learner: type[Learner]) -> None:
        super().__init__(goal, state, data, learner)
        self.fixed_data: FixedData | None = None
        self._anchor = 0.0

    def plan(self) -> None:
        super().plan()
        self._trim_gradients()

    def _trim_gradients(self) -> None:
        """Leaves gradients on only where the loss reaches a learned parameter. DDP fails on any that it misses."""
        state, extension = self.state, self.addition.extension
        learned = set(state.learned.parameters())
        if not any(parameter.requires_grad for parameter in extension.learned().parameters()):
            raise ExtendError("The extension has no parameter that requires a gradient. If you froze it, unfreeze it.")
        if isinstance(extension, Adapted) or not self.goal.freezes:
            for parameter in set(state.model.parameters()) - learned:
                self.undo.enter_context(temporarily(parameter, "requires_grad", False))

        example = state.fresh_example()
        with self.aside(), torch.enable_grad():
            scores = self.forward.scores(state.fresh_example(), self.forward.frozen(Batch(example, example, None)))
            total = scores.new.sum()
            if self.forward.train_halves.needs_old and scores.old is not None:
                total = total + scores.old.sum()
        if total.requires_grad:
            total.backward()
        if all(parameter.grad is None for parameter in extension.learned().parameters()):
            raise ExtendError("No gradient reaches the extension. Its forward must use its parameters, undetached.")
        if isinstance(extension, Adapted) and all(p.grad is None for p in extension.parts.adapters.parameters()):
            raise ExtendError(
                "No gradient reaches the adapters: the base detaches above them, or uses reentrant gradient "
                "checkpointing. Switch that off, or adapt other layers."
            )
        for parameter in learned:
            self.undo.enter_context(temporarily(parameter, "requires_grad", parameter.grad is not None))
        state.model.zero_grad()

    def optimizers(self, lr: float | None) -> Any:
        goal, extension, learned = self.goal, self.addition.extension, self.state.learned
        parts = extension.parameter_groups()
        if "classifier" in learned:
            parts.append((learned["classifier"], optimizers.CLASSIFIER_LR))
        if "base" in learned:
            parts.append((learned["base"], optimizers.BASE_LR))
        groups = [([p for p in part.parameters() if p.requires_grad], rate) for part, rate in parts]
        configured = optimizers.configure(self.trainer, groups, goal.optimizer, goal.lr_scheduler, lr)
        # Decay shuts the paths that a position does not need. A classifier loses accuracy by it.
        if goal.optimizer is None and extension.decays and not goal.task.decides:
            decay = optimizers.weight_decay(self.trainer, lr or extension.lr)
            configured["optimizer"].param_groups[0]["weight_decay"] = decay
        return configured

    def meet_data(self) -> None:
        data, forward, state = self.data, self.forward, self.state
        self.learner.check_settings(solved=False)
        forward.speed_up(data.first, keep_rows=True)
        forward.store.spills = not data.is_endless
        sample = take_sample(forward, data)
        if not state.fitted:
            with full_precision(sample.features[0]):
                self.addition.extension.adapt(sample.features, sample.mask)
        self._anchor = ANCHOR * sample.power

        if self._may_skip_loader():
            self.fixed_data = self.fixed_data or FixedData(forward, data)
            batches = self._cached(self.fixed_data.scan())
        elif data.repeats and sample.steady and data.is_covered():
            batches = self._cached(data.scan("Reading the data", STUDIED_LOADERS))
        else:
            batches = data.scan("Reading the data", STUDIED_LOADERS)
        self.learner.study(batches, sample, resumed=self.checkpoint is not None)
        data.check_rereadable()
        self._share_between_ranks()
        if self.fixed_data is not None:
            self.undo.enter_context(self.fixed_data.standing_in())
        state.fitted, state.solved = True, False
        self.calibrate()  # Now too, so that too few held-out rows stop the run before it trains.

    def _may_skip_loader(self) -> bool:
        if self.goal.cache != "dataset":
            return False
        if not self.goal.freezes or isinstance(self.addition.extension, Adapted):
            reason = "part of the base still runs on the inputs"
        elif self.goal.is_dense(self.state):
            reason = "there is a label for each token or pixel"
        elif self.data.reloads:
            reason = "the Trainer reloads it between epochs"
        else:
            return True
        give_up("skipping the loader under cache='dataset'", reason)
        return False

    def _cached(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Fills the cache on the way. In a scan's fixed order a row has the same bits after a resume."""
        rows = self.forward.row_cache
        for batch in batches:
            if rows.on and not rows.full:
                rows(batch.inputs, batch.host)
            yield batch

    def _share_between_ranks(self) -> None:
        """Gives each rank what the others extracted, because the next shuffle deals the rows out anew."""
        trainer, rows = self.trainer, self.forward.row_cache
        if trainer.world_size == 1 or ranks_have_own_rows(self.data.loader, trainer):
            return
        own_blocks = rows.blocks() if rows.on else iter(())
        while any(blocks := gather(next(own_blocks, None), trainer)):
            for rank, block in enumerate(blocks):
                if block is not None and rank != trainer.global_rank:
                    keys, tensors = block
                    rows.add(keys, [x.to(trainer.strategy.root_device) for x in tensors])
        if self.fixed_data is not None:
            self.fixed_data.share_between_ranks()

    def start_epoch(self) -> None:
        if self.fixed_data is not None and self.trainer.current_epoch:
            self.fixed_data.spot_check()
        self.learner.start_epoch()

    def loss(self, raw: Any) -> Tensor | None:
        if isinstance(raw, RowIndices):
            assert self.fixed_data is not None
            recalled = self.fixed_data.recall(raw.indices)
            if recalled is None:
                return None
            batch, frozen = recalled
        else:
            batch = self.data.reader.read(raw)
            frozen = self.forward.frozen(batch)
        scores = self.forward.scores(batch.inputs, frozen)
        loss = self.learner.loss(scores, batch.labels, batch.inputs)
        loss = loss + self.forward.distillation(scores, batch.inputs) + self._anchoring()
        self.losses.add("train/loss", loss, len(batch.labels))
        return loss

    def _anchoring(self) -> Tensor | float:
        if "classifier" not in self.state.learned:
            return 0.0
        pairs = zip(
            self.state.model.final_layer.parameters(), self.state.original.final_layer.parameters(), strict=True
        )
        return self._anchor / 2 * sum((now - before.detach()).square().sum() for now, before in pairs)

    def backward_kernels(self) -> AbstractContextManager[object]:
        return self.forward.adapted.kernels()

    def end_epoch(self) -> dict[str, float]:
        self.forward.row_cache.end_epoch()
        self.forward.store.spills = True
        if self.state.budget is not None and not self.trainer.enable_validation:
            self.calibrate()  # No validation has, and a checkpoint may follow.
        return super().end_epoch()
