"""At 20,000 classes, nothing is as large as classes x classes."""

import pytest
import torch

from lightning_extend.analysis.budget import calibrate_budget
from lightning_extend.analysis.cannibalisation import CannibalisationResult
from lightning_extend.analysis.drift import DriftResult
from lightning_extend.metrics import Cannibalisation, ErrorRate, LogitDrift
from tests.tasks.cases import LargestTensor

CLASSES, NEW, ROWS = 20_000, 40, 16
OLD = CLASSES - NEW


def batch(task="multiclass"):
    """Row i is of the old class i, and the even rows go to the new class i."""
    labels, scores = torch.arange(ROWS), -1 - torch.rand(ROWS, CLASSES)
    scores[labels, labels] = 1
    scores[labels[::2], OLD + labels[::2]] = 2
    return scores, labels if task == "multiclass" else torch.nn.functional.one_hot(labels, CLASSES)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_a_batch_allocates_in_proportion_to_its_scores(task):
    scores, target = batch(task)
    lost, drift, error = Cannibalisation(OLD, NEW, task), LogitDrift(OLD, task), ErrorRate()
    with LargestTensor() as largest:
        for _ in range(2):
            lost.update(scores, target, scores[:, :OLD])
            drift.update(scores, scores[:, :OLD])
            error.update(scores, target)
    assert largest.elements <= 2 * scores.numel() < OLD * NEW
    taken = lost.compute()["taken"]
    assert taken.nonzero().tolist() == [[i, i] for i in range(0, ROWS, 2)] and taken.sum() == ROWS


def test_the_tables_have_a_row_for_each_class_and_few_columns():
    scores, labels = batch()
    lost, drift = Cannibalisation(OLD, NEW), LogitDrift(OLD)
    lost.update(scores, labels, scores[:, :OLD])
    drift.update(scores + 1, scores[:, :OLD])
    for result, rows in [(CannibalisationResult(lost), CLASSES), (DriftResult({"": drift}), OLD)]:
        table = result.table()
        assert len(table.rows) == rows and len(table.columns) <= 30
        assert len(result.scalars()) < 10 and len(result.verdict()) < 600


def test_a_budget_allocates_in_proportion_to_its_scores():
    scores, labels = batch()
    with LargestTensor() as largest:
        budget = calibrate_budget(scores, labels, OLD, 0.2)
    assert largest.elements <= scores.numel()
    assert budget.shift == pytest.approx(1, abs=1e-4) and len(budget.untested) == OLD - ROWS
