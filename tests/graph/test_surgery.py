import copy
import io
import pickle
import random
from itertools import pairwise

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.batches import bind
from lightning_extend.graph.residual import Residual
from lightning_extend.graph.surgery import places
from lightning_extend.graph.survey import Survey
from tests import tiny

ACTIVATIONS = [nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Softplus, lambda: nn.LeakyReLU(inplace=True)]


def random_network(seed):
    """Vectors, tokens, signals, maps or volumes, in nested containers."""
    rng = random.Random(seed)
    linear, positions = [(True, ()), (True, (5,)), (False, (7,)), (False, (6, 5)), (False, (3, 4, 5))][seed % 5]
    widths = [rng.randint(1, 4)] + [rng.randint(8, 12) for _ in range(rng.randint(1, 3))]
    layers = []
    for a, b in pairwise(widths):
        weights = nn.Linear(a, b) if linear else getattr(nn, f"Conv{len(positions)}d")(a, b, 3, padding=1)
        norm = nn.LayerNorm(b) if linear else getattr(nn, f"BatchNorm{len(positions)}d")(b)
        block = [weights, *rng.sample([norm, nn.Dropout()], rng.randint(0, 2)), rng.choice(ACTIVATIONS)()]
        layers += [nn.Sequential(*block)] if rng.random() < 0.5 else block
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * torch.Size(positions).numel(), 3))
    return model, torch.randn(4, *positions, widths[0]) if linear else torch.randn(4, widths[0], *positions)


def library_network(name):
    import timm
    import transformers

    if name == "bert":
        sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
        config = transformers.BertConfig(**sizes, num_attention_heads=2, num_labels=3, initializer_range=0.2)
        return transformers.BertForSequenceClassification(config), tiny.texts(4, 3)[0]
    if name == "convnext":
        model = timm.models.ConvNeXt(
            num_classes=3, depths=[1] * 4, dims=(8, 12, 12, 12), patch_size=2, ls_init_value=1.0
        )
        del model.stages[2:]
    elif name == "vit":
        model = timm.models.VisionTransformer(8, 4, embed_dim=16, depth=1, num_heads=2, num_classes=3)
    else:
        model = tiny.cnn()
        del model.layer3[0], model.layer4[0]
        model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(8, 3)
    return model, tiny.images(4, 3, size=8)[0]


def new_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, Residual)]


def scores(model, x):
    return tiny.logits(bind(model, x).run(model))


def assert_learns(model, x):
    (layer,) = new_layers(model)
    target = torch.arange(4) % 3
    loss = nn.functional.cross_entropy(scores(model, x), target)
    gradients = torch.autograd.grad(loss, list(layer.parameters()))
    size = sum(gradient.square().sum() for gradient in gradients)
    assert size > 0
    with torch.no_grad():
        for parameter, gradient in zip(layer.parameters(), gradients, strict=True):
            parameter -= gradient * min(1e-3 / size, 0.1 / size.sqrt())
        assert nn.functional.cross_entropy(scores(model, x), target) < loss


@pytest.mark.parametrize("which", [*range(10), "resnet", "convnext", "vit", "bert"])
def test_every_place_is_equal_at_first_and_learns(which):
    model, x = random_network(which) if isinstance(which, int) else library_network(which)
    expected = tiny.logits(tiny.run(model.eval(), x))
    survey = Survey(model, bind(model, x))
    valid = places(survey, list(survey.points))
    if isinstance(which, int):
        assert len(valid) == 2 * (len(list(model.modules())) - 1)
    assert len(valid) > (5 if isinstance(which, int) else 40)
    for place in valid:
        grown = lx.insert_layer(model, place, x)
        assert torch.equal(tiny.logits(tiny.run(grown, x)), expected), place
        assert set(dict(model.named_modules())) < set(dict(grown.named_modules()))
        assert_learns(grown, x)
    assert not new_layers(model)


def randomised(model):
    for layer in new_layers(model):
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("after", [None, "0", "0.1", "1:input", "1"])
def test_the_layer_runs_once_where_it_was_asked_for(after):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.Tanh()), nn.Linear(5, 2))
    x = torch.randn(6, 4)
    grown = randomised(lx.insert_layer(model, after, x))
    (layer,) = new_layers(grown)
    steps = list(model)
    steps.insert({None: 0, "1": 2}.get(after, 1), layer)
    assert torch.equal(grown(x), nn.Sequential(*steps)(x))
    assert len(grown) == len(grown[0]) == 2
    h = torch.randn(6, layer.branch[0].in_features)
    assert not torch.allclose(layer(h) + layer(-h), 2 * layer(0 * h), atol=1e-3)  # as an affine layer would give


@pytest.mark.parametrize(
    ("model", "small", "large"),
    [
        (lambda: nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU()), (3, 2, 9), (1, 2, 14)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU()), (3, 2, 6, 6), (1, 2, 9, 7)),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), (3, 5, 2), (1, 8, 2)),
        (lambda: nn.Sequential(nn.Linear(2, 1), nn.Flatten(0)), (3, 2), (7, 2)),
    ],
)
@pytest.mark.parametrize("after", [None, "1"])
def test_other_sizes_work_in_double_precision(model, small, large, after):
    model, x = model().double(), torch.randn(large).double()
    assert torch.equal(lx.insert_layer(model, after, torch.randn(small).double())(x), model(x))


def test_torch_transformer_keeps_its_fast_path():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 3)).eval()
    x = torch.randn(4, 5, 16)
    assert torch.equal(tiny.run(lx.insert_layer(model, "0", x), x), tiny.run(model, x))
    with pytest.raises(lx.ExtendError, match="never runs"):  # the fused kernel would skip it
        lx.insert_layer(model, "0.linear1", x)


@pytest.mark.parametrize("zero", [False, True])
def test_own_block_learns_even_if_it_starts_at_zero(zero):
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 32))
    if zero:
        nn.init.zeros_(block[1].weight), nn.init.zeros_(block[1].bias)
    model, x = tiny.mlp().eval(), tiny.blobs(4, 3)[0]
    before = copy.deepcopy(block.state_dict())
    grown = lx.insert_layer(model, "0", x, block)
    assert torch.equal(grown(x), model(x))
    assert_learns(grown, x)
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.ignored, self.unused, self.last = (nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        self.ignored(x)
        return self.last(self.twice(self.twice(self.first(x))))


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ("twice", "runs 2 times"),
        ("ignored", "does not lead"),
        ("unused", "never runs"),
        ("", "whole model"),
        (3, "name"),
    ],
)
def test_a_bad_place_lists_the_good_ones(after, cause):
    with pytest.raises(lx.ExtendError, match=f"{cause}.* 'first', 'last'"):
        lx.insert_layer(Awkward(), after, torch.randn(3, 4))


def test_token_ids_take_no_layer():
    with pytest.raises(lx.ExtendError, match="no floating-point.*'bert.embeddings'.*'bert.encoder.layer.1'"):
        lx.insert_layer(tiny.bert(), None, tiny.texts(4, 3)[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"after": "nine"}, "no layer 'nine'"),
        ({"block": nn.Linear(32, 5)}, r"returned \(4, 5\)"),
        ({"block": nn.Linear(5, 32)}, "it raised"),
        ({"example": torch.full((4, 8), torch.nan)}, "not finite"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(lx.ExtendError, match=cause):
        lx.insert_layer(tiny.mlp(), **{"after": "0", "example": torch.randn(4, 8)} | options)


@pytest.mark.parametrize(("name", "after"), [("resnet", "layer1"), ("bert", "bert.encoder.layer.0"), ("bare", None)])
def test_copies_pickles_and_exports(name, after):
    model, x = (nn.Linear(4, 2), torch.randn(3, 4)) if name == "bare" else library_network(name)
    with torch.inference_mode():
        grown = lx.insert_layer(model, after, x)
    expected = scores(randomised(grown), x)
    assert not torch.allclose(expected, scores(model.eval(), x))
    inputs = bind(grown, x)
    torch.export.save(torch.export.export(grown, inputs.args, inputs.kwargs, strict=False), file := io.BytesIO())
    copies = [copy.deepcopy(grown), pickle.loads(pickle.dumps(grown)), torch.export.load(file).module()]
    randomised(grown)
    for other in copies:
        torch.testing.assert_close(tiny.logits(inputs.run(other)), expected)
