import json

import pytest
import torch
from torch import nn

import lightning_extend as lx


class Columns(nn.Module):
    """The inputs are the logits; the old model sees the first three."""

    def __init__(self, count):
        super().__init__()
        self.count, self.class_names = count, ["a", "b", "c", "new"][:count]

    def forward(self, x):
        return x[:, : self.count]


OLD, NEW = Columns(3), Columns(4)


def rows(n):
    y = torch.arange(n) % 4
    return 1.5 * (torch.randn(n, 4) + 1.5 * nn.functional.one_hot(y)), y


def actions(model, x, threshold, only=None):
    """The class that each row is acted on as, or -1."""
    p, top = model(x).softmax(1).max(1)
    return top.where((p > threshold) & (True if only is None else top == only), -1)


def measure(keep, acted, y, only=None):
    relevant = y < 3 if only is None else y == only
    chosen = {"precision": (acted == y)[acted >= 0], "recall": (acted == y)[relevant], "coverage": acted >= 0}[keep]
    return chosen.double().mean().item()


@pytest.mark.parametrize("keep", ["precision", "recall", "coverage"])
@pytest.mark.parametrize("only", [None, 1])
def test_the_quantity_is_kept_on_unseen_data_and_actions_are_counted(keep, only):
    x, y = rows(20_000)
    result = lx.carry_thresholds(OLD, NEW, [(x, y)], 0.9 if only is None else {"b": 0.9}, keep)
    threshold, (rule,) = result.thresholds if only is None else result.thresholds["b"], result.rules
    before, after = actions(OLD, x, 0.9, only), actions(NEW, x, threshold, only)
    assert (rule.old, rule.carried) == pytest.approx([measure(keep, a, y, only) for a in (before, after)], abs=1e-3)
    assert result.lost == pytest.approx(((before >= 0) & (before != after)).sum(), abs=1)
    assert result.gained == pytest.approx(((after >= 0) & (before != after)).sum(), abs=1)

    x, y = rows(20_000)
    settings = [(OLD, 0.9), (NEW, 0.9), (NEW, threshold)]
    old, untouched, carried = (measure(keep, actions(model, x, t, only), y, only) for model, t in settings)
    assert rule.status == "kept" and abs(carried - old) < min(0.02, abs(untouched - old) / 3)


@pytest.mark.parametrize("keep", ["precision", "recall", "coverage"])
@pytest.mark.parametrize("given", [0.8, [0.7, 0.8, 0.9], {"a": 0.7, 2: 0.9}])
def test_an_unchanged_model_keeps_its_thresholds(keep, given):
    x, y = rows(800)
    result = lx.carry_thresholds(OLD, OLD, [(x[y < 3], y[y < 3])], given, keep)
    assert (result.thresholds, result.lost, result.gained, result.status()) == (given, 0, 0, "ok")


def test_rare_classes_are_untested_and_lost_ones_unreachable():
    x, y = rows(800)
    x[y == 1, 3] += 6
    kept = (y != 0) | (torch.arange(800) < 20)
    result = lx.carry_thresholds(OLD, NEW, [(x[kept], y[kept])], torch.full((3,), 0.75), "recall")
    assert [rule.status for rule in result.rules] == ["untested", "unreachable", "kept"]
    assert result.untested == ["a"] and result.thresholds[0] == 0.75 and result.status() == "warn"
    assert json.dumps(result.to_dict(), allow_nan=False) and "untested" in repr(result) and result.plot().axes


def test_tied_scores_are_not_split():
    x, y = rows(2000)
    x = x.round()
    result = lx.carry_thresholds(OLD, NEW, [(x, y)], 0.8, "coverage")
    assert result.rules[0].carried == pytest.approx(measure("coverage", actions(NEW, x, result.thresholds), y))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"thresholds": 90}, "from 0 to 1"),
        ({"thresholds": [0.9]}, "1 thresholds for 3"),
        ({"thresholds": {"new": 0.9}}, "no old class"),
        ({"keep": "f1"}, "keep"),
        ({"loader": []}, "no examples"),
        ({"old": NEW, "new": OLD}, "old first"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(lx.ExtendError, match=message):
        lx.carry_thresholds(**{"old": OLD, "new": NEW, "loader": [rows(40)], "thresholds": 0.9} | change)


def test_logits_that_sum_to_one_in_a_batch_are_still_logits():
    x, y = rows(400)
    x[:40, :3] = x[:40, :3].softmax(1)
    whole = lx.carry_thresholds(OLD, NEW, [(x, y)], 0.5)
    assert lx.carry_thresholds(OLD, NEW, [(x[:40], y[:40]), (x[40:], y[40:])], 0.5).rules == whole.rules
    assert whole.rules[0].actions == (actions(OLD, x, 0.5) >= 0).sum()
