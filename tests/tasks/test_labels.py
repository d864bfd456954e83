"""One rule for labels, wherever they enter."""

import pytest
import torch

import lightning_extend as lx
from lightning_extend.analysis.budget import calibrate_budget
from lightning_extend.analysis.growth import contest, tally
from lightning_extend.metrics import Cannibalisation, ErrorRate, LogitDrift
from lightning_extend.tasks import MULTICLASS, task_named
from tests import tiny
from tests.tasks.cases import LAYOUTS, OUTPUTS, laid_out, noisy_rows

NAN, INF = torch.nan, torch.inf


def checked(name, values, dtype=None):
    task, outputs = task_named(name), 3 if name == "multiclass" else 1
    target = task.target(torch.tensor(values, dtype=dtype), (len(values), outputs))
    task.check(target, outputs)
    return task.present(target).flatten().tolist()


@pytest.mark.parametrize(
    ("name", "values", "present"),
    [
        ("multiclass", [0, 2, -100], [True, True, False]),
        ("multiclass", [2.0, NAN, -100.0], [True, False, False]),
        ("binary", [True, False], [True, True]),
        ("binary", [1, 0, -100], [True, True, False]),
        ("multilabel", [0.25, NAN, -100.0], [True, False, False]),
        ("regression", [-1.0, -100.0, NAN], [True, True, False]),
    ],
)
def test_what_is_missing(name, values, present):
    assert checked(name, values) == present


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("multiclass", value) for value in (-1, -99, 3, 0.5, INF, -INF)],
        *[(name, value) for name in ("binary", "multilabel") for value in (-1, 2, INF)],
        ("regression", INF),
    ],
)
def test_a_wrong_label_is_named(name, value):
    with pytest.raises(lx.ExtendError, match=rf"The label {value}(\.0)? is out of range"):
        checked(name, [0, value])


def test_the_byte_156_is_not_minus_100():
    with pytest.raises(lx.ExtendError, match="156"):
        checked("binary", [0, 156], torch.uint8)
    scores = torch.randn(1, 200, 2, 2)
    assert LogitDrift(200)(scores, scores, torch.full((1, 2, 2), 156, dtype=torch.uint8))["count"] == 4


@pytest.mark.parametrize(
    ("name", "given", "scores", "message"),
    [
        ("multiclass", (8, 3), (8, 3), r"needs \(8,\): one class id"),
        ("multiclass", (8, 4, 4), (8, 3, 2, 2), r"needs \(8, 2, 2\)"),
        ("multilabel", (8,), (8, 3), r"needs \(8, 3\).*task='multiclass'"),
        ("regression", (3, 8), (8, 3), r"needs \(8, 3\)"),
    ],
)
def test_a_target_of_another_shape_is_named(name, given, scores, message):
    with pytest.raises(lx.ExtendError, match=message):
        task_named(name).target(torch.zeros(given), scores)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OUTPUTS)
def test_hidden_examples_count_for_nothing(name, layout):
    task = task_named(name)
    scores, target = laid_out(name, layout, *noisy_rows(name))
    hidden = task.hide(target, torch.arange(len(target)) >= 7)
    torch.testing.assert_close(task.count(scores, hidden), task.count(scores[:7], target[:7]))


@pytest.mark.parametrize(
    ("name", "targets", "columns"),
    [
        ("regression", [[1.0, 5.0, NAN], [2.0, 5.0, NAN]], [1, 2]),
        ("multilabel", [[1.0, 0.0], [0.0, 0.0]], []),
        ("multilabel", [[1.0, 0.0], [NAN, 0.0]], [0, 1]),
        ("multiclass", [2, 2, -100], [0]),
        ("multiclass", [2, 1], []),
    ],
)
def test_targets_that_never_vary(name, targets, columns):
    assert task_named(name).unlearnable(torch.tensor(targets)) == columns


def test_how_many_outputs_a_task_takes():
    taken = {name: [outputs for outputs in range(3) if task_named(name).takes(outputs)] for name in OUTPUTS}
    assert taken == {"regression": [1, 2], "binary": [1], "multiclass": [2], "multilabel": [1, 2]}


def _rows_in_growth(scores, labels):
    return contest(tally(scores, scores, MULTICLASS.target(labels, scores.shape), MULTICLASS)).labels


def _rows_in_error_rate(scores, labels):
    metric = ErrorRate()
    metric.update(scores, labels)
    return metric.count


# Each gives the number of labelled rows that it counted.
READERS = {
    "cannibalisation": lambda scores, labels: Cannibalisation(2)(scores, labels)["support"].sum(),
    "error rate": _rows_in_error_rate,
    "budget": lambda scores, labels: calibrate_budget(scores, labels, 2, 0.2).examples,
    "growth": _rows_in_growth,
    "probe": lambda scores, labels: lx.probe_depths(tiny.mlp(width=3), [(scores, labels)], "multiclass").rows,
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_of_class_ids_has_the_same_rule(reader):
    scores, labels = torch.randn(40, 3), torch.arange(40) % 2
    first = torch.arange(40) < 5
    assert READERS[reader](scores, labels.masked_fill(first, -100)) == 35
    assert READERS[reader](scores, labels.float().masked_fill(first, NAN)) == 35
    with pytest.raises(lx.ExtendError, match="The label -1 is out of range"):
        READERS[reader](scores, labels.masked_fill(first, -1))
