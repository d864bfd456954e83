import copy
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

import lightning_extend as lx
from lightning_extend.cli import main
from tests import files, tiny
from tests.modules.growing import ADAM, TRAIN, VAL, error, quadrants, shallow


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


X, Y = quadrants(400, 2)


@pytest.mark.parametrize("trainable", ["layer", "all"])
def test_learns_saves_loads_and_exports(trainable):
    base, modes, errors = shallow(), [], []
    before = copy.deepcopy(base.state_dict())
    module = lx.AddLayer(base, "0", trainable=trainable, optimizer=ADAM)
    watch = LambdaCallback(
        on_train_batch_start=lambda *_: modes.append(
            (module.network[1].training, module.network[0].inserted_0.training)
        ),
        on_train_epoch_end=lambda *_: errors.append(error(module.export(), *quadrants(200, 1))),
    )
    with warnings.catch_warnings(record=True) as caught:
        tiny.trainer(max_epochs=8, callbacks=[watch]).fit(module, TRAIN, VAL)
    assert not [str(warning.message) for warning in caught]
    assert set(modes) == {(trainable == "all", True)}
    assert error(module, X, Y) < 0.1 < 0.25 < error(base, X, Y)
    (row,) = module.results[0].to_dict()["table"]
    assert row["grown error"] == pytest.approx(min(errors)) == error(module, *quadrants(200, 1))
    assert row["previous error"] == pytest.approx(error(base, *quadrants(200, 1)))
    same(base.state_dict(), before)
    assert torch.equal(module.network[2].weight, base[2].weight) == (trainable == "layer")

    module.save("saved")
    model = module.export()
    assert type(model) is nn.Sequential and all(p.requires_grad for p in model.parameters())
    for other in (model, lx.load("saved", base), torch.export.export(model, (X,), strict=False).module()):
        same(other(X), module(X))
    with pytest.raises(lx.ExtendError, match="another base"):
        lx.load("saved", shallow())


@pytest.mark.parametrize("trainable", ["layer", "all"])
@pytest.mark.parametrize("harm", ["wrong labels", "divergence", "no validation ran", "interrupt"])
def test_the_previous_function_is_kept_unless_beaten(trainable, harm):
    x, y = tiny.blobs(90, 3)
    base = tiny.trained(tiny.mlp(), x, y)
    optimizer = partial(torch.optim.SGD, lr=1e30 if harm == "divergence" else 0.1)
    module = lx.AddLayer(base, "2", x, trainable=trainable, optimizer=optimizer)

    def interrupt(*_):
        raise KeyboardInterrupt

    options = {
        "no validation ran": {"max_steps": 2},
        "interrupt": {"callbacks": LambdaCallback(on_train_epoch_end=interrupt)},
    }
    fit = partial(tiny.trainer(max_epochs=2, **options.get(harm, {})).fit, module, tiny.loader(x, (y + 1) % 3))
    if harm == "interrupt":
        with pytest.raises(SystemExit):
            fit(tiny.loader(x, y))
    else:
        fit(tiny.loader(x, y))
        assert "function is kept" in module.results[0].verdict()
    module.save("saved")
    for kept in (module.eval(), module.export(), lx.load("saved", base)):
        same(tiny.run(kept, x), tiny.run(base, x))


@pytest.mark.parametrize(
    ("family", "after"), [("cnn", "layer3"), ("vit", "blocks.1"), ("bert", "bert.encoder.layer.1")]
)
def test_frozen_work_is_done_once_and_changes_nothing(family, after):
    make, draw = tiny.FAMILIES[family]
    (x, y), base, found = draw(24, 3), make().eval(), {}
    first = next(layer for layer in base.modules() if isinstance(layer, nn.Conv2d | nn.Embedding))
    calls = []
    first.register_forward_hook(lambda *_: calls.append(1))
    for cache in ("auto", False):
        torch.manual_seed(0)
        module = lx.AddLayer(
            base, after, distill=1, force=True, cache=cache, optimizer=partial(torch.optim.SGD, lr=0.1)
        )
        marks = []
        mark = LambdaCallback(on_train_epoch_end=lambda *_, marks=marks: marks.append(len(calls)))
        tiny.trainer(max_epochs=3, callbacks=[mark]).fit(module, tiny.loader(x, y, 8, shuffle=True), tiny.loader(x, y))
        assert (marks[0] == marks[-1]) == bool(cache)
        found[cache] = tiny.logits(tiny.run(module, x))
    assert not torch.allclose(found[False], tiny.logits(tiny.run(base, x)), atol=1e-4)
    torch.testing.assert_close(found["auto"], found[False], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", ["regression", "binary", "multilabel"])
def test_other_tasks(task):
    def rows(n, seed):
        x, y = quadrants(n, seed)
        return x, {"regression": x.prod(1), "binary": y, "multilabel": torch.stack([y, 1 - y], 1)}[task]

    module = lx.AddLayer(nn.Linear(2, 2 if task == "multilabel" else 1), None, task=task, optimizer=ADAM, distill=0.01)
    trainer = tiny.trainer(max_epochs=6)
    trainer.fit(module, tiny.loader(*rows(256, 0)), tiny.loader(*rows(64, 1)))
    x, y = rows(100, 2)
    (found,) = trainer.test(module, tiny.loader(x, y), verbose=False)
    scores = tiny.run(module, x).reshape(y.shape)
    assert found["test/loss"] < found["test/previous_loss"]
    if task == "regression":
        assert found["test/loss"] == pytest.approx(float((scores - y).abs().mean()))
    else:
        assert found["test/error"] == pytest.approx(float(((scores > 0) != y).float().mean()))


@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("trainable", ["layer", "all"])
def test_resume_equals_an_unbroken_run_and_remembers_the_best_epoch(trainable):
    base = shallow()
    make = partial(lx.AddLayer, base, "0", trainable=trainable, optimizer=ADAM)
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    tiny.trainer(max_epochs=5, callbacks=[saver], enable_checkpointing=True).fit(whole := make(), TRAIN, VAL)
    for epoch in (1, 4):
        tiny.trainer(max_epochs=5).fit(resumed := make(), TRAIN, VAL, ckpt_path=f"epoch={epoch}.ckpt")
        same(resumed(X), whole(X))
    assert error(lx.load("epoch=3.ckpt", base), X, Y) < 0.2
    assert any("network" in key for key in torch.load("epoch=1.ckpt")["state_dict"]) == (trainable == "all")


@pytest.mark.filterwarnings("ignore:You.re using the WeightAveraging")
def test_averaged_weights_are_the_ones_judged_and_kept():
    module = lx.AddLayer(shallow(), "0", optimizer=ADAM)
    tiny.trainer(max_epochs=4, callbacks=[EMAWeightAveraging(decay=0.8)]).fit(module, TRAIN, VAL)
    x, y = quadrants(200, 1)
    loss = nn.functional.cross_entropy(tiny.run(module, x), y)
    assert module.results[0].steps[0].contest.grown.loss == pytest.approx(float(loss))


def test_own_block_is_given_again_to_load():
    base, make = shallow(), lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    module = lx.AddLayer(base, "0", X, block=make(), optimizer=ADAM, force=True)
    tiny.trainer(precision="bf16-mixed").fit(module, TRAIN)
    module.save("saved")
    assert not torch.equal(module(X), base(X))
    same(lx.load("saved", base, block=make())(X), module(X))
    with pytest.raises(lx.ExtendError, match="'Sequential'.*block="):
        lx.load("saved", base)


@pytest.mark.parametrize("after", [None, "2", "6:input", "6"])
def test_an_export_is_the_base_of_the_next_addition(after):
    x, y = tiny.blobs(120, 4)
    old, data = tiny.loader(x[y < 3], y[y < 3]), tiny.loader(x, y)
    module = lx.AddLayer(tiny.trained(tiny.mlp(), x[y < 3], y[y < 3], 20), after, force=True)
    tiny.trainer().fit(module, old)
    grown = module.export()
    tiny.trainer().fit(classes := lx.AddClasses(grown, ["new"]), data)
    same(tiny.run(classes, x)[:, :3], tiny.run(grown, x))
    tiny.trainer().fit(output := lx.AddOutput(grown, 4, "multiclass"), data)
    same(tiny.run(output, x).old, tiny.run(grown, x))
    again = lx.AddLayer(classes.export(), "base.4", trainable="all", force=True)
    tiny.trainer().fit(again, data)
    again.save("saved")
    same(tiny.run(lx.load("saved", classes.export()), x), tiny.run(again, x))


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda base: tiny.trainer().fit(lx.AddLayer(base, "0"), TRAIN), "validation loader"),
        (lambda base: tiny.trainer(precision="bf16-true").fit(lx.AddLayer(base, "0"), TRAIN, VAL), "bf16-true"),
        (lambda base: tiny.trainer().fit(lx.AddLayer(base, "0"), tiny.loader(X, Y + 1), VAL), "out of range"),
        (lambda base: tiny.trainer().fit(lx.AddLayer(base, []), TRAIN, VAL), "nothing to train"),
        (lambda base: lx.AddLayer(base, "0", trainable="extension"), "'layer', 'all'"),
        (lambda base: lx.AddLayer(base, "0", distill=-1), "zero or more"),
        (lambda base: lx.AddLayer(base, "0").save("saved"), "does not exist yet"),
        (lambda base: lx.AddLayer(base, "0", X).export(native=True), "no place for a new layer"),
        (lambda base: lx.grow(base, TRAIN, VAL), "recipe"),
        (lambda base: lx.grow(lx.AddLayer(base, "0"), TRAIN, VAL, VAL), "given twice"),
        (lambda base: lx.grow(lx.AddLayer(base, "0"), TRAIN, VAL, steps=101), "fewer steps"),
        (lambda base: lx.grow(lx.AddLayer(base, "0"), TRAIN, list(VAL)), "can be divided"),
        (lambda base: lx.grow(lx.AddLayer(base, "0"), TRAIN, VAL, [tiny.loader(X, Y)]), "each of the 3 steps"),
    ],
)
def test_refusals(act, cause):
    with pytest.raises(lx.ExtendError, match=cause):
        act(shallow())


@pytest.mark.parametrize("trainable", ["layer", "all"])
@pytest.mark.parametrize("force", [False, True])
def test_grow_stops_at_the_first_step_that_fails(trainable, force):
    base, exports = shallow(), []
    x, y = quadrants(500, 3)
    development = [tiny.loader(X, Y, 500), tiny.loader(x, y, 500), tiny.loader(*quadrants(50, 4))]

    def note(_, step):
        exports.append(step.export())
        y.copy_(exports[0](x).argmax(1))  # so the second step faces a previous network that makes no error

    keep = LambdaCallback(on_fit_end=note)
    recipe = lx.AddLayer(base, ["0", "1"], trainable=trainable, force=force, optimizer=ADAM)
    module = lx.grow(recipe, TRAIN, VAL, development, trainer=lambda: tiny.trainer(max_epochs=2, callbacks=[keep]))
    steps = module.results[0].steps
    assert [step.kept for step in steps] == ([True] * 3 if force else [True, False])
    assert module.names == ["0.inserted_0", "1.inserted_0", "0.inserted_1"][: 3 if force else 1]
    assert steps[1].contest.previous.error == 0
    assert steps[1].contest.grown.error == pytest.approx(error(exports[1], x, y))
    assert "Step 2 did not beat" in str(module.results[0]) and module.results[0].plot().axes
    module.save("saved")
    for model in (module, module.export(), lx.load("saved", base)):
        same(model(X), exports[-1 if force else 0](X))
    with pytest.raises(lx.ExtendError, match="trained already"):
        lx.grow(module, TRAIN, VAL)


def test_grow_tests_each_step_on_rows_that_nothing_else_read():
    read = []

    def collate(rows):
        read.extend(rows)
        return X[rows], Y[rows]

    class Marks(L.Callback):
        def on_train_end(self, trainer, module):
            used.update(read), read.clear()

        def on_fit_end(self, trainer, module):
            shares.append(set(read)), read.clear()

    used, shares = set(), []
    val = DataLoader(range(400), 50, sampler=SubsetRandomSampler(range(100, 220)), collate_fn=collate)
    recipe = lx.AddLayer(shallow(), "0", force=True, optimizer=partial(torch.optim.SGD, lr=0))
    module = lx.grow(recipe, TRAIN, val, patience=2, trainer=lambda: tiny.trainer(max_epochs=9, callbacks=[Marks()]))
    assert [len(rows) for rows in (used, *shares)] == [60, 20, 20, 20]
    assert used.union(*shares) == set(range(100, 220))
    assert [step.epochs for step in module.results[0].steps] == [3, 3, 3]


def test_growth_that_keeps_nothing_still_saves():
    base = shallow()
    recipe = lx.AddLayer(base, "0", optimizer=partial(torch.optim.SGD, lr=0))
    lx.grow(recipe, TRAIN, VAL, trainer=tiny.trainer).save("saved")
    same(lx.load("saved", base).export().state_dict(), base.state_dict())


def test_the_yaml_example():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    names = ["negative", "positive"]
    files.save_text_model("base", names)  # for its tokenizer
    config = DistilBertConfig(vocab_size=64, dim=16, n_heads=2, hidden_dim=16, id2label=dict(enumerate(names)))
    DistilBertForSequenceClassification(config).save_pretrained("base")
    files.write_table("reviews.csv", files.text_rows(names, 30))
    job = yaml.safe_load((Path(__file__).parents[2] / "examples/grow.yaml").read_text())
    job["model"]["init_args"]["base"]["init_args"]["name"] = "base"
    job["model"]["init_args"]["force"] = True
    job["trainer"] = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    Path("job.yaml").write_text(yaml.safe_dump(job))
    assert main(["fit", "--config", "job.yaml"]) == 0
    module = lx.load("runs/grow/extension", lx.data.transformers_model("base"))
    assert [name.removeprefix("distilbert.transformer.layer.") for name in module.names] == [
        "5.inserted_0",
        "4.inserted_0",
        "5.inserted_1",
    ]
    assert all(layer.branch[2].weight.any() for layer in module.learned["layers"])


def test_growth_logs_its_steps_in_order(base):
    logger, loaders = CSVLogger("."), [tiny.loader(*tiny.blobs(96, 3, seed=seed)) for seed in (0, 1)]
    lx.grow(lx.AddLayer(base, "2", force=True), *loaders, steps=2, trainer=lambda: tiny.trainer(logger=logger))
    header, *rows = (line.split(",") for line in open(logger.experiment.metrics_file_path).read().split())  # noqa: PTH123, SIM115
    steps = [int(row[header.index("step")]) for row in rows]
    assert steps == sorted(steps) and steps[-1] >= 6
