import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from safetensors.torch import load_file
from torch import nn

import lightning_extend as lx
from tests import tiny
from tests.classes import add_class

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def module(base):
    module = lx.AddClasses(base, ['ré<b>"fund'])
    trainer = tiny.trainer()
    trainer.fit(module, tiny.loader(*tiny.blobs(80, 4)))
    module.save("saved")
    trainer.save_checkpoint("saved.ckpt")
    return module


@pytest.mark.parametrize("path", ["saved", "saved.ckpt"])
def test_a_file_holds_the_extension_alone_and_refuses_another_base(base, module, path):
    x = torch.randn(9, 8)
    loaded = lx.load(path, base)
    assert torch.equal(loaded(x), module(x)) and loaded.class_names == module.class_names
    state = torch.load("saved.ckpt", weights_only=True)["state_dict"]
    assert sum(value.numel() for value in state.values() if value.is_floating_point()) < 50
    base[1].running_mean[0] += 1e-6
    with pytest.raises(lx.ExtendError, match="another base"):
        lx.load(path, base)


def test_lightnings_own_ways_to_a_checkpoint(base, module):
    x, y = tiny.blobs(40, 4, seed=1)
    assert torch.equal(lx.AddClasses.load_from_checkpoint("saved.ckpt", base=base)(x), module(x))
    fresh = lx.AddClasses(base, module.new_classes)
    predicted = tiny.trainer().predict(fresh, tiny.loader(x, y, 40), ckpt_path="saved.ckpt")
    assert torch.equal(predicted[0], module(x))
    with pytest.raises(lx.ExtendError, match="same arguments"):
        tiny.trainer().validate(lx.AddClasses(base, ["other"]), tiny.loader(x, y), ckpt_path="saved.ckpt")
    with pytest.raises(lx.ExtendError, match="another base"):
        tiny.trainer().validate(lx.AddClasses(tiny.mlp(), ["d"]), tiny.loader(x, y), ckpt_path="saved.ckpt")


def weights():
    return next(Path("saved").glob("*.safetensors"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def drop_a_key():
    checkpoint = torch.load("saved.ckpt")
    del checkpoint["state_dict"]["learned.extension.out.bias"]
    torch.save(checkpoint, "saved.ckpt")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


JSON = Path("saved/extension.json")


@pytest.mark.parametrize(
    ("path", "damage", "message"),
    [
        ("saved", lambda: edit(weights(), lambda b: b[:-9]), "damaged"),
        ("saved", lambda: edit(weights(), lambda b: b[:-1] + bytes([b[-1] ^ 1])), "damaged"),
        ("saved", lambda: weights().unlink(), "missing"),
        ("saved", lambda: edit(JSON, lambda b: b[:50]), "damaged"),
        ("saved", lambda: edit(JSON, lambda b: b.replace(b"6:input", b"4")), "damaged"),
        ("saved", lambda: edit(JSON, lambda b: b.replace(b'"format": 3', b'"format": 99')), "Upgrade"),
        ("saved", lambda: shutil.rmtree("saved"), "no extension.json"),
        ("saved.ckpt", lambda: edit(Path("saved.ckpt"), lambda b: b[:300]), "damaged"),
        ("saved.ckpt", drop_a_key, "damaged"),
        ("saved.ckpt", lambda: torch.save({"state_dict": Payload()}, "saved.ckpt"), "damaged"),
    ],
)
def test_damage_is_refused(base, module, path, damage, message):
    damage()
    with pytest.raises(lx.ExtendError, match=message):
        lx.load(path, base)
    assert not Path("ran").exists()


def test_a_description_that_an_editor_saved_again_still_loads(base, module):
    JSON.write_text(json.dumps(json.loads(JSON.read_bytes()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert lx.load("saved", base).class_names == module.class_names


@pytest.mark.parametrize("survived", [0, 1])
def test_an_interrupted_save_leaves_the_earlier_one(base, module, survived, monkeypatch):
    x, other = torch.randn(9, 8), lx.AddClasses(base, ["e"])
    tiny.trainer().fit(other, tiny.loader(*tiny.blobs(80, 4, seed=3)))
    syncs = iter(range(9))

    def interrupt(descriptor):
        if next(syncs) == survived:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        other.save("saved")
    assert torch.equal(lx.load("saved", base)(x), module(x))
    other.save("saved")
    assert torch.equal(lx.load("saved", base)(x), other(x)) and len(list(Path("saved").iterdir())) == 2


class Crash(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch == self.epoch and index == 1:
            raise RuntimeError("crash")


SCHEDULES = {
    "default": {},
    "multi-step": {"lr_scheduler": lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [2, 4])},
    "one-cycle": {"lr_scheduler": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=24)},
    "plateau": {"lr_scheduler": lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9)},
}


@pytest.mark.parametrize(
    "options",
    [
        *SCHEDULES.values(),
        {"trainable": "all", "distill": 1},
        {"cache": "dataset"},
        {"old_traffic": torch.randn(150, 8)},
    ],
    ids=[*SCHEDULES, "all", "dataset", "traffic"],
)
def test_a_run_that_crashes_twice_ends_as_an_unbroken_one(base, options):
    def fit(crash=None, **resume):
        module = lx.AddClasses(base, ["d"], solver="gradient", **options)
        callbacks = [ModelCheckpoint(".", "newest", enable_version_counter=False), Crash(crash)]
        loaders = tiny.loader(*tiny.blobs(128, 4), shuffle=True), tiny.loader(*tiny.blobs(32, 4, seed=1))
        torch.manual_seed(7 * len(resume))
        tiny.trainer(max_epochs=6, callbacks=callbacks, enable_checkpointing=True).fit(module, *loaders, **resume)
        return module

    unbroken, x = fit(), torch.randn(9, 8)
    for epoch, resume in ((2, {}), (3, {"ckpt_path": "newest.ckpt"})):
        with pytest.raises(RuntimeError, match="crash"):
            fit(epoch, **resume)
    assert torch.equal(tiny.run(fit(ckpt_path="newest.ckpt"), x), tiny.run(unbroken, x))


@pytest.mark.parametrize("epochs", [1, 5])
def test_a_resumed_solved_fit_is_fitted_to_the_data_that_it_is_given(base, module, epochs):
    x, y = tiny.blobs(800, 5, seed=5)
    train, val = tiny.loader(x, y.clamp(max=3)), tiny.loader(x[y == 4], y[y == 4] - 1)
    resumed, fresh, trainer = *(lx.AddClasses(base, module.new_classes) for _ in "ab"), tiny.trainer(max_epochs=epochs)
    trainer.fit(resumed, train, val, ckpt_path="saved.ckpt")
    tiny.trainer().fit(fresh, train)
    assert torch.equal(resumed(x), fresh(x)) and not torch.allclose(resumed(x), module(x))
    assert trainer.callback_metrics["val/accuracy"] == (fresh(x[y == 4]).argmax(1) == 3).float().mean()


def test_an_io_with_functions_must_be_given_again(base):
    io = lx.ModelIO(inputs=lambda batch: batch[0])
    module = lx.AddClasses(base, ["d"], io=io)
    tiny.trainer().fit(module, tiny.loader(*tiny.blobs(80, 4)))
    module.save("saved")
    with pytest.raises(lx.ExtendError, match="io="):
        lx.load("saved", base)
    assert lx.load("saved", base, io).io.inputs is io.inputs


def fixture_base():
    block = lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())  # noqa: E731
    layers = [nn.Conv2d(3, 4, 3), block(), block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-*/saved/*")), ids=lambda p: f"{p.parts[-3]}/{p.name}")
def test_files_of_every_released_format_open(path):
    base, expected = fixture_base(), load_file(path.parents[1] / "expected.safetensors")
    base.load_state_dict(load_file(path.parents[1] / "base.safetensors"))
    output = tiny.run(lx.load(path, base), expected["input"])
    scores = output.new if isinstance(output, dict) else output
    rtol = 1e-10 if scores.dtype == torch.float64 else 1e-3
    assert torch.allclose(scores, expected[path.stem], rtol=rtol, atol=1e-4)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-3/saved/*")), ids=lambda path: path.name)
def test_stored_files_go_on_refusing_a_base_that_computes_something_else(path):
    base = fixture_base()
    base.load_state_dict(load_file(path.parents[1] / "base.safetensors"))
    base[1][1] = nn.Tanh()
    with pytest.raises(lx.ExtendError, match="not the one"):
        lx.load(path, base)


@pytest.mark.parametrize(
    ("trainer", "saver"),
    [
        ({"max_epochs": 10}, {"every_n_epochs": 2}),
        ({"max_epochs": 10}, {"every_n_train_steps": 10}),
        ({"max_steps": 100, "val_check_interval": 20, "check_val_every_n_epoch": None}, {"monitor": "val/loss"}),
    ],
)
def test_a_solved_fit_is_saved_at_any_interval(base, trainer, saver):
    saver, train, x = ModelCheckpoint(".", **saver), tiny.loader(*tiny.blobs(80, 4)), torch.randn(9, 8)
    module = add_class(base, train, train, trainer | {"callbacks": [saver], "enable_checkpointing": True})
    assert torch.equal(lx.load(saver.best_model_path, base)(x), module(x))
