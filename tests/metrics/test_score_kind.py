"""Logits that happen to sum to 1 are not probabilities."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from lightning_extend.metrics import Cannibalisation, LogitDrift
from lightning_extend.metrics.scores import ScoreKind

CHANCE = torch.tensor([[0.9, 0.05, 0.05]])


def logits():
    """An old and a new model's, whose first rows both look like probabilities."""
    return torch.cat([CHANCE, 3 * torch.randn(5, 3)]), torch.cat([CHANCE.flip(1), 3 * torch.randn(5, 3)])


def expected(old, new):
    """The divergence over the first two classes, and the third's mean probability."""
    kl = kl_divergence(Categorical(logits=old[:, :2]), Categorical(logits=new[:, :2]))
    return pytest.approx([float(kl.mean()), float(new.softmax(1)[:, 2].mean())], rel=1e-4)


def measured(old, new, batches):
    drift, lost = LogitDrift(2), Cannibalisation(2)
    for rows in batches:
        drift.update(new[rows], old[rows])
        lost.update(new[rows], torch.zeros(len(rows), dtype=torch.long))
    return drift, lost


def figures(drift, lost):
    return [float(drift.compute()["kl"]), float(lost.compute()["mass"])]


@pytest.mark.parametrize("batches", [[[0], [1, 2, 3, 4, 5]], [[1, 2, 3, 4, 5], [0]]], ids=["first", "last"])
def test_a_batch_that_sums_to_one_by_chance_is_read_as_logits(batches):
    old, new = logits()
    assert figures(*measured(old, new, batches)) == expected(old, new)


@pytest.mark.parametrize("shares", [([0], [1, 2, 3, 4, 5]), ([1, 2, 3, 4, 5], [0])])
def test_one_ranks_evidence_holds_for_all(shares):
    old, new = logits()
    ours, theirs = (measured(old, new, [rows]) for rows in shares)
    for metric, other in zip(ours, theirs, strict=True):
        metric.merge_state(other)
    assert figures(*ours) == expected(old, new)


@pytest.mark.parametrize("normalised", [(True, True), (True, False), (False, True)])
def test_each_model_has_its_own_kind(normalised):
    old, new = logits()
    given = [scores.softmax(1) if softmax else scores for scores, softmax in zip((old, new), normalised, strict=True)]
    assert figures(*measured(*given, [[0], [1, 2, 3, 4, 5]])) == expected(old, new)


def test_a_batchs_own_value_uses_what_is_known_and_a_reset_forgets_it():
    lost, label = Cannibalisation(2), torch.tensor([0])
    lost(torch.tensor([[4.0, -1.0, 2.0]]), label)
    assert lost(CHANCE, label)["mass"] == pytest.approx(float(CHANCE.softmax(1)[0, 2]))
    lost.reset()
    assert lost(CHANCE, label)["mass"] == pytest.approx(0.05)


def test_the_kind_is_remembered():
    kind, (old, _) = ScoreKind(), logits()
    assert len(kind.readings(old[:0])) == 2
    kind.observe(old[1:])
    (as_logits,) = kind.readings(CHANCE)
    torch.testing.assert_close(as_logits, CHANCE.log_softmax(1))


def test_rounding_and_nan_do_not_make_probabilities_logits():
    kind, rows = ScoreKind(), torch.randn(500, 7).bfloat16().softmax(1)
    rows[3] = torch.nan
    kind.observe(rows)
    assert kind.probabilities
