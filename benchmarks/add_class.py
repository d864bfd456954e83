"""A 21st class: against AdamW where there is old data of every class, and against weight imprinting where not."""

import argparse
import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lightning_extend as lx
from lightning_extend.fitting.classes.counts import ClassCounts

from .common import features
from .draws import arguments, loader, markdown, mean, trainer
from .fine_tuned import fine_tuned

OLD = 20
REGIMES = ["all data", "10 new examples", "10 per old class"]
RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
STEPS = 800
OLD_SHOWN = {"no old class": 0, "one": 1, "a quarter": OLD // 4, "all": OLD}
FINE_TUNED, DRAWS_PER_ENCODER = "banking77, fine-tuned", 5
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
    """A base for 20 random classes, training and validation data of 21 in each regime, and all the test data."""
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
    return train_base(*take(splits[0], None, 0)), regimes, (test.x, test_y)


def draw_fine_tuned(data: Path, seed: int) -> tuple[nn.Module, Data, Data]:
    """A head on an encoder that was fine-tuned with it, training data of 21 classes, and all the test data."""
    found = fine_tuned(data, OLD, seed // DRAWS_PER_ENCODER)
    head = nn.Linear(found["weight"].shape[1], OLD)
    head.load_state_dict({name: found[name] for name in ("weight", "bias")})
    swap = torch.arange(int(found["train labels"].max()) + 1)
    new = OLD + seed % DRAWS_PER_ENCODER
    swap[[OLD, new]] = swap[[new, OLD]]
    y = swap[found["train labels"]]
    return nn.Sequential(head), (found["train"][y <= OLD], y[y <= OLD]), (found["test"], swap[found["test labels"]])


def class_weights(y: Tensor) -> Tensor:
    """For each row: one, and the weight that AddClasses gives it."""
    counts = ClassCounts([""] * (OLD + 1), OLD, set())
    counts.count(y)
    return torch.stack([torch.ones(len(y)), counts.weights()[0][y]])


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
        with redirect_stdout(io.StringIO()):
            trainer(max_epochs=-(-150 // len(batches)), limit_val_batches=0).fit(module, batches)
        yield label, module.eval()(test)


def judge(before: Tensor, after: Tensor, y: Tensor) -> tuple[float, float]:
    """New-class F1, and the negative flip rate."""
    before, after = before.argmax(1), after.argmax(1)
    return float(new_f1(after, y)), float(((before == y) & (after != y)).sum() / (y < OLD).sum())


@torch.no_grad()
def imprinted(base: nn.Module, examples: Tensor, test: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Weight imprinting (Qi et al. 2018): the new row is the mean direction of the class's features."""
    head, stage = (base.head, base.stage) if isinstance(base, Base) else (base[0], nn.Identity())
    examples, test = stage(examples), stage(test)
    row = F.normalize(F.normalize(examples).mean(0), dim=0)
    scaled = row * head.weight.norm(dim=1).mean()
    yield "imprinting", torch.cat([head(test), (test @ scaled + head.bias.mean())[:, None]], 1)
    yield "imprinting, all rows by cosine", F.normalize(test) @ torch.cat([F.normalize(head.weight), row[None]]).T
    bias = -(examples @ scaled - head(examples).amax(1)).quantile(0.1)
    yield "imprinting, bias for 90% recall", torch.cat([head(test), (test @ scaled + bias)[:, None]], 1)


def with_some_old(base: nn.Module, train: Data, test: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """Test logits for each regime and method. ``may_take`` accepts the risk for which a fit would otherwise stop."""
    x, y = train
    for method, logits in imprinted(base, x[y == OLD], test):
        yield "no old class", method, logits
    for regime, shown in OLD_SHOWN.items():
        rows = (y < shown) | (y == OLD)
        for method, extension in [("default", None), ("`Prototypes`", lx.Prototypes())]:
            module = lx.AddClasses(base, ["new"], extension=extension, may_take=list(range(shown, OLD)))
            with redirect_stdout(io.StringIO()):
                trainer().fit(module, loader(x[rows], y[rows]))
                native = module.export(native=True) if extension is None and not shown else None
            yield regime, method, module(test)
            if native is not None:
                yield regime, "default, native export", native(test)


def containment_table(options: argparse.Namespace, name: str) -> None:
    found = defaultdict(list)
    for seed in range(options.seed, options.seed + options.draws):
        if name == FINE_TUNED:
            base, train, (x, y) = draw_fine_tuned(options.data, seed)
        else:
            base, regimes, (x, y) = draw(options.data, name, seed)
            train = regimes["all data"][0]
        inside = y <= OLD
        for regime, method, logits in with_some_old(base, train, x):
            taken = (logits.argmax(1) == OLD).float()
            shares = [float(taken[rows].mean()) for rows in (y == OLD, y < OLD, ~inside)]
            found[regime, method].append([*judge(base(x)[inside], logits[inside], y[inside]), *shares])
    rows = []
    for key, values in found.items():
        f1, flips, recall, old, outside = torch.tensor(values).T
        rows.append([*key, mean(f1), f"{100 * recall.mean():.1f}", mean(flips, 2), mean(old, 2), mean(outside)])
    markdown([f"{name}: old data", "method", "F1", "recall", "flips, %", "old taken, %", "outside taken, %"], rows)


def recipe_table(options: argparse.Namespace, name: str) -> None:
    found, outside = defaultdict(list), defaultdict(list)
    for seed in range(options.seed, options.seed + options.draws):
        base, regimes, (x, y) = draw(options.data, name, seed)
        inside = y <= OLD
        for train, val in regimes.values():
            for method, logits in scores(base, train, val, x):
                found[method].append(judge(base(x)[inside], logits[inside], y[inside]))
                outside[method].append(float((logits[~inside].argmax(1) == OLD).float().mean()))
    figures = {method: torch.tensor(values).view(-1, len(REGIMES), 2) for method, values in found.items()}
    rows = []
    for method, values in figures.items():
        cells = [f"{f1:.1f} / {flips:.2f}%" for f1, flips in 100 * values.mean(0)]
        gain = (values - figures["default"])[..., 0].mean(1)
        means = [f"{100 * values[..., 0].mean():.1f}", mean(gain), mean(values[..., 1].mean(1), 2)]
        rows.append([method, *cells, *means, f"{100 * torch.tensor(outside[method]).mean():.1f}"])
    markdown([name, *REGIMES, "mean F1", "F1 over the default", "mean flips, %", "outside taken, %"], rows)


def main() -> None:
    options = arguments(__doc__, draws=10)
    for name in options.sets + [FINE_TUNED] * ("banking77" in options.sets):
        containment_table(options, name)
    for name in options.sets:
        recipe_table(options, name)


if __name__ == "__main__":
    main()
