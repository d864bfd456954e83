"""LightningModules that know nothing of this package, for the drop-in callbacks."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from tests import tiny


def trunk(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.3))


def data(n=96, seed=0, **options):
    return tiny.loader(*tiny.blobs(n, 3, seed=seed), **options)


class TwoHeads(L.LightningModule):
    """``features(self, x)`` is what the old head reads. The loss and the weight decay pull on everything."""

    def __init__(self, features=None, **parts):
        super().__init__()
        self.features = features
        self.trunk, self.old_head = trunk(), nn.Linear(8, 3)
        self.new_head = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, x):
        h = self.features(self, x) if self.features else self.trunk(x)
        new = self.new_head(h)  # first, so that running early does not pass for a dependency
        return self.old_head(h), new

    def training_step(self, batch, batch_idx):
        return sum(F.cross_entropy(scores, batch[1]) for scores in self(batch[0]))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0])[1], batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2, weight_decay=0.1)


class Steps(L.LightningModule):
    """No forward, and a step with side effects."""

    configure_optimizers = TwoHeads.configure_optimizers

    def __init__(self):
        super().__init__()
        self.trunk, self.old_head, self.new_head, self.losses = trunk(), nn.Linear(8, 3), nn.Linear(8, 3), []
        self.first = state(self)

    def training_step(self, batch, batch_idx):
        h = self.trunk(batch[0])
        loss = F.cross_entropy(self.old_head(h) + self.new_head(h), batch[1])
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss


class Classifier(L.LightningModule):
    """``schedule(optimizer)`` gives a scheduler. The default rate is too low to converge."""

    def __init__(self, net=None, schedule=None, interval="epoch", lr=1e-4, optimizer=torch.optim.Adam):
        super().__init__()
        self.net = tiny.mlp() if net is None else net
        self.schedule, self.interval, self.lr, self.optimizer = schedule, interval, lr, optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log_dict({"val_accuracy": accuracy, "flat": 1.0}, sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), self.lr)
        if self.schedule is None:
            return optimizer
        scheduler = {"scheduler": self.schedule(optimizer), "interval": self.interval, "monitor": "flat"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def state(module):
    return {name: x.clone() for name, x in module.state_dict().items()}


def changed(before, module):
    return {name for name, x in module.state_dict().items() if not torch.equal(x, before[name])}
