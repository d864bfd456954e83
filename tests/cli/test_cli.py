"""The command, on the example configs with tiny models and data."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.cli import TOOLS, TRAINER_COMMANDS, main
from lightning_extend.data import transformers_model
from tests import files, offline_wandb, tiny
from tests.versions import import_onnxruntime

EXAMPLES = Path(__file__).parents[2] / "examples"
FLOWERS = {"daisy": 0, "dandelion": 2, "roses": 3, "sunflowers": 4, "tulips": 5}
OLD = ["NEGATIVE", "POSITIVE"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning:lightning.pytorch.trainer")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return files.save_text_model(tmp_path_factory.mktemp("bert"), OLD)


@pytest.fixture
def job(bert):
    """The text example as a mapping, with no logger or callbacks, and its files."""
    files.write_table("reviews.csv", files.text_rows(["negative", "positive"], 30))
    files.write_table("queries.csv", [(text,) for text in files.sentences(2, 30)], ["text"])
    files.write_table("test.csv", files.text_rows([*OLD, "query"], 10, seed=1))
    config = yaml.safe_load((EXAMPLES / "text.yaml").read_text())
    config["model"]["init_args"]["base"]["init_args"]["name"] = bert
    config["data"]["init_args"] |= {"test": "test.csv", "predict": "test.csv"}
    return config | {"output": "out", "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}}


def run(command, config, *options):
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return main([command, "--config", "job.yaml", *options])


def here():
    # W&B's service keeps the working folder of the first test that starts it.
    return ["--trainer.accelerator=cpu", f"--trainer.logger.save_dir={Path.cwd()}"]


def tokens(folder, texts):
    from transformers import AutoTokenizer

    return dict(AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt"))


def test_the_image_example():
    import timm

    files.write_folder("flowers/train", FLOWERS | {"rose hip": 1}, 10)
    files.write_folder("flowers/test", FLOWERS, 2, seed=1)
    base = files.save_image_model("base", ["daisy", "hip, rose hip"])
    args = ["--config", str(EXAMPLES / "images.yaml"), f"--model.base.name={base}"]
    assert main(["fit", *args, *here()]) == 0
    logged = offline_wandb.read()
    assert logged.values("drift/max") == [0]
    assert {row["class"] for row in logged.table("tables/cannibalisation")} == {*FLOWERS, "hip, rose hip"}

    assert main(["export", *args]) == 0
    native = timm.create_model("local-dir:runs/flowers/native", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=native))
    found = tiny.run(native, torch.stack([transform(files.photo(kind, 77)) for kind in FLOWERS.values()])).argmax(1)
    assert [native.pretrained_cfg["label_names"][i] for i in found] == list(FLOWERS)


def test_the_text_example(job, bert):
    from transformers import pipeline

    args = ["--config", str(EXAMPLES / "text.yaml"), f"--model.base.name={bert}"]
    for _ in range(2):  # a second run in one folder
        assert main(["fit", *args, *here()]) == 0
        logged = offline_wandb.read()
    assert logged.values("drift/max") == [0]
    assert {row["class"] for row in logged.table("tables/cannibalisation")} == {*OLD, "query"}

    assert main(["export", "--config", "runs/queries/fit.config.yaml"]) == 0
    found = pipeline("text-classification", "runs/queries/native")(
        [files.sentences(kind, 1, 5)[0] for kind in range(3)]
    )
    assert [row["label"] for row in found] == [*OLD, "query"]


def test_predict_and_validate_use_what_fit_saved(job, bert, capsys):
    assert run("validate", job) == 2
    assert "Run fit" in capsys.readouterr().err
    assert run("fit", job) == run("validate", job) == run("predict", job) == 0
    rows = files.read_table("out/predictions.csv")
    module = lx.load("out/extension", transformers_model(bert))
    texts = [row["text"] for row in files.read_table("test.csv")]
    probability, best = tiny.run(module, tokens(bert, texts)).softmax(1).max(1)
    assert [row["id"] for row in rows] == [f"test.csv:{line}" for line in range(2, 32)]
    assert [row["prediction"] for row in rows] == [module.class_names[i] for i in best]
    assert [float(row["probability"]) for row in rows] == pytest.approx(probability.tolist(), abs=1e-5)

    # A checkpoint rebuilds the extension, and never the classes that it names.
    checkpoint = torch.load(next(Path("out").rglob("*.ckpt")), weights_only=True)
    assert "hyper_parameters" not in checkpoint and "datamodule_hyper_parameters" not in checkpoint
    torch.save(checkpoint | {"hyper_parameters": {"_class_path": "lightning_extend.AddOutput"}}, "edited.ckpt")
    assert run("predict", job, "--ckpt_path=edited.ckpt", "--output=other") == 0
    assert files.read_table("other/predictions.csv") == rows


def test_a_second_class_from_yaml(job, capsys):
    assert run("fit", job) == 0
    files.write_table("spam.csv", [(text, "spam") for text in files.sentences(3, 30)])
    model = job["model"]["init_args"]
    earlier = {"base": model["base"], "extensions": ["out/extension"]}
    model |= {"base": {"class_path": "lightning_extend.data.extended_model", "init_args": earlier}}
    model["new_classes"] = ["spam"]
    job["data"]["init_args"]["train"].append("spam.csv")
    assert run("fit", job) == 2
    assert "would replace" in capsys.readouterr().err

    job["output"] = "second"
    assert run("fit", job) == run("export", job) == run("compare", job, "--limits.max_drift=0") == 0
    assert json.loads(Path("second/native/labels.json").read_text()) == {"classes": [*OLD, "query", "spam"]}


def test_the_gate(job, bert, capsys):
    assert run("fit", job) == run("compare", job, "--limits.max_drift=0", "--limits.min_new_recall=0.5") == 0
    assert json.loads(Path("out/compare.json").read_text())["failures"] == []

    # Any two models: here one trained apart, on a test set with no example of POSITIVE.
    files.write_table("test.csv", [row for row in files.text_rows([*OLD, "query"], 5) if row[1] != "POSITIVE"])
    factory = {"class_path": "lightning_extend.data.transformers_model"}
    models = {"old": bert, "new": files.save_text_model("retrained", [*OLD, "query"])}
    gate = {name: factory | {"init_args": {"name": path}} for name, path in models.items()}
    assert run("compare", gate | {"data": job["data"], "limits": {"max_drift": 0, "min_recall": 0}}) == 1
    drift, untested = json.loads(Path("runs/job/compare.json").read_text())["failures"]
    assert "max_drift" in drift and "untested" in untested and "POSITIVE" in untested
    assert untested in capsys.readouterr().err


@pytest.mark.parametrize("format", ["program", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_new_output_ships_as_a_graph(job, bert, format):
    onnxruntime = import_onnxruntime() if format == "onnx" else None
    rows = [(text, kind / 2) for kind in range(2) for text in files.sentences(kind, 30)]
    init = {"base": job["model"]["init_args"]["base"], "outputs": ["size"], "extension": "lightning_extend.Head"}
    job["model"] = {"class_path": "lightning_extend.AddOutput", "init_args": init}
    job["data"]["init_args"] |= {
        "train": files.write_table("sizes.csv", rows, ["text", "size"]),
        "label_column": "size",
    }
    assert run("fit", job) == run("export", job, f"--format={format}") == 0

    x = tokens(f"out/{format}", ["w1 " * 20, "w7", "w2 w3"])
    expected = tiny.run(lx.load("out/extension", transformers_model(bert)), x)
    if format == "program":
        found = torch.export.load("out/program/model.pt2").module()(**x)
        assert run("predict", job) == 0 and list(files.read_table("out/predictions.csv")[0]) == ["id", "size"]
        assert run("compare", job, "--split=val", "--limits.max_drift=0") == 0
        assert run("export", job) == 2
    else:
        arrays = onnxruntime.InferenceSession("out/onnx/model.onnx").run(None, {k: v.numpy() for k, v in x.items()})
        found = dict(zip(["logits", "new"], map(torch.from_numpy, arrays), strict=True))
    torch.testing.assert_close(found, {"logits": expected.old.logits, "new": expected.new}, atol=1e-4, rtol=1e-4)


def test_an_optimizer_cannot_miss_the_extension(job, capsys):
    optimizer = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.25}}
    assert run("fit", job | {"optimizer": optimizer}) == 2
    assert "model.init_args" in capsys.readouterr().err
    job["model"]["init_args"]["optimizer"] = optimizer
    assert run("fit", job) == 0
    checkpoint = torch.load(next(Path("out").rglob("*.ckpt")), weights_only=True)
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25

    # A resumed run's config must lead later commands to its result, not to where it started.
    assert run("fit", job, f"--ckpt_path={next(Path('out').rglob('*.ckpt'))}", "--trainer.max_epochs=2") == 0
    assert yaml.safe_load(Path("out/fit.config.yaml").read_text())["ckpt_path"] is None


class Blobs(L.LightningDataModule):
    def train_dataloader(self):
        return tiny.loader(*tiny.blobs(96, 3))

    def val_dataloader(self):
        return tiny.loader(*tiny.blobs(96, 3, seed=1))

    def predict_dataloader(self):
        return DataLoader(self.val_dataloader().dataset, batch_size=32)


class Own(L.LightningModule):
    """Its layer does not exist when the command line is parsed."""

    io = "an attribute of the user's that is no ModelIO"

    def configure_model(self):
        self.layer = nn.Linear(8, 3)
        nn.init.zeros_(self.layer.weight)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def predict_step(self, batch):
        return self(batch[0])


def mlp() -> nn.Module:
    return tiny.mlp()


def test_a_module_of_the_users_own():
    config = {"model": "tests.cli.test_cli.Own", "data": "tests.cli.test_cli.Blobs"}
    config |= {"optimizer": {"class_path": "SGD", "init_args": {"lr": 0.5}}}
    config |= {"trainer": {"max_epochs": 2, "accelerator": "cpu", "callbacks": ["lightning_extend.LogitDrift"]}}
    assert run("fit", config) == 0
    assert float(files.read_table("runs/job/lightning_logs/version_0/metrics.csv")[-1]["drift/max"]) > 0
    assert run("predict", config, f"--ckpt_path={next(Path('runs').rglob('*.ckpt'))}") == 0
    scores = [[float(row[f"output_{i}"]) for i in range(3)] for row in files.read_table("runs/job/predictions.csv")]
    assert torch.equal(torch.tensor(scores).argmax(1), torch.arange(96) % 3)


def test_a_new_output_passes_the_gate_with_no_drift():
    arguments = {"base": "tests.cli.test_cli.mlp", "outputs": 3, "task": "multiclass"}
    config = {"model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments}}
    config |= {"data": "tests.cli.test_cli.Blobs", "trainer": {"max_epochs": 1, "accelerator": "cpu"}}
    assert run("fit", config) == 0
    L.seed_everything(0)
    assert run("compare", config, "--split=val", "--limits.max_drift=0") == 0
    assert "no class labels" in json.loads(Path("runs/job/compare.json").read_text())["verdict"]


def test_onnx_without_its_runtime_is_a_message(monkeypatch, capsys):
    arguments = {"base": "tests.cli.test_cli.mlp", "outputs": 3, "task": "multiclass"}
    config = {"model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments}}
    config |= {"data": "tests.cli.test_cli.Blobs", "trainer": {"max_epochs": 1, "accelerator": "cpu"}}
    assert run("fit", config) == 0
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    L.seed_everything(0)
    assert run("export", config, "--format=onnx") == 2 and not Path("runs/job/onnx").exists()
    message = capsys.readouterr().err
    assert "This needs onnxruntime" in message and "'onnx' extra" in message
    assert ("--format program" in message) == (sys.version_info >= (3, 15))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().sum() > 0 else -x)


def untraceable() -> nn.Module:
    return nn.Sequential(Branching(8, 8), tiny.mlp())


@pytest.mark.parametrize("release", ["2.8.0", "2.10.0"])
def test_a_failed_graph_export_blames_only_an_old_torch(release, monkeypatch, capsys):
    arguments = {"base": "tests.cli.test_cli.untraceable", "outputs": 3, "task": "multiclass"}
    config = {"model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments}}
    config |= {"data": "tests.cli.test_cli.Blobs", "trainer": {"max_epochs": 1, "accelerator": "cpu"}}
    assert run("fit", config) == 0
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    L.seed_everything(0)
    if release == "2.8.0":
        assert run("export", config, "--format=program") == 2
        assert "torch 2.9 or later" in capsys.readouterr().err
    else:
        with pytest.raises(RuntimeError, match="data-dependent"):
            run("export", config, "--format=program")
    assert not Path("runs/job/program").exists()


def test_growth_from_yaml():
    layer = {"base": "tests.cli.test_cli.mlp", "after": "2", "force": True}
    config = {
        "model": {"class_path": "lightning_extend.AddLayer", "init_args": layer},
        "data": "tests.cli.test_cli.Blobs",
    }
    config |= {"grow": {"steps": 2}, "trainer": {"max_epochs": 2, "accelerator": "cpu"}}
    assert run("fit", config) == 0
    L.seed_everything(0)
    assert len(lx.load("runs/job/extension", mlp()).names) == 2


@pytest.mark.parametrize(
    ("command", "option", "message"),
    [
        ("fit", "--model.new_classes=[positive]", "'positive'"),
        ("fit", "--model.base.name=./", "Cannot load './'"),
        ("fit", "--data.train=gone.csv", "no table at 'gone.csv'"),
        ("test", "--ckpt_path=test.csv", "test.csv is missing or damaged"),
        ("compare", "--limits.max_drif=0", "no limit 'max_drif'"),
        ("fitt", "--output=out", "Try 'fit'"),
    ],
)
def test_errors_are_messages(job, capsys, command, option, message):
    assert run(command, job, option) == 2
    assert message in capsys.readouterr().err.partition("error: ")[2]


def test_demo(capsys):
    assert main(["demo"]) == 0
    assert "are bit for bit the same" in capsys.readouterr().out
    assert not list(Path().iterdir()) and logging.root.manager.disable == logging.NOTSET


def test_help_imports_nothing_heavy():
    code = "import sys; from lightning_extend.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {name} " in shown for name in TRAINER_COMMANDS | TOOLS)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="It needs an accelerator that is absent.")
def test_the_gate_runs_on_the_configs_accelerator(job, capsys):
    assert run("fit", job) == 0
    job["trainer"]["accelerator"] = "mps"
    assert run("compare", job) == 2
    assert "MPS" in capsys.readouterr().err
    assert run("compare", job, "--trainer.accelerator", "cpu") == 0
