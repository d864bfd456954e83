"""Inputs of no class, and the rows that a budget may count."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import lightning_extend as lx
from lightning_extend.analysis.traffic import is_held_out
from lightning_extend.batches import Inputs
from lightning_extend.cli import main
from lightning_extend.data import TextTable, transformers_model
from lightning_extend.graph.digest import example_keys
from tests import digits, files, tiny
from tests.digits import TEST, TRAIN, add, mean, only, predicted, strangers, taken

KEY = "cannibalisation/traffic"
SOLVERS = pytest.mark.parametrize("solver", ["auto", "gradient"])


def noisy(n, classes=4, seed=0):
    """Blobs that overlap, so that a new class takes some of the old ones."""
    x, y = tiny.blobs(n, classes, seed=seed)
    return x + 4 * torch.randn(x.shape, generator=torch.Generator().manual_seed(100 + seed)), y


@pytest.fixture
def base():
    return tiny.trained(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)), *noisy(600, 3, seed=9), steps=30)


def held_out(x):
    """The rows that a fit sets aside. The tests check for themselves that no fit sees them."""
    return is_held_out(example_keys(Inputs((x,), {})), 0.2)


@SOLVERS
def test_the_logged_share_is_that_of_the_held_out_traffic(base, solver):
    traffic = noisy(1500, 3, seed=1)[0]
    module, trainer = lx.AddClasses(base, ["d"], old_traffic=traffic, solver=solver), tiny.trainer(max_epochs=5)
    trainer.fit(module, tiny.loader(*noisy(400)), tiny.loader(*noisy(40, seed=2)))
    held = traffic[held_out(traffic)]
    assert module.traffic_taken.examples == len(held) == pytest.approx(300, abs=50)
    assert taken(module, held, 3) > 0.01
    assert trainer.callback_metrics[KEY].item() == pytest.approx(taken(module, held, 3))


@SOLVERS
def test_held_out_traffic_is_never_fitted(base, solver):
    traffic, x = noisy(600, 3, seed=1)[0], noisy(100, seed=2)[0]
    # Inputs of the new class, which would push it back if they were fitted as old ones.
    poison = only(noisy(4000, seed=3), [3])[0]

    def scores(replaced):
        torch.manual_seed(0)
        rows, spare = traffic.clone(), poison[held_out(poison) == (replaced == "held out")]
        if replaced:
            rows[(held_out(traffic) == (replaced == "held out")).nonzero()[:100, 0]] = spare[:100]
        return tiny.run(add(base, "d", noisy(200), old_traffic=rows, solver=solver, epochs=5), x)

    clean = scores(None)
    assert torch.allclose(scores("held out"), clean, atol=1e-5)
    assert not torch.allclose(scores("fitted"), clean, atol=1e-2)


@SOLVERS
def test_a_budget_on_traffic_alone_holds_on_fresh_traffic(base, solver):
    options = {"old_traffic": noisy(2400, 3, seed=1)[0], "solver": solver, "epochs": 5}
    free, capped = (add(base, "d", noisy(400), max_cannibalisation=cap, **options) for cap in (None, 0.01))
    x, y = noisy(20_000, seed=2)
    assert taken(capped, x[y < 3], 3) <= 0.01
    assert taken(free, x[y < 3], 3) > 0.02
    assert taken(capped, x[y == 3], 3) > 0.05


@SOLVERS
@pytest.mark.parametrize("cap", [0.02, 0.6])
def test_a_cap_only_lowers(base, cap, solver):
    def scores(cap):
        torch.manual_seed(0)
        module = lx.AddClasses(base, ["d"], solver=solver, max_cannibalisation=cap)
        tiny.trainer(max_epochs=5).fit(module, tiny.loader(*noisy(400)), tiny.loader(*noisy(1000, seed=1), 250))
        return tiny.run(module, x)

    x = noisy(6000, 3, seed=2)[0]
    free, capped = scores(None), scores(cap)
    assert 0.025 < mean(free.argmax(1) == 3) < 0.5
    assert mean(capped.argmax(1) == 3) <= cap
    if cap > 0.5:
        assert torch.allclose(capped, free, atol=1e-5)
    else:
        assert (capped[:, 3] < free[:, 3]).all()


@SOLVERS
def test_validation_rows_that_are_also_in_train_do_not_count(base, solver):
    train, fresh, options = noisy(400), noisy(200, seed=1), {"max_cannibalisation": 0.05, "solver": solver}
    with pytest.raises(lx.ExtendError, match=r"there are 0\..*400 more are also in the training data"):
        add(base, "d", train, train, **options)
    mixed = add(base, "d", train, tuple(map(torch.cat, zip(train, fresh, strict=True))), **options)
    assert mixed.budget.examples == 150


def test_a_budget_needs_held_out_rows(base):
    with pytest.raises(lx.ExtendError, match="validation loader, or give old_traffic="):
        add(base, "d", noisy(400), max_cannibalisation=0.05)


@SOLVERS
def test_a_budget_on_tokens_is_bounded_over_examples(base, solver):
    def sentences(n, classes, seed):
        """Each repeats one token twenty times, so it is worth one draw."""
        x, y = noisy(n, classes, seed)
        return x[:, None].repeat(1, 20, 1), y[:, None].repeat(1, 20)

    options = {"max_cannibalisation": 0.05, "solver": solver, "epochs": 5}
    with pytest.raises(lx.ExtendError, match="at least 59 old examples.*there are 30"):
        add(base, "d", sentences(200, 4, 0), sentences(30, 3, 1), **options)
    x, y = sentences(90, 3, 1)
    module = add(base, "d", sentences(200, 4, 0), (x, y), **options)
    assert module.budget.examples == 90 and module.budget.shift > 0
    # At a true rate of 5%, at most one of 90 draws is taken 5.7% of the time, so only none shows the limit.
    assert not (tiny.run(module, x).argmax(2) == 3).any()


@pytest.fixture
def models():
    """A base, and a model whose tenth class takes part of everything."""
    old = digits.base()
    new = lx.widen(old, 1)
    new[2].bias.data[9] += 14
    return old, new


def test_compare_counts_the_traffic_that_is_taken(models):
    x, test = strangers(500), tiny.loader(*TEST, 256)
    rate = taken(models[1], x)
    assert 0.05 < rate < 0.95
    for traffic in (x, tiny.loader(x, torch.full((500,), 9))):
        result = lx.compare(*models, test, traffic=traffic)
        assert result.scalars()[KEY] == pytest.approx(rate)
    result.check(max_traffic_taken=rate + 0.001)
    with pytest.raises(lx.ExtendError, match=f"max_traffic_taken.*the value is {rate:.4g}"):
        result.check(max_traffic_taken=rate - 0.001)
    with pytest.raises(lx.ExtendError, match="max_traffic_taken is untested"):
        lx.compare(*models, test).check(max_traffic_taken=1)


def test_the_verdict_says_how_well_then_what_was_taken_then_what_was_not_tested():
    old, new = digits.base(), add(digits.base(), "9", TRAIN).export()
    (x, y), traffic = only(TEST, range(1, 10)), strangers(300)
    found = predicted(new, x)
    recall, precision = mean(found[y == 9] == 9), mean(y[found == 9] == 9)
    how_well = f"Recall of new classes: '9' {recall:.1%} of {int((y == 9).sum())} at a precision of {precision:.1%}"
    lost, untested = f"of {int((y < 9).sum())} old-class examples", "Untested, with no examples: 1 of 10"
    of_traffic = f"Of old traffic, {taken(new, traffic):.2%} goes to a new class, on 300"
    for given, parts in (
        (traffic, [how_well, lost, of_traffic, untested]),
        (None, [how_well, lost, untested, "Inputs of no class are untested"]),
    ):
        verdict = lx.compare(old, new, tiny.loader(x, y, 256), traffic=given).verdict()
        places = [verdict.index(part) for part in parts]
        assert places == sorted(places) and places[0] == 0


NAMES = ["refund", "balance", "fraud"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return files.save_text_model(tmp_path_factory.mktemp("bert"), NAMES[:2])


def run(command, bert, data, *options, **model):
    base = {"class_path": "lightning_extend.data.transformers_model", "init_args": {"name": bert}}
    model |= {"base": base, "new_classes": NAMES[2:]}
    config = {
        "model": {"class_path": "lightning_extend.AddClasses", "init_args": model},
        "data": {"class_path": "lightning_extend.data.TextTable", "init_args": data},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("job.yaml").write_text(yaml.safe_dump(config | {"output": "out"}))
    return main([command, "--config", "job.yaml", *options])


def test_val_cut_from_train_serves_neither_a_budget_nor_thresholds(bert, capsys):
    data = {"train": files.write_table("train.csv", files.text_rows(NAMES, 60))}
    assert run("fit", bert, data, max_cannibalisation=0.2) == 2
    assert "a slice of train will not do" in capsys.readouterr().err
    assert run("fit", bert, data) == 0
    assert run("thresholds", bert, data, "--above=0.5") == 2
    assert "Give the data val=" in capsys.readouterr().err

    rows = files.text_rows(NAMES, 20, seed=1) + files.text_rows(NAMES, 2)
    data["val"] = files.write_table("val.csv", rows)
    assert run("fit", bert, data, max_cannibalisation=0.2) == run("thresholds", bert, data, "--above=0.5") == 0
    assert "6 rows of val are also in train" in capsys.readouterr().out


def out_of_scope(n, seed, like_fraud=0):
    """Rows of no class, some of which read as the new class does."""
    return [(text, "oos") for text in files.sentences(5, n, seed) + files.sentences(2, like_fraud, seed + 50)]


def share_of_fraud(model, bert, rows):
    from transformers import AutoTokenizer

    x = AutoTokenizer.from_pretrained(bert)([text for text, _ in rows], padding=True, return_tensors="pt")
    return taken(model, dict(x), 2)


def test_out_of_scope_rows_are_old_traffic_in_the_fit(bert):
    """These are close to the new class, so only a fit that reads them leaves them alone."""

    def near(seed):
        pairs = zip(files.sentences(2, 80, seed), files.sentences(5, 80, seed), strict=True)
        return [(f"{fraud} {' '.join(other.split()[:4])}", "oos") for fraud, other in pairs]

    def fitted(rows, **options):
        module = lx.AddClasses(transformers_model(bert), NAMES[2:])
        train = files.write_table("train.csv", files.text_rows(NAMES, 40) + rows)
        tiny.trainer().fit(module, datamodule=TextTable(train, **options))
        return module

    with pytest.raises(lx.ExtendError, match="oos"):
        fitted(near(3))
    without, mapped = fitted([]), fitted(near(3), label_map={"oos": None})
    assert mapped.class_names == NAMES
    assert share_of_fraud(mapped, bert, near(4)) < share_of_fraud(without, bert, near(4)) - 0.2


@pytest.mark.parametrize("cap", [None, 0.2])
def test_out_of_scope_rows_reach_the_budget_and_the_report(bert, cap):
    held = out_of_scope(30, 1, like_fraud=30)
    train = files.write_table("train.csv", files.text_rows(NAMES, 30))
    val = files.write_table("val.csv", files.text_rows(NAMES, 20, seed=1) + held)
    module = lx.AddClasses(transformers_model(bert), NAMES[2:], max_cannibalisation=cap)
    trainer = tiny.trainer(callbacks=[callback := lx.Cannibalisation()])
    trainer.fit(module, datamodule=TextTable(train, val, label_map={"oos": None}))
    rate = share_of_fraud(module, bert, held)
    assert rate <= cap if cap else rate > 0.35
    assert trainer.callback_metrics[KEY].item() == pytest.approx(rate)
    assert f"Of old traffic, {rate:.2%} goes to a new class, on 60 held-out" in callback.result.verdict()


def test_out_of_scope_rows_reach_the_gate(bert, capsys):
    held = out_of_scope(10, 1, like_fraud=10)
    data = {
        "train": files.write_table("train.csv", files.text_rows(NAMES, 30) + out_of_scope(30, 0)),
        "test": files.write_table("test.csv", files.text_rows(NAMES, 10, seed=1) + held),
        "label_map": {"oos": None},
    }
    assert run("fit", bert, data) == 0
    assert "oos: null" in Path("job.yaml").read_text()
    rate = share_of_fraud(lx.load("out/extension", transformers_model(bert)), bert, held)
    assert run("compare", bert, data, f"--limits.max_traffic_taken={rate + 0.01}") == 0
    assert run("compare", bert, data, f"--limits.max_traffic_taken={rate - 0.01}") == 1
    (failure,) = json.loads(Path("out/compare.json").read_text())["failures"]
    assert f"the value is {rate:.4g}" in failure and failure in capsys.readouterr().err


def test_copies_of_a_held_out_row_are_one_draw(base):
    x, y = noisy(30, 3, seed=1)
    with pytest.raises(lx.ExtendError, match="at least 59 .* there are 30"):
        add(base, "d", noisy(400), (x.repeat(40, 1), y.repeat(40)), max_cannibalisation=0.05)
