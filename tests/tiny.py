"""Tiny models, learnable data and a quiet Trainer."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(**{"max_epochs": 1, "accelerator": "cpu", "enable_model_summary": False} | quiet | options)


def loader(x, y, batch_size=32, **options):
    if isinstance(x, dict):
        rows = [{key: value[i] for key, value in x.items()} | {"labels": y[i]} for i in range(len(y))]
        return DataLoader(rows, batch_size, **options)
    return DataLoader(TensorDataset(x, y), batch_size, **options)


def run(model, x):
    with torch.no_grad():
        return model(**x) if isinstance(x, dict) else model(x)


def accuracy(model, x, y):
    return (run(model, x).argmax(-1) == y).float().mean()


def rows_seen(base, layer):
    """A list that grows by each batch's size at that layer, in every copy of the base."""
    seen = []
    base.get_submodule(layer).register_forward_hook(lambda layer, args, output: seen.append(len(output)))
    return seen


def logits(output):
    return getattr(output, "logits", output)


def blobs(n, classes, width=8, seed=0):
    """Vectors around one centre per class. The centres are the same for every seed."""
    centres = 2 * torch.randn(64, width, generator=torch.Generator().manual_seed(99))
    y = torch.arange(n) % classes
    return centres[y] + 0.6 * torch.randn(n, width, generator=torch.Generator().manual_seed(seed)), y


def images(n, classes, size=16, seed=0):
    """Noisy images whose colour gives the class."""
    colours, y = blobs(n, classes, 3, seed)
    noise = torch.randn(n, 3, size, size, generator=torch.Generator().manual_seed(seed))
    return colours[..., None, None] + 0.5 * noise, y


def texts(n, classes, length=12, seed=0):
    """Right-padded token ids; each class draws from five words of its own."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % classes
    mask = (torch.arange(length) < torch.randint(4, length + 1, (n, 1), generator=generator)).long()
    ids = 5 + 5 * y[:, None] + torch.randint(5, (n, length), generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}, y


def mlp(classes=3, width=8):
    layers = [nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(32, 16)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(16, classes))


def cnn(classes=3):
    import timm

    options = {"block": timm.models.resnet.BasicBlock, "layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)}
    return timm.models.ResNet(**options, stem_width=8, stem_type="deep", num_classes=classes, zero_init_last=False)


def vit(classes=3):
    import timm

    return timm.models.VisionTransformer(16, 4, embed_dim=16, depth=3, num_heads=2, num_classes=classes)


def bert(classes=3, head="SequenceClassification"):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 3, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, num_labels=classes, initializer_range=0.2)
    return getattr(transformers, f"BertFor{head}")(config)


def trained(model, x, y, steps=60):
    """The model after a short full-batch training, in eval mode."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(model(**x) if isinstance(x, dict) else model(x)), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def trained_mlp(steps=60):
    """The usual base, which knows the first three blobs."""
    return trained(mlp(), *blobs(90, 3), steps=steps)


FAMILIES = {"mlp": (mlp, blobs), "cnn": (cnn, images), "vit": (vit, images), "bert": (bert, texts)}
