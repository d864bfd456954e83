import copy

import pytest
import torch
from torch import nn

import lightning_extend as lx
from lightning_extend.extensions import gaussians
from tests import tiny

X, Y = tiny.blobs(600, 6)
TEST, TRUTH = tiny.blobs(300, 6, seed=1)


@pytest.fixture(scope="module")
def base():
    torch.manual_seed(0)
    return tiny.trained(tiny.mlp(), X[Y < 3], Y[Y < 3], steps=20)


def added(model, names, rows, x=X, y=Y, extension=None, **options):
    module = lx.AddClasses(model, list(names), extension=extension or lx.Prototypes(), **options)
    tiny.trainer().fit(module, tiny.loader(x[rows], y[rows]))
    return module


def accuracy(model, rows):
    return (tiny.run(model, TEST[rows]).argmax(1) == TRUTH[rows]).float().mean()


def test_a_distance_is_the_mahalanobis_distance():
    rows, z = torch.randn(40, 5).double() * torch.arange(1, 6), torch.randn(7, 5).double()
    model = gaussians.Gaussians(1, 5, 5).double()
    model.fit(rows, torch.zeros(40))
    covariance = torch.eye(5) + rows.T.cov(correction=0) * 40 / (40 + gaussians.PRIOR_ROWS)
    apart = z - rows.mean(0)
    distance = (apart @ covariance.inverse() * apart).sum(1) / (1 + gaussians.MEAN_ERROR / 40)
    torch.testing.assert_close(model(z)[:, 0], distance + gaussians.VOLUME_WEIGHT * covariance.logdet())


def test_classes_are_added_to_an_encoder_and_earlier_scores_stay(tmp_path):
    first = added(nn.Identity(), "ab", Y < 2).export()
    second = added(first, "cdef", Y >= 2)
    assert not list(second.extension.parameters()) and second.class_names == list("abcdef")
    assert torch.equal(tiny.run(second, TEST)[:, :2], tiny.run(first, TEST))
    assert accuracy(second, TRUTH < 6) > 0.97
    second.save(tmp_path / "second")
    assert torch.equal(tiny.run(lx.load(tmp_path / "second", first), TEST), tiny.run(second, TEST))


@pytest.mark.parametrize("shots", [1, 2])
def test_one_or_two_examples_make_a_class(shots):
    rows = torch.arange(6 * shots)
    model = nn.Identity()
    for label in range(6):
        model = added(model, [f"class {label}"], rows[Y[rows] == label]).export()
    assert accuracy(model, TRUTH < 6) > 0.9


def test_length_tells_classes_apart_too():
    y = torch.arange(200) % 2
    x = (1 + 3 * y[:, None]) * (1 + 0.1 * torch.randn(200, 4))
    assert (tiny.run(added(nn.Identity(), "ab", y < 2, x, y), x).argmax(1) == y).all()


@pytest.mark.parametrize("bare", [False, True])
def test_the_order_of_examples_changes_no_bit(bare):
    x, rows = X.round(), (Y < 4).nonzero()[:, 0]  # whole numbers, so that the base itself rounds nothing
    linear = nn.Sequential(nn.Linear(8, 3, bias=False))
    linear[0].weight.data = torch.randint(-2, 3, (3, 8)).float()
    model, names = (nn.Identity(), "abcd") if bare else (linear, "d")
    a, b = (added(model, names, order, x) for order in (rows, rows[torch.randperm(len(rows))]))
    assert torch.equal(tiny.run(a, TEST), tiny.run(b, TEST))


@pytest.mark.parametrize("shots", [2, 100])
@pytest.mark.parametrize("logits", ["plain", "shifted", "normalised"])
def test_scores_are_calibrated_against_the_old_logits(base, logits, shots):
    base = copy.deepcopy(base)
    base[-1].bias.data += 50 * (logits == "shifted")
    if logits == "normalised":
        base.append(nn.LogSoftmax(1))
    module = added(base.eval(), "d", (Y < 3) | ((Y == 3) & (torch.arange(600) < 6 * shots)))
    assert torch.equal(tiny.run(module, TEST)[:, :3], tiny.run(base, TEST))
    assert accuracy(module, TRUTH < 3) > 0.95 and accuracy(module, TRUTH == 3) > 0.7


def test_a_later_class_needs_only_its_own_examples(base):
    first = added(base, "d", Y == 3, old_traffic=X[Y < 3]).export()
    second = added(first, "e", Y == 4)
    assert torch.equal(tiny.run(second, TEST)[:, :4], tiny.run(first, TEST))
    assert all(accuracy(second, label == TRUTH) > 0.7 for label in range(5))


def test_a_removed_class_is_erased_and_the_others_stay():
    model = added(nn.Identity(), "abc", Y < 3).export()
    fewer = model.remove_class("b")
    assert torch.equal(tiny.run(fewer, TEST), tiny.run(model, TEST)[:, [0, 2]])
    kept = fewer.additions[0].extension.new
    assert not kept.means[1].any() and not kept.directions[1].any() and kept.means[0].any()


def test_it_serves_as_a_multiclass_output_and_exports(base):
    module = lx.AddOutput(base, 2, "multiclass", extension=lx.Prototypes())
    tiny.trainer().fit(module, tiny.loader(X, Y % 2))
    scores = tiny.run(module, TEST).new
    assert (scores.argmax(1) == TRUTH % 2).float().mean() > 0.8
    torch.testing.assert_close(
        torch.export.export(module.export(), (TEST,), strict=False).module()(TEST)["new"], scores
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert tiny.run(module, TEST).new.dtype == torch.float32


def test_what_cannot_be_calibrated_is_refused(base):
    with pytest.raises(lx.ExtendError, match="old_traffic="):
        added(base, "d", Y == 3)
    with pytest.raises(lx.ExtendError, match="rank=32"):
        added(added(base, "d", Y < 4).export(), "e", Y == 4, extension=lx.Prototypes(rank=2))
    with pytest.raises(lx.ExtendError, match="no Prototypes on this tap"):
        added(added(nn.Identity(), "ab", Y < 2, extension=lx.Head(), class_names=[]).export(), "c", Y < 3)
    with pytest.raises(lx.ExtendError, match="0 or more"):
        lx.Prototypes(rank=-1)


def test_with_rank_zero_a_class_is_its_mean():
    module = added(nn.Identity(), "abc", Y < 3, extension=lx.Prototypes(rank=0))
    z, test = (module.extension.prepare([x], None)[0][:, :-1] @ module.extension.whitening for x in (X, TEST))
    nearest = torch.cdist(test, torch.stack([z[label == Y].mean(0) for label in range(3)])).argmin(1)
    assert torch.equal(tiny.run(module, TEST).argmax(1), nearest)
