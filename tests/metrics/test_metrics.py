import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

from lightning_extend import ExtendError
from lightning_extend.metrics import Cannibalisation, ErrorRate, LogitDrift
from tests.users import counted

# Rows as examples, as (examples, tokens), and as (examples, height, width).
SHAPES = {
    "examples": (lambda s: s, lambda y: y),
    "tokens": (lambda s: s.view(12, 20, -1), lambda y: y.view(12, 20)),
    "pixels": (lambda s: s.view(12, 4, 5, -1).movedim(-1, 1), lambda y: y.view(12, 4, 5)),
}


def scores():
    y = torch.arange(240) % 6
    old = torch.randn(240, 4) + 2 * torch.eye(6)[y, :4]
    return old, torch.cat([old + 0.5 * torch.randn(240, 4), torch.randn(240, 2) + 2 * torch.eye(6)[y, 4:]], 1), y


@pytest.mark.parametrize("shape", SHAPES)
def test_metrics_equal_a_direct_count(shape):
    (old, new, y), (shaped, labels) = scores(), SHAPES[shape]
    kept = torch.rand(240) > (0 if shape == "examples" else 0.3)
    drift, lost, error = LogitDrift(4), Cannibalisation(4, 2), ErrorRate()
    for a, b, target in zip(
        shaped(old).split(5), shaped(new).split(5), labels(y.where(kept, -100)).split(5), strict=False
    ):
        drift(b, a, target), lost(b, target, a), error(b, target)
    old, new, y = old[kept], new[kept], y[kept]
    found = {"drift": drift.compute(), "cannibalisation": lost.compute()}
    for key, value in counted(old, new, y).items():
        group, name = key.split("/")
        assert found[group][name] == pytest.approx(value, rel=1e-5), key
    for prefix, model, classes in [("", new, 6), ("old_", old, 4)]:
        precision, recall, *_ = precision_recall_fscore_support(y, model.argmax(1), labels=range(classes))
        assert found["cannibalisation"][prefix + "precision"].tolist() == pytest.approx(precision)
        assert found["cannibalisation"][prefix + "recall"].tolist() == pytest.approx(recall)
    taken = [[int(((y == c) & (new.argmax(1) == n)).sum()) for n in (4, 5)] for c in range(4)]
    assert found["cannibalisation"]["taken"].tolist() == taken
    assert found["drift"]["class_max"].tolist() == pytest.approx((new[:, :4] - old).abs().amax(0).tolist())
    assert error.compute() == pytest.approx(float((new.argmax(1) != y).float().mean()))


def test_multilabel():
    old, new, _ = scores()
    y = (new + torch.randn(240, 6) > 0.5).float()
    lost, drift, error = Cannibalisation(4, 2, "multilabel"), LogitDrift(4, "multilabel"), ErrorRate()
    lost.update(new, y, old), drift.update(new, old), error.update(new, y)
    lost.update(new, torch.full_like(y, torch.nan), old)  # missing labels count for nothing
    found = lost.compute()
    precision, recall, *_ = precision_recall_fscore_support(y, new > 0)
    assert found["precision"].tolist() == pytest.approx(precision)
    assert found["recall"].tolist() == pytest.approx(recall)
    wrong = ((new > 0) & (y == 0))[:, 4:].any(1)
    assert found["class_rate"].tolist() == pytest.approx([float(wrong[y[:, c] == 1].float().mean()) for c in range(4)])
    flips = ((old > 0) & (new[:, :4] <= 0))[y[:, :4] == 1]
    assert found["negative_flip_rate"] == pytest.approx(float(flips.float().mean()))
    before, after = (torch.distributions.Bernoulli(logits=x) for x in (old, new[:, :4]))
    assert drift.compute()["kl"] == pytest.approx(float(torch.distributions.kl_divergence(before, after).mean()), 1e-4)
    assert drift.compute()["flip_rate"] == pytest.approx(float(((old > 0) != (new[:, :4] > 0)).float().mean()))
    assert error.compute() == pytest.approx(float(((new > 0) != y).float().mean()))


def test_a_class_without_examples_is_not_measured():
    _, new, y = scores()
    found = Cannibalisation(4, 2)(new[y != 1], y[y != 1])
    assert all(found[key].isnan().nonzero().tolist() == [[1]] for key in ("class_rate", "recall", "precision"))
    assert found["negative_flip_rate"].isnan() and found["worst"] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_drift_sees_one_bit_and_nothing_less(dtype):
    old = torch.randn(9, 4, dtype=dtype)
    old[0, 0], old[1, 1] = -torch.inf, torch.nan
    same = LogitDrift(4)(old.clone(), old)
    assert [same[key] for key in ("max", "mean", "kl", "flip_rate")] == [0, 0, 0, 0]
    new = old.clone()
    new[5, 2] = new[5, 2].nextafter(torch.tensor(9, dtype=dtype))
    assert LogitDrift(4)(new, old)["max"] > 0
    new[5, 2] = torch.nan
    assert LogitDrift(4)(new, old)["max"] == torch.inf


def test_counts_from_inference_mode_can_grow_outside_it():
    _, new, y = scores()
    with torch.inference_mode():
        lost = Cannibalisation(4, 2)
        lost.update(new, y)
    lost.update(new, y)
    assert lost.compute()["taken"].sum() == 2 * ((y < 4) & (new.argmax(1) >= 4)).sum()


def test_pixels_scored_at_a_lower_resolution():
    new, y = torch.randn(2, 3, 4, 4), torch.randint(2, (2, 8, 8))
    chosen = torch.nn.functional.interpolate(new, 8, mode="bilinear").argmax(1)
    assert Cannibalisation(2)(new, y)["rate"] == (chosen == 2).float().mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Cannibalisation(2)(torch.ones(2, 3), torch.tensor([0, 255])), "label 255 is out of range"),
        (lambda: Cannibalisation(2)(torch.ones(2, 3), torch.ones(2, 3)), "task='multilabel'"),
        (lambda: Cannibalisation(2)(torch.ones(2, 5), torch.tensor([0, 1])), "Check num_old"),
        (lambda: Cannibalisation(2, task="binary"), "task must be"),
        (lambda: ErrorRate("regression"), "no error rate"),
        (lambda: LogitDrift(3)(torch.ones(2, 2), torch.ones(2, 3)), "do not share 3 classes"),
        (lambda: ErrorRate()(torch.ones(2, 1), torch.tensor([2.5, 7.0])), "takes values from 0 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ExtendError, match=message):
        call()
