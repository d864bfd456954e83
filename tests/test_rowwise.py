"""Frozen work runs in the quickest pieces, with the result of whole batches, and a step never waits for a card."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_utilities import apply_to_collection
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.graph import rowwise
from lightning_extend.graph.products import QuickProducts
from tests import tiny
from tests.test_cache import TAP, Reads, Unmasked, agree, counted, fit, padded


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


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_a_class_per_token_is_the_same_without_the_padding(solver):
    base, (x, _) = tiny.bert(head="TokenClassification").eval(), mostly_padding()
    scores = []
    for cache in ("auto", False):
        module = lx.AddClasses(base, ["d"], solver=solver, cache=cache)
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
    plain, seen = fit(base, tiny.loader(x, y), cache=False), counted(base, first)
    pieces = fit(base, tiny.loader(x, y))
    assert max(seen) <= 10 and sum(seen) < 256 + 60 and agree(plain, pieces, x)


class Fused(nn.Module):
    """torch's fused encoder gives zeros at padding and its plain path does not, so this mean tells them apart."""

    def __init__(self):
        super().__init__()
        self.words, self.wide, self.head = nn.Embedding(64, 256), nn.Linear(256, 256), nn.Linear(256, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 2, 16, batch_first=True), 1)

    def forward(self, ids):
        tokens = self.encoder(self.wide(self.words(ids)), src_key_padding_mask=ids == 0)
        return self.head(tokens.sum(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_quick_products_give_the_plain_result():
    base, ids = Fused().eval(), tiny.texts(32, 3)[0]["input_ids"]
    with QuickProducts() as mode:
        quick = tiny.run(base, ids)
    assert mode.used and torch.allclose(quick, tiny.run(base, ids), atol=1e-4)


def test_gradients_pass_through_quick_products():
    layer, x = nn.Linear(256, 256), torch.randn(128, 256, requires_grad=True)
    with QuickProducts() as mode:
        total = layer(x).sum()
    assert mode.used and torch.allclose(torch.autograd.grad(total, x)[0], layer.weight.sum(0), atol=1e-5)


def test_a_resumed_run_has_the_same_bits_at_any_padding():
    base, (train, x) = tiny.bert().eval(), padded(left=False)
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    whole = fit(base, train, trainer={"callbacks": [saver], "enable_checkpointing": True})
    resumed = lx.AddOutput(base, 3, "multiclass", extension=lx.Head(hidden=[8]))
    tiny.trainer(max_epochs=4).fit(resumed, train, ckpt_path="saved/epoch=1.ckpt")
    assert agree(whole, resumed, x, 0)


@pytest.mark.parametrize(
    ("noise", "options", "most"),
    [(0.1, {}, 4 * 640 + 64), (0, {"max_steps": 2}, 256 + 64), (0, {"limit_train_batches": 1}, 5 * 32)],
)
def test_no_work_is_done_ahead_that_training_would_not_use(noise, options, most):
    base = tiny.mlp().eval()
    seen = counted(base, "0")
    fit(base, DataLoader(Reads(noise), 32, shuffle=True), trainer=options)
    assert sum(size for size in seen if size > 3) <= most


@pytest.fixture
def card(monkeypatch):
    """The transfer makes a copy, as it does for a GPU. Returns the copies."""
    copies = []

    def move(batch, device):
        return apply_to_collection(batch, torch.Tensor, lambda x: copies.append(x.clone()) or copies[-1])

    monkeypatch.setattr("lightning.pytorch.core.hooks.move_data_to_device", move)
    return copies


def test_a_batch_edited_after_its_transfer_is_not_taken_for_the_original(card):
    class Scaling(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch[0].mul_(1 + trainer.current_epoch)

    base, train = tiny.mlp().eval(), DataLoader(Reads(), 32)
    modules = [fit(base, train, cache=cache, trainer={"callbacks": [Scaling()]}) for cache in ("auto", False)]
    assert card and agree(*modules, torch.randn(9, 8))


class Waits(TorchFunctionMode, L.Callback):
    """Notes each read into Python, during a step, of a tensor that derives from the card's."""

    READS = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "unique", "__bool__", "__float__", "__int__"})

    def __init__(self, card):
        super().__init__()
        self.card, self.reads = card, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, held = function(*args, **kwargs or {}), set(map(id, self.card))
        if any(id(x) in held for x in torch.utils._pytree.tree_leaves((args, kwargs))):
            self.reads += [function.__name__] * (function.__name__ in self.READS)
            self.card += [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result

    def on_train_batch_start(self, trainer, module, batch, index):
        self.card += module.parameters()
        self.__enter__()

    def on_before_backward(self, trainer, module, loss):
        self.__exit__(None, None, None)


@pytest.mark.parametrize(
    "make",
    [
        lambda base: lx.AddOutput(base, 4, "multiclass", extension=lx.Head(hidden=[8])),
        lambda base: lx.AddOutput(base, 4, "multiclass", extension=lx.SideNetwork()),
        lambda base: lx.AddClasses(base, ["d"], extension=lx.LoRA()),
        lambda base: lx.AddLayer(tiny.vit(4), after="blocks.1", force=True, distill=1.0),
    ],
)
def test_a_training_step_reads_nothing_back_from_the_card(make, card):
    waits = Waits(card)
    tiny.trainer(max_epochs=2, callbacks=[waits]).fit(make(tiny.vit().eval()), tiny.loader(*tiny.images(32, 4), 16))
    assert waits.reads == []


def test_a_batch_that_a_hook_may_edit_on_the_card_is_read_back(card):
    class Hooked(lx.AddOutput):
        def on_after_batch_transfer(self, batch, index):
            return batch

    waits, module = Waits(card), Hooked(tiny.mlp(), 3, "multiclass", extension=lx.Head(hidden=[8]))
    tiny.trainer(callbacks=[waits]).fit(module, DataLoader(Reads(), 320))
    assert "numpy" in waits.reads
