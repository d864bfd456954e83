"""Sets the scene of docs/ship-a-class.md on Banking77 (Casanueva et al. 2020, PolyAI; CC BY 4.0).

A 20-way intent classifier is in service. Requests for a refund have had no class of their own, so the history files
them under the nearest one. Fifteen are known.

    python examples/banking77.py prepare FOLDER    # FOLDER holds train.csv and test.csv
    python examples/banking77.py review FOLDER     # stands in for the person who reviews the audit table
"""

import csv
import random
from pathlib import Path

import torch
from jsonargparse import auto_cli
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning_extend as lx
from lightning_extend.data.tables import inert

NEW, NEAREST = "request_refund", "Refund_not_showing_up"


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def labelled(path: Path) -> list[dict[str, str]]:
    # PolyAI's own files call the label "category".
    return [{"text": row["text"].strip(), "label": row.get("label") or row["category"]} for row in read(path)]


def prepare(data: Path, encoder: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    """Writes bank/history.csv, recent.csv, known.csv, test.csv and the 20-way model."""
    train, test, rng = labelled(data / "train.csv"), labelled(data / "test.csv"), random.Random(0)
    others = sorted({row["label"] for row in train} - {NEW, NEAREST})
    names = sorted([NEAREST, *rng.sample(others, min(19, len(others)))])
    rng.shuffle(train)
    known = [row for row in train if row["label"] == NEW][:15]
    history = [row for row in train if row["label"] in (NEW, *names) and row not in known]
    history = [row | {"label": NEAREST} if row["label"] == NEW else row for row in history]
    recent, history = history[: len(history) // 3], history[len(history) // 3 :]

    Path("bank").mkdir(exist_ok=True)
    write(Path("bank/recent.csv"), recent)
    write(Path("bank/history.csv"), history)
    write(Path("bank/known.csv"), [{"text": row["text"]} for row in known])
    write(Path("bank/test.csv"), [row for row in test if row["label"] in (NEW, *names)])
    train_base(encoder, history, names)


@torch.no_grad()
def train_base(encoder: str, history: list[dict[str, str]], names: list[str]) -> None:
    """A linear classifier on the frozen encoder, which is enough to play the model in service."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    model = AutoModelForSequenceClassification.from_pretrained(encoder, **labels, ignore_mismatched_sizes=True)
    rows = sorted(history, key=lambda row: len(row["text"]))
    batches = ([row["text"] for row in rows[start : start + 64]] for start in range(0, len(rows), 64))
    tokens = (tokenizer(texts, padding=True, truncation=True, return_tensors="pt") for texts in batches)
    features = torch.cat([model.base_model(**batch).pooler_output for batch in tokens])
    solved = lx.fit_softmax(features, torch.tensor([names.index(row["label"]) for row in rows]))
    model.classifier.load_state_dict(solved.state_dict())
    model.save_pretrained("bank/model")
    tokenizer.save_pretrained("bank/model")


def review(data: Path, table: Path = Path("runs/banking77/audit.csv")) -> None:
    """Fills in corrected_label from Banking77's true labels, for the rows of the audit table only."""
    rows = read(table)
    refunds = {inert(row["text"]) for row in labelled(data / "train.csv") if row["label"] == NEW}
    write(table, [row | {"corrected_label": NEW if row["content"] in refunds else ""} for row in rows])
    old = read(Path("bank/history.csv")) + read(Path("bank/recent.csv"))
    hidden = sum(inert(row["text"]) in refunds for row in old)
    print(
        f"The {len(rows)} rows hold {sum(row['content'] in refunds for row in rows)} of the {hidden} hidden requests."
    )


if __name__ == "__main__":
    auto_cli([prepare, review])
