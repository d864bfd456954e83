import copy
import threading
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelPruning
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import lightning_extend as lx
from lightning_extend.cli import main
from tests import offline_wandb, tiny
from tests.users import AddedHead, Bypassing, Plain, counted, logged, overlapping, widened

pytestmark = pytest.mark.filterwarnings("ignore:.*sampler has shuffling enabled")

TRAIN, VAL = overlapping(128), overlapping(99, seed=1)


def monitors(**options):
    return [lx.Cannibalisation(num_old=3, **options), lx.LogitDrift(**options)]


def fit(module, callbacks, val=None, **options):
    trainer = tiny.trainer(callbacks=callbacks, **options)
    trainer.fit(module, tiny.loader(*TRAIN), tiny.loader(*VAL) if val is None else val or None)
    return trainer


def assert_counted(trainer, old, new, data=VAL):
    expected = counted(tiny.run(old.eval(), data[0]), tiny.run(new.eval(), data[0]), data[1])
    assert expected["cannibalisation/rate"] > 0
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("kind", [Plain, Bypassing])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_on_a_users_module(base, kind, given, shuffle):
    module = kind(widened(base))
    callbacks = monitors(reference=base if given else None)
    trainer = fit(module, callbacks, tiny.loader(*VAL, shuffle=shuffle), max_epochs=3)
    assert_counted(trainer, base, module.net)
    for run in (trainer.validate, trainer.test):
        data = overlapping(70, seed=2)
        returned = run(module, tiny.loader(*data), verbose=False)[0]
        assert_counted(trainer, base, module.net, data)
        assert returned["drift/max"] == pytest.approx(callbacks[1].result.max)
    assert not any("forward" in vars(layer) for layer in module.modules())


@pytest.mark.parametrize("trainable", ["extension", "classifier", "all"])
def test_on_add_classes(base, trainable):
    module = lx.AddClasses(base, ["d"], class_names=["a", "b", "c"], trainable=trainable)
    callbacks = [lx.Cannibalisation(), lx.LogitDrift()]
    trainer = fit(module, callbacks, tiny.loader(*VAL, shuffle=True), max_epochs=2)
    assert_counted(trainer, base, module.export())
    assert (trainer.callback_metrics["drift/max"] == 0) == (trainable == "extension")
    assert {"drift/class/b", "cannibalisation/class/c"} <= set(trainer.callback_metrics)
    assert callbacks[0].result.new == ["d"]


def test_on_add_output_and_add_layer(base):
    x, y = tiny.blobs(96, 3)
    data, drift = tiny.loader(x, y), lx.LogitDrift()
    tiny.trainer(callbacks=[drift]).fit(lx.AddOutput(base, 3, "multiclass", extension=lx.Head()), data, data)
    assert (drift.result.max, drift.result.count) == (0, 96)
    module = lx.AddLayer(base, "2", force=True)
    tiny.trainer(callbacks=[drift], max_epochs=2).fit(module, data, data)
    moved = (tiny.run(module.export(), x) - tiny.run(base, x)).abs().max()
    assert 0 < drift.result.max == pytest.approx(float(moved), rel=1e-2)


def test_an_entity_type_added_to_a_token_classifier():
    base, (x, _) = tiny.bert(3, "TokenClassification").eval(), tiny.texts(32, 4)
    y, real = x["input_ids"] % 4, x["attention_mask"] == 1
    module, data = lx.AddClasses(base, ["d"]), tiny.loader(x, y, 8)
    trainer = tiny.trainer(callbacks=[lx.Cannibalisation(), lx.LogitDrift()])
    trainer.fit(module, data, data)
    expected = counted(tiny.run(base, x).logits[real], tiny.run(module, x)[real], y[real])
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3)


def test_a_label_added_to_a_multilabel_model(base):
    (x, y), lost = VAL, lx.Cannibalisation()
    labels = torch.eye(4)[y]
    module, data = lx.AddClasses(base, ["d"], task="multilabel"), tiny.loader(x, labels)
    tiny.trainer(callbacks=[lost]).fit(module, data, data)
    assert 0 < lost.result.rate == pytest.approx(float((tiny.run(module, x)[y < 3, 3] > 0).float().mean()))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 67  # a last batch of three

    def __getitem__(self, index):
        return VAL[0][index] + torch.randn(8), VAL[1][index]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("data", ["shuffled", "augmented"])
def test_no_false_alarm(base, precision, ours, data):
    val = DataLoader(Noisy(), 32) if data == "augmented" else tiny.loader(*VAL, shuffle=True)
    if ours:
        module, drift = lx.AddClasses(base, ["d"], solver="gradient"), lx.LogitDrift()
    else:
        module, drift = AddedHead(frozen=True), lx.LogitDrift(io=lx.ModelIO(scores=1))
    fit(module, [drift], val, max_epochs=3, precision=precision)
    assert (drift.result.max, drift.result.kl, drift.result.count) == (0, 0, len(val.dataset))


def test_no_false_alarm_on_the_transformer_fast_path():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False)
    module = AddedHead(8, frozen=True)
    module.net = nn.Sequential(nn.Unflatten(1, (1, 8)), encoder, nn.Flatten())
    callbacks = [lx.GraphFreeze(protect=["old_head", "net.1"]), lx.LogitDrift()]
    trainer = fit(module, callbacks, max_epochs=2)
    assert set(logged(trainer, ["drift/max", "drift/old_head/max", "drift/net.1/max"]).values()) == {0}


@pytest.mark.parametrize("kind", [Plain, Bypassing])
def test_the_old_model_runs_once_per_batch_and_the_new_one_hardly_twice(base, kind):
    calls, module = Counter(), kind(widened(base))
    base[0].register_forward_hook(lambda *_: calls.update(["old"]))
    module.net[0].register_forward_hook(lambda layer, *_: calls.update([] if layer.training else ["new"]))
    fit(module, monitors(reference=base), max_epochs=3, num_sanity_val_steps=0)
    assert calls == {"old": 4, "new": 3 * (4 + 1)}  # four batches; the first of each round is verified


class Scaling(Bypassing):
    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0].flatten(1) / 2), batch[1])


class Editing(Bypassing):
    def loss(self, batch):
        self.net(batch[0]).mul_(0)
        loss = nn.functional.cross_entropy(self.net(batch[0].clone()), batch[1].clone())
        batch[0].zero_(), batch[1].zero_()
        return loss


class Tempered(Plain):
    """Its steps leave out what its forward adds."""

    def forward(self, x):
        return self.net(x) / 2


@pytest.mark.parametrize("kind", [Scaling, Editing, Tempered])
def test_a_step_that_is_not_a_plain_forward(base, kind):
    module = kind(widened(base), lr=0.0 if kind is Editing else 0.05)
    module.net[-1].bias.data[3] = 1
    shaped = (lambda x: 2 * x.view(-1, 2, 4)) if kind is Scaling else (lambda x: x)
    trainer = tiny.trainer(callbacks=monitors(), max_epochs=2)
    if kind is Editing:
        module.training_step = lambda batch: Plain.loss(module, batch)
    trainer.fit(module, *(tiny.loader(shaped(x), y) for x, y in (TRAIN, VAL)))
    assert_counted(trainer, base, module.net)


class Hooked(Plain):
    """Cannot be copied, and reads its scores through a closure."""

    def __init__(self, net):
        super().__init__(net)
        self.lock, self.kept, self.scale = threading.Lock(), {}, 1.0
        net[-1].register_forward_hook(lambda layer, args, output: self.kept.update(scores=output))

    def forward(self, x):
        self.net(x)
        return self.kept["scores"] * self.scale

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def on_train_epoch_start(self):
        self.scale = 2.0


def test_the_module_before_training_is_independent_of_the_live_one(base):
    module = Hooked(widened(base))
    assert_counted(fit(module, monitors(), max_epochs=2), base, module)


def test_pruning_counts_as_drift(base):
    module = Plain(widened(base))
    pruning = ModelPruning(
        "l1_unstructured",
        [(module.net[0], "weight")],
        amount=0.3,
        use_lottery_ticket_hypothesis=False,
        apply_pruning=lambda epoch: epoch == 0,
    )
    assert_counted(fit(module, [pruning, *monitors()], max_epochs=2), base, module.net)


def test_a_compiled_module(base):
    module = Bypassing(widened(base))
    assert_counted(fit(torch.compile(module, backend="eager"), monitors()), base, module.net)


def test_a_transformers_model_with_labels_in_its_batches():
    old, module = tiny.bert(3), Plain(tiny.bert(4))
    module.net.config.id2label = dict(enumerate("abcd"))
    module.net.classifier.bias.data[3] = 3
    x, y = tiny.texts(24, 4)
    trainer = tiny.trainer(callbacks=monitors(reference=old))
    trainer.validate(module, tiny.loader(x, y, 8), verbose=False)
    assert old.training
    expected = counted(tiny.run(old.eval(), x).logits, tiny.run(module.net.eval(), x).logits, y)
    assert logged(trainer, expected) == pytest.approx(expected, rel=1e-3)
    assert {"cannibalisation/class/c", "drift/class/c"} <= set(trainer.callback_metrics)


def test_several_loaders(base):
    module, (x, y) = Plain(widened(base)), VAL
    trainer = fit(module, monitors(), {"a": tiny.loader(x[:40], y[:40]), "b": tiny.loader(x[40:], y[40:])})
    assert_counted(trainer, base, module.net)
    part = counted(tiny.run(base, x[40:]), tiny.run(module.net, x[40:]), y[40:])
    assert trainer.callback_metrics["drift/b/mean"] == pytest.approx(part["drift/mean"], rel=1e-3)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize("case", ["no validation", "beside validation", "ends early"])
def test_measures_by_a_pass_of_its_own(base, case):
    module = Plain(widened(base))
    module.net[-1].bias.data[3] = 1
    if case == "ends early":
        trainer = fit(module, monitors(), max_steps=2, check_val_every_n_epoch=5)
    else:
        val = case == "beside validation" and tiny.loader(*TRAIN)
        trainer = fit(module, monitors(loader=tiny.loader(*VAL)), val, max_epochs=2)
    assert_counted(trainer, base, module.net)


def test_resume_keeps_the_reference(base):
    def run(epochs, path=None):
        module = Plain(widened(base if path is None else tiny.mlp()))
        trainer = tiny.trainer(callbacks=monitors(), max_epochs=epochs)
        trainer.fit(module, tiny.loader(*TRAIN), tiny.loader(*VAL), ckpt_path=path, weights_only=True)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        assert_counted(trainer, base, module.net)

    run(1), run(2, "1.ckpt"), run(3, "2.ckpt")
    module, trainer = Plain(tiny.mlp(4)), tiny.trainer(callbacks=monitors())
    trainer.test(module, tiny.loader(*VAL), ckpt_path="3.ckpt", verbose=False)
    assert_counted(trainer, base, module.net)


@pytest.mark.parametrize(("frozen", "share"), [(True, 0.4), (False, 0.9)])
def test_a_checkpoint_grows_only_by_what_changed(frozen, share):
    """The new head is a quarter of the weights, and the old head, which has no gradient, a fifth."""
    io = lx.ModelIO(scores=0)
    for name, callbacks in [("with", monitors(io=io)), ("without", [])]:
        fit(AddedHead(4096, frozen), callbacks).save_checkpoint(name)
    assert Path("with").stat().st_size < (1 + share) * Path("without").stat().st_size


class Stream(IterableDataset):
    def __iter__(self):
        return ((x + torch.randn(8), y) for x, y in zip(*VAL, strict=True))


@pytest.mark.parametrize("val", ["seeded", "iterable", "own loader"])
def test_the_run_stays_bit_identical(base, val):
    def weights(watched):
        torch.manual_seed(1)
        module = Bypassing(widened(base))
        seeded = DataLoader(Noisy(), 32, shuffle=True, generator=torch.Generator().manual_seed(0))
        data = DataLoader(Stream(), 32) if val == "iterable" else seeded
        loaders = {"old": data, "new": data}
        options = {"loader": loaders} if val == "own loader" else {}
        callbacks = [*monitors(**options), lx.Forgetting(**options), lx.Report("r.html")] if watched else []
        tiny.trainer(callbacks=callbacks, max_epochs=2).fit(module, seeded, loaders)
        return [*module.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, weights(False), weights(True)))


@pytest.mark.parametrize("given", [False, True])
def test_watches_what_graph_freeze_protects(given):
    module = AddedHead()
    old = copy.deepcopy(nn.Sequential(module.net, module.old_head))
    old[1].bias.data += 0.25
    drift = lx.LogitDrift(reference=old if given else None)
    fit(module, [drift, lx.GraphFreeze(protect="old_head")], max_epochs=2)
    assert drift.result.max == (pytest.approx(0.25, 1e-4) if given else 0)
    assert drift.result.parts[""]["class_max"].shape == (3,)


def test_protected_outputs_that_only_the_step_reaches():
    class Stepping(AddedHead):
        forward = L.LightningModule.forward

        def loss(self, batch):
            self.steps = [*getattr(self, "steps", []), len(batch[0])]
            return nn.functional.cross_entropy(AddedHead.forward(self, batch[0])[0], batch[1])

    module, drift = Stepping(), lx.LogitDrift()
    trainer = fit(module, [lx.GraphFreeze(protect="old_head"), drift], num_sanity_val_steps=0)
    assert (drift.result.max, drift.result.count, sum(module.steps)) == (0, 99, 128 + 99)
    module.old_head.bias.data += 0.25
    assert trainer.validate(module, tiny.loader(*VAL), verbose=False)[0]["drift/max"] == pytest.approx(0.25, 1e-4)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize(
    ("module", "callback", "val", "message"),
    [
        (AddedHead, lx.LogitDrift, None, "does not guess.*ModelIO\\(scores"),
        (Plain, lx.LogitDrift, False, "no validation.*loader="),
        (Plain, lx.Cannibalisation, None, "num_old="),
        (Plain, lambda: lx.Cannibalisation(4), None, "no class is new"),
        (Plain, lambda: lx.Cannibalisation(3), [(VAL[0], VAL[1] * 0 + 3)], "no example of an old class"),
        (Plain, lambda: lx.LogitDrift(reference=nn.Linear(5, 3)), None, "ModelIO\\(inputs"),
        (Plain, lx.Forgetting, None, "named 'old' and 'new', and found '0'"),
    ],
)
def test_one_that_could_measure_nothing_raises(module, callback, val, message):
    module = module() if module is AddedHead else module(tiny.mlp(4))
    with pytest.raises(lx.ExtendError, match=message):
        fit(module, [callback()], val and DataLoader(val, batch_size=None))
    assert not any("forward" in vars(layer) for layer in module.modules())


def test_validate_alone_has_no_old_model():
    module, val = Plain(tiny.mlp(4)), tiny.loader(*VAL)
    with pytest.raises(lx.ExtendError, match="reference="):
        tiny.trainer(callbacks=[lx.LogitDrift()]).validate(module, val)
    found = tiny.trainer(callbacks=[lx.Cannibalisation(3)]).validate(module, val, verbose=False)[0]
    assert set(found) == {"cannibalisation/rate", "cannibalisation/worst", "cannibalisation/mass"}


def test_every_logger_gets_every_row_on_lightnings_step(base):
    class Logging(Plain):
        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))

    names = ["[/b] $\\x{$", "a:b*?/c", "猫", "new"]
    loggers = [offline_wandb.logger(), CSVLogger(".")]
    callbacks = [
        *monitors(class_names=names),
        ModelCheckpoint(monitor="cannibalisation/rate"),
        EarlyStopping("drift/max"),
    ]
    x, y = VAL
    with warnings.catch_warnings(record=True) as caught:
        val = tiny.loader(x[y != 1], y[y != 1])
        fit(Logging(widened(base).train()), callbacks, val, logger=loggers, max_epochs=2, enable_checkpointing=True)
    assert [str(warning.message) for warning in caught] == []
    run = offline_wandb.read(loggers[0])
    for key in (
        "drift/max",
        "cannibalisation/class/猫",
        "tables/cannibalisation",
        "charts/cannibalisation",
        "charts/drift",
    ):
        assert run.steps(key) == run.steps("val_loss") == [3, 7], key
    table = {row["class"]: row for row in run.table("tables/cannibalisation")}
    assert table["猫"]["to new"] == pytest.approx(run.values("cannibalisation/class/猫")[-1])
    assert (table["a:b*?/c"]["kind"], table["a:b*?/c"]["lost"]) == ("old, untested", None)
    assert "cannibalisation/class/a:b*?/c" not in run.keys
    assert "drift/class/猫" in Path(loggers[1].log_dir, "metrics.csv").read_text()


def test_per_class_scalars_stop_at_100_classes(capsys):
    callbacks = [lx.Cannibalisation(101), lx.LogitDrift()]
    trainer = fit(Plain(tiny.mlp(102)), callbacks)
    assert not any("/class/" in key for key in trainer.callback_metrics)
    assert [len(callback.result.table().rows) for callback in callbacks] == [102, 101]
    printed = capsys.readouterr().out
    assert "98 of 102 classes" in " ".join(printed.split()) and len(printed.splitlines()) < 40


def test_the_pytorch_lightning_namespace(base):
    methods = {name: value for name, value in vars(Plain).items() if name != "__init__" and callable(value)}
    module = type("Other", (pytorch_lightning.LightningModule,), methods)()
    module.net, module.lr = widened(base), 0.05
    assert not isinstance(module, L.LightningModule)
    drift, quiet = lx.LogitDrift(reference=base), {"enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pytorch_lightning.Trainer(callbacks=drift, max_epochs=1, logger=False, accelerator="cpu", **quiet)
    trainer.fit(module, tiny.loader(*TRAIN), tiny.loader(*VAL))
    expected = counted(tiny.run(base, VAL[0]), tiny.run(module.net.eval(), VAL[0]), VAL[1])
    assert trainer.callback_metrics["drift/max"] == pytest.approx(expected["drift/max"], rel=1e-3)


class WithData(Plain):
    def __init__(self):
        super().__init__(tiny.mlp(4))

    def train_dataloader(self):
        return tiny.loader(*TRAIN)

    def val_dataloader(self):
        x, y = VAL
        return {"old": tiny.loader(x[y < 3], y[y < 3]), "new": tiny.loader(x[y == 3], y[y == 3])}


def test_the_yaml_example():
    example = Path(__file__).parents[2] / "examples/monitors.yaml"
    options = ["--model", f"{__name__}.WithData", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    assert main(["fit", *options, "--output=out", "--config", str(example)]) == 0
    keys = next(Path("out").rglob("metrics.csv")).read_text().splitlines()[0].split(",")
    assert {"cannibalisation/class/dog", "drift/old/class/bird", "forgetting/combined_error"} <= set(keys)
    assert "fox" in Path("report.html").read_text()
