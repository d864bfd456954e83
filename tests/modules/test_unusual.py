"""Models, loaders and Trainer settings off the usual path."""

import lightning as L
import numpy as np
import pytest
import torch
import torchvision
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

import lightning_extend as lx
from tests import tiny


def fitted(base, train, val=None, trainer=None, **options):
    module = lx.AddClasses(base, ["d"], **options)
    tiny.trainer(**trainer or {}).fit(module, train, val)
    return module


def accuracy(module, x, y):
    return (tiny.run(module, x).argmax(1) == y).float().mean()


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny.bert()

    def forward(self, input_ids, **rest):
        return self.inner(input_ids, **rest)


def test_inputs_that_pass_through_kwargs_and_a_call_with_labels():
    base, (x, y) = Passing().eval(), tiny.texts(40, 4)
    module = fitted(base, train := tiny.loader(x, y, 40), old_traffic={name: value[y < 3] for name, value in x.items()})
    predicted = tiny.trainer().predict(module, train)[0]
    assert torch.equal(predicted[:, :3], tiny.run(base, x).logits)
    assert torch.equal(module(**x, labels=y), predicted)


def test_a_gpt_classifier_gets_the_token_that_it_scores():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, num_labels=3, pad_token_id=0)
    base, (x, y) = transformers.GPT2ForSequenceClassification(config).eval(), tiny.texts(80, 4)
    module = fitted(base, tiny.loader(x, y))
    last = tiny.run(base.transformer, x).last_hidden_state[torch.arange(80), x["attention_mask"].sum(1) - 1]
    weight, bias = module.extension.rows()
    assert torch.allclose(module(x["input_ids"])[:, 3:], last @ weight.T + bias, atol=1e-4)


class Hooked(nn.Module):
    """Reads a layer through a closure, scales its input in place, and squeezes."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.seen = nn.Linear(8, 16), nn.Linear(16, 3), {}
        self.body.register_forward_hook(lambda layer, args, output: self.seen.update(hidden=output))

    def forward(self, x, lengths=None):
        assert lengths is None or len(lengths) == len(x)
        self.body(x.div_(2))
        return self.head(self.seen["hidden"][..., None].squeeze()).log_softmax(1)


@pytest.mark.parametrize("options", [{}, {"solver": "gradient"}, {"extension": lx.Branch("body")}])
def test_a_closure_an_edited_input_a_list_and_a_squeeze(options):
    base, (x, y) = Hooked().eval(), tiny.blobs(65, 4)

    def collate(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return (inputs, [8] * len(rows)), labels

    train = DataLoader(TensorDataset(x, y), 4, drop_last=True, collate_fn=collate)
    module = fitted(base, train, trainer={"max_epochs": 8}, **options)
    assert base.seen == {}
    assert torch.equal(module(x.clone())[:, :3], tiny.run(base, x.clone()))
    assert ((module(x.clone()).argmax(1) == 3) == (y == 3)).float().mean() > 0.9


class Whole(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch["x"])


def test_a_base_that_takes_the_batch_whole(base):
    base, (x, y) = Whole(base), tiny.blobs(40, 4)
    with pytest.raises(lx.ExtendError, match=r"ModelIO\(inputs"):
        fitted(base, tiny.loader({"x": x}, y))
    module = fitted(base, tiny.loader({"x": x}, y), io=lx.ModelIO(inputs=lambda batch: (batch,)))
    assert torch.equal(module.export()({"x": x})[:, :3], base({"x": x}))


def test_a_lightning_base_knows_its_device():
    class Own(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = tiny.mlp()

        def forward(self, x):
            return self.net(x)

    module = fitted(Own(), tiny.loader(*tiny.blobs(80, 4)))
    assert module.export().to("meta").base.device.type == module.to("meta").network.device.type == "meta"


def test_a_concatenated_map_is_not_taken_for_channels_last():
    base = torchvision.models.DenseNet(8, (2, 2), 16, num_classes=3)
    module = lx.AddOutput(
        base, np.int64(2), extension=lx.Head("features.denseblock1"), example=torch.randn(2, 3, 32, 32)
    )
    assert module.extension.out.in_features == 16 + 2 * 8


def test_refusals():
    with pytest.raises(lx.ExtendError, match="'0', '1' could be"):
        lx.widen(nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3)), 1)
    with pytest.raises(lx.ExtendError, match="TorchScript"):
        lx.AddClasses(torch.jit.trace(nn.Linear(8, 3), torch.randn(2, 8)), ["d"])


@pytest.mark.parametrize("options", [{}, {"solver": "gradient", "cache": "dataset"}])
def test_a_loaders_own_iterator_applies(base, options):
    class Restoring(DataLoader):
        def __iter__(self):
            return ((x - 100, y) for x, y in super().__iter__())

    x, y = tiny.blobs(160, 4)
    assert (
        accuracy(fitted(base, Restoring(TensorDataset(x + 100, y), 16), trainer={"max_epochs": 5}, **options), x, y)
        > 0.9
    )


def test_a_solved_fit_reads_the_rows_that_the_sampler_can_draw(base):
    data, x = TensorDataset(*tiny.blobs(200, 4)), torch.randn(9, 8)
    expected = fitted(base, DataLoader(Subset(data, range(120)), 32))(x)
    for sampler in (WeightedRandomSampler(torch.arange(200) < 120, 50), RandomSampler(range(120))):
        assert torch.equal(fitted(base, DataLoader(data, 32, sampler=sampler))(x), expected)


@pytest.mark.parametrize(
    ("trainer", "saver"),
    [
        ({"max_epochs": 10}, {"every_n_epochs": 2}),
        ({"max_epochs": 10}, {"every_n_train_steps": 10}),
        ({"max_steps": 100, "val_check_interval": 20, "check_val_every_n_epoch": None}, {"monitor": "val/loss"}),
    ],
)
def test_a_solved_fit_is_saved_at_any_interval(base, trainer, saver):
    saver, train, x = ModelCheckpoint(".", **saver), tiny.loader(*tiny.blobs(80, 4)), torch.randn(9, 8)
    module = fitted(base, train, train, trainer | {"callbacks": [saver], "enable_checkpointing": True})
    assert torch.equal(lx.load(saver.best_model_path, base)(x), module(x))


def test_fast_dev_run_on_sorted_data(base):
    x, y = tiny.blobs(2000, 4)
    assert (
        accuracy(fitted(base, tiny.loader(x[y.argsort()], y.sort().values), trainer={"fast_dev_run": True}), x, y) > 0.9
    )


def test_a_refused_fit_changes_nothing_and_a_loaded_module_keeps_its_budget(base):
    train, val, x = tiny.loader(*tiny.blobs(400, 4)), tiny.loader(*tiny.blobs(400, 4, seed=1)), torch.randn(9, 8)
    module = fitted(base, train, val, max_cannibalisation=0.05)
    before = module(x)
    for loaders in ((tiny.loader(*tiny.blobs(40, 3)), val), (tiny.loader(*tiny.blobs(40, 4, seed=5)),) * 2):
        with pytest.raises(lx.ExtendError):
            tiny.trainer().fit(module, *loaders)
        assert torch.equal(module(x), before)
    module.save("saved")
    tiny.trainer().fit(loaded := lx.load("saved", base), train, val)
    assert torch.equal(loaded(x), before)


@pytest.mark.parametrize("options", [{"trainable": "all"}, {"extension": lx.Adapter()}])
def test_an_interrupted_fit_leaves_a_model_that_serves(base, options):
    class Interrupt(L.Callback):
        def on_train_batch_end(self, *args):
            raise RuntimeError("stop")

    module, x = lx.AddClasses(base, ["d"], **options), torch.randn(9, 8)
    with pytest.raises(RuntimeError, match="stop"):
        tiny.trainer(callbacks=[Interrupt()]).fit(module, tiny.loader(*tiny.blobs(80, 4)))
    assert torch.equal(module(x), module(x)) and all(p.requires_grad for p in module.network.parameters())


def test_a_users_optimizer_at_an_ordinary_rate_learns_the_class(base):
    x, y = tiny.blobs(640, 4)
    module = fitted(base, tiny.loader(x, y), trainer={"max_epochs": 12}, optimizer=lambda p: torch.optim.AdamW(p, 1e-3))
    assert accuracy(module, x, y) > 0.9
