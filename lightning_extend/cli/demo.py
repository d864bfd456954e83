"""A whole job on scikit-learn's digits."""

import logging
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ..analysis.compare import compare
from ..modules.add_classes import AddClasses
from ..reporting.terminal import show

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def demo() -> None:
    """Trains a small network on the digits 0 to 8, then adds the 9 without changing an old score."""
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(digits)
    train, val, test = torch.randperm(len(y)).split([1000, 300, len(y) - 1300])
    nines = test[y[test] == 9]

    print("1. Training a small network on the digits zero to eight.")
    old = train[y[train] < 9]
    base = _trained(x[old], y[old])
    with torch.no_grad():
        guesses = base(x[nines]).argmax(1).bincount()
    print(
        f"   It has no word for nine: it calls {guesses.max()} of {len(nines)} test nines {DIGITS[guesses.argmax()]!r}."
    )

    print('\n2. Adding the class: Trainer().fit(lx.AddClasses(base, ["nine"]), train, val)')
    train_loader, val_loader, test_loader = (DataLoader(TensorDataset(x[i], y[i]), 100) for i in (train, val, test))
    module = AddClasses(base, ["nine"], class_names=DIGITS[:9])
    _quiet_fit(module, train_loader, val_loader)
    model = module.export()
    with torch.no_grad():
        found = int((model(x[nines]).argmax(1) == 9).sum())
        same = torch.equal(model(x[test])[:, :9], base(x[test]))
    print(f"   It now finds {found} of those {len(nines)} nines.")
    print(f"   The nine old scores of all {len(test)} test digits are {'' if same else 'NOT '}bit for bit the same.")

    print("\n3. A new class can still win an old class's examples, so count them: lx.compare(base, model, test)")
    show(compare(base, model, test_loader))
    print("\nFor your own model and files: lightning-extend fit --config job.yaml")


def _trained(x: Tensor, y: Tensor) -> nn.Module:
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 9))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(12):
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model.eval()


def _quiet_fit(module: AddClasses, train: DataLoader[tuple[Tensor, ...]], val: DataLoader[tuple[Tensor, ...]]) -> None:
    """A fit that writes no file, and keeps Lightning's remarks on hardware out of the story."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(does not have many workers|PU available but not used)")
            quiet: Any = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
            Trainer(accelerator="cpu", max_epochs=1, logger=False, **quiet).fit(module, train, val)
    finally:
        logging.disable(logging.NOTSET)
