"""Each task's loss and linear solver, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, mean_absolute_error

from lightning_extend.tasks import task_named
from tests.tasks.cases import LAYOUTS, OUTPUTS, labels_for, laid_out, noisy_rows
from tests.versions import logistic_regression


def expected_loss(name, scores, labels):
    present = ~labels.isnan()
    if name == "multiclass":
        return log_loss(labels[present], scores[present[:, 0]].double().softmax(1))
    if name == "regression":
        return mean_absolute_error(labels[present], scores[present])
    return log_loss(labels[present], scores[present].double().sigmoid())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OUTPUTS)
def test_the_loss_is_the_mean_over_the_labels_that_are_present(name, layout):
    scores, labels = noisy_rows(name)
    loss = task_named(name).loss(*laid_out(name, layout, scores.requires_grad_(), labels))
    assert loss.item() == pytest.approx(expected_loss(name, scores.detach(), labels), rel=1e-5)
    loss.backward()
    assert torch.equal(scores.grad != 0, ~labels.isnan().expand_as(scores))


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_batch_without_labels_costs_nothing(name):
    scores, labels = noisy_rows(name)
    loss = task_named(name).loss(*laid_out(name, "examples", scores.requires_grad_(), labels * torch.nan))
    loss.backward()
    assert loss == 0 and not scores.grad.any()


def test_class_weights_weigh_the_examples():
    scores, labels = torch.randn(90, 3), torch.arange(90) % 3
    weight = torch.tensor([0.5, 2.0, 0.5])
    expected = log_loss(labels, scores.double().softmax(1), sample_weight=weight[labels])
    assert task_named("multiclass").loss(scores, labels, weight).item() == pytest.approx(expected, rel=1e-5)


def test_a_regression_keeps_the_digits_of_large_targets():
    task, targets = task_named("regression"), 1.7e9 + torch.tensor([[1.0], [3.0], [torch.nan]], dtype=torch.float64)
    assert task.loss(torch.full_like(targets, 1.7e9), task.target(targets, (3, 1))) == 2
    assert [unit.item() for unit in task.units(targets)] == [1.7e9 + 2, 1]


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_solver_finds_the_penalised_optimum(name):
    task, outputs = task_named(name), OUTPUTS[name]
    x = torch.randn(300, 5, dtype=torch.float64)
    labels = labels_for(name, x[:, :outputs] + torch.randn(300, outputs))
    if name != "multiclass":  # A row without its one class id never reaches the solver.
        labels = labels.masked_fill(torch.rand_like(labels) < 0.2, torch.nan)
    layer = task.solve(x, task.target(labels, (300, outputs)), outputs, l2=0.01)

    expected = []
    for column in labels.T:
        present = ~column.isnan()
        penalty = 0.01 * int(present.sum())
        peer = Ridge(penalty) if name == "regression" else logistic_regression(penalty, tol=1e-8)
        expected.append(peer.fit(x[present].numpy(), column[present].numpy()).coef_)
    np.testing.assert_allclose(layer.weight.detach(), np.vstack(expected), atol=2e-3)
