"""Each private name of Lightning still means what this package takes it to mean."""

import inspect
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from lightning_extend.runtime import internals
from tests import tiny
from tests.runtime.rows import Recorder, Rows, recorded


def loader():
    return DataLoader(Rows(8), 2)


def watched(hook, look, *data, **options):
    """What ``look(trainer)`` gives at each call of a callback's hook in a fit."""
    found = []
    watcher = type("Watcher", (L.Callback,), {hook: lambda self, trainer, *args: found.append(look(trainer))})
    recorded(lambda trainer: None, *data or [loader()], callbacks=[watcher()], **options)
    return found


def test_every_function_is_tested_here():
    source = Path(__file__).read_text()
    for name, function in inspect.getmembers(internals, inspect.isfunction):
        assert function.__module__ != internals.__name__ or f"internals.{name}" in source, name


def test_classes_of_either_namespace_are_recognised():
    class Own(pytorch_lightning.callbacks.EarlyStopping):
        pass

    assert internals.is_a(Own("loss"), "Timer", "EarlyStopping") and not internals.is_a(Own("loss"), "Timer")


@pytest.mark.parametrize(
    ("read", "option", "default", "given", "expected"),
    [
        (internals.adds_distributed_sampler, "use_distributed_sampler", True, False, False),
        (internals.reload_interval, "reload_dataloaders_every_n_epochs", 0, 3, 3),
        (internals.overfits, "overfit_batches", False, 2, True),
        (internals.syncs_batch_norm, "sync_batchnorm", False, True, True),
        (internals.spawns_processes, "strategy", False, "ddp_spawn", True),
    ],
)
def test_the_trainers_options_are_read(read, option, default, given, expected):
    trainers = [tiny.trainer(**{"strategy": "ddp"} | options) for options in ({}, {option: given})]
    for trainer in trainers:
        trainer.strategy._configure_launcher()
    assert [read(trainer) for trainer in trainers] == [default, expected]


def test_the_callbacks_and_the_data_module():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return train

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 10 * dataloader_idx

    train, data, callback = loader(), Data(), L.Callback()
    module = recorded(lambda trainer: None, data, callbacks=[callback])
    trainer = module.trainer
    assert internals.callbacks_of(trainer) == [callback] and internals.datamodule_of(trainer) is data
    source = internals.data_source(trainer.fit_loop)
    assert (source.instance, source.name, source.dataloader()) == (data, "train_dataloader", train)
    assert source.is_defined() and not internals.data_source(trainer.fit_loop.epoch_loop.val_loop).is_defined()
    assert internals.before_transfer(module, 1, 2) == 21


def test_the_running_loaders():
    first, second = loader(), loader()
    for given, names, in_turn in [
        ({"a": first, "b": second}, "ab", True),
        ([first, second], "01", True),
        (CombinedLoader([first, second], "max_size"), "01", False),
    ]:
        found = watched("on_validation_start", internals.running_loaders, loader(), given)
        assert found[0] == (dict(zip(names, [first, second], strict=True)), in_turn)
    assert watched("on_fit_start", internals.running_training_loaders, first) == [[]]
    assert watched("on_train_start", internals.running_training_loaders, first) == [[first]]
    assert internals.combining_mode(CombinedLoader([first], "max_size")) == "max_size"


def test_an_action_comes_once_before_the_first_draw():
    data, found = Rows(8), []

    def before(trainer):
        internals.before_first_draw(trainer, lambda: found.append((trainer.train_dataloader.dataset, len(data.read))))

    recorded(before, DataLoader(data), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert found == [(data, 0)]


def test_the_sampler_in_lightnings_wrapper():
    sampler = [3, 1]
    assert internals.wrapped_sampler(DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler
    assert internals.wrapped_sampler(sampler) is sampler


def test_the_epoch_can_be_set():
    trainer = tiny.trainer()
    internals.set_current_epoch(trainer, 7)
    assert trainer.current_epoch == 7


def test_the_steps_at_which_a_logger_records():
    class Steps(CSVLogger):
        def log_metrics(self, metrics, step=None):
            logged.extend((name, step) for name in metrics if name != "epoch")

    class Logging(Recorder):
        def on_train_start(self):
            internals.set_logged_step(self.trainer, 30)

        def training_step(self, batch, batch_idx):
            self.log("train", 1.0)
            if internals.logs_this_step(self.trainer):
                expected.append(("train", internals.logged_step(self.trainer)))
            return self.weight.sum()

        def on_validation_epoch_end(self):
            assert internals.current_hook(self) == "on_validation_epoch_end"
            self.log("val", 1.0)
            expected.append(("val", internals.logged_step(self.trainer)))

    logged, expected = [], []
    tiny.trainer(logger=Steps("."), log_every_n_steps=2, num_sanity_val_steps=0).fit(Logging(), loader(), loader())
    assert logged == expected == [("train", 31), ("train", 33), ("val", 33)]


def test_whether_the_run_may_stop():
    assert watched("on_train_epoch_end", internals.can_stop_early, min_epochs=2, max_epochs=2) == [False, True]
    assert watched("on_train_batch_end", internals.can_stop_early, min_epochs=0, min_steps=3) == [
        False,
        False,
        True,
        True,
    ]


def test_a_compiled_module():
    module = Recorder()
    assert not internals.is_compiled(module)
    tiny.trainer(limit_train_batches=0).fit(torch.compile(module, backend="eager"), loader())
    assert internals.is_compiled(module)


def test_the_averaged_copy():
    averaging = WeightAveraging()
    assert internals.averaged_module(averaging) is None
    module = recorded(lambda trainer: None, loader(), callbacks=[averaging])
    average = internals.averaged_module(averaging)
    assert average is not module and average.weight.item() == pytest.approx(-0.25)  # The mean of four steps of 0.1.


def test_the_parameters_that_are_pruned():
    module, pruning = Recorder(), ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.5)
    module.layer = nn.Linear(2, 2)
    tiny.trainer(callbacks=[pruning]).fit(module, loader())
    assert any(parameter is module.layer.weight for parameter in internals.pruned_parameters(pruning))


@pytest.mark.parametrize(
    ("interval", "saved"),
    [({"every_n_train_steps": 99}, 1), ({"every_n_epochs": 5}, 1), ({"every_n_epochs": 0}, 0)],
)
def test_a_checkpoint_whose_interval_was_not_reached(interval, saved):
    saver = ModelCheckpoint("saved", **interval)
    trainer = tiny.trainer(enable_checkpointing=True, callbacks=[saver])
    module = Recorder()
    module.on_train_epoch_end = lambda: internals.save_if_due_later(saver, trainer)
    trainer.fit(module, loader())
    assert len(list(Path().glob("saved/*.ckpt"))) == saved
