"""A user's module with an old and a new head."""

import lightning as L
import torch
from torch import nn


class SharedTrunk(L.LightningModule):
    """With ``before``, the new head's gradient flows back through the trunk."""

    def __init__(self, trunk, old_head, new_head, before=None):
        super().__init__()
        self.trunk, self.old_head, self.new_head, self.before = trunk, old_head, new_head, before

    def forward(self, x):
        features = self.trunk(x)
        old = self.old_head(features)
        return {"old": old, "new": self.new_head(features if self.before is None else self.trunk(self.before(x)))}

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0])["new"], batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)
