"""Frozen work is done once, and is never stale."""

import copy
import os
import resource
import signal
import tempfile

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.activations import store
from lightning_extend.activations.cache import BatchCache, RowCache
from lightning_extend.batches import Inputs
from tests import tiny
from tests.activations.fits import TAP, Reads, Unmasked, agree, fit, padded


@pytest.mark.parametrize("memory", [1, 2e-5, 0])
@pytest.mark.parametrize("cache", ["auto", "dataset"])
def test_one_pass_gives_the_uncached_result_in_memory_or_on_disk(cache, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    base, data = tiny.mlp().eval(), Reads()
    train, val = DataLoader(data, 32, shuffle=True), tiny.loader(*tiny.blobs(100, 3, seed=1))
    plain, seen, data.count = fit(base, train, val, cache=False), tiny.rows_seen(base, "0"), 0

    class NoFiles(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            assert not list(tmp_path.iterdir())

    cached = fit(base, train, val, cache=cache, memory=memory, trainer={"callbacks": [NoFiles()]})
    assert 740 <= sum(seen) < 800 and agree(plain, cached, data.x)
    assert (data.count < 2 * 640) == (cache == "dataset")


def test_a_full_disk_means_recomputation_or_a_clear_error(monkeypatch):
    base, train = tiny.mlp().eval(), DataLoader(Reads(), 32, shuffle=True)
    plain, seen = fit(base, train, cache=False), tiny.rows_seen(base, "0")
    monkeypatch.setattr(store, "SEGMENT", 2**20)
    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    streams = [os.dup(1), os.dup(2)]
    with open(os.devnull, "w") as null:  # noqa: PTH123
        try:
            for descriptor in (1, 2):  # pytest captures to files, which the limit would stop too
                os.dup2(null.fileno(), descriptor)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limit[1]))
            cached = [fit(base, train, memory=2e-5, cache=cache) for cache in ("auto", "dataset")]
            with pytest.raises(lx.ExtendError, match="TMPDIR"):
                fit(base, train, memory=0, extension=lx.Head())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            signal.signal(signal.SIGXFSZ, handler)
            for descriptor, stream in enumerate(streams, 1):
                os.dup2(stream, descriptor)
                os.close(stream)
    assert sum(seen) > 4 * 640 and all(agree(plain, module, torch.randn(9, 8)) for module in cached)


def test_a_solver_streams_from_disk():
    base, train = tiny.mlp().eval(), DataLoader(Reads(), 32)
    assert agree(*(fit(base, train, memory=memory, extension=lx.Head()) for memory in (0, 1)), torch.randn(9, 8), 0)


def test_augmentation_switches_the_cache_off_and_is_caught_under_dataset():
    base, train = tiny.mlp().eval(), DataLoader(Reads(noise=0.1), 32, shuffle=True)
    kept = []

    class Watch(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            kept.append(len(module.running_fit.forward.row_cache.entries))

    cached = fit(base, train, trainer={"callbacks": [Watch()]})
    assert kept[0] >= 640 and kept[1:] == [0, 0, 0]
    assert agree(cached, fit(base, train, cache=False), torch.randn(9, 8))
    with pytest.raises(lx.ExtendError, match="differ when read again"):
        fit(base, train, cache="dataset")


def test_augmentation_after_the_transfer_is_seen():
    class Augmenting(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Reads(), 32)

        def on_after_batch_transfer(self, batch, index):
            return batch[0].mul_(1 + self.trainer.current_epoch), batch[1]

    base = tiny.mlp().eval()
    assert agree(fit(base, Augmenting()), fit(base, Augmenting(), cache=False), torch.randn(9, 8))
    with pytest.raises(lx.ExtendError, match="transfer hooks"):
        fit(base, Augmenting(), cache="dataset")


@pytest.mark.parametrize(
    ("extension", "cache"),
    [(lx.Head(TAP, [8]), "auto"), (lx.Branch(TAP), "auto"), (lx.Branch(TAP), "dataset"), (lx.LoRA(), "auto")],
)
def test_a_row_hits_at_any_right_padding(extension, cache):
    base, (train, x) = tiny.bert().eval(), padded(left=False)
    plain, seen = (
        fit(base, train, cache=False, extension=extension),
        tiny.rows_seen(base, "bert.embeddings.word_embeddings"),
    )
    cached = fit(base, train, cache=cache, extension=extension)
    assert sum(seen) < 96 + 60 and agree(plain, cached, x, 2e-2)


@pytest.mark.parametrize(("make", "left"), [(tiny.bert, True), (Unmasked, False)])
def test_padding_that_matters_is_part_of_the_key(make, left):
    base, (train, x) = make().eval(), padded(left)
    assert agree(fit(base, train, cache=False), fit(base, train), x)


def test_a_base_that_mixes_rows_is_not_cached():
    base = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))
    train = DataLoader(Reads(), 32, shuffle=True)
    assert agree(fit(base, train, cache=False), fit(base, train), torch.randn(9, 8), 0)


CHANGES = {
    "one bit": lambda x, scale: (
        x.index_put((torch.tensor(3), torch.tensor(5)), x[3, 5].nextafter(x[3, 5] + 1)),
        scale,
    ),
    "dtype": lambda x, scale: (x.view(torch.int32), scale),
    "shape": lambda x, scale: (x.view(4, 2, 3), scale),
    "order": lambda x, scale: (x.flip(1), scale),
    "argument": lambda x, scale: (x, scale + 1),
}


@pytest.mark.parametrize("kind", [RowCache, BatchCache])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_input_is_computed_anew(change, kind):
    def work(inputs):
        return [inputs.args[0] * inputs.kwargs["scale"]]

    cache, given = kind(work, store.Store()), (torch.randn(4, 6), 1)
    for x, scale in (given, CHANGES[change](*given), given):
        inputs = Inputs((x,), {"scale": scale})
        assert torch.equal(cache(inputs, inputs)[0], x * scale)
    assert len(cache.entries) > (4 if kind is RowCache else 1)


def test_a_change_of_weights_during_a_fit_stops_it():
    class Editing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.network[0].weight.data.add_(trainer.current_epoch)

    with pytest.raises(lx.OutputMovedError, match=r"0\.weight"):
        fit(tiny.mlp().eval(), DataLoader(Reads(), 32), trainer={"callbacks": [Editing()]})


def test_another_tap_of_the_same_width_meets_no_stored_activation():
    base, train = tiny.mlp().eval(), DataLoader(Reads(), 32)
    first = fit(base, train, extension=lx.Head("0", [8]), name="first").export()
    assert agree(*(fit(first, train, extension=lx.Head("2", [8]), cache=c) for c in ("auto", False)), torch.randn(9, 8))


def test_nothing_outlives_a_fit():
    """So a later change of data or precision meets no stored activation."""
    base, train = tiny.mlp().eval(), DataLoader(Reads(), 32)
    seen = tiny.rows_seen(base, "0")
    modules = [fit(base, train, epochs=1, cache=cache) for cache in ("auto", False)]
    for module in modules:
        seen.clear()
        tiny.trainer(max_epochs=2, precision="bf16-mixed").fit(module, train)
        assert sum(seen) >= len(train.dataset)
    assert agree(*modules, torch.randn(9, 8), 5e-2)


def test_training_stops_at_the_deepest_tap():
    base = tiny.mlp().eval()
    seen = tiny.rows_seen(base, "4")
    fit(base, DataLoader(Reads(), 32), extension=lx.Head("0", [8]), cache=False)
    assert sum(seen) < 40


def test_the_teacher_runs_once_when_everything_trains():
    base, modes = tiny.mlp().eval(), []
    base[0].register_forward_hook(lambda layer, args, output: modes.extend([layer.training] * len(output)))
    fit(copy.deepcopy(base), DataLoader(Reads(), 32, shuffle=True), trainable="all", distill=1.0)
    assert modes.count(True) == 4 * 640 and modes.count(False) < 640 + 256 + 60
