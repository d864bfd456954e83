"""Batches are hashed on the host, so that a step never waits for a card."""

import lightning as L
import pytest
import torch
import transformers
from lightning_utilities import apply_to_collection
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import lightning_extend as lx
from tests import tiny
from tests.activations.fits import Reads, agree, fit


@pytest.fixture
def card(monkeypatch):
    """The transfer makes a copy, as it does for a GPU. Returns the copies."""
    copies = []

    def move(batch, device):
        moved = apply_to_collection(batch, torch.Tensor, lambda x: copies.append(x.clone()) or copies[-1])
        if isinstance(batch, transformers.BatchEncoding):  # which moves in place
            batch.data, moved = dict(moved), batch
        return moved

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


def test_a_tokenizers_batch_is_hashed_on_the_host(card):
    (x, y), waits = tiny.texts(32, 3), Waits(card)
    train = DataLoader([0], None, collate_fn=lambda _: transformers.BatchEncoding(x | {"labels": y}))
    fit(tiny.bert().eval(), train, trainer={"callbacks": [waits]})
    assert card and waits.reads == []
