"""LightningModules whose steps do more than call forward, each with the scores and target that its step really uses."""

from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.users import overlapping


def net(classes=4):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, classes))


class Stepping(L.LightningModule):
    """``scores(x)`` and ``labels(y)`` are what its loss is given, and ``batch(x, y)`` is what its loader gives."""

    def __init__(self, classes=4):
        super().__init__()
        self.net = net(classes)

    def forward(self, x):
        return self.net(x)

    def batch(self, x, y):
        return [x, y]

    def loader(self, x, y):
        batches = [self.batch(*rows) for rows in zip(x.split(32), y.split(32), strict=True)]
        return DataLoader(batches, None, collate_fn=lambda batch: batch)

    def scores(self, x):
        return self(x)

    def labels(self, y):
        return y

    def loss(self, batch):
        return F.cross_entropy(self.scores(batch[0]), self.labels(batch[1]))

    def truth(self, x, y):
        """The scores and labels of these rows, without the step."""
        with torch.no_grad():
            return self.scores(self.batch(x, y)[0]), y

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=32)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)


class Normalising(Stepping):
    def batch(self, x, y):
        return [200 + 10 * x, y]

    def scores(self, x):
        return self((x - 200) / 10)


class NormalisingInAHook(Normalising):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [(batch[0] - 200) / 10, *batch[1:]]

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Embedding(Stepping):
    """Its forward gives features, and the steps add the head."""

    def forward(self, x):
        return self.net[1](self.net[0](x))

    def scores(self, x):
        return self.net[2](self(x))


class OnlyAccuracy(Embedding):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("accuracy", (self.scores(batch[0]).argmax(1) == batch[1]).float().mean())

    test_step = validation_step


class Joining(Stepping):
    """No layer returns its scores."""

    def __init__(self, classes=4):
        super().__init__(classes - 1)
        self.last = nn.Linear(8, 1)

    def scores(self, x):
        return torch.cat([self(x), self.last(x)], 1)


class Tempering(Stepping):
    def __init__(self, classes=4):
        super().__init__(classes)
        self.temperature = nn.Parameter(torch.ones(()))

    def scores(self, x):
        return self(x) / self.temperature


class Prompting(Stepping):
    """All that learns lies before its first layer."""

    def __init__(self, classes=4):
        super().__init__(classes)
        self.net.requires_grad_(False)
        self.prompt = nn.Parameter(torch.zeros(8))

    def scores(self, x):
        return self(x + self.prompt)


class CountingFromOne(Stepping):
    def batch(self, x, y):
        return [x, y + 1]

    def labels(self, y):
        return y - 1


class LogSoftmax(Stepping):
    def loss(self, batch):
        return F.nll_loss(self(batch[0]).log_softmax(1), batch[1])


class Indexed(Stepping):
    def batch(self, x, y):
        return [x, y, torch.arange(len(y))]


class Keyed(Stepping):
    def batch(self, x, y):
        return {"group": 1 - y % 2, "image": x, "target": y, "path": ["a.png"] * len(y)}

    def loss(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["target"])

    def truth(self, x, y):
        return self(x).detach(), y


@dataclass
class Photos:
    pixels: torch.Tensor
    kinds: torch.Tensor


class Boxed(Keyed):
    def batch(self, x, y):
        return Photos(x, y)

    def loss(self, batch):
        return F.cross_entropy(self(batch.pixels), batch.kinds)


KINDS = [Normalising, NormalisingInAHook, Embedding, OnlyAccuracy, Joining, Tempering, Prompting, CountingFromOne]
KINDS += [LogSoftmax, Indexed, Keyed, Boxed]
TRAIN, VAL = overlapping(128), overlapping(99, seed=1)

TOKENS = (torch.arange(8) + torch.randint(30, (64, 1), generator=torch.Generator().manual_seed(0))) % 30


def llama():
    import transformers

    sizes = {"vocab_size": 30, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


class Language(L.LightningModule):
    """Learns to count. ``style`` is where its labels are shifted."""

    def __init__(self, style, lr=1e-2):
        super().__init__()
        self.model, self.style, self.lr = llama(), style, lr

    def training_step(self, batch):
        ids = batch["input_ids"]
        if self.style == "in the model":
            return self.model(**batch).loss
        if self.style == "before the model":
            return F.cross_entropy(self.model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        return F.cross_entropy(self.model(ids).logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def sentences():
    return DataLoader([{"input_ids": row, "labels": row} for row in TOKENS], 16)


def next_token_accuracy(model):
    with torch.no_grad():
        return float((model(TOKENS).logits[:, :-1].argmax(-1) == TOKENS[:, 1:]).double().mean())
