"""Neither a large offset nor a large scale changes what the solvers find."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F

from lightning_extend.solvers.ridge import fit_ridge
from lightning_extend.solvers.softmax import fit_logistic, fit_softmax
from tests.solvers.problems import loss, problem, reference

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("l2", [1e-3, None])
def test_ridge_on_timestamps(l2):
    x, _ = problem()
    seconds = 1.7e9 + 20 * x[:, 0].double() + torch.randn(300)
    layer = fit_ridge(x, seconds, l2)
    expected = Ridge(layer.l2 * len(x)).fit(x.double().numpy(), seconds.numpy()).predict(x.double().numpy())
    torch.testing.assert_close(layer(x)[:, 0], torch.tensor(expected), atol=1e-3, rtol=0)
    assert layer.l2 == fit_ridge(x, seconds - 1.7e9, l2).l2


def test_ridge_keeps_the_features_dtype_for_ordinary_float64_targets():
    x, _ = problem()
    targets = torch.stack([x[:, 0].double() / 3 + 100, torch.full((300,), 0.1, dtype=torch.float64)], 1)
    layer = fit_ridge(x, targets)
    assert type(layer) is nn.Linear and layer(x).dtype == torch.float32


@pytest.mark.parametrize("n", [300, 900])
@pytest.mark.parametrize("offset", [1e4, 1e5])
def test_features_with_a_common_offset(offset, n):
    x, y = problem(n)
    x = x + offset
    ours, theirs = fit_softmax(x, y, 1e-3), reference(x.double() - offset, y, 1e-3)
    best = loss(theirs.coef_, theirs.intercept_, x.double() - offset, y, 1e-3)
    # What is left is the rounding of a float32 bias that has to cancel the offset.
    assert loss(ours.weight, ours.bias, x, y, 1e-3) == pytest.approx(best, rel=1e-14 * offset**2)
    torch.testing.assert_close(ours.weight, torch.tensor(theirs.coef_).float(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("fit", [fit_softmax, fit_logistic])
def test_an_offset_does_not_move_the_cross_validated_penalty(fit):
    x, y = problem()
    x, y, folds = x + 1e6, y % 2, torch.arange(300)
    assert fit(x, y, folds=folds).l2 == pytest.approx(fit(x.double() - 1e6, y, folds=folds).l2, rel=1e-3)


@torch.no_grad()
def test_an_anchored_row_with_no_examples_stays_exact_under_an_offset():
    x, y = problem()
    x = x + 1e3
    old = fit_softmax(x, y, 0.01)
    new = fit_softmax(x[y != 1], y[y != 1], 0.01, anchor=old)
    assert torch.equal(new.weight[1], old.weight[1]) and new.bias[1] == old.bias[1]
    centred = nn.Linear(12, 4).double()
    centred.weight.copy_(old.weight)
    centred.bias.copy_(old.bias + 1e3 * old.weight.double().sum(1))
    expected = fit_softmax(x[y != 1].double() - 1e3, y[y != 1], 0.01, anchor=centred)
    torch.testing.assert_close(new.double()(x.double()), expected(x.double() - 1e3), atol=5e-3, rtol=0)


def old_logits(x, y):
    old = reference(x[y < 3], y[y < 3], 1e-3)
    return torch.tensor(old.decision_function(x.double().numpy())).float()


def new_row_in_float64(x, y, fixed, l2):
    """By torch's own L-BFGS."""
    row = nn.Linear(x.shape[1], 1).double()
    optimizer = torch.optim.LBFGS(row.parameters(), max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        value = F.cross_entropy(torch.cat([fixed, row(x)], 1), y) + l2 / 2 * row.weight.square().sum()
        value.backward()
        return value

    optimizer.step(closure)
    return row


@pytest.mark.parametrize("feature_offset", [0, 1e4])
@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_fixed_logits_with_a_common_offset(offset, feature_offset):
    x, y = problem()
    x, fixed = x + feature_offset, old_logits(x, y) + offset
    layer = fit_softmax(x, y, 1e-3, fixed_logits=fixed).double()
    centred = x.double() - feature_offset
    expected = new_row_in_float64(centred, y, fixed.double() - offset, 1e-3)
    torch.testing.assert_close(layer(x.double()) - offset, expected(centred), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("scale", "feature_scale"), [(3e3, 1), (3e3, 3e3), (1e5, 1)])
def test_very_large_fixed_logits_get_as_good_a_new_row(scale, feature_scale):
    x, y = problem(3000)
    fixed = old_logits(x, y)
    # As the logits grow the loss tends to a hinge, which a scale of 30 is already close to.
    expected = new_row_in_float64(x.double(), y, 30 * fixed.double(), 1e-6)(x.double())[:, 0] > 30 * fixed.amax(1)
    x = feature_scale * x
    found = fit_softmax(x, y, fixed_logits=scale * fixed)(x)[:, 0] > scale * fixed.amax(1)
    assert (found == expected).float().mean() > 0.97
    assert abs(found[y == 3].float().mean() - expected[y == 3].float().mean()) < 0.04
