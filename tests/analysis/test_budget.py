import json

import pytest
import torch
from scipy.stats import binom, norm

from lightning_extend import ExtendError
from lightning_extend.analysis.budget import calibrate_budget


def rows(old_margins, new_margins=()):
    """Two old classes and a new one, whose logit leads by these margins."""
    margins = torch.cat([torch.as_tensor(old_margins).float(), torch.as_tensor(new_margins).float()])
    labels = torch.cat([torch.arange(len(old_margins)) % 2, torch.full((len(new_margins),), 2)])
    return torch.stack([torch.full_like(margins, 3), torch.zeros_like(margins), 3 + margins], 1), labels


def taken(scores, labels, shift):
    shifted = torch.cat([scores[:, :2], scores[:, 2:] - shift], 1)
    return int((shifted.argmax(1)[labels < 2] == 2).sum())


def test_the_true_rate_is_within_the_limit_as_often_as_promised():
    rates = torch.tensor([norm.sf(calibrate_budget(*rows(torch.randn(1000)), 2, 0.02).shift) for _ in range(200)])
    assert 0.92 <= (rates <= 0.02).double().mean() < 1
    assert rates.mean() > 0.01


@pytest.mark.parametrize(("n", "limit", "confidence"), [(299, 0.01, 0.95), (1000, 0.01, 0.95), (500, 0.1, 0.99)])
def test_it_takes_as_many_rows_as_the_binomial_tail_allows(n, limit, confidence):
    scores, labels = rows(torch.randn(n) + 1, torch.randn(50) + 4)
    budget = calibrate_budget(scores, labels, 2, limit, confidence=confidence)
    allowed = max(k for k in range(n) if binom.cdf(k, n, limit) <= 1 - confidence)
    assert taken(scores, labels, budget.shift) == round(budget.chosen.rate * n) == allowed
    assert budget.chosen.recall == pytest.approx((scores[n:, 2] - budget.shift > 3).float().mean())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tied_rows_stay_old_after_rounding(dtype):
    for margin in torch.rand(20) * 9:
        scores, labels = rows(margin.repeat(400))
        assert taken(scores.to(dtype), labels, calibrate_budget(scores.to(dtype), labels, 2, 0.01).shift) == 0


def test_a_cap_never_raises_the_new_logits():
    old = -torch.linspace(2, 10, 1000)
    for new in ([], [1.0, -1.0], [1.0, -1.0, -9.0]):
        budget = calibrate_budget(*rows(old, new), 2, 0.05)
        assert (budget.shift, budget.chosen.rate, budget.binds) == (0, 0, False)


def test_traffic_alone_suffices_and_easy_traffic_hides_nothing():
    hard, easy = rows(torch.randn(400) + 1), rows(torch.randn(20_000) - 9)[0]
    alone = calibrate_budget(*hard, 2, 0.05).shift
    assert calibrate_budget(*rows([], [5.0]), 2, 0.05, traffic=hard[0]).shift == pytest.approx(alone)
    assert calibrate_budget(*hard, 2, 0.05, traffic=easy).shift == pytest.approx(alone)
    together = calibrate_budget(hard[0][:40], hard[1][:40], 2, 0.05, traffic=hard[0][40:80])
    assert together.examples == 80 and "together" in together.verdict()


def test_positions_of_one_example_count_as_one_draw():
    def tokens(examples):
        margins = torch.randn(examples, 1) + 0.05 * torch.randn(examples, 50)
        scores, labels = rows(margins.flatten())
        return scores.view(examples, 50, 3), labels.view(examples, 50)

    rates = torch.tensor([norm.sf(calibrate_budget(*tokens(200), 2, 0.05).shift) for _ in range(100)])
    assert (rates <= 0.05).double().mean() >= 0.95 and rates.mean() > 0.01
    with pytest.raises(ExtendError, match="at least 59 .* 20"):
        calibrate_budget(*tokens(20), 2, 0.05)


def test_the_result_names_the_worst_class_and_its_own_bias():
    scores, labels = rows(torch.randn(600), torch.randn(40) + 3)
    scores[labels == 1, 2] += 3
    labels[:10] = -100
    budget = calibrate_budget(scores, labels, 2, 0.05, ["cat", "dog", "fox"])
    assert (budget.examples, budget.chosen.worst_class) == (590, "dog")
    assert "rows that chose the shift" in budget.verdict() and "dog" in repr(budget)
    assert budget.curve[0].rate == 0 and budget.curve[-1].rate > 0.99
    assert json.dumps(budget.to_dict(), allow_nan=False) and budget.plot().axes


@pytest.mark.parametrize(
    ("margins", "limit", "message"),
    [([0.0] * 298, 0.01, "at least 299 .* 298"), ([0.0] * 400, 1, "fractions"), ([torch.nan] * 400, 0.01, "NaN")],
)
def test_bad_input(margins, limit, message):
    with pytest.raises(ExtendError, match=message):
        calibrate_budget(*rows(margins), 2, limit)
