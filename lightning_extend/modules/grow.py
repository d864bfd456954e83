"""Incremental development: insert a layer, train, test on fresh data, and keep the step or stop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..analysis.growth import Growth
from ..errors import ExtendError
from ..fitting.layers.goal import Development
from ..graph.surgery import Insertion
from ..reporting.terminal import show
from ..runtime.internals import callbacks_of, logged_step, set_logged_step, spawns_processes
from .add_layer import AddLayer

MAX_EPOCHS = 30


def grow(
    module: AddLayer,
    train: Iterable[Any],
    val: Iterable[Any],
    development: DataLoader[Any] | list[Any] | None = None,
    *,
    steps: int = 3,
    patience: int = 3,
    trainer: Callable[[], Trainer] | None = None,
) -> AddLayer:
    """Adds one layer a step, for as long as each beats the previous network on data that no earlier step used.

    Args:
        module: An untrained AddLayer, as the recipe of every step. A list as its ``after`` gives the steps their places
            in turn. With its ``force``, every step is kept.
        train: The training loader.
        val: The loader that stops each step's training and chooses its epoch.
        development: Held-out rows, which are divided among the steps; or a list with one loader for each step. By
            default half of ``val``, which then uses only the other half.
        steps: The most layers to add.
        patience: A step's training stops after this many validations without a lower loss.
        trainer: Makes each step's Trainer. By default one of at most 30 epochs, without checkpoints.

    Returns:
        ``module``, which now holds every layer that was kept, and the record of the steps as ``results[0]``.
    """
    if not isinstance(module, AddLayer) or not module.goal.after:
        raise ExtendError("grow takes the recipe of a step first: grow(AddLayer(base, after=...), train, val).")
    if module.state.trained:
        raise ExtendError(
            "This AddLayer is trained already. To grow it further, make its export the base of a new one."
        )
    if steps < 1 or patience < 1:
        raise ExtendError(f"steps={steps} and patience={patience} must be 1 or more.")
    if val is None or val == []:
        raise ExtendError("grow needs a validation loader, to stop each step's training.")
    val, shares = _held_out(train, val, development, steps)

    module.cpu()  # As after any fit. Each step moves a copy of its own to the Trainer's device.
    insertions: list[Insertion] = []
    logged = 0
    network, record = module.original, Growth([], "development", not module.goal.task.decides)
    for place, share in zip(islice(cycle(module.goal.after), steps), shares, strict=True):
        step = AddLayer(network, place, lr=module.lr, io=module.io)
        step.goal = replace(module.goal, after=[place], development=Development(share, record))
        fitter = _step_trainer(trainer, patience)
        set_logged_step(fitter, logged)  # The steps may share a logger, whose axis must not start again.
        fitter.fit(step, train, val)
        logged = logged_step(fitter) + 1
        if not record.steps[-1].kept:
            break
        network, insertions = step.export(), insertions + step.state.insertions

    _take_over(module, network, insertions, step.state.example)
    module.state.growth = record
    show(record)
    return module


def _step_trainer(make: Callable[[], Trainer] | None, patience: int) -> Trainer:
    trainer = make() if make else Trainer(max_epochs=MAX_EPOCHS, enable_checkpointing=False)
    if trainer.state.fn is not None or spawns_processes(trainer):
        raise ExtendError("trainer= must make a new Trainer on each call, and one that does not spawn or fork.")
    callbacks_of(trainer).insert(0, EarlyStopping("val/loss", patience=patience))
    return trainer


def _take_over(module: AddLayer, network: nn.Module, insertions: list[Insertion], example: Any) -> None:
    """Gives the module the layers and weights of a network that grew from its base."""
    description = module.goal.describe(module.state) | {"layers": list(map(asdict, insertions))}
    state = module.goal.rebuild(module.state, description)
    state.model.load_state_dict(network.state_dict())
    state.fitted, state.example = True, example.map(lambda x: x.to(module.device))
    module.goal = replace(module.goal, after=[insertion.place for insertion in insertions])
    module.hold(state)


def _held_out(train: Any, val: Any, development: Any, steps: int) -> tuple[Any, Sequence[Any]]:
    """The validation loader, and each step's development loader."""
    given = [train, val, *(development if isinstance(development, list) else [development])]
    if len({id(loader) for loader in given}) < len(given):
        raise ExtendError(
            "One loader is given twice. Training, validation and each step's development data must differ."
        )
    if development is None:
        val, development = _divide(val, 2)
    if not isinstance(development, list):
        return val, _divide(development, steps)
    if len(development) < steps or not all(isinstance(share, DataLoader) for share in development):
        raise ExtendError(f"A list as development= must hold a DataLoader for each of the {steps} steps.")
    return val, development[:steps]


def _divide(loader: Any, parts: int) -> list[DataLoader[Any]]:
    """Loaders over random shares of the rows that have none in common."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        raise ExtendError(
            "Only a DataLoader with a batch_size, over an indexed data set, can be divided among the steps. "
            "Give development= a list with one loader for each step."
        )
    rows = torch.tensor(sorted(set(loader.sampler)))
    if len(rows) < parts:
        raise ExtendError(f"{len(rows)} held-out rows cannot make {parts} shares. Give more rows, or fewer steps.")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    kept = ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in kept}
    return [DataLoader(Subset(loader.dataset, sorted(share.tolist())), **options) for share in rows.tensor_split(parts)]
