"""MiniLM fine-tuned whole on some of Banking77's intents. Its last features keep little but those intents."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .common import CACHE, MINILM, read_texts

EPOCHS, BATCH = 3, 32


def fine_tuned(data: Path, old: int, seed: int) -> dict[str, Tensor]:
    """The head's ``weight`` and ``bias``, and its input for each split. The old intents are the first. Kept on disk."""
    path = CACHE / f"banking77-fine-tuned-{old}-{seed}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with torch.random.fork_rng():
            torch.save(_fine_tune(data, old, seed), path)
    return torch.load(path, weights_only=True)


def _fine_tune(data: Path, old: int, seed: int) -> dict[str, Tensor]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(seed)
    texts, labels, names = read_texts(data / "banking77" / "train.csv")
    test_texts, test_labels, _ = read_texts(data / "banking77" / "test.csv")
    ids, tokenizer = torch.randperm(len(names)), AutoTokenizer.from_pretrained(MINILM)
    model = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=old).train()

    def tokens(source: list[str], rows: Tensor) -> Any:
        return tokenizer([source[i] for i in rows], padding=True, truncation=True, max_length=48, return_tensors="pt")

    def lengths(source: list[str]) -> Tensor:
        return torch.tensor([len(text) for text in source])

    model.bert.embeddings.requires_grad_(False)
    head = [*model.bert.pooler.parameters(), *model.classifier.parameters()]
    groups = [{"params": model.bert.encoder.parameters(), "lr": 1.5e-4}, {"params": head, "lr": 1e-3}]
    optimizer, y = torch.optim.AdamW(groups, fused=True), ids[labels]
    rows = (y < old).nonzero()[:, 0]
    for _ in range(EPOCHS):
        # Texts of about one length share a batch, to save padding.
        batches = rows[(lengths(texts)[rows] * (1 + 0.3 * torch.rand(len(rows)))).argsort()].split(BATCH)
        for index in torch.randperm(len(batches)):
            optimizer.zero_grad()
            model(**tokens(texts, batches[index]), labels=y[batches[index]]).loss.backward()
            optimizer.step()

    @torch.no_grad()
    def features(source: list[str]) -> Tensor:
        found = torch.empty(len(source), model.config.hidden_size)
        for part in lengths(source).argsort().split(128):
            found[part] = model.eval().bert(**tokens(source, part)).pooler_output
        return found

    reviews = [text[:100] for text in read_texts(data / "reviews" / "dvd.csv")[0]]
    found = {"train": features(texts), "train labels": y, "test": features(test_texts), "test labels": ids[test_labels]}
    return found | {"reviews": features(reviews)} | dict(model.classifier.state_dict())
