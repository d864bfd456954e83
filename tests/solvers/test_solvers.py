import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F

from lightning_extend import ExtendError
from lightning_extend.solvers import objective, penalty, rows
from lightning_extend.solvers.folds import deal, keys_of
from lightning_extend.solvers.ridge import fit_ridge
from lightning_extend.solvers.softmax import fit_logistic, fit_softmax
from tests.solvers.problems import loss, problem, reference
from tests.versions import logistic_regression

pytestmark = pytest.mark.filterwarnings("error")


SHAPES = {
    "plain": lambda x: x,
    "double": lambda x: x.double(),
    "half": lambda x: x.bfloat16(),
    "constant": lambda x: F.pad(F.pad(x, (0, 2), value=7.3), (0, 2)),
    "repeated": lambda x: x.repeat(1, 3),
    "scales": lambda x: x * torch.logspace(-2, 2, x.shape[1]),
    "offset": lambda x: x + 50,
    "outlier": lambda x: torch.cat([1e3 * x[:1], x[1:]]),
    "wide": lambda x: torch.cat([x, torch.randn(len(x), 400)], 1),
}


@pytest.mark.parametrize("l2", [1e-4, 0.1])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("n", [300, 900])  # few and many examples a class have different models of the curvature
def test_softmax_reaches_scikit_learns_optimum(shape, l2, n, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK", 1)
    x, y = problem(n)
    x = SHAPES[shape](x)
    # Under an outlier's curvature, the solver understates the gain that is left.
    options = {"tol": 1e-13} if shape == "outlier" else {}
    ours, theirs = fit_softmax(x, y, l2, **options), reference(x, y, l2)
    best = loss(theirs.coef_, theirs.intercept_, x, y, l2)
    assert loss(ours.weight, ours.bias, x, y, l2) == pytest.approx(best, rel=1e-6)


def test_a_problem_large_enough_for_the_fast_products():
    x, y = problem(1500, 128, 30)
    ours, theirs = fit_softmax(x, y, 0.01), reference(x, y, 0.01)
    torch.testing.assert_close(ours.weight, torch.tensor(theirs.coef_).float(), atol=1e-3, rtol=0)


def test_weights_per_class_and_per_example():
    x, y = problem()
    weight = torch.tensor([1, 5, 0.2, 2])
    expected = torch.tensor(reference(x, y, 0.01, weight[y]).coef_).float()
    for given in (weight, weight[y]):
        torch.testing.assert_close(fit_softmax(x, y, 0.01, weight=given).weight, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("old", [1, 3])
@pytest.mark.parametrize("scale", [1, 30])
def test_gradient_vanishes_beside_fixed_logits(old, scale):
    x, y = problem()
    fixed = scale * (torch.randn(len(x), old) + 2)
    layer = fit_softmax(x, y, 0.01, fixed_logits=fixed)
    (F.cross_entropy(torch.cat([fixed, layer(x)], 1), y) + 0.005 * layer.weight.square().sum()).backward()
    assert layer.out_features == 4 - old
    assert max(p.grad.abs().max() for p in layer.parameters()) < 1e-3


def test_the_penalty_pulls_towards_the_anchor():
    x, y = problem()
    anchor = torch.randn(4, 12)
    layer = fit_softmax(x, y, 0.5, anchor=anchor)
    (F.cross_entropy(layer(x), y) + 0.25 * (layer.weight - anchor).square().sum()).backward()
    assert max(p.grad.abs().max() for p in layer.parameters()) < 1e-3


@torch.no_grad()
def test_an_anchored_class_with_no_examples_keeps_its_row_and_its_predictions():
    x, y = problem(2000)
    old = fit_softmax(x[y < 3], y[y < 3], 0.01)
    anchor = nn.Linear(12, 4)
    anchor.weight.copy_(F.pad(old.weight, (0, 0, 0, 1)))
    anchor.bias.copy_(F.pad(old.bias, (0, 1)))
    new = fit_softmax(x[y != 1], y[y != 1], anchor=anchor)
    assert torch.equal(new.weight[1], old.weight[1]) and new.bias[1] == old.bias[1]
    recall = [(scores.argmax(1) == 1).float().mean() for scores in (old(x[y == 1]), new(x[y == 1])[:, :3])]
    assert recall[1] > recall[0] - 0.1


@pytest.mark.parametrize("keep", [[0, 1, 2], [*range(0, 80, 4), *range(1, 80, 4), 2]])
def test_classes_with_one_example_or_none(keep):
    x, y = problem()
    layer = fit_softmax(x[keep], y[keep], classes=4, weight=1 / y[keep].bincount()[y[keep]])
    assert layer(x[2]).argmax() == 2
    assert layer(x).softmax(1)[:, 3].max() < 1e-6


def test_separable_classes_with_no_penalty():
    x, _ = problem()
    y = x[:, :3].argmax(1)
    assert torch.equal(fit_softmax(x, y, 0).forward(x).argmax(1), y)


@pytest.mark.parametrize("limit", [20_000, 150])
def test_cross_validation_is_near_the_best_penalty_on_unseen_data(limit, monkeypatch):
    monkeypatch.setattr(penalty, "ROWS", limit)
    (x, y), unseen = problem(300, 60), problem(4000, 60, seed=5)
    losses = [loss(*fit_softmax(x, y, l2).parameters(), *unseen, 0) for l2 in (None, 1e-4, 0.01, 0.03, 0.1, 0.3, 10)]
    assert losses[0] < 1.05 * min(losses) < min(losses[1], losses[-1])


@pytest.mark.parametrize("fit", [fit_softmax, fit_logistic, fit_ridge])
class TestEverySolver:
    @pytest.fixture
    def data(self, fit):
        x, y = problem(600)
        return x, (y if fit is fit_softmax else F.one_hot(y).float())

    def test_order_and_units_do_not_matter(self, fit, data):
        (x, y), order, keys = data, torch.randperm(600), torch.arange(600)
        torch.testing.assert_close(fit(x[order], y[order])(x), fit(x, y)(x), atol=2e-3, rtol=0)
        scaled = fit(1000 * x[order], y[order], folds=keys[order])
        torch.testing.assert_close(scaled(1000 * x), fit(x, y, folds=keys)(x), atol=2e-3, rtol=0)

    def test_streams_a_mapped_file(self, fit, data, monkeypatch):
        x, y = data
        expected = fit(x, y, 0.01)
        x.numpy().tofile("features")
        monkeypatch.setattr(rows, "CHUNK", 1)
        monkeypatch.setattr(objective, "KEPT", 0)
        streamed = fit(torch.from_file("features", size=x.numel()).view_as(x), y, 0.01)
        torch.testing.assert_close(streamed(x), expected(x), atol=2e-3, rtol=0)

    def test_the_callers_modes_and_random_numbers_are_left_alone(self, fit, data):
        x, y = data
        state, expected = torch.get_rng_state(), fit(x.clone().requires_grad_(), y)
        with torch.inference_mode(), torch.autocast("cpu"):
            layer = fit(x.clone(), y.clone())
        assert torch.equal(layer.weight, expected.weight) and torch.equal(state, torch.get_rng_state())
        assert layer.weight.requires_grad and not layer.weight.is_inference()

    def test_nothing_varies(self, fit, data):
        layer = fit(torch.ones(600, 3), data[1])
        assert layer.weight.abs().max() < 1e-3 and layer.bias.std() < 1e-3

    def test_bad_features(self, fit, data):
        x, y = data
        for features, message in [(x[:0], "no examples"), (x[:9], "one for each"), (x[None], "width")]:
            with pytest.raises(ExtendError, match=message):
                fit(features, y)
        x[17, 3] = torch.nan
        with pytest.raises(ExtendError, match="NaN.*row 17"):
            fit(x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 3}, "outside 0 to 2"),
        ({"l2": -1}, "zero or more"),
        ({"weight": -torch.ones(4)}, "negative"),
        ({"weight": torch.zeros(4)}, "zero"),
        ({"weight": torch.ones(5)}, "one for each"),
        ({"anchor": torch.ones(4, 5)}, "anchor"),
        ({"fixed_logits": torch.full((300, 2), torch.nan)}, "NaN"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ExtendError, match=message):
        fit_softmax(*problem(), **options)


def test_logistic_fits_each_target_on_the_rows_that_have_it():
    x, y = problem()
    targets = F.one_hot(y).float().masked_fill(torch.rand(300, 4) < 0.3, torch.nan)
    layer = fit_logistic(x, targets, 0.01)
    for weight, column in zip(layer.weight, targets.T, strict=True):
        expected = reference(x[~column.isnan()], column[~column.isnan()], 0.01).coef_[0]
        torch.testing.assert_close(weight, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_logistic_without_a_bias():
    x, y = problem()
    layer = fit_logistic(x, (y == 1).float(), 0.01, bias=False)
    expected = logistic_regression(0.01 * len(x), fit_intercept=False, solver="newton-cg", tol=1e-9).fit(
        x.double(), y == 1
    )
    torch.testing.assert_close(layer(x)[:, 0], torch.tensor(expected.decision_function(x)).float(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_ridge_equals_scikit_learn_on_the_rows_that_have_each_target(shape):
    x, _ = problem()
    targets = x[:, :3] + torch.randn(300, 3) + 100
    targets[::3, 1] = torch.nan
    x = SHAPES[shape](x)
    ours = fit_ridge(x, targets, 0.05).double()(x.double())
    for column, found in zip(targets.T, ours.T, strict=True):
        known = ~column.isnan()
        theirs = Ridge(0.05 * int(known.sum())).fit(x[known].double().numpy(), column[known].numpy())
        torch.testing.assert_close(found, torch.tensor(theirs.predict(x.double().numpy())), atol=1e-3, rtol=0)


@pytest.mark.parametrize("n", [40, 150])
def test_ridge_cross_validation_is_near_the_best_penalty_on_unseen_data(n):
    x = torch.randn(3000, 60)
    y = x @ torch.randn(60, 5) + 5 * torch.randn(3000, 5)
    errors = [F.mse_loss(fit_ridge(x[:n], y[:n], l2)(x[n:]), y[n:]) for l2 in (None, 0, 0.1, 0.3, 1, 3, 100)]
    assert errors[0] < 1.05 * min(errors) < min(errors[1], errors[-1])


@pytest.mark.parametrize("shape", ["plain", "wide"])
def test_weighted_ridge_equals_scikit_learn(shape):
    x, _ = problem()
    targets, weight = x[:, :2].square() + 100, 1e3 * torch.rand(300) ** 4
    targets[::3, 1] = torch.nan
    weight[::7] = 0
    x = SHAPES[shape](x)
    ours = fit_ridge(x, targets, 0.05, weight=weight).double()(x.double())
    for column, found in zip(targets.T, ours.T, strict=True):
        known = ~column.isnan()
        theirs = Ridge(0.05 * float(weight[known].sum()))
        theirs.fit(x[known].double().numpy(), column[known].numpy(), weight[known].numpy())
        torch.testing.assert_close(found, torch.tensor(theirs.predict(x.double().numpy())), atol=1e-3, rtol=0)


def test_weighted_ridge_chooses_the_penalty_with_the_least_weighted_held_out_error():
    x = torch.randn(100, 20).double()
    noise = torch.where(torch.arange(100) % 2 == 0, 1, 30)
    y, weight = x @ torch.randn(20).double() + noise * torch.randn(100), 1 / noise.double().square()
    fold, _ = deal(rows.Rows(x), keys_of(rows.Rows(x), None))

    def held_out_error(l2):
        total = 0
        for held in (fold == index for index in range(5)):
            model = Ridge(l2 * float(weight.sum())).fit(x[~held].numpy(), y[~held].numpy(), weight[~held].numpy())
            total += weight[held] @ (torch.tensor(model.predict(x[held].numpy())) - y[held]).square()
        return total

    chosen, step = fit_ridge(x, y, weight=weight).l2, 10 ** (1 / 3)
    assert held_out_error(chosen) < min(held_out_error(chosen * step), held_out_error(chosen / step))
    assert held_out_error(chosen) < held_out_error(fit_ridge(x, y).l2) / 2


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-torch.ones(300), "negative"), (torch.zeros(300), "zero"), (torch.ones(4), "each"), (torch.ones(300, 2), "each")],
)
def test_bad_weights_for_ridge(weight, message):
    x, _ = problem()
    with pytest.raises(ExtendError, match=message):
        fit_ridge(x, x[:, :2], weight=weight)


def test_folds_are_stratified_and_keep_duplicates_together():
    x, y = problem(200)
    twice = rows.Rows(x.repeat(2, 1))
    fold, _ = deal(twice, keys_of(twice, None), y.repeat(2))
    assert torch.equal(fold[:200], fold[200:])
    assert (y * 5 + fold[:200]).bincount().tolist() == [10] * 20
