"""Each task's metrics and predictions, against scikit-learn."""

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, root_mean_squared_error

from lightning_extend.tasks import task_named
from tests.tasks.cases import LAYOUTS, OUTPUTS, LargestTensor, labels_for, laid_out, noisy_rows


def expected_figures(name, scores, labels):
    present, predicted = ~labels.isnan(), labels_for(name, scores)
    pairs = labels[present], predicted[present]
    if name == "regression":
        return {"mae": mean_absolute_error(*pairs), "rmse": root_mean_squared_error(*pairs)}
    if name == "multiclass":
        return {"accuracy": accuracy_score(*pairs), "f1": f1_score(*pairs, average="macro")}
    columns = zip(labels.T, predicted.T, present.T, strict=True)
    each = [f1_score(label[known], guess[known]) for label, guess, known in columns]
    return {"accuracy": accuracy_score(*pairs), "f1": sum(each) / len(each)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OUTPUTS)
def test_counts_add_up_to_the_figures(name, layout):
    task, rows = task_named(name), noisy_rows(name)
    scores, target = laid_out(name, layout, *rows)
    counts = sum(task.count(*batch) for batch in zip(scores.split(5), target.split(5), strict=True))
    expected = expected_figures(name, *rows)
    assert task.figures(counts) == pytest.approx(expected)
    error_rate = task.mistakes(scores, target).sum() / task.present(target).sum()
    assert error_rate.item() == pytest.approx(1 - expected.get("accuracy", 1), abs=1e-6)


def test_a_class_that_never_comes_up_does_not_lower_the_f1():
    task, labels = task_named("multiclass"), torch.tensor([0, 1, 1, 3])
    predicted = torch.tensor([0, 1, 3, 3])
    found = task.figures(task.count(torch.eye(9)[predicted], labels))
    assert found["f1"] == pytest.approx(f1_score(labels, predicted, average="macro"))


def test_logits_between_0_and_1_are_not_probabilities():
    task = task_named("binary")
    assert task.figures(task.count(torch.tensor([[0.1], [0.2]]), torch.ones(2, 1)))["accuracy"] == 1


@pytest.mark.parametrize("name", OUTPUTS)
def test_without_labels_there_is_no_figure(name):
    task, (scores, labels) = task_named(name), noisy_rows(name)
    assert task.figures(task.count(*laid_out(name, "examples", scores, labels * torch.nan))) == {}


@pytest.mark.parametrize("name", ["multiclass", "multilabel", "regression"])
def test_counting_is_linear_in_the_classes(name):
    task, scores = task_named(name), torch.randn(8, 20_000)
    target = task.target(labels_for(name, scores), scores.shape)
    with LargestTensor() as largest:
        figures = task.figures(task.count(scores, target))
    assert 20_000 <= largest.elements <= scores.numel()
    assert figures in ({"mae": 0, "rmse": 0}, {"accuracy": 1, "f1": pytest.approx(1, abs=0.01)})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("regression", {"a": 0.0, "b": 2.0}),
        ("multilabel", {"a": 0.5, "b": 0.8808}),
        ("multiclass", {"prediction": "b", "probability": 0.8808}),
    ],
)
def test_prediction_columns(name, expected):
    columns = task_named(name).prediction_columns(torch.tensor([[0.0, 2.0]]), ["a", "b"])
    assert {key: column[0] for key, column in columns.items()} == pytest.approx(expected, abs=1e-4)
