"""Models with kernels that do not repeat themselves on a GPU, and with recurrent layers, which cuDNN restricts."""

import copy
import types

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_extend as lx
from tests import tiny
from tests.noisy import Rounding, flip_last_bit
from tests.owners import SharedTrunk


@pytest.fixture(autouse=True)
def _one_simulation(device):
    if not device.is_real and (device.is_like_mps or device.autocasts):
        pytest.skip("The simulated kernels are the CPU's in every mode.")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU())
        self.up = nn.Sequential(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU())
        self.mix = nn.Conv2d(19, 16, 3, padding=1)

    def forward(self, x):
        return self.mix(torch.cat([self.up(self.down(x)), x], 1)).mean((2, 3))


class Scattering(nn.Module):
    """Each feature is the sum of 48 terms, which a GPU adds in any order."""

    def __init__(self):
        super().__init__()
        self.down, self.mix = nn.Linear(8, 768), nn.Linear(16, 16)

    def forward(self, x):
        terms = self.down(x).float()
        index = torch.arange(768, device=x.device) % 16
        sums = terms.new_zeros(len(x), 16).index_add(1, index, terms).scatter_add(1, index.expand_as(terms), terms)
        return self.mix(sums / 8)


class Custom(nn.Module):
    """As a kernel that torch has no deterministic version of."""

    def __init__(self):
        super().__init__()
        self.down, self.noise, self.mix = nn.Linear(8, 16), Rounding(2), nn.Linear(16, 16)

    def forward(self, x):
        return self.mix(self.noise(self.down(x)))


TRUNKS = {"unet": (UNet, tiny.images), "scatter": (Scattering, tiny.blobs), "custom": (Custom, tiny.blobs)}


@pytest.fixture
def benchmark_restored(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize("name", TRUNKS)
def test_the_guard_lets_noise_through_and_no_changed_bit(device, name, benchmark_restored, caplog):
    if not device.is_real and name != "custom":
        pytest.skip("Only a real device adds in another order.")
    trunk, data = TRUNKS[name]
    base, (x, y) = nn.Sequential(trunk(), nn.Linear(16, 3)).eval(), data(32, 4)
    rows = tiny.loader(x, y)

    module = lx.AddOutput(base, 4, "multiclass", extension=lx.Adapter("0.mix"))
    device.trainer(max_epochs=2, benchmark=True).fit(module, rows)
    device.trainer().fit(lx.AddLayer(base, "0.mix", force=True), tiny.loader(x, y % 3))
    own = SharedTrunk(*copy.deepcopy(base), nn.Linear(16, 4))
    device.trainer(max_epochs=2, callbacks=[lx.GraphFreeze("old_head")]).fit(own, rows)
    assert name == "custom" or not any(words in caplog.text for words in ("bit for bit", "skipping the frozen"))

    # Convolutions may run as TF32 on one side only.
    module.save("from the device")
    torch.testing.assert_close(lx.load("from the device", base)(x).old, base(x))
    on_host = lx.AddOutput(base, 4, "multiclass")
    tiny.trainer().fit(on_host, rows)
    on_host.save("from the host")
    assert lx.load("from the host", copy.deepcopy(base).to(device.torch)).fitted

    edit = LambdaCallback(on_train_epoch_start=lambda _, m: flip_last_bit(m.network[0].mix.weight))
    with pytest.raises(lx.OutputMovedError, match=r"mix\.weight"):
        device.trainer(callbacks=[edit]).fit(lx.AddClasses(base, ["d"]), rows)


def test_dropout_in_eval_mode_is_caught(device):
    class AlwaysDrops(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.3)

    base = nn.Sequential(nn.Linear(8, 32), AlwaysDrops(), nn.Linear(32, 3))
    with pytest.raises(lx.OutputMovedError, match="randomness"):
        device.trainer().fit(lx.AddClasses(base, ["d"]), tiny.loader(*tiny.blobs(32, 4)))


@pytest.fixture
def cudnn(device, monkeypatch):
    """Gives the simulated device recurrent kernels, with cuDNN's refusal."""

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def kernel(on_host):
        def run(x, state, weights, bias, layers, dropout, train, *rest):
            if x.is_cpu:
                return on_host(x, state, weights, bias, layers, dropout, train, *rest)
            state = state.cpu().float() if isinstance(state, torch.Tensor) else [s.cpu().float() for s in state]
            results = on_host(x.cpu().float(), state, [w.cpu() for w in weights], bias, layers, dropout, train, *rest)
            if results[0].requires_grad and not train and torch.backends.cudnn.enabled:
                results[0].register_hook(refuse)
            return [result.to(x.device) for result in results]

        return run

    if not device.is_real:
        monkeypatch.setattr(
            nn.modules.rnn, "_VF", types.SimpleNamespace(lstm=kernel(torch.lstm), gru=kernel(torch.gru))
        )


class DroppingGRU(nn.GRU):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.9, self.training))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Linear(2, 8)
        self.rnn = kind(8, 16, num_layers=2, dropout=0.9, batch_first=True)

    def forward(self, x):
        return self.rnn(self.embed(x.view(len(x), 4, 2)))[0][:, -1].float()


X, Y = tiny.blobs(32, 3)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (nn.LSTM, lambda base: lx.AddOutput(base, 3, "multiclass", extension=lx.Adapter("0.embed"))),
        (nn.GRU, lambda base: lx.AddOutput(base, 3, "multiclass", trainable="all")),
        (nn.LSTM, lambda base: lx.AddLayer(base, "0.embed", force=True)),
        (DroppingGRU, lambda base: lx.AddLayer(base, "0.embed", force=True, cache=False)),
    ],
    ids=["adapter", "all", "layer", "uncached layer"],
)
def test_gradients_pass_a_recurrent_layer_in_eval_mode(device, cudnn, kind, make):
    base = nn.Sequential(Recurrent(kind), nn.Linear(16, 3)).eval()
    module, losses = make(base), []

    def repeat_step(trainer, module, batch, index):
        with trainer.precision_plugin.forward_context():
            losses.append([module.running_fit.loss(batch).item() for _ in range(2)])

    watch = LambdaCallback(on_train_batch_start=repeat_step)
    device.trainer(max_epochs=2, callbacks=[watch]).fit(module, tiny.loader(X, Y))
    if module.goal.trainable != "all":  # Dropout stayed off.
        assert all(first == pytest.approx(second, rel=1e-5) for first, second in losses)
    assert not any(layer.training for layer in module.export().modules())
    assert module.network[0].rnn.dropout == 0.9
    module.to(device.torch).save("saved")
    torch.testing.assert_close(lx.load("saved", base).state_dict(), module.state_dict(), check_device=False)
    if module.goal.trainable == "extension":
        x = X.to(device.torch)
        assert torch.equal(tiny.run(module, x).old, tiny.run(base.to(device.torch), x))


@pytest.mark.parametrize("kind", [nn.LSTM, DroppingGRU])
def test_gradients_pass_a_recurrent_layer_that_graph_freeze_holds(device, cudnn, kind):
    module = SharedTrunk(Recurrent(kind), nn.Linear(16, 3), nn.Linear(16, 3), before=nn.Linear(8, 8))
    untouched, x = copy.deepcopy(module).eval().to(device.torch), X.to(device.torch)
    freeze = lx.GraphFreeze("old_head")
    device.trainer(max_epochs=2, callbacks=[freeze]).fit(module, tiny.loader(X, Y))
    assert freeze.result.trainable == ["new_head.weight", "new_head.bias", "before.weight", "before.bias"]
    module.to(device.torch).train()
    assert not torch.equal(module.before.weight, untouched.before.weight)
    assert torch.equal(tiny.run(module, x)["old"], tiny.run(untouched, x)["old"])
    torch.testing.assert_close(module(x)["new"], tiny.run(module, x)["new"], rtol=1e-2, atol=1e-3)
    if kind is nn.LSTM:
        torch.compile(module.trunk, backend="eager")(x.clone().requires_grad_()).sum().backward()
    freeze.result.release(module)
    assert "forward" not in vars(module.trunk.rnn)
