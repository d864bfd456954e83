"""A fit uses the rows that the loader gives: all of them, at their weights, and at any scale."""

import copy
import logging

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate

import lightning_extend as lx
from tests import tiny, users

GRADIENT = {"solver": "gradient"}


@pytest.fixture(scope="module")
def base():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x, y = users.overlapping(600)
        return tiny.trained(tiny.mlp(), x[y < 3], y[y < 3])


def fitted(module, *data, **options):
    tiny.trainer(**options).fit(module, *data)
    return module


def rates(module, x, y):
    """The share of old rows that go to the new class, and its recall."""
    is_new = tiny.run(module, x).argmax(1) == 3
    return is_new[y < 3].float().mean().item(), is_new[y == 3].float().mean().item()


def skipping(x, y, skipped):
    def collate(rows):
        return None if rows[0][0] == skipped else default_collate([row[1:] for row in rows])

    return DataLoader(list(zip(range(len(y)), x, y, strict=True)), 32, collate_fn=collate)


@pytest.mark.parametrize("skipped", [0, 32])
def test_a_batch_that_is_none_is_skipped_and_the_rest_is_solved(base, skipped):
    x, y = users.overlapping(640)
    kept = torch.arange(640) // 32 != skipped // 32
    module = fitted(lx.AddClasses(base, ["d"]), skipping(x, y, skipped), skipping(x, y, 64))
    without = fitted(lx.AddClasses(base, ["d"]), tiny.loader(x[kept], y[kept]))
    assert module.containment.classes[0].examples == (y[kept] == 3).sum()
    assert torch.equal(module(x), without(x))


@pytest.mark.filterwarnings("ignore:.*(yielded|returned) `?None")
@pytest.mark.parametrize("cache", ["auto", "dataset"])
def test_gradient_steps_go_on_after_a_batch_that_is_none(base, cache):
    x, y = tiny.blobs(640, 4)
    module = fitted(lx.AddClasses(base, ["d"], cache=cache, **GRADIENT), skipping(x, y, 32), max_epochs=2)
    assert module.containment.classes[0].examples == 152 and rates(module, x, y)[1] > 0.9


def test_one_integer_among_float_targets():
    x = torch.randn(320, 8)
    target = [round(value, 1) for value in (2 * x[:, 0] + 10).tolist()]
    x[288, 0], target[288] = 0, 10
    module = lx.AddOutput(nn.Sequential(nn.Identity(), nn.Linear(8, 3)), extension=lx.Head())
    fitted(module, DataLoader(list(zip(x, target, strict=True)), 32))
    assert (module(x).new[:, 0] - torch.tensor(target)).abs().max() < 0.1


def test_a_budget_is_set_on_rows_without_the_training_augmentation(base):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return tiny.loader(*users.overlapping(640))

        def val_dataloader(self):
            return tiny.loader(*held_out, 256)

        def on_after_batch_transfer(self, batch, index):
            return [batch[0] * 0.5, batch[1]] if self.trainer.training else batch

    held_out = users.overlapping(2000, seed=1)
    module = fitted(lx.AddClasses(base, ["d"], max_cannibalisation=0.01), Data())
    assert module.budget.chosen.rate == pytest.approx(rates(module, *held_out)[0])
    assert rates(module, *users.overlapping(20_000, seed=2))[0] < 0.01


@pytest.mark.parametrize(("task", "outputs"), [("multiclass", 2), ("binary", 1)])
def test_a_solved_output_weighs_rows_as_the_sampler_draws_them(task, outputs):
    def data(n):
        x = torch.randn(n, 8)
        return x, (x[:, 0] + torch.randn(n) > 2.6).long()

    (x, y), (test, truth) = data(4000), data(20_000)
    weights = (1 / y.bincount())[y]
    module = lx.AddOutput(nn.Sequential(nn.Identity(), nn.Linear(8, 3)), outputs, task, extension=lx.Head())
    fitted(module, tiny.loader(x, y, 256, sampler=WeightedRandomSampler(weights, len(y))))
    scores = tiny.run(module, test).new
    found = scores.argmax(1) if outputs == 2 else (scores[:, 0] > 0).long()
    reference = LogisticRegression().fit(x, y, sample_weight=weights / weights.mean()).predict(test)
    assert module.solved and (found == torch.tensor(reference)).float().mean() > 0.97
    assert found[truth == 1].float().mean() > 0.75


def test_a_solved_regression_weighs_rows_as_the_sampler_draws_them():
    x, y = torch.randn(400, 8).repeat(2, 1), torch.arange(800) // 400 * 10.0
    module = lx.AddOutput(nn.Sequential(nn.Identity(), nn.Linear(8, 3)), extension=lx.Head())
    fitted(module, tiny.loader(x, y, sampler=WeightedRandomSampler(1 + 0.3 * y, 800)))
    assert torch.allclose(module(x).new, torch.tensor(10 * 4 / 5), atol=0.05)


@pytest.mark.parametrize("options", [{}, GRADIENT])
def test_a_class_that_the_sampler_balances_is_not_balanced_twice(base, options):
    x, y = users.overlapping(4000)
    kept = (y < 3) | (torch.arange(4000) < 200)
    x, y, test = x[kept], y[kept], users.overlapping(8000, seed=1)
    sampler = WeightedRandomSampler((1 / y.bincount())[y], len(y))
    plain, balanced = (
        rates(fitted(lx.AddClasses(base, ["d"], **options), tiny.loader(x, y, 128, **order), max_epochs=8), *test)
        for order in ({"shuffle": True}, {"sampler": sampler})
    )
    # The recall rests on 50 rows, and moves by up to 0.1 with the seed.
    assert balanced[0] == pytest.approx(plain[0], abs=0.02) and balanced[1] == pytest.approx(plain[1], abs=0.11)


class Shards(L.LightningDataModule):
    """The new class has three forms, and each epoch shows one of them beside the old classes."""

    x, form = tiny.blobs(1200, 6)
    y = form.clamp(max=3)

    def train_dataloader(self):
        shown = (self.form < 3) | (self.form == 3 + self.trainer.current_epoch % 3)
        return tiny.loader(self.x[shown], self.y[shown], shuffle=True)


@pytest.mark.parametrize("options", [{}, GRADIENT, GRADIENT | {"cache": "dataset"}])
def test_every_reloaded_shard_is_learnt_and_each_row_counts_once(options, caplog):
    base = tiny.trained(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3)), *tiny.blobs(90, 3))
    with caplog.at_level(logging.WARNING, "lightning_extend"):
        module = fitted(
            lx.AddClasses(base, ["d"], **options), Shards(), max_epochs=9, reload_dataloaders_every_n_epochs=1
        )
    assert module.containment.classes[0].examples == 600
    for form in (3, 4, 5):
        assert (tiny.run(module, Shards.x[Shards.form == form]).argmax(1) == 3).float().mean() > 0.8
    assert ("the Trainer reloads it" in caplog.text) == ("cache" in options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("options", [{}, GRADIENT])
def test_timestamps_are_learnt_as_well_as_their_offsets(options, dtype):
    x = torch.randn(640, 8)
    seconds = (100 * x[:, 0]).round().to(dtype)
    errors = []
    for start in (0, 1_700_000_000):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Identity(), nn.Linear(8, 3))
        module, trainer = lx.AddOutput(base, extension=lx.Head(), **options), tiny.trainer(max_epochs=10)
        trainer.fit(module, tiny.loader(x, start + seconds), tiny.loader(x, start + seconds))
        module.save("saved")
        found = tiny.run(lx.load("saved", base), x).new[:, 0]
        assert found.dtype == (torch.float64 if start else torch.float32)
        errors.append((found - (start + seconds)).abs().mean().item())
        assert trainer.callback_metrics["val/mae"].item() == pytest.approx(errors[-1], abs=1e-3)
    assert errors[1] < errors[0] + 0.1 < 2


@pytest.mark.parametrize(("scale", "offset"), [(1e3, 0), (1, 1e4)])
@pytest.mark.parametrize("options", [{}, {"trainable": "classifier"}, GRADIENT])
def test_the_size_of_the_old_logits_does_not_matter(base, options, scale, offset):
    large = copy.deepcopy(base)
    with torch.no_grad():
        large[-1].weight.mul_(scale)
        large[-1].bias.mul_(scale).add_(offset)
    train, test = tiny.loader(*users.overlapping(1200), shuffle=True), users.overlapping(8000, seed=1)
    usual, found = (
        rates(fitted(lx.AddClasses(b, ["d"], **options), train, max_epochs=5), *test) for b in (base, large)
    )
    assert found[0] < usual[0] + 0.04 and found[1] > usual[1] - 0.06


def test_validation_holds_nothing_that_is_quadratic_in_the_classes():
    class Largest(torch.overrides.TorchFunctionMode):
        numbers = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.numbers = max(self.numbers, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, y = torch.randn(64, 8), torch.randint(20_001, (64,))
    module, trainer = lx.AddClasses(tiny.mlp(20_000), ["d"], example=x), tiny.trainer(callbacks=[lx.Cannibalisation()])
    with Largest() as largest:
        trainer.validate(module, tiny.loader(x, y), verbose=False)
    assert 32 * 20_000 <= largest.numbers <= 64 * 20_001


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
@pytest.mark.parametrize(("old_rows", "options"), [(True, {}), (False, {"may_take": [0, 1, 2]}), (True, GRADIENT)])
def test_a_base_of_another_dtype_gains_the_same_class_at_its_own_precision(base, precision, dtype, old_rows, options):
    (x, y), (test, truth) = users.overlapping(1200), users.overlapping(4000, seed=1)
    train = tiny.loader(x, y) if old_rows else tiny.loader(x[y == 3], y[y == 3])
    usual = rates(fitted(lx.AddClasses(base, ["d"], **options), train), test, truth)
    module = fitted(lx.AddClasses(copy.deepcopy(base).to(dtype), ["d"], **options), train, precision=precision)
    assert rates(module, test.to(dtype), truth) == pytest.approx(usual, abs=0.04)


@pytest.mark.parametrize(("hook", "options"), [("on_train_batch_start", {}), ("on_validation_batch_start", GRADIENT)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_callbacks_edit_that_the_fits_own_passes_cannot_see_is_refused(base, hook, options, in_place):
    def edit(trainer, module, batch, *indices):
        batch[0] = batch[0].div_(4) if in_place else batch[0] / 4

    data = tiny.loader(*tiny.blobs(80, 4))
    with pytest.raises(lx.ExtendError, match="A callback edits"):
        fitted(lx.AddClasses(base, ["d"], **options), data, data, callbacks=[LambdaCallback(**{hook: edit})])


@pytest.mark.parametrize(
    ("shuffle", "limit", "epochs", "rows"), [(False, 2, 50, 64), (True, 2, 3, 192), (True, 0.1, 50, 640)]
)
def test_under_a_limit_a_solved_fit_reads_as_many_rows_as_the_run_would(base, shuffle, limit, epochs, rows):
    x, train = torch.randn(640, 8) + 9, {"max_epochs": epochs, "limit_train_batches": limit}
    module = lx.AddClasses(base, ["d"], may_take=range(3))
    fitted(module, tiny.loader(x, torch.full((640,), 3), shuffle=shuffle), **train)
    assert module.containment.classes[0].examples == rows


def test_a_loader_that_keeps_one_iterator_running_is_refused(base):
    from timm.data.loader import MultiEpochsDataLoader

    with pytest.raises(lx.ExtendError, match="MultiEpochsDataLoader keeps one iterator"):
        fitted(lx.AddClasses(base, ["d"]), MultiEpochsDataLoader(tiny.loader(*tiny.blobs(80, 4)).dataset, 16))


@pytest.mark.parametrize("cache", ["auto", "dataset"])
def test_a_loader_may_fill_one_buffer_again_and_again(base, cache):
    def into_buffer(rows):
        return [buffer.copy_(x) for buffer, x in zip(buffers, default_collate(rows), strict=True)]

    x, buffers, scores = torch.randn(128, 8), (torch.empty(32, 8), torch.empty(32)), []
    for collate in (default_collate, into_buffer):
        module = lx.AddOutput(base, extension=lx.Head(), cache=cache, **GRADIENT)
        scores.append(fitted(module, tiny.loader(x, torch.arange(128.0), collate_fn=collate), max_epochs=2)(x).new)
    assert torch.equal(*scores)
