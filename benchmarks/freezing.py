"""A pretrained network gains a second head. Do its old outputs survive each way of freezing?

python -m benchmarks.freezing DATA
"""

import argparse
import copy
import io
import zipfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extend as lx
from examples.two_heads import TwoHeads

from .common import RESNET, SST2, imagenet_input, read_texts

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

WAYS = {
    "requires_grad_(False)": lambda base: base.requires_grad_(False),
    "BaseFinetuning.freeze": BaseFinetuning.freeze,
    "BaseFinetuning.freeze(train_bn=False)": lambda base: BaseFinetuning.freeze(base, train_bn=False),
    "requires_grad_(False).eval()": lambda base: base.requires_grad_(False).eval(),
    "GraphFreeze": None,
}


class TextHeads(TwoHeads):
    def __init__(self, base):
        L.LightningModule.__init__(self)
        self.base, self.new_head = base.train(), nn.Linear(base.config.dim, 2)

    def forward(self, input_ids, attention_mask):
        output = self.base(input_ids, attention_mask, output_hidden_states=True)
        mask = attention_mask[..., None]
        return output.logits, self.new_head((output.hidden_states[3] * mask).sum(1) / mask.sum(1))

    def training_step(self, batch):
        return F.cross_entropy(self(batch["input_ids"], batch["attention_mask"])[1], batch["labels"])


def flowers(data, split, size=128):
    with zipfile.ZipFile(data / "flowers.zip") as archive:
        paths = sorted(name for name in archive.namelist() if f"/{split}/" in name and name.endswith(".jpg"))
        images = np.stack([Image.open(io.BytesIO(archive.read(path))).convert("RGB") for path in paths])
    labels = np.unique([path.split("/")[-2] for path in paths], return_inverse=True)[1]
    pixels = imagenet_input(torch.from_numpy(images).permute(0, 3, 1, 2), size)
    return [{"pixel_values": x, "labels": int(y)} for x, y in zip(pixels, labels, strict=True)]


def reviews(data):
    from transformers import AutoTokenizer

    texts = [text for name in ("dvd", "kitchen") for text in read_texts(data / "reviews" / f"{name}.csv")[0][:128]]
    tokens = AutoTokenizer.from_pretrained(SST2)(
        texts, max_length=32, truncation=True, padding=True, return_tensors="pt"
    )
    rows = [{key: tokens[key][i] for key in ("input_ids", "attention_mask")} | {"labels": i // 128} for i in range(256)]
    return [row for i, row in enumerate(rows) if i % 4], rows[::4]


def outputs(module, rows):
    batch = next(iter(DataLoader(rows, len(rows))))
    labels = batch.pop("labels")
    with torch.no_grad():
        return *copy.deepcopy(module).eval()(**batch), labels


def run(name, module, freeze, protect, train, test, before):
    if freeze is not None:
        freeze(module.base)
    callbacks = [] if freeze else [lx.GraphFreeze(protect)]
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, limit_val_batches=0, **QUIET)
    trainer.fit(module, DataLoader(train, 16, shuffle=True))
    old, new, labels = outputs(module, test)
    learning = sum(p.numel() for p in module.parameters() if p.requires_grad)
    print(
        f"| {name} | bit-equal {torch.equal(old, before)} | max change {(old - before).abs().max():.3g} "
        f"| top class changed {(old.argmax(1) != before.argmax(1)).float().mean():.1%} "
        f"| new head {(new.argmax(1) == labels).float().mean():.1%} | {learning:,} learn |"
    )


if __name__ == "__main__":
    import timm
    from transformers import AutoModelForSequenceClassification

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    torch.manual_seed(0)
    module, train, test = (
        TwoHeads(timm.create_model(RESNET, pretrained=True), 5),
        flowers(data, "train"),
        flowers(data, "test"),
    )
    before = outputs(module, test)[0]
    for name, freeze in WAYS.items():
        torch.manual_seed(0)
        run(f"ResNet-18, {name}", copy.deepcopy(module), freeze, "base.fc", train, test, before)
    module, (train, test) = TextHeads(AutoModelForSequenceClassification.from_pretrained(SST2)), reviews(data)
    run("DistilBERT, GraphFreeze", module, None, "base.classifier", train, test, outputs(module, test)[0])
