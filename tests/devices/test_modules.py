"""Each module and extension learns on the device what it learns on the CPU, and keeps the old outputs."""

import functools

import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

import lightning_extend as lx
from tests import tiny

from .scenarios import (
    ROUNDED,
    assert_close,
    assert_old_scores_kept,
    assert_same_classes,
    assert_same_decisions,
    base_of,
    both,
    examples,
    loader,
    loaders,
    moved,
    scores,
    served,
    tolerance,
    trainer,
    unseen,
)

TRAFFIC = tiny.blobs(40, 3, seed=3)[0]
STEPS = {"solver": "gradient", "lr": 0.3}
ADD_CLASSES = {
    "solved": ("mlp", {}),
    "cnn": ("cnn", {}),
    "bert": ("bert", {}),
    "steps": ("mlp", STEPS),
    "budget": ("mlp", {"max_cannibalisation": 0.2}),
    "traffic": ("mlp", {"old_traffic": TRAFFIC}),
    "traffic by steps": ("mlp", STEPS | {"old_traffic": TRAFFIC}),
    "classifier": ("mlp", {"trainable": "classifier"}),
    "classifier by steps": ("mlp", STEPS | {"trainable": "classifier"}),
    "all": ("mlp", {"trainable": "all", "distill": 1.0, "lr": 0.05}),
    "Prototypes": ("mlp", {"extension": lx.Prototypes()}),
    "LoRA": ("bert", {"extension": lx.LoRA()}),
    "Adapter": ("vit", {"extension": lx.Adapter()}),
    "cached by index": ("bert", STEPS | {"cache": "dataset"}),
    "cached on disk": ("mlp", STEPS | {"memory": 0}),
}


def add_classes(device, case):
    family, options = ADD_CLASSES[case]
    base, inputs = base_of(family), unseen(family)
    module = lx.AddClasses(base, ["d"], **options)
    trainer(device, max_epochs=2).fit(module, *loaders(family))
    new = tiny.logits(served(module, base, inputs, device))
    if "trainable" not in options:
        assert_old_scores_kept(new, base, inputs, device)
    return new


@pytest.mark.parametrize("case", ADD_CLASSES)
def test_add_classes(device, case):
    found, expected = both(add_classes, device, case)
    assert 3 in expected.argmax(1)
    # The CPU runs images in another memory format, which rounds otherwise.
    assert_same_classes(found, expected, max(tolerance(device), ROUNDED if case == "cnn" else 0))


class Gated(lx.Extension):
    """A user's own."""

    def choose_taps(self, site):
        return [site.features]

    def build(self, shapes, outputs):
        self.gate = nn.Sequential(nn.Linear(shapes[0][-1], 16), nn.GLU())
        self.out = nn.Linear(8, outputs)

    def forward(self, features, mask):
        return self.out(self.gate(features[0]))


TARGETS = {
    "multiclass": lambda labels: labels,
    "regression": lambda labels: labels.float(),
    "binary": lambda labels: (labels > 1).float(),
    "multilabel": lambda labels: nn.functional.one_hot(labels).float(),
}
ADD_OUTPUT = {
    "chosen by the probe": ("mlp", "multiclass", None),
    "regression": ("mlp", "regression", lx.Head()),
    "binary": ("mlp", "binary", lx.Head()),
    "multilabel": ("mlp", "multilabel", lx.Head()),
    "Branch on maps": ("cnn", "regression", lx.Branch()),
    "Branch on tokens": ("bert", "regression", lx.Branch()),
    "SideNetwork on tokens": ("bert", "multiclass", lx.SideNetwork()),
    "SideNetwork on maps": ("cnn", "regression", lx.SideNetwork()),
    "own extension": ("mlp", "regression", Gated()),
}


def add_output(device, case):
    family, task, extension = ADD_OUTPUT[case]
    base, inputs = base_of(family), unseen(family)
    x, labels = examples(family)
    data = tiny.loader(x, TARGETS[task](labels), 24)
    module = lx.AddOutput(base, 4 if task.startswith("multi") else 1, task, extension=extension)
    trainer(device, limit_val_batches=1).fit(module, data, data)
    output = served(module, base, inputs, device)
    assert_old_scores_kept(tiny.logits(output["old"]), base, inputs, device)
    return output["new"]


@pytest.mark.parametrize("case", ADD_OUTPUT)
def test_add_output(device, case):
    assert_same_decisions(*both(add_output, device, case), tolerance(device))


ADD_LAYER = {
    "checked": ("mlp", "4", {}),
    "forced": ("mlp", "4", {"force": True}),
    "cnn": ("cnn", "layer3", {"distill": 1.0, "force": True}),
    "links": ("mlp", "4", {"links": [lx.Link("5", where="previous_right")], "trainable": "all", "force": True}),
}


def add_layer(device, case):
    family, after, options = ADD_LAYER[case]
    base = base_of(family, 4)
    module = lx.AddLayer(base, after, **options)
    trainer(device).fit(module, *loaders(family))
    new = served(module, base, unseen(family), device)
    if "force" in options:
        assert not torch.equal(new, scores(base, moved(unseen(family), device)))
    return new


@pytest.mark.parametrize("case", ADD_LAYER)
def test_add_layer(device, case):
    assert_same_decisions(*both(add_layer, device, case), tolerance(device))


def grow(device, base_is_there):
    base = base_of("mlp", 4).to(device.torch if base_is_there else "cpu")
    module = lx.grow(lx.AddLayer(base, "4", force=True), *loaders(), steps=2, trainer=lambda: trainer(device))
    assert len(module.names) == 2
    return served(module, base, unseen(), device)


@pytest.mark.parametrize("base_is_there", [False, True])
def test_grow(device, base_is_there):
    assert_same_decisions(*both(grow, device, base_is_there), tolerance(device))


def dense(device, solver):
    base = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1)).eval()
    x, labels = tiny.images(16, 4, size=4)
    data = tiny.loader(x, labels[:, None, None].expand(-1, 4, 4), 8)
    module = lx.AddClasses(base, ["d"], solver=solver)
    trainer(device, callbacks=[lx.Cannibalisation(), lx.LogitDrift()]).fit(module, data, data)
    new = scores(module.to(device.torch), moved(x, device))
    assert_old_scores_kept(new, base, x, device)
    return new


def multilabel(device, solver):
    base, (x, labels) = base_of(), examples()
    data = tiny.loader(x, TARGETS["multilabel"](labels), 24)
    module = lx.AddClasses(base, ["d"], task="multilabel", solver=solver)
    trainer(device, callbacks=[lx.Cannibalisation(), lx.LogitDrift()]).fit(module, data, data)
    new = scores(module.to(device.torch), moved(x, device))
    assert_old_scores_kept(new, base, x, device)
    return new


@pytest.mark.parametrize("solver", ["auto", "gradient"])
@pytest.mark.parametrize("scenario", [dense, multilabel])
def test_other_kinds_of_class(device, scenario, solver):
    assert_same_classes(*both(scenario, device, solver), tolerance(device))


def second_addition(device):
    base = base_of()
    first = lx.AddClasses(base, ["d"], replay=5)
    trainer(device).fit(first, loader())
    x, labels = examples(count=60, classes=5)
    second = lx.AddClasses(first.export(), ["e"])
    trainer(device).fit(second, tiny.loader(x[labels != 3], labels[labels != 3]))
    new = scores(second.to(device.torch), moved(x, device))
    assert_old_scores_kept(new, first.export(), x, device)
    return new


def new_examples_alone(device):
    base, (x, labels) = base_of(), examples()
    module = lx.AddClasses(base, ["d"], class_names=["a", "b", "c"], may_take=["a", "b", "c"])
    trainer(device).fit(module, tiny.loader(x[labels == 3], labels[labels == 3]))
    assert module.addition.has_regions
    new = served(module, base, unseen(), device)
    assert_old_scores_kept(new, base, unseen(), device)
    return new


def base_on_the_device(device):
    base = base_of().to(device.torch)
    module = lx.AddClasses(base, ["d"], example=unseen())
    trainer(device).fit(module, loader())
    new = scores(module.to(device.torch), moved(unseen(), device))
    assert_old_scores_kept(new, base, unseen(), device)
    return new


def native_export(device):
    module = lx.AddClasses(base_of(), ["d"])
    trainer(device).fit(module, loader())
    from_the_host = scores(module.export(native=True), unseen())
    new = scores(module.to(device.torch).export(native=True), moved(unseen(), device))
    assert_close(new, from_the_host, 0.01)
    return new


def validate_and_fit_twice(device, module):
    train, val = loaders()
    first = trainer(device)
    first.validate(module, val, verbose=False)
    first.fit(module, train, val)
    trainer(device).validate(module, val, verbose=False)
    trainer(device).fit(module, train, val)
    return scores(module, unseen())


def classes_fitted_twice(device):
    return validate_and_fit_twice(device, lx.AddClasses(base_of(), ["d"], **STEPS))


def layer_fitted_twice(device):
    return validate_and_fit_twice(device, lx.AddLayer(base_of("mlp", 4), "4"))


def averaged(device, module):
    trainer(device, max_epochs=2, callbacks=[callbacks.WeightAveraging()]).fit(module, *loaders())
    return scores(module, unseen())


def classes_averaged(device):
    return averaged(device, lx.AddClasses(base_of(), ["d"], **STEPS))


def layer_averaged(device):
    return averaged(device, lx.AddLayer(base_of("mlp", 4), "4", force=True))


def evaluated_and_predicted(device):
    module, data = lx.AddClasses(base_of(), ["d"]), loader(seed=1)
    fitted = trainer(device)
    fitted.fit(module, loader())
    fitted.save_checkpoint("solved.ckpt")
    module = lx.AddClasses(base_of(), ["d"])
    (figures,) = trainer(device).test(module, data, ckpt_path="solved.ckpt", verbose=False)
    new = torch.cat(trainer(device).predict(module, data))
    right = new.argmax(1).cpu() == examples(seed=1)[1]
    assert figures["test/accuracy"] == pytest.approx(float(right.float().mean()))
    return new


WORKFLOWS = [second_addition, base_on_the_device, native_export, classes_fitted_twice, layer_fitted_twice]
WORKFLOWS += [classes_averaged, layer_averaged, evaluated_and_predicted, new_examples_alone]


@pytest.mark.parametrize("scenario", WORKFLOWS)
def test_workflow(device, scenario):
    assert_same_classes(*both(scenario, device), tolerance(device))


RESUMED = {
    "solved": {},
    "steps": STEPS,
    "Adapter": {"extension": lx.Adapter()},
    "dropout": {"trainable": "all"},
}


@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_repeats_the_unbroken_one(device, case):
    unbroken, resumed = (lx.AddClasses(base_of(dropout=0.2), ["d"], **RESUMED[case]) for _ in range(2))
    saver = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer(device, max_epochs=2, enable_checkpointing=True, callbacks=[saver]).fit(unbroken, loader())
    torch.manual_seed(1)
    trainer(device, max_epochs=2).fit(resumed, loader(), ckpt_path="epoch=0.ckpt")
    assert_close(scores(resumed, unseen()), scores(unbroken, unseen()), 1e-4)


@pytest.mark.parametrize("options", [{}, STEPS, STEPS | {"cache": "dataset"}], ids=["solved", "steps", "by index"])
def test_the_base_runs_once_for_each_example(device, options):
    base = base_of()
    seen = tiny.rows_seen(base, "0")
    train = tiny.loader(*examples(count=600), 200, shuffle=True)
    val = tiny.loader(*examples(count=200, seed=1), 200)
    trainer(device, max_epochs=3).fit(lx.AddClasses(base, ["d"], **options), train, val)
    assert 800 <= sum(seen) < 900  # The guard and the cache's own checks run a few more.


def timestamps(device, solver):
    x, labels = examples()
    module = lx.AddOutput(base_of(), extension=lx.Head(), solver=solver)
    data = tiny.loader(x, 1_700_000_000 + 100 * labels)
    trainer(device).fit(module, data, data)
    return tiny.run(module, x)["new"]


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_targets_that_need_float64(device, solver):
    if device.is_like_mps:
        with pytest.raises(lx.ExtendError, match="float64"):
            timestamps(device, solver)
    else:
        assert_close(*both(timestamps, device, solver), tolerance(device))


BUILT = {
    "AddClasses": lambda: lx.AddClasses(base_of(), ["d"], extension=lx.Adapter()),
    "AddOutput": lambda: lx.AddOutput(base_of(), extension=Gated()),
    "AddLayer": lambda: lx.AddLayer(base_of("mlp", 4), "4", force=True),
}


@pytest.mark.parametrize("name", BUILT)
def test_new_weights_draw_nothing_from_the_devices_generator(device, name):
    state = functools.partial(torch.get_device_module(device.torch).get_rng_state, device.torch)
    before = state()
    trainer(device, limit_train_batches=1).fit(BUILT[name](), loader())
    tiny.run(BUILT[name]().to(device.torch), moved(unseen(), device))
    assert torch.equal(state(), before)
