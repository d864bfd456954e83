"""Do a cannibalisation budget and carried thresholds hold on unseen data?"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from scipy.stats import binom
from torch import Tensor, nn

import lightning_extend as lx
from lightning_extend.analysis.budget import calibrate_budget
from lightning_extend.analysis.thresholds import carry_thresholds

from .common import features
from .draws import L2, arguments, loader, markdown, mean, new_last, trainer

BUDGETS = [(0.01, 1000), (0.01, 3000), (0.005, 3000), (0.002, 3000)]  # limit, calibration rows
THRESHOLD = 0.7


def additions(data: Path, name: str, seeds: range) -> Iterator[tuple[Tensor, Tensor]]:
    """For each seed, the joined logits and labels of shuffled held-out rows, after a random class has been added.

    The base is a head, trained without that class on half of all rows. The other half is held out.
    """
    train, test = (features(data, name, split) for split in ("train", "test"))
    x, labels, classes = torch.cat([train.x, test.x]), torch.cat([train.y, test.y]), len(train.names)
    for seed in seeds:
        torch.manual_seed(seed)
        y = new_last(labels, int(torch.randint(classes, ())))
        fit, held = torch.randperm(len(y)).tensor_split([len(y) // 2])
        old = fit[y[fit] < classes - 1]
        base = nn.Sequential(lx.fit_softmax(x[old], y[old], L2[name], tol=1e-2))
        module = lx.AddClasses(base, ["new"], cache=False)
        trainer(limit_val_batches=0).fit(module, loader(x[fit], y[fit]))
        yield module.eval()(x[held]).detach(), y[held]


def budget_trial(logits: Tensor, y: Tensor, limit: float, calibration: int) -> list[float]:
    old = logits.shape[1] - 1
    budget = calibrate_budget(logits[:calibration], y[:calibration], old, limit)
    logits, y = logits[calibration:], y[calibration:]
    wins = logits[:, -1] - budget.shift > logits[:, :-1].amax(1)
    taken, rows = int(wins[y < old].sum()), int((y < old).sum())
    # Over the limit by more than the test rows' own noise: a one-sided binomial test at 5%.
    clearly_over = binom.sf(taken - 1, rows, limit) < 0.05
    recalls = [float(won[y == old].float().mean()) for won in (logits.argmax(1) == old, wins)]
    return [taken / rows <= limit, not clearly_over, budget.binds, taken / rows / limit, *recalls]


class Old(nn.Module):
    def forward(self, joined: Tensor) -> Tensor:
        return joined[:, :-1]


def quantity(keep: str, logits: Tensor, y: Tensor, threshold: float, only: int | None) -> float:
    p, top = logits.softmax(1).max(1)
    acted = (p > threshold) & (only is None or top == only)
    relevant = y < y.max() if only is None else y == only
    rows = {"precision": (top == y)[acted], "recall": (acted & (top == y))[relevant], "coverage": acted}[keep]
    return float(rows.float().mean())


def threshold_trials(logits: Tensor, y: Tensor) -> Iterator[tuple[tuple[str, str], list[float]]]:
    """Thresholds from half the rows, judged on the rest: a global one, and that of the nearest old class."""
    (seen, unseen), (seen_y, unseen_y) = logits.chunk(2), y.chunk(2)
    neighbour = int(seen[seen_y == y.max(), :-1].argmax(1).mode().values)
    for only, given in [(None, THRESHOLD), (neighbour, {neighbour: THRESHOLD})]:
        for keep in ("precision", "recall", "coverage"):
            (rule,) = carry_thresholds(Old(), nn.Identity(), [(seen, seen_y)], given, keep).rules
            models = [(unseen[:, :-1], THRESHOLD), (unseen, THRESHOLD), (unseen, rule.threshold)]
            values = [quantity(keep, scores, unseen_y, threshold, only) for scores, threshold in models]
            yield ("global" if only is None else "nearest class", keep), [rule.status == "kept", *values]


def main() -> None:
    options, budget_rows, threshold_rows = arguments(__doc__, draws=100), [], []
    for name in options.sets:
        budgets, thresholds = defaultdict(list), defaultdict(list)
        for logits, y in additions(options.data, name, range(options.seed, options.seed + options.draws)):
            for budget in BUDGETS:
                budgets[budget].append(budget_trial(logits, y, *budget))
            for key, values in threshold_trials(logits, y):
                thresholds[key].append(values)
        for (limit, size), trials in budgets.items():
            held, allowing, binds, used, before, after = torch.tensor(trials).T
            counts = [int(flags.sum()) for flags in (held, allowing, binds)]
            recall = f"{100 * before.mean():.1f} → {100 * after.mean():.1f}"
            share = f"{used[binds > 0].mean():.0%}" if binds.any() else "–"
            budget_rows.append([name, f"{limit:.1%}", f"{size:,}", *counts, share, recall])
        for key, trials in thresholds.items():
            found = torch.tensor(trials)
            _, old, untouched, carried = found[(found[:, 0] > 0) & found.isfinite().all(1)].T
            changes = [mean(values - old, 2) for values in (untouched, carried)]
            threshold_rows.append([name, *key, len(old), f"{100 * old.mean():.2f}", *changes])
    held = ["held", "held, allowing for noise"]
    markdown(
        ["data", "budget", "calibration rows", *held, "binds", "used where it binds", "new-class recall"], budget_rows
    )
    markdown(["data", "rule", "keep", "draws kept", "old, %", "untouched, change", "carried, change"], threshold_rows)


if __name__ == "__main__":
    main()
