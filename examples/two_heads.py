"""An ordinary LightningModule, which knows nothing of lightning_extend. two_heads.yaml adds the callbacks."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F


class TwoHeads(L.LightningModule):
    """A timm classifier with a second head on its features."""

    def __init__(self, base: nn.Module, classes: int):
        super().__init__()
        self.base = base.train()
        self.new_head = nn.Linear(base.num_features, classes)

    def forward(self, pixel_values):
        features = self.base.forward_head(self.base.forward_features(pixel_values), pre_logits=True)
        return self.base.get_classifier()(features), self.new_head(features)

    def training_step(self, batch):
        return F.cross_entropy(self(batch["pixel_values"])[1], batch["labels"])

    def validation_step(self, batch):
        right = self(batch["pixel_values"])[1].argmax(1) == batch["labels"]
        self.log("val/accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, weight_decay=0.05)
