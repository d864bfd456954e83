"""The extra passes of a run share their workers, and read what new ones would."""

import multiprocessing
import os
import threading

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset

import lightning_extend as lx
from lightning_extend.runtime.loaders import Pass, reseed
from lightning_extend.runtime.workers import MOST_IDLE
from tests import tiny
from tests.runtime.rows import Noisy, Recorder, Rows, Stream, numbers, recorded
from tests.runtime.starts import Opened, Remembering, Starts, seed_and_read_offset

SPAWNED = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
EPOCHS = 3


def with_workers(data, batch_size=4, **options):
    defaults = {"num_workers": 1, "multiprocessing_context": SPAWNED, "worker_init_fn": Starts()}
    return DataLoader(data, batch_size, **defaults | options)


def blobs(name, rows=120, classes=4, noise=0.0, **options):
    data = Opened(*tiny.blobs(rows, classes, seed=len(name)))
    data.noise = noise
    return DataLoader(
        data, 64, num_workers=1, worker_init_fn=Starts(name), **{"multiprocessing_context": SPAWNED} | options
    )


def starts(loader):
    return len(loader.worker_init_fn.processes)


def alive(loader):
    return {child.pid for child in multiprocessing.active_children()} & set(loader.worker_init_fn.processes)


def during_a_fit(act):
    return recorded(act, DataLoader(Rows(), 23)).found


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tiny.mlp(4)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def head():
    return lx.Head(hidden=[8])


# The module, the epochs that it trains, and whether it makes passes of its own over the validation data.
FITS = {
    "solved": (lambda base: lx.AddClasses(base, ["new"]), 1, False),
    "views": (lambda base: lx.AddClasses(base, ["new"]), 1, False),
    "output": (lambda base: lx.AddOutput(base, 4, "multiclass"), 1, False),
    "budget": (lambda base: lx.AddClasses(base, ["new"], extension=head(), max_cannibalisation=0.05), EPOCHS, True),
    "layer": (lambda base: lx.AddLayer(base, after="2"), EPOCHS, False),
}


@pytest.mark.parametrize(("kind", "persistent"), [*((kind, False) for kind in FITS), ("budget", True)])
def test_a_fit_starts_each_loaders_workers_once_more_than_lightning(base, kind, persistent):
    make, epochs, reads_validation = FITS[kind]
    options = {"classes": 3 if kind == "layer" else 4, "persistent_workers": persistent}
    train = blobs("train", noise=0.1 * (kind == "views"), **options)
    val = blobs("val", 400, **options)
    trainer = tiny.trainer(max_epochs=EPOCHS, num_sanity_val_steps=0)
    given = list(trainer.callbacks)
    trainer.fit(make(base), train, val)
    by_lightning = 1 if persistent else epochs
    assert (starts(train), starts(val)) == (by_lightning + 1, by_lightning + reads_validation)
    assert not alive(train) and not alive(val)
    assert trainer.callbacks == given


class OfTheOtherPackage(pytorch_lightning.LightningModule):
    forward, training_step, validation_step = Plain.forward, Plain.training_step, Plain.validation_step
    configure_optimizers = Plain.configure_optimizers

    def __init__(self):
        super().__init__()
        self.net = tiny.mlp(4)


@pytest.mark.parametrize(("package", "kind"), [(L, Plain), (pytorch_lightning, OfTheOtherPackage)])
def test_callbacks_share_the_workers_of_their_loader(package, kind):
    held_out = blobs("held out")
    callbacks = [
        lx.Forgetting(loader={"old": held_out, "new": held_out}),
        lx.ICKRefit(loader=held_out),
        lx.LayerConvergence(loader=held_out),
    ]
    data = tiny.loader(*tiny.blobs(64, 4))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    package.Trainer(max_epochs=EPOCHS, accelerator="cpu", callbacks=callbacks, **quiet).fit(kind(), data, data)
    assert starts(held_out) == 1
    assert not alive(held_out)


def test_a_fit_works_with_workers_that_are_spawned_from_nothing(base):
    module = lx.AddClasses(base, ["new"])
    train = blobs("train", multiprocessing_context="spawn")
    tiny.trainer().fit(module, train)
    assert starts(train) == 2
    assert tiny.accuracy(module, *tiny.blobs(80, 4, seed=1)) > 0.9


@pytest.mark.parametrize("batching", [{}, {"batch_size": None, "sampler": BatchSampler(range(23), 4, False)}])
def test_a_pass_that_stops_early_leaves_nothing_to_the_next(batching):
    loader = with_workers(Rows(), num_workers=2, **batching)

    def read(trainer):
        next(iter(Pass(loader, trainer, shuffle=True)))
        return numbers(Pass(loader, trainer))

    assert during_a_fit(read) == list(range(23))
    assert starts(loader) == 2


def test_two_passes_at_once_each_get_every_row():
    loader = with_workers(Rows())
    pairs = during_a_fit(lambda trainer: list(zip(Pass(loader, trainer), Pass(loader, trainer), strict=True)))
    assert [numbers(batches) for batches in zip(*pairs, strict=True)] == [list(range(23))] * 2


def test_a_seed_decides_the_augmentation_whatever_the_workers_read_before():
    loader = with_workers(Noisy())
    first, other, again = during_a_fit(lambda trainer: [numbers(Pass(loader, trainer, seed=s)) for s in (1, 2, 1)])
    noise = np.array([first, other]) - np.arange(23)
    assert first == again
    assert len(np.unique(noise.round(5))) == 2 * 23
    assert starts(loader) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_the_run_gets_the_batches_that_it_would_have(persistent):
    def run(look):
        reseed(0)
        loader = with_workers(Noisy(), shuffle=True, persistent_workers=persistent)
        return numbers(recorded(lambda trainer: look and list(Pass(loader, trainer)), loader).seen["train"])

    assert run(look=True) == run(look=False)


def test_each_pass_gets_the_rows_of_new_workers():
    loader = with_workers(Remembering(), 2, num_workers=2, worker_init_fn=seed_and_read_offset)

    def read(trainer):
        found = []
        for offset in ("0", "100"):
            loader.dataset.path.write_text(offset)
            next(iter(Pass(loader, trainer)))
            found.append((numbers(Pass(loader, trainer)), numbers(loader)))
        return found

    for shared, new in during_a_fit(read):
        assert shared == new


def test_a_change_of_the_data_set_reaches_the_next_pass():
    rows = Rows(4)
    data = Subset(rows, np.arange(4))
    loader = with_workers(data)

    def read(trainer):
        found = [numbers(Pass(loader, trainer))]
        rows.numbers += 10
        found.append(numbers(Pass(loader, trainer)))
        data.indices[0] = 3
        found.append(numbers(Pass(loader, trainer)))
        rows.numbers = -torch.arange(4)
        found.append(numbers(Pass(loader, trainer)))
        assert len(alive(loader)) == 1
        return found

    assert during_a_fit(read) == [[0, 1, 2, 3], [10, 11, 12, 13], [13, 11, 12, 13], [-3, -1, -2, -3]]


def test_a_data_set_may_hold_a_shared_value():
    data = Rows()
    data.epoch = multiprocessing.get_context(SPAWNED).Value("i", 0)
    loader = with_workers(data)
    assert during_a_fit(lambda trainer: [numbers(Pass(loader, trainer)) for _ in "ab"]) == [list(range(23))] * 2
    assert starts(loader) == 1


class StageOf(Rows):
    def __getitem__(self, index):
        return int(self.trainer.training)


def test_a_data_set_that_holds_the_trainer_sees_the_stage_of_each_pass():
    loader = with_workers(StageOf(1))

    class Reading(Recorder):
        def __reduce__(self):
            return int, ()

    def read(trainer):
        loader.dataset.trainer = trainer
        return [numbers(Pass(loader, trainer, stage)) for stage in ("train", "val")]

    module = Reading(read)
    tiny.trainer().fit(module, DataLoader(Rows(), 23))
    assert module.found == [[1], [0]]


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_data_that_cannot_be_pickled_gives_torchs_own_error():
    data = Rows()
    data.lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot pickle"):
        during_a_fit(lambda trainer: list(Pass(with_workers(data), trainer)))


def test_each_pass_over_a_stream_gets_every_row():
    loader = with_workers(Stream(), num_workers=2)

    def read(trainer):
        next(iter(Pass(loader, trainer)))
        return numbers(Pass(loader, trainer))

    assert sorted(during_a_fit(read)) == list(range(23))


def test_few_sets_wait_and_the_training_datas_stop_before_the_first_step():
    note = Starts("all")
    loaders = [with_workers(Rows(count + 1), worker_init_fn=note) for count in range(MOST_IDLE + 1)]

    def read(trainer):
        for loader in loaders:
            list(Pass(loader, trainer, "val" if loader is loaders[-1] else "train"))
        return len(alive(loaders[0]))

    class Counting(Recorder):
        def on_train_epoch_start(self):
            self.left = alive(loaders[0])

    module = Counting(read)
    tiny.trainer().fit(module, DataLoader(Rows(), 23))
    assert (module.found, module.left) == (MOST_IDLE, {note.processes[-1]})


def test_a_failed_fit_stops_the_workers_that_are_busy_or_idle():
    loader = with_workers(Rows())

    def fail(trainer):
        for _ in Pass(loader, trainer):
            list(Pass(loader, trainer))
            assert len(alive(loader)) == 2
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        during_a_fit(fail)
    assert not alive(loader)


def test_a_refused_fit_stops_its_workers(base):
    train = blobs("train", classes=9)
    with pytest.raises(lx.ExtendError):
        tiny.trainer().fit(lx.AddClasses(base, ["new"]), train)
    assert starts(train) == 1
    assert not alive(train)


class Failing(Rows):
    def __getitem__(self, index):
        if index == 9:
            raise LookupError("no such row")
        return os.getpid()


def test_workers_that_raised_are_not_used_again():
    loader = with_workers(Failing())

    def read(trainer):
        with pytest.raises(LookupError, match="no such row"):
            list(Pass(loader, trainer))
        return set(numbers(Pass(loader, trainer, limit=1)))

    assert during_a_fit(read) == {loader.worker_init_fn.processes[1]}
