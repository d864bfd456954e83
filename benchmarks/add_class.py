"""A 21st class: AddClasses against copying the old rows and training with AdamW."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.modules.class_data import Tally

from .common import features
from .draws import arguments, loader, markdown, mean, trainer

OLD = 20
REGIMES = ["all data", "10 new examples", "10 per old class"]
RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
STEPS = 800
RECIPES = [f"AdamW{weights}, best {goal}" for goal in ("loss", "F1") for weights in ("", ", class weights")]
Data = tuple[Tensor, Tensor]


class Base(nn.Module):
    """The last stage of a fine-tuned network, a residual block, and its head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, width))
        self.head = nn.Linear(width, OLD)

    def stage(self, x: Tensor) -> Tensor:
        return x + self.block(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stage(x))


def train_base(x: Tensor, y: Tensor) -> Base:
    base = Base(x.shape[1])
    optimizer = torch.optim.AdamW(base.parameters(), 1e-3, fused=True)
    for _ in range(8):
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(base(x[rows]), y[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        base.head = lx.fit_softmax(base.eval().stage(x), y, tol=1e-3)
    return base


def draw(data: Path, name: str, seed: int) -> tuple[Base, dict[str, tuple[Data, Data]], Data]:
    """A base for 20 random classes, training and validation data of 21 in each regime, and the test data."""
    torch.manual_seed(seed)
    (x, y, names), test = features(data, name, "train"), features(data, name, "test")
    ids = torch.randperm(len(names))
    y, test_y, order = ids[y], ids[test.y], torch.randperm(len(y))
    members = [order[y[order] == label] for label in range(OLD + 1)]
    splits = [[rows[len(rows) // 5 :] for rows in members], [rows[: len(rows) // 5] for rows in members]]

    def take(split: list[Tensor], old: int | None, new: int | None) -> Data:
        rows = torch.cat([*(rows[:old] for rows in split[:OLD]), split[OLD][:new]])
        return x[rows], y[rows]

    sizes = zip(REGIMES, [(None, None), (None, 10), (10, None)], strict=True)
    regimes = {regime: (take(splits[0], *size), take(splits[1], *size)) for regime, size in sizes}
    return train_base(*take(splits[0], None, 0)), regimes, (test.x[test_y <= OLD], test_y[test_y <= OLD])


def class_weights(y: Tensor) -> Tensor:
    """For each row: one, and the weight that AddClasses gives it."""
    tally = Tally([""] * (OLD + 1), OLD, set())
    tally.count(y)
    return torch.stack([torch.ones(len(y)), tally.weights()[0][y]])


def new_f1(predicted: Tensor, y: Tensor) -> Tensor:
    return 2 * ((predicted == OLD) & (y == OLD)).sum(-1) / ((predicted == OLD).sum(-1) + (y == OLD).sum())


def recipe(base: Base, train: Data, val: Data, test: Tensor) -> Tensor:
    """Test logits of the widened head after AdamW, for each of ``RECIPES``.

    Each has the rate and the epoch that are best on the validation data. All runs step together, for speed alone.
    """
    with torch.no_grad():
        x, val_x, test = (F.pad(base.stage(rows), (0, 1), value=1) for rows in (train[0], val[0], test))
        layers = (base.head, nn.Linear(base.head.in_features, 1))
        start = torch.cat([torch.cat([layer.weight, layer.bias[:, None]], 1) for layer in layers])
    heads = [nn.Parameter(start.repeat(2, 1, 1)) for _ in RATES]
    groups = [{"params": head, "lr": lr} for head, lr in zip(heads, RATES, strict=True)]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def losses(logits: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        return -(logits.log_softmax(2)[:, :, y, torch.arange(len(y))] * weight).sum(2) / weight.sum(1)

    least, best = torch.full((4,), torch.inf), start.repeat(4, 1, 1)
    weight, val_weight = class_weights(train[1]), class_weights(val[1])
    for _ in range(min(60, STEPS * 64 // len(x))):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            losses(torch.stack(heads) @ x[rows].T, train[1][rows], weight[:, rows]).sum().backward()
            optimizer.step()
        now = torch.stack(heads).detach()
        loss = losses(logits := now @ val_x.T, val[1], val_weight)
        error, rate = torch.cat([loss, 1e-3 * loss - new_f1(logits.argmax(2), val[1])], 1).min(0)
        best, least = now[rate, [0, 1, 0, 1]].where((error < least)[:, None, None], best), least.minimum(error)
    return test @ best.mT


def scores(base: Base, train: Data, val: Data, test: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield from zip(RECIPES, recipe(base, train, val, test), strict=True)
    for label, trainable in [("default", "extension"), ('"classifier"', "classifier"), ('"all"', "all")]:
        module = lx.AddClasses(base, ["new"], trainable=trainable)
        batches = loader(*train, 64, shuffle=True) if trainable == "all" else loader(*train)
        trainer(max_epochs=-(-150 // len(batches)), limit_val_batches=0).fit(module, batches)
        yield label, module.eval()(test)


def judge(before: Tensor, after: Tensor, y: Tensor) -> tuple[float, float]:
    """New-class F1, and the negative flip rate."""
    before, after = before.argmax(1), after.argmax(1)
    return float(new_f1(after, y)), float(((before == y) & (after != y)).sum() / (y < OLD).sum())


def main() -> None:
    options = arguments(__doc__, draws=10)
    for name in options.sets:
        found = defaultdict(list)
        for seed in range(options.seed, options.seed + options.draws):
            base, regimes, (x, y) = draw(options.data, name, seed)
            for train, val in regimes.values():
                for method, logits in scores(base, train, val, x):
                    found[method].append(judge(base(x), logits, y))
        figures = {method: torch.tensor(values).view(-1, len(REGIMES), 2) for method, values in found.items()}
        rows = []
        for method, values in figures.items():
            cells = [f"{f1:.1f} / {flips:.2f}%" for f1, flips in 100 * values.mean(0)]
            gain = (values - figures["default"])[..., 0].mean(1)
            rows.append(
                [method, *cells, f"{100 * values[..., 0].mean():.1f}", mean(gain), mean(values[..., 1].mean(1), 2)]
            )
        markdown([name, *REGIMES, "mean F1", "F1 over the default", "mean flips, %"], rows)


if __name__ == "__main__":
    main()
