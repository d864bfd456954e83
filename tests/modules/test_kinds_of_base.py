"""A base may take its inputs and reach its layers in any way, or it is refused by name."""

import lightning as L
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extend as lx
from tests import tiny
from tests.classes import add_class
from tests.versions import needs_torchscript


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny.bert()

    def forward(self, input_ids, **rest):
        return self.inner(input_ids, **rest)


def test_inputs_that_pass_through_kwargs_and_a_call_with_labels():
    base, (x, y) = Passing().eval(), tiny.texts(40, 4)
    module = add_class(
        base, train := tiny.loader(x, y, 40), old_traffic={name: value[y < 3] for name, value in x.items()}
    )
    predicted = tiny.trainer().predict(module, train)[0]
    assert torch.equal(predicted[:, :3], tiny.run(base, x).logits)
    assert torch.equal(module(**x, labels=y), predicted)


def test_a_gpt_classifier_gets_the_token_that_it_scores():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, num_labels=3, pad_token_id=0)
    base, (x, y) = transformers.GPT2ForSequenceClassification(config).eval(), tiny.texts(80, 4)
    module = add_class(base, tiny.loader(x, y))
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
    module = add_class(base, train, trainer={"max_epochs": 8}, **options)
    assert base.seen == {}
    assert torch.equal(module(x.clone())[:, :3], tiny.run(base, x.clone()))
    assert ((module(x.clone()).argmax(1) == 3) == (y == 3)).float().mean() > 0.9


class Whole(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch["x"])


def test_a_base_that_takes_the_batch_whole(base):
    base, (x, y) = Whole(base), tiny.blobs(40, 4)
    with pytest.raises(lx.ExtendError, match=r"ModelIO\(inputs"):
        add_class(base, tiny.loader({"x": x}, y))
    module = add_class(base, tiny.loader({"x": x}, y), io=lx.ModelIO(inputs=lambda batch: (batch,)))
    assert torch.equal(module.export()({"x": x})[:, :3], base({"x": x}))


def test_a_lightning_base_knows_its_device():
    class Own(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = tiny.mlp()

        def forward(self, x):
            return self.net(x)

    module = add_class(Own(), tiny.loader(*tiny.blobs(80, 4)))
    assert module.export().to("meta").base.device.type == module.to("meta").network.device.type == "meta"


def test_refusals():
    with pytest.raises(lx.ExtendError, match="'0', '1' could be"):
        lx.widen(nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3)), 1)


@needs_torchscript
def test_a_torchscript_base_is_refused():
    with pytest.raises(lx.ExtendError, match="TorchScript"):
        lx.AddClasses(torch.jit.trace(nn.Linear(8, 3), torch.randn(2, 8)), ["d"])
