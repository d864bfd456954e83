"""Tiny saved models, and the tables and image folders that they read."""

import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from tests import tiny

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 220, 30), (20, 210, 220), (210, 30, 220), (250, 140, 0)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(59))]


def sentences(kind, n, seed=0):
    """Texts drawn from five words that belong to that kind."""
    rng = random.Random(1000 * seed + kind)
    return [" ".join(f"w{5 * kind + rng.randrange(5)}" for _ in range(rng.randint(5, 10))) for _ in range(n)]


def write_table(path, rows, header=("text", "label")):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def text_rows(names, n, seed=0):
    return [(text, name) for kind, name in enumerate(names) for text in sentences(kind, n, seed)]


def bert_tokenizer():
    """Transformers 4 and 5 take a vocabulary in different ways, but read the same file."""
    from transformers import BertTokenizerFast

    with TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS) + "\n")
        return BertTokenizerFast.from_pretrained(folder)


def save_text_model(folder, names):
    """A trained BERT classifier of the first kinds of sentence, with its tokenizer."""
    torch.manual_seed(0)
    tokenizer = bert_tokenizer()
    model = tiny.bert(len(names))
    model.config.id2label, model.config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    texts, labels = zip(*text_rows(names, 12, seed=9), strict=True)
    x = dict(tokenizer(list(texts), padding=True, return_tensors="pt"))
    tiny.trained(model, x, torch.tensor([names.index(label) for label in labels]), steps=5).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def photo(kind, seed=0):
    noise = np.random.default_rng([kind, seed]).normal(0, 12, (20, 24, 3))
    return Image.fromarray((COLOURS[kind] + noise).clip(0, 255).astype(np.uint8))


def write_folder(root, kinds, n, seed=0):
    """``kinds`` maps a class's folder to its colour."""
    for name, kind in kinds.items():
        Path(root, name).mkdir(parents=True)
        for i in range(n):
            photo(kind, 1000 * seed + i).save(Path(root, name, f"{i}.png"))
    return str(root)


def save_image_model(folder, names):
    """A trained timm classifier of the first colours, on 16-pixel images."""
    import timm
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=len(names))
    model.pretrained_cfg |= {"input_size": (3, 16, 16), "test_input_size": None}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    y = torch.arange(8 * len(names)) % len(names)
    x = torch.stack([transform(photo(int(kind), 500 + i)) for i, kind in enumerate(y)])
    save_for_hf(tiny.trained(model, x, y, steps=15), folder, {"label_names": names}, safe_serialization=True)
    return str(folder)
