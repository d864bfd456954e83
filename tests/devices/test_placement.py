"""Arguments on another device than the model, and what a run leaves on the device."""

import copy
import gc

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_extend as lx
from lightning_extend.batches import tensors_in
from tests import tiny
from tests.owners import SharedTrunk

SMALLEST_BLOCK = 512  # of CUDA's allocator
X, Y = tiny.blobs(96, 4)
OLD, ALL = tiny.loader(X[Y < 3], Y[Y < 3], 48), tiny.loader(X, Y, 48)


@pytest.fixture(autouse=True)
def _one_mode(device):
    if device.autocasts or (device.is_like_mps and not device.is_real):
        pytest.skip("Dtypes have no bearing on placement.")


@pytest.fixture(params=["model on the device", "data on the device"])
def places(request, device):
    """Where the model is, and where the other arguments are."""
    pair = (device.torch, torch.device("cpu"))
    return pair if request.param.startswith("model") else pair[::-1]


def devices_of(model):
    return {x.device for x in model.state_dict().values()}


def test_modules_take_a_base_and_examples_from_anywhere(device, places, base):
    here, there = places
    on_host, x = copy.deepcopy(base), X.to(there)
    base.to(here)
    traffic = tiny.blobs(200, 3, seed=1)[0].to(there)
    modules = [
        (lx.AddClasses(base, ["d"], example=x, old_traffic=traffic), ALL),
        (lx.AddOutput(base, 4, "multiclass", example=x, extension=lx.Adapter("4")), ALL),
        (lx.AddLayer(base, "4", x, block=nn.Linear(16, 16).to(there), force=True), OLD),
    ]
    for module, rows in modules:
        assert module.device == here
        drift = lx.LogitDrift(reference=copy.deepcopy(base).to(there))
        (device.trainer if there == device.torch else tiny.trainer)(callbacks=[drift]).fit(module, rows, rows)
        assert devices_of(drift.reference) == {there}
        module.save("saved")
        block = getattr(module, "block", None)
        expected = tiny.run(lx.load("saved", on_host, block=block), X)
        found = tiny.run(
            lx.load("saved", copy.deepcopy(base).to(device.torch), block=block).export(), X.to(device.torch)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)
    assert modules[0][0].to(here).export(native=True, example=x).rounding["old"] < 1e-4
    assert devices_of(base) == {here}


def test_functions_take_models_and_data_from_anywhere(places, base):
    here, there = places
    x, y = X.to(there), Y.to(there)
    rows, old_rows = [(x, y)], [(x[y < 3], y[y < 3])]
    old, base = copy.deepcopy(base).to(there), base.to(here)
    wide = lx.widen(base, 1, x)
    assert devices_of(wide) == devices_of(lx.insert_layer(base, "4", x, nn.Linear(16, 16).to(there))) == {here}
    assert lx.compare(old, wide, rows, traffic=x).scalars()["drift/max"] < 1e-3
    lx.carry_thresholds(old, wide, old_rows, 0.5)
    assert min(lx.layer_similarity(old, base, rows).scalars().values()) > 0.99
    lx.probe_depths(base, rows)
    lx.audit_labels(base, old_rows, [(x[y == 3], y[y == 3])])
    lx.refit_classifier(copy.deepcopy(base), old_rows, old_rows, l2=0.01)
    lx.freeze_graph(SharedTrunk(base[:-1], base[-1], nn.Linear(16, 4).to(here)), "old_head", rows)
    assert devices_of(base) == {here} and devices_of(old) == {there}


def held_on(device):
    """Bytes, but for single numbers: Lightning leaves an optimizer's step counts where they are."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and x.device == device.torch]
    if device.torch.type != "cuda":
        return sum(x.nbytes for x in tensors if x.ndim)
    torch._C._cuda_clearCublasWorkspaces()
    print("Live:", [tuple(x.shape) for x in tensors])
    return torch.cuda.memory_allocated() - SMALLEST_BLOCK * len({x.data_ptr() for x in tensors if not x.ndim})


@pytest.fixture
def young_objects_only():
    """A collection then takes no time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


class Validated(SharedTrunk):
    def forward(self, x):
        return self.new_head(self.trunk(x))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    test_step = validation_step


RUNS = {
    "solved": lambda base: (lx.AddClasses(base, ["d"]), [lx.Cannibalisation(), lx.LogitDrift()], ALL),
    "adapter": lambda base: (lx.AddClasses(base, ["d"], extension=lx.Adapter("4")), [lx.ICKRefit(l2=0.1)], ALL),
    "all": lambda base: (lx.AddOutput(base, 4, "multiclass", trainable="all"), [lx.LogitDrift(reference=base)], ALL),
    "layer": lambda base: (lx.AddLayer(base, "4"), [lx.LayerConvergence(), lx.DepthProbe()], OLD),
    "own": lambda base: (Validated(base[:-1], None, nn.Linear(16, 4)), [lx.GraphFreeze("trunk"), lx.LogitDrift()], ALL),
}


def test_growth_leaves_nothing_on_the_device(device, base, young_objects_only):
    before = held_on(device)
    recipe = lx.AddLayer(copy.deepcopy(base).to(device.torch), "4", force=True)
    module = lx.grow(recipe, OLD, tiny.loader(*tiny.blobs(32, 3)), steps=1, trainer=device.trainer)
    assert held_on(device) == before and module.device.type == "cpu"


def fail(trainer, *args):
    trainer._results.batch = None  # Lightning itself would keep the batch on which a run failed.
    raise KeyError("stop")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_leaves_nothing_on_the_device(device, name, base, young_objects_only):
    before = held_on(device)
    module, callbacks, rows = RUNS[name](base)

    failing = device.trainer(
        callbacks=[*callbacks, LambdaCallback(on_validation_batch_end=fail)], num_sanity_val_steps=0
    )
    with pytest.raises(KeyError):
        failing.fit(module, rows, rows)
    assert held_on(device) == before

    trainer = device.trainer(callbacks=callbacks, num_sanity_val_steps=0)
    trainer.fit(module, rows, rows)
    assert held_on(device) == before
    trainer.validate(module, rows, verbose=False)
    trainer.test(module, rows, verbose=False)
    assert held_on(device) == before

    with pytest.raises(KeyError):
        failing.validate(module, rows, verbose=False)
    assert held_on(device) == before


class Centring(SharedTrunk):
    """Its mean is a plain attribute, which only its own hook moves."""

    def __init__(self, base):
        super().__init__(base[:-1], base[-1], nn.Linear(16, 4))
        self.mean = torch.ones(8)
        self.trunk.register_forward_pre_hook(self.centred)

    def centred(self, layer, args):
        return args[0] - self.mean

    def on_fit_start(self):
        self.mean = self.mean.to(self.device)


def test_the_old_model_follows_a_tensor_that_a_hook_moves(device, base):
    module = Centring(base)
    before = copy.deepcopy(module).eval()
    trainer = device.trainer(callbacks=[lx.LogitDrift(loader=ALL)])
    trainer.fit(module, ALL)
    module.mean = module.mean.cpu()
    old, new = (tensors_in(tiny.run(model.eval(), X)).values() for model in (before, module))
    largest = max(float((a - b).abs().max()) for a, b in zip(old, new, strict=True))
    assert float(trainer.callback_metrics["drift/max"]) == pytest.approx(largest, rel=0.01)


def test_a_freeze_says_what_to_do_about_a_tensor_that_moves_later(device, base):
    with pytest.raises(lx.ExtendError, match="register_buffer"):
        device.trainer(callbacks=[lx.GraphFreeze("old_head")]).fit(Centring(base), ALL)
