"""Frozen work runs in the quickest pieces, with the result of whole batches."""

import itertools
import tempfile

import pytest
import timm
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import lightning_extend as lx
from lightning_extend.activations import rowwise
from lightning_extend.graph.products import quick
from tests import tiny
from tests.activations.fits import TAP, Reads, Unmasked, agree, fit, padded


def shapes_into(layer):
    seen = []
    layer.register_forward_pre_hook(lambda layer, args: seen.append(args[0].shape))
    return seen


def mostly_padding(n=96):
    x, y = tiny.texts(n, 3, length=12)
    x = {name: nn.functional.pad(value, (0, 52)) for name, value in x.items()}
    x["input_ids"][::32], x["attention_mask"][::32] = 5, 1
    return x, y


@pytest.mark.parametrize("extension", [lx.Head(TAP), lx.Head(TAP, [8]), lx.Branch(TAP), lx.LoRA()])
def test_padding_is_not_computed(extension):
    base, (x, y) = tiny.bert().eval(), mostly_padding()
    plain = fit(base, tiny.loader(x, y), cache=False, extension=extension)
    seen = shapes_into(base.bert.embeddings.word_embeddings)
    cut = fit(base, tiny.loader(x, y), extension=extension)
    assert sum(shape.numel() for shape in seen if shape[0] > 3) < 96 * 64 / 4 and agree(plain, cut, x, 2e-2)


@pytest.mark.parametrize("options", [{}, {"solver": "gradient"}, {"extension": lx.LoRA()}])
def test_a_class_per_token_is_the_same_without_the_padding(options):
    base, (x, _) = tiny.bert(head="TokenClassification").eval(), mostly_padding()
    scores = []
    for cache in ("auto", False):
        torch.manual_seed(0)
        module = lx.AddClasses(base, ["d"], cache=cache, **options)
        tiny.trainer(max_epochs=2).fit(module, tiny.loader(x, x["input_ids"] % 4))
        scores.append(tiny.run(module, x)[x["attention_mask"].bool()])
    assert torch.allclose(*scores, atol=2e-2)


class Peaks(Unmasked):
    """Any padding at all counts, and more of it changes nothing."""

    def forward(self, input_ids, attention_mask):
        return self.head(self.words(input_ids).amax(1))


class Pairs(Unmasked):
    """Needs an even length."""

    def forward(self, input_ids, attention_mask):
        pairs = (self.words(input_ids) * attention_mask[..., None]).unflatten(1, (-1, 2))
        return self.head(pairs.sum((1, 2)))


@pytest.mark.parametrize("make", [Peaks, Pairs])
def test_a_base_that_needs_its_padding_keeps_it(make):
    base, (x, y) = make().eval(), mostly_padding()
    x["input_ids"][0, 4:], x["attention_mask"][0, 4:] = 0, 0
    x["input_ids"][1, :13], x["attention_mask"][1, :13] = 7, 1
    assert agree(fit(base, tiny.loader(x, y), cache=False), fit(base, tiny.loader(x, y)), x)


class TwoTexts(Unmasked):
    def forward(self, input_ids, attention_mask, reply):
        text = (self.words(input_ids) * attention_mask[..., None]).sum(1)
        return self.head(text + (self.words(reply) * (reply != 0)[..., None]).sum(1))


def test_a_second_text_keeps_its_own_length():
    base, (x, y) = TwoTexts().eval(), mostly_padding()
    x["reply"] = torch.randint(1, 64, (96, 64)) * (torch.arange(64) < torch.arange(96)[:, None] // 2 + 1)
    assert agree(fit(base, tiny.loader(x, y), cache=False), fit(base, tiny.loader(x, y)), x)


class Encoder(Unmasked):
    """Its layers pass nested tensors, which are as long as the batch's longest row."""

    def __init__(self):
        super().__init__()
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.stack(self.words(input_ids), src_key_padding_mask=attention_mask == 0)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("extension", [lx.Head("stack.layers.0"), lx.Branch("stack.layers.0"), lx.LoRA(), lx.Adapter()])
def test_nested_tokens_do_not_depend_on_their_batch(extension):
    base, (x, y) = Encoder().eval(), mostly_padding()
    plain, cached = (fit(base, tiny.loader(x, y), cache=cache, extension=extension) for cache in (False, "auto"))
    short = tiny.run(cached, {name: value[1:4] for name, value in x.items()}).new
    assert agree(plain, cached, x, 2e-2) and torch.allclose(short, tiny.run(cached, x).new[1:4], atol=1e-3)


def library_model(name, **options):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes, intermediate_size=32, num_labels=3, **options)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def test_a_base_that_changes_itself_on_a_short_text_is_given_none():
    base, (x, y) = library_model("big_bird", block_size=2, num_random_blocks=1), mostly_padding(32)
    assert torch.equal(tiny.run(fit(base, tiny.loader(x, y)), x).old.logits, tiny.run(base, x).logits)


def test_a_base_that_pads_for_itself():
    base, (train, x) = library_model("longformer", attention_window=8), padded(left=False)
    modules = [fit(base, train, epochs=1, cache=cache, extension=lx.LoRA()) for cache in (False, "auto")]
    assert agree(*modules, x, 2e-2)


def test_a_decoder_that_looks_for_its_last_token_runs_once():
    base, (train, x) = library_model("gpt2"), padded(left=False)
    plain, seen = fit(base, train, cache=False), tiny.rows_seen(base, "transformer.wte")
    cached = fit(base, train)
    assert sum(seen) < 96 + 60 and agree(plain, cached, x)


def test_mixed_precision_does_not_hide_that_padding_matters():
    class Slightly(Unmasked):
        def forward(self, input_ids, attention_mask):
            return self.head(self.words(input_ids[:, 0]) + input_ids.shape[1] / 4000)

    base, (x, y) = Slightly().eval(), mostly_padding()
    widths = set()
    base.register_forward_pre_hook(lambda m, a, k: widths.add(k["input_ids"].shape), with_kwargs=True)
    fit(base, tiny.loader(x, y), trainer={"precision": "bf16-mixed"})
    assert {width for rows, width in widths if rows > 3} == {64}


class Stream(IterableDataset):
    def __init__(self, again):
        self.again, self.rows = again, iter(zip(*tiny.blobs(640, 3), strict=True))

    def __iter__(self):
        return ((torch.randn(8), i % 3) for i in itertools.count()) if self.again else self.rows


def test_a_stream_that_can_be_read_only_once_is_refused():
    with pytest.raises(lx.ExtendError, match="read only once"):
        fit(tiny.mlp().eval(), DataLoader(Stream(again=False), 32))


def test_an_endless_stream_takes_no_disk(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: pytest.fail("wrote to disk"))
    module = fit(tiny.mlp().eval(), DataLoader(Stream(again=True), 32), memory=1e-5, trainer={"max_steps": 30})
    assert module.global_step == 30


class Views(nn.Module):
    """Fails on channels-last maps."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize(("make", "first"), [(tiny.cnn, "conv1"), (Views, "conv")])
def test_large_batches_of_images_run_once_and_in_pieces(make, first, monkeypatch):
    monkeypatch.setattr(rowwise, "PIECE", 10 * 3 * 16 * 16)
    base, (x, y) = make().eval(), tiny.images(256, 3)
    plain, seen = fit(base, tiny.loader(x, y), cache=False), tiny.rows_seen(base, first)
    pieces = fit(base, tiny.loader(x, y))
    assert max(seen) <= 10 and sum(seen) < 256 + 60 and agree(plain, pieces, x)


def test_quick_products_give_the_plain_values_and_gradients():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Linear(256, 256, bias=False))
    x = torch.randn(4, 32, 256, requires_grad=True)
    model[0].requires_grad_(False)
    plain = model(x)
    with quick([model[0], model[2]]):
        result, steps = model(x), model[0](x).grad_fn.next_functions
    assert "Frozen" in type(steps[0][0]).__name__ and "forward" not in vars(model[0])
    gradients = [torch.autograd.grad(y.square().sum(), (x, model[2].weight)) for y in (plain, result)]
    torch.testing.assert_close((result, *gradients[1]), (plain, *gradients[0]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_wide_adapters_learn_the_same_with_quick_products(checkpointing):
    base, (x, y) = timm.models.VisionTransformer(16, 4, embed_dim=128, depth=3, num_heads=2), tiny.images(64, 3)
    base.set_grad_checkpointing(checkpointing)
    modules = [fit(base, tiny.loader(x, y), epochs=2, cache=c, extension=lx.LoRA()) for c in (False, "auto")]
    assert agree(*modules, x, 2e-2)


def test_a_resumed_run_has_the_same_bits_at_any_padding():
    base, (train, x) = tiny.bert().eval(), padded(left=False)
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole = fit(base, train, trainer={"callbacks": [saver], "enable_checkpointing": True})
    resumed = lx.AddOutput(base, 3, "multiclass", extension=lx.Head(hidden=[8]))
    tiny.trainer(max_epochs=4).fit(resumed, train, ckpt_path="saved/epoch=1.ckpt")
    assert agree(whole, resumed, x, 0)


@pytest.mark.parametrize(
    ("noise", "options", "most"),
    [(0.1, {}, 4 * 640 + 64), (0, {"max_steps": 2}, 256 + 64), (0, {"limit_train_batches": 1}, 2 * 4 * 32)],
)
def test_no_work_is_done_ahead_that_training_would_not_use(noise, options, most):
    base = tiny.mlp().eval()
    seen = tiny.rows_seen(base, "0")
    fit(base, DataLoader(Reads(noise), 32, shuffle=True), trainer=options)
    assert sum(size for size in seen if size > 3) <= most
