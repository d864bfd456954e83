"""The base stays as it is, whatever the model, the optimizer or the Trainer does."""

import copy
import warnings

import lightning as L
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lightning.pytorch import callbacks
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import lightning_extend as lx
from tests import tiny

MODULES = {
    "classes": lambda base, **options: lx.AddClasses(base, ["d"], **options),
    "steps": lambda base, **options: lx.AddClasses(base, ["d"], solver="gradient", **options),
    "output": lambda base, **options: lx.AddOutput(base, 4, "multiclass", extension=lx.LoRA(), **options),
}


def old_scores(module, x):
    out = tiny.run(module, x)
    return out[:, :3] if isinstance(out, torch.Tensor) else out.old


def loaders():
    return tiny.loader(*tiny.blobs(100, 4), shuffle=True), tiny.loader(*tiny.blobs(33, 4, seed=1))


class Meddler(L.Callback):
    def on_train_batch_start(self, trainer, module, *args):
        module.train()
        module.model.train()


SETTINGS = {
    "outside train()": lambda: {"callbacks": [Meddler()]},
    "averaging": lambda: {"callbacks": [callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.5))]},
    "EMA": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]},
    "mixed precision": lambda: {"precision": "bf16-mixed"},
    "clipping": lambda: {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", MODULES)
def test_old_outputs_survive(kind, setting):
    base, (x, y) = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3)), tiny.blobs(77, 4, seed=2)
    module, drift = MODULES[kind](base), lx.LogitDrift()
    options = SETTINGS[setting]()
    trainer = tiny.trainer(max_epochs=14, **options | {"callbacks": [*options.get("callbacks", []), drift]})
    trainer.fit(module, *loaders())
    out = tiny.run(module, x)
    assert torch.equal(old_scores(module, x), tiny.run(base, x)) and trainer.callback_metrics["drift/max"] == 0
    assert ((out.new if kind == "output" else out).argmax(1) == y).float().mean() > 0.8


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"precision": "bf16-true"}, "bf16-true"),
        (lambda: {"precision": "64-true"}, "64-true"),
        (lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
    ],
)
def test_a_setting_that_would_move_the_base_is_named(kind, options, message):
    with pytest.raises(lx.ExtendError, match=message):
        tiny.trainer(**options()).fit(MODULES[kind](tiny.mlp()), *loaders())


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        return x + self.level.add_(0.1)


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


class Editor(L.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        module.network[1][1].running_var.data[0] += 1e-3


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("first", "options", "message"),
    [(Drifting, {}, "0.level"), (Noisy, {}, "randomness"), (nn.Identity, {"callbacks": [Editor()]}, "running_var")],
)
def test_the_guard_names_what_moved(kind, first, options, message):
    with pytest.raises(lx.OutputMovedError, match=message):
        tiny.trainer(**options).fit(MODULES[kind](nn.Sequential(first(), tiny.mlp())), *loaders())


@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("kind", MODULES)
def test_a_correct_run_prints_no_warning(kind, validated):
    averaging = [callbacks.WeightAveraging()] * validated
    trainer = tiny.trainer(max_epochs=2, enable_checkpointing=True, enable_model_summary=True, callbacks=averaging)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(MODULES[kind](tiny.mlp().eval()), *loaders()[: 1 + validated])
    assert [str(w.message) for w in caught if not any(s in str(w.message) for s in ("workers", "LeafSpec"))] == []


def test_a_base_loaded_in_eval_mode_trains_with_dropout_and_is_served_without():
    base, modes = tiny.mlp().eval(), set()
    base[3].register_forward_hook(lambda layer, args, out: modes.add((layer.training, torch.is_grad_enabled())))
    module = lx.AddClasses(base, ["d"], trainable="all")
    tiny.trainer().fit(module, *loaders())
    assert (True, True) in modes and (True, False) not in modes
    assert torch.equal(module(x := torch.randn(4, 8)), module(x))


class Detached(lx.Head):
    def forward(self, features, mask):
        return super().forward(features, mask).detach()


def test_a_fit_in_which_nothing_can_learn_stops():
    with pytest.raises(lx.ExtendError, match="No gradient"):
        tiny.trainer().fit(lx.AddClasses(tiny.mlp(), ["d"], extension=Detached()), *loaders())
    stale = torch.optim.SGD(tiny.mlp().parameters(), 0.1)
    with pytest.raises(lx.ExtendError, match="built before"):
        tiny.trainer().fit(lx.AddClasses(tiny.mlp(), ["d"], optimizer=lambda parameters: stale), *loaders())


def test_adapters_learn_under_gradient_checkpointing():
    base, (x, y) = tiny.bert(), tiny.texts(32, 3)
    base.gradient_checkpointing_enable()
    module = lx.AddOutput(base, 3, "multiclass", extension=lx.LoRA())
    tiny.trainer(max_epochs=3).fit(module, tiny.loader(x, y))
    assert all(layer.weight.abs().sum() > 0 for layer in module.extension.parts.adapters)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def tied():
    layers = Residual(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    layers[2].weight = layers[0].weight
    return layers


BLOCKS = [
    lambda: nn.Linear(8, 8, bias=False),
    lambda: nn.BatchNorm1d(8),
    lambda: nn.LayerNorm(8),
    lambda: nn.Dropout(0.5),
    lambda: nn.LeakyReLU(inplace=True),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    lambda: Residual(nn.Linear(8, 5), nn.GELU(), nn.Linear(5, 8)),
    tied,
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(BLOCKS), max_size=5),
    st.sampled_from([lx.Head(), lx.Head("0", [4]), lx.Adapter(), lx.LoRA("0"), lx.Branch("0"), lx.SideNetwork()]),
    st.integers(2, 12),
    st.integers(1, 9),
    st.booleans(),
)
def test_random_networks_keep_their_outputs(blocks, extension, classes, rows, training):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 8), *(block() for block in blocks), nn.Linear(8, classes)).train(training)
    in_place = sum(isinstance(layer, nn.LeakyReLU) for layer in base)
    assume(in_place < 2)  # torch cannot go back through two in a row.
    assume(not (in_place and isinstance(extension, lx.Adapter)))  # By default it adapts no layer that is overwritten.
    before, x = copy.deepcopy(base.state_dict()), torch.randn(rows, 8)
    decaying = lambda parameters: torch.optim.AdamW(parameters, 0.1, weight_decay=0.5)  # noqa: E731
    module = lx.AddClasses(base, ["new"], extension=extension, optimizer=decaying)
    tiny.trainer(max_epochs=2).fit(module, tiny.loader(*tiny.blobs(39, classes + 1), 16))
    assert base.training == training and all(torch.equal(v, before[k]) for k, v in base.state_dict().items())
    assert torch.equal(module.train()(x)[:, :classes], tiny.run(base.eval(), x))
