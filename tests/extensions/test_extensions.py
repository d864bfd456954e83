"""One contract for every extension, on every kind of base."""

import copy
import functools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_extend as lx
from tests import tiny

EARLY = {"cnn": "layer1.0", "vit": "blocks.0", "bert": "bert.encoder.layer.0"}
LATE = {"cnn": "layer2.0", "vit": "blocks.1", "bert": "bert.encoder.layer.1"}


class Gate(lx.Extension):
    """A user's own."""

    def __init__(self, width=12):
        super().__init__()
        self.width = width

    def choose_taps(self, site):
        return [site.features]

    def build(self, shapes, outputs):
        self.up, self.down = nn.Linear(shapes[0][-1], 2 * self.width), nn.Linear(self.width, outputs)

    def forward(self, features, mask):
        return self.down(nn.functional.glu(self.up(nn.functional.layer_norm(features[0], features[0].shape[1:]))))


EXTENSIONS = {
    "head": lambda family: lx.Head(EARLY[family]),
    "mlp": lambda family: lx.Head(LATE[family], hidden=[32]),
    "branch": lambda family: lx.Branch([EARLY[family], LATE[family]]),
    "side": lambda family: lx.SideNetwork(),
    "adapter": lambda family: lx.Adapter(LATE[family], rank=4),
    "lora": lambda family: lx.LoRA(LATE[family], rank=4),
    "prototypes": lambda family: lx.Prototypes(),
    "own": lambda family: Gate(),
}


@functools.cache
def pretrained(family):
    torch.manual_seed(0)
    make, data = tiny.FAMILIES[family]
    return tiny.trained(make(), *data(48, 3), steps=6)


@pytest.mark.parametrize("family", EARLY)
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_contract(extension, family):
    base, data = pretrained(family), tiny.FAMILIES[family][1]
    before = copy.deepcopy(base.state_dict()), repr(base)

    def fit(**options):
        module = lx.AddOutput(base, 3, "multiclass", extension=EXTENSIONS[extension](family))
        checkpoints = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        trainer = tiny.trainer(max_epochs=4, callbacks=[checkpoints], enable_checkpointing=True)
        trainer.fit(module, tiny.loader(*data(96, 3), 16, shuffle=True), **options)
        return module

    module, (x, y) = fit(), data(45, 3, seed=1)
    out = tiny.run(module, x)
    assert repr(base) == before[1] and all(torch.equal(v, before[0][k]) for k, v in base.state_dict().items())
    assert all(p.requires_grad and p.grad is None for p in base.parameters())
    assert torch.equal(tiny.logits(out.old), tiny.logits(tiny.run(base, x)))
    assert (out.new.argmax(1) == y).float().mean() > 0.7
    module.save("folder")
    for other in (lx.load("folder", base), module.export(), fit(ckpt_path="saved/epoch=0.ckpt")):
        assert torch.equal(tiny.run(other, x).new, out.new)


@pytest.mark.parametrize("trainable", ["extension", "classifier", "all"])
@pytest.mark.parametrize("extension", [e for e in EXTENSIONS if e != "prototypes"])
def test_every_extension_adds_a_class(extension, trainable):
    base, (x, y) = pretrained("vit"), tiny.images(60, 4, seed=1)
    module = lx.AddClasses(base, ["d"], extension=EXTENSIONS[extension]("vit"), trainable=trainable, distill=0.1)
    tiny.trainer(max_epochs=5).fit(module, tiny.loader(*tiny.images(128, 4), 16))
    scores = tiny.run(module, x)
    assert torch.equal(scores[:, :3], tiny.run(base, x)) == (trainable == "extension")
    assert ((scores.argmax(1) == 3) == (y == 3)).float().mean() > 0.8
    module.save("folder")
    assert torch.equal(tiny.run(lx.load("folder", base), x), scores)


@pytest.mark.parametrize("family", EARLY)
@pytest.mark.parametrize("kind", [lx.Adapter, lx.LoRA])
def test_layers_below_the_first_adapter_run_once(kind, family):
    base, data = copy.deepcopy(pretrained(family)), tiny.FAMILIES[family][1]
    seen = []
    inner = next(m for m in base.get_submodule(EARLY[family]).modules() if isinstance(m, nn.Linear | nn.Conv2d))
    inner.register_forward_hook(lambda layer, args, output: seen.append(len(output)))
    module = lx.AddOutput(base, 3, "multiclass", extension=kind(LATE[family]))
    tiny.trainer(max_epochs=3).fit(module, tiny.loader(*data(320, 3), shuffle=True))
    assert sum(seen) < 320 + 60
    served = module.export()
    seen.clear()
    tiny.run(served, data(5, 3)[0])
    assert seen == [5]


def test_lora_is_pefts_own_on_the_whole_model():
    import peft

    base, (x, y) = pretrained("vit"), tiny.images(64, 3)
    module = lx.AddOutput(base, 3, "multiclass", extension=lx.LoRA(["blocks.2.attn.qkv"], rank=2))
    tiny.trainer(max_epochs=3).fit(module, tiny.loader(x, y))
    down, up = module.extension.parts.adapters
    peer = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["blocks.2.attn.qkv"]), copy.deepcopy(base)
    )
    layer = peer.blocks[2].attn.qkv
    layer.lora_A["default"].weight, layer.lora_B["default"].weight = down.weight, up.weight
    features = peer.forward_head(peer.forward_features(x), pre_logits=True)
    assert up.weight.abs().sum() > 0
    assert torch.allclose(module(x).new, module.extension.parts.head([features], None), atol=1e-5)


def test_two_adapters_do_not_interfere():
    base, (x, y) = pretrained("vit"), tiny.images(64, 3)
    first = lx.AddOutput(base, 3, "multiclass", name="colour", extension=lx.LoRA("qkv"))
    tiny.trainer(max_epochs=2).fit(first, tiny.loader(x, y))
    second = lx.AddOutput(first.export(), name="mean", extension=lx.LoRA("qkv"))
    tiny.trainer(max_epochs=2).fit(second, tiny.loader(x, x.mean((1, 2, 3))))
    out = tiny.run(second, x)
    assert list(out) == ["old", "colour", "mean"]
    assert torch.equal(out.old, tiny.run(base, x)) and torch.equal(out.colour, tiny.run(first, x).colour)


class Tangled(nn.Module):
    """The top reads an early activation through an attribute, so skipping the bottom would read a stale one."""

    class Bottom(nn.Linear):
        def forward(self, x):
            self.kept = super().forward(x)
            return self.kept.tanh()

    def __init__(self):
        super().__init__()
        self.bottom, self.top, self.head = self.Bottom(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.top(self.bottom(x)) + self.bottom.kept)


def test_a_base_that_cannot_be_cut_gets_full_passes():
    x, y = tiny.blobs(96, 3)
    module = lx.AddOutput(Tangled(), 3, "multiclass", extension=lx.LoRA("top"))
    tiny.trainer(max_epochs=30).fit(module, tiny.loader(x, y, shuffle=True))
    assert module.addition.layout.taps == []
    assert (module(x).new.argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("kind", [lx.Adapter, lx.LoRA, lx.Head])
def test_torchs_fused_transformer_keeps_its_bits_and_its_adapters(kind):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    base = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(32, 3)).eval()
    x = torch.randn(64, 4, 8)
    module = lx.AddOutput(base, extension=kind("0.layers.1"))
    tiny.trainer(max_epochs=10).fit(module, tiny.loader(x, x[:, 0, 0]))
    assert torch.equal(module(x).old, tiny.run(base, x))
    assert torch.allclose(module(x).new, tiny.run(module, x).new, atol=1e-4)
