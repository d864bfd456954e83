import copy
import pickle
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_extend as lx
from tests import tiny
from tests.heads import Steps, TwoHeads, changed, data, state, trunk

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:Be aware that when using")
X = tiny.blobs(40, 3, seed=5)[0]


def old(module):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(X)[0]


def fit(module, *others, protect="old_head", **options):
    freeze = lx.GraphFreeze(protect)
    tiny.trainer(callbacks=[freeze, *others], **options).fit(module, data(64), data(32, 1))
    return freeze.result


def linear(outputs=8):
    return nn.Linear(8, outputs)


def without_grad(m, x):
    with torch.no_grad():
        h = m.side(x)
    return m.trunk(x) + h


def in_inference_mode(m, x):
    with torch.inference_mode():
        h = m.side(x)
    return m.trunk(x) + h.clone()


def through_view(m, x):
    h = m.trunk(x).clone()
    h[:, :4].add_(m.side(x).detach()[:, :4])
    return h


def through_out(m, x):
    h = torch.empty(len(x), 8)
    torch.tanh(m.side(x).detach(), out=h)
    return m.trunk(x) + h


def through_scratch(m, x):
    m.scratch[: len(x)] = m.side(x).detach()
    return m.trunk(x) + m.scratch[: len(x)].clone()


def through_attribute(m, x):
    m.kept = m.side(x).detach()
    return m.trunk(x) * m.kept


def gradient_checkpoint(m, x):
    return checkpoint(m.side, m.trunk(x), use_reentrant=False)


class Opaque(torch.autograd.Function):
    """As a kernel that torch cannot see into."""

    @staticmethod
    def forward(ctx, x, weight):
        return torch.from_numpy(x.detach().numpy() * weight.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0)


class Running(nn.Module):
    """Keeps a running mean, in its own buffer or in another module's."""

    def __init__(self, rebinds=False, always=False):
        super().__init__()
        self.rebinds, self.always = rebinds, always
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x, owner=None):
        owner = owner or self
        if self.training or self.always:
            if self.rebinds:
                owner.mean = owner.mean.lerp(x.detach().mean(0), 0.5)
            else:
                owner.mean.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


def written_elsewhere(m, x):
    m.writer(x, m.side)
    return m.trunk(x) - m.side.mean


def written_by_root(m, x):
    if m.training:
        m.mean.add_(1)
    return m.trunk(x) - m.mean


def tied():
    module = TwoHeads()
    module.new_head[1].weight = module.trunk[0].weight
    return module


def shared_norm():
    module = TwoHeads()
    module.new_head[2] = module.trunk[1]
    return module


def one_storage():
    module = TwoHeads()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(module.parameters()).detach(), module.parameters())
    return module


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([trunk(), trunk()])

    def forward(self, x):
        return self.experts[int(len(x) == len(X))](x)


def side(features, part=linear, **more):
    return lambda: TwoHeads(features, side=part(), **{name: make() for name, make in more.items()})


def parameter():
    return nn.Parameter(torch.randn(8))


def attention():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


CASES = {
    "plain": TwoHeads,
    "detach": side(lambda m, x: m.trunk(x) + m.side(x).detach()),
    "data": side(lambda m, x: m.trunk(x) @ m.side.weight.data + m.side.bias.data),
    "no_grad": side(without_grad),
    "inference_mode": side(in_inference_mode),
    "argmax": side(lambda m, x: m.trunk(x) + m.table(m.side(x).argmax(1)), table=lambda: nn.Embedding(8, 8)),
    "topk": side(lambda m, x: m.trunk(x).gather(1, m.side(x).topk(8).indices)),
    "comparison": side(lambda m, x: m.trunk(x) * (m.side(x) > 0)),
    "integer_cast": side(lambda m, x: m.trunk(x) + (9 * m.side(x)).long()),
    "item": side(lambda m, x: m.trunk(x) * m.side(x).mean().item()),
    "condition": side(lambda m, x: m.trunk(x) if m.side(x).mean() > 0 else -m.trunk(x)),
    "tolist": side(lambda m, x: m.trunk(x) * sum(m.side.tolist()), parameter),
    "numpy": side(lambda m, x: m.trunk(x) + torch.from_numpy(m.side(x).detach().numpy().copy())),
    "tensor_of_scalars": side(lambda m, x: m.trunk(x) * torch.tensor(list(m.side.detach())), parameter),
    "shape_of_mask": side(lambda m, x: m.trunk(x) * len(x[m.side(x) > 0]) / 99),
    "shape_of_nonzero": side(lambda m, x: m.trunk(x) * len(m.side(x).relu().nonzero()) / 99),
    "view": side(through_view),
    "out": side(through_out),
    "scratch_buffer": side(through_scratch, scratch=lambda: torch.zeros(64, 8)),
    "attribute": side(through_attribute),
    "foreign_kernel": side(lambda m, x: Opaque.apply(m.trunk(x), m.side), parameter),
    "gradient_checkpoint": side(gradient_checkpoint),
    "already_frozen": side(lambda m, x: m.side(m.trunk(x)), lambda: trunk().requires_grad_(False)),
    "spectral_norm": side(lambda m, x: m.side(m.trunk(x)), lambda: nn.utils.parametrizations.spectral_norm(linear())),
    "buffer_in_place": side(lambda m, x: m.side(m.trunk(x)), Running),
    "buffer_rebound": side(lambda m, x: m.side(m.trunk(x)), lambda: Running(rebinds=True)),
    "buffer_of_another": side(written_elsewhere, Running, writer=Running),
    "buffer_of_root": lambda: TwoHeads(written_by_root, mean=torch.zeros(8)),
    "attention": side(lambda m, x: m.side(m.trunk(x)[:, None])[:, 0], attention),
    "recurrent": side(lambda m, x: m.side(m.trunk(x)[None])[0][0], lambda: nn.LSTM(8, 8)),
    "expert_not_taken": side(lambda m, x: m.side(m.trunk(x)), Experts),
    "called_twice": side(lambda m, x: m.trunk(x) + m.old_head(m.side(x)).detach().sum(1, keepdim=True)),
    "dtype_only": lambda: TwoHeads(lambda m, x: m.trunk(x) + torch.zeros_like(m.new_head[1].bias)),
    "tied": tied,
    "shared_norm": shared_norm,
    "one_storage": one_storage,
}
# The parameters of the new head that must be frozen too.
SHARED = {"tied": {"new_head.1.weight"}, "shared_norm": {"new_head.2.weight", "new_head.2.bias"}}


@pytest.mark.parametrize("case", CASES)
def test_hidden_dependency(case):
    module = CASES[case]()
    before, outputs = state(module), old(module)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eval mode")
        fit(module)
    assert torch.equal(old(module), outputs)
    free = {f"new_head.{name}" for name, _ in module.new_head.named_parameters()} - SHARED.get(case, set())
    parameters = dict(module.named_parameters(remove_duplicate=False))
    assert {name for name, p in parameters.items() if p.requires_grad} == free
    assert changed(before, module) & parameters.keys() == free
    module.train()
    assert module.new_head[0].training and not any(layer.training for layer in module.trunk.modules())


@pytest.mark.parametrize("family", ["cnn", "vit", "bert"])
def test_real_architectures(family):
    build, make = tiny.FAMILIES[family]
    head = {"cnn": "fc", "vit": "head", "bert": "classifier"}[family]

    class Second(TwoHeads):
        def forward(self, **inputs):
            features = []
            with self.base.get_submodule(head).register_forward_pre_hook(lambda _, args: features.append(args[0])):
                return tiny.logits(self.base(**inputs)), self.second(features[0])

        def training_step(self, batch, batch_idx):
            y = batch.pop("labels")
            return sum(F.cross_entropy(scores, y) for scores in self(**batch))

    x, y = make(24, 3)
    x = x if isinstance(x, dict) else {"x": x}
    module = Second(base=build().eval(), second=nn.Linear(16, 3))
    before, outputs = state(module), tiny.run(module, x)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eval mode")
        tiny.trainer(callbacks=[lx.GraphFreeze(f"base.{head}")], limit_val_batches=0).fit(module, tiny.loader(x, y, 8))
    assert changed(before, module) == {"second.weight", "second.bias"}
    assert torch.equal(tiny.run(module.train(), x)[0], outputs)


def test_result_says_what_and_why(capsys):
    module = TwoHeads(lambda m, x: m.trunk(x) * m.a(x).detach() * m.b.sum().item(), a=linear(), b=parameter())
    module.unused = linear()
    logger = L.pytorch.loggers.CSVLogger(".")
    result = fit(module, logger=logger)
    assert result.frozen["trunk.0.weight"] == "feeds 'old_head'"
    assert "no gradient" in result.frozen["a.weight"] and "no gradient" in result.frozen["trunk.1.running_mean"]
    assert "Python" in result.frozen["b"]
    assert result.never_ran == ["unused.weight", "unused.bias"] and module.unused.weight.requires_grad
    counts = [sum(p.numel() for p in module.parameters() if p.requires_grad == flag) for flag in (False, True)]
    assert result.scalars() == {"freeze/frozen": counts[0], "freeze/trainable": counts[1]}
    assert "unused.weight" in capsys.readouterr().out and result.plot().axes and result.to_dict()["table"]
    assert "freeze/frozen" in logger.experiment.metrics_keys


def test_plain_function_holds_copies_and_releases():
    module = TwoHeads()
    before, random = state(module), torch.get_rng_state()
    result = lx.freeze_graph(module, "old_head", data(shuffle=True))
    assert not changed(before, module) and torch.equal(random, torch.get_rng_state())
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        twin.train().trunk[1].train()
        assert not twin.trunk[1].training and twin.new_head[2].training
    result.release(module)
    assert all(layer.training for layer in module.train().modules())
    assert all(p.requires_grad for p in module.parameters())
    assert lx.freeze_graph(module, ["trunk"], X).trainable[:2] == ["old_head.weight", "old_head.bias"]


class Late(TwoHeads):
    def setup(self, stage):
        self.trunk = trunk()

    def configure_model(self):
        self.old_head = linear(3)
        self.first = state(self)


class ServesOld(Steps):
    def forward(self, x):
        return self.old_head(self.trunk(x))


class ServesNew(Steps):
    def forward(self, x):
        return self.new_head(self.trunk(x))


@pytest.mark.parametrize("kind", [Late, Steps, ServesOld, ServesNew])
def test_any_shape_of_module(kind):
    module = kind()
    tiny.trainer(callbacks=[lx.GraphFreeze("old_head")], limit_val_batches=0).fit(module, data(64))
    assert changed(module.first, module) == {name for name in module.first if name.startswith("new_head")}
    assert kind is Late or len(module.losses) == 2


def test_resume_with_a_filtered_optimizer():
    class Filtered(TwoHeads):
        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad])

    first, second = Filtered(), Filtered()
    fit(first, callbacks.ModelCheckpoint(".", "one"), enable_checkpointing=True)
    trainer = tiny.trainer(callbacks=[lx.GraphFreeze("old_head")], max_epochs=2)
    trainer.fit(second, data(64), data(32), ckpt_path="one.ckpt")
    assert torch.equal(old(first), old(second)) and len(trainer.optimizers[0].param_groups[0]["params"]) == 6


def hook(**hooks):
    return callbacks.LambdaCallback(**{name: lambda _, m, *a, f=f: f(m) for name, f in hooks.items()})


class Converted(TwoHeads):
    def configure_optimizers(self):  # as sync_batchnorm=True does, which needs a GPU
        nn.SyncBatchNorm.convert_sync_batchnorm(self.trunk)
        return super().configure_optimizers()


@pytest.mark.parametrize(
    "build",
    [
        lambda: (TwoHeads(), [hook(on_train_batch_start=nn.Module.train)], {}),
        lambda: (Converted(), [hook(on_train_batch_start=nn.Module.train)], {}),
        lambda: (TwoHeads(), [], {"precision": "bf16-mixed"}),
        lambda: (TwoHeads(), [callbacks.WeightAveraging()], {}),
        lambda: (TwoHeads(), [], {"val_check_interval": 1, "accumulate_grad_batches": 2}),
    ],
    ids=["outside_train", "sync_batchnorm", "mixed", "averaging", "frequent"],
)
def test_harmless_settings(build):
    module, others, options = build()
    outputs = old(module)
    fit(module, *others, max_epochs=2, **options)
    assert torch.equal(old(module), outputs)


@pytest.mark.parametrize(
    ("others", "options", "message"),
    [
        (lambda: [], {"precision": "bf16-true"}, "bf16-true"),
        (lambda: [], {"precision": "16-true"}, "16-true"),
        (lambda: [callbacks.StochasticWeightAveraging(0.1)], {}, "StochasticWeightAveraging"),
        (lambda: [callbacks.EMAWeightAveraging()], {}, "EMAWeightAveraging"),
        (lambda: [callbacks.ModelPruning("l1_unstructured")], {}, "ModelPruning.*trunk.0.weight"),
        (lambda: [hook(on_train_batch_end=lambda m: m.trunk[0].bias.data.add_(1e-6))], {}, "'trunk.0.bias'"),
        (lambda: [hook(on_train_start=lambda m: m.old_head.requires_grad_())], {}, "'old_head.weight'"),
        (lambda: [hook(on_train_start=lambda m: setattr(m.trunk[1], "training", True))], {}, "running_mean"),
        (lambda: [hook(on_train_start=lambda m: setattr(m.trunk[1], "eps", 1.0))], {}, "output 'old_head'"),
    ],
)
def test_what_moves_is_named_before_a_checkpoint_holds_it(others, options, message, tmp_path):
    with pytest.raises(lx.OutputMovedError, match=message):
        fit(TwoHeads(), *others(), callbacks.ModelCheckpoint("."), enable_checkpointing=True, **options)
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_branch_that_the_trace_missed_stops_the_run_before_it_moves():
    module = TwoHeads(lambda m, x: m.trunk(x) + (m.side(x) if m.current_epoch else 0), side=linear())
    before = state(module)
    with pytest.raises(lx.OutputMovedError, match="'side.weight'.*batches="):
        fit(module, max_epochs=2)
    assert "side.weight" not in changed(before, module)


@pytest.mark.parametrize(
    ("build", "protect", "message"),
    [
        (TwoHeads, ["old_head", "new_head"], "nothing to learn"),
        (TwoHeads, "oldhead", "no layer 'oldhead'.*'old_head'"),
        (TwoHeads, [], "name of a submodule"),
        (lambda: TwoHeads(unused=linear()), "unused", r"never ran 'unused'.*ModelIO\(model="),
        (side(lambda m, x: m.side(m.trunk(x)), lambda: Running(always=True)), "old_head", "'side.mean'.*eval mode"),
        (lambda: TwoHeads(lambda m, x: F.dropout(m.trunk(x))), "old_head", "randomness"),
        (lambda: lx.AddClasses(tiny.mlp(2), ["new"]), "learned", "Remove GraphFreeze"),
    ],
)
def test_refusals(build, protect, message):
    with pytest.raises(lx.ExtendError, match=message):
        fit(build(), protect=protect)


def test_a_new_head_left_in_eval_mode_still_draws_the_warning():
    with pytest.warns(UserWarning, match="eval mode"):
        fit(TwoHeads().eval())


def test_other_batches_need_a_step_or_io():
    class Triples(TwoHeads):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[1:], batch_idx)

    batches = data(collate_fn=lambda rows: (None, *torch.utils.data.default_collate(rows)))
    with pytest.raises(lx.ExtendError, match=r"ModelIO\(inputs="):
        lx.freeze_graph(tiny.mlp(), "0", batches)
    for io in (None, lx.ModelIO(inputs=1)):
        module = Triples()
        tiny.trainer(callbacks=[lx.GraphFreeze("old_head", io=io)], limit_val_batches=0).fit(module, batches)
        assert not module.trunk[0].weight.requires_grad


def test_a_compiled_module():
    module = TwoHeads()
    module.trunk = torch.compile(module.trunk, backend="eager")
    before = state(module)
    fit(torch.compile(module, backend="eager"), lx.ICKRefit(l2=0.1), lx.LayerConvergence())
    assert changed(before, module) == {name for name in before if name.startswith("new_head")}
