"""Finding a class's rows under old labels from 15 known examples: audit_labels, cleanlab and out-of-fold p(new)."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import average_precision_score
from torch import Tensor, nn

import lightning_extend as lx

from .common import features
from .draws import L2, arguments, loader, markdown, mean, new_last

KNOWN, FOLDS = 15, 3


def out_of_fold(x: Tensor, y: Tensor, l2: float, balanced: bool) -> Tensor:
    fold = y.argsort(stable=True).argsort() % FOLDS
    probabilities = torch.empty(len(y), int(y.max()) + 1)
    for held in fold == torch.arange(FOLDS)[:, None]:
        seen = ~held | (y == y.max())  # the known examples are not ranked, so every fold may learn from all of them
        layer = lx.fit_softmax(x[seen], y[seen], l2, weight=1 / y[seen].bincount() if balanced else None, tol=1e-2)
        probabilities[held] = layer(x[held]).softmax(1)
    return probabilities


def peers(x: Tensor, y: Tensor, l2: float) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """Each peer's scores under each of its settings. The known examples are the last class."""
    for factor, balanced in [(1, False), (1, True), (10, True), (100, True)]:
        p, setting = out_of_fold(x, y, factor * l2, balanced).double().numpy(), f"{factor} x l2, {balanced=}"
        yield ("out-of-fold p(new)", setting), p[:, -1]
        own = p[range(len(y)), y]
        # cleanlab can be told which class is wanted by showing it only two: a row's own, and the new one.
        pair = np.stack([own, p[:, -1]], 1) / (own + p[:, -1])[:, None]
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
            for adjust in (False, True)[: 1 + (method != "confidence_weighted_entropy")]:
                options = {"method": method, "adjust_pred_probs": adjust}
                doubt = 1 - get_label_quality_scores(y.numpy(), p, **options)
                yield ("cleanlab", f"{setting}, {options}"), doubt
                yield ("cleanlab", f"{setting}, {options}, suggested"), doubt + (p.argmax(1) == p.shape[1] - 1)
                two = get_label_quality_scores((y == y.max()).long().numpy(), pair, **options)
                yield ("cleanlab", f"{setting}, {options}, two classes"), -two


@torch.no_grad()
def main() -> None:
    options, rows = arguments(__doc__, draws=8), []
    for name in options.sets:
        x, labels, names = features(options.data, name, "train")
        old, found = len(names) - 1, defaultdict(lambda: defaultdict(list))
        for seed in range(options.seed, options.seed + options.draws):
            torch.manual_seed(seed)
            y = new_last(labels, 2 * int(torch.randint(len(names) // 2, ())))  # odd classes were used for tuning
            means = torch.stack([x[y == label].mean(0) for label in range(old + 1)])
            nearest, members = (means[:-1] - means[-1]).norm(dim=1).argsort(), (y == old).nonzero()[:, 0]
            known = torch.isin(torch.arange(len(y)), members[torch.randperm(len(members))[:KNOWN]])
            hidden = (y == old)[~known]
            filings = {
                "the nearest class": nearest[0],
                "the five nearest, at random": nearest[torch.randint(5, y.shape)],
                "each row's nearest": torch.cdist(x, means[:-1]).argmin(1),
            }
            for homes, wrong in filings.items():
                filed, precisions = y.where(known | (y < old), wrong), found[homes]
                base = nn.Sequential(lx.fit_softmax(x[~known], filed[~known], L2[name], tol=1e-2))
                audit = lx.audit_labels(base, loader(x[~known], filed[~known]), [x[known]])
                precisions["audit_labels", ""].append(average_precision_score(hidden, audit.scores))
                for key, scores in peers(x, filed, L2[name]):
                    precisions[key].append(average_precision_score(hidden, scores[~known.numpy()]))
        for homes, precisions in found.items():
            best = {}  # each peer gets the setting that is best on these very draws
            for (method, setting), values in sorted(precisions.items(), key=lambda item: sum(item[1])):
                best[method] = (setting, torch.tensor(values))
            print({method: setting for method, (setting, _) in best.items()})
            ours, *others = (best[method][1] for method in ("audit_labels", "cleanlab", "out-of-fold p(new)"))
            lead = ours - max(others, key=torch.sum)
            rows.append([name, homes, *(mean(values, 3, 1) for values in (ours, *others, lead))])
    markdown(["data", "hidden rows filed under", "audit_labels", "cleanlab", "out-of-fold p(new)", "lead"], rows)


if __name__ == "__main__":
    main()
