"""Files belong to one model, and the command keeps what is not its own."""

import hashlib
import io
import json
import math
import re
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import lightning_extend as lx
from lightning_extend.cli import main
from lightning_extend.cli.outputs import MANIFEST, replacing_folder
from lightning_extend.reporting.terminal import show
from tests import files, tiny

OUT = Path("runs/job")
NATIVE = OUT / "native"
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals or limits.")


def base() -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return tiny.mlp()


def other_base() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 3))


class Blobs(L.LightningDataModule):
    def __init__(self, seed: int = 0):
        super().__init__()
        self.seed = seed

    def train_dataloader(self):
        return tiny.loader(*tiny.blobs(96, 4, seed=self.seed))

    def val_dataloader(self):
        return tiny.loader(*tiny.blobs(96, 4, seed=9))

    test_dataloader = val_dataloader

    def predict_dataloader(self):
        return DataLoader(self.val_dataloader().dataset, batch_size=32)


class Own(L.LightningModule):
    """It predicts a map for each row, which is no table."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def predict_step(self, batch):
        return self.layer(batch[0]).view(-1, 2, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Signal(L.Callback):
    """Sends this process a signal in one hook."""

    def __init__(self, name: str, hook: str):
        setattr(self, hook, lambda *args, **kwargs: signal.raise_signal(signal.Signals[name]))


def job(path="job.yaml", top=(), **arguments):
    arguments = {"base": f"{__name__}.base", "new_classes": ["refund"]} | arguments
    config = {"model": {"class_path": "lightning_extend.AddClasses", "init_args": arguments}}
    config["data"] = {"class_path": f"{__name__}.Blobs"}
    config["trainer"] = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(yaml.safe_dump(config | dict(top)))
    return path


def run(command, *options, config="job.yaml"):
    return main([command, "--config", str(config), *options])


def read(path):
    return json.loads(Path(path).read_text())


def checksum():
    return read(OUT / "extension/extension.json")["checksum"]


def contents(folder=OUT):
    """Every file but Lightning's logs, which each run adds to."""
    paths = [path for path in folder.rglob("*") if path.is_file() and "lightning_logs" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def put(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


MINE = {"README.md": b"card", ".git/HEAD": b"ref", "int8/model.safetensors": b"mine", "weights-best.safetensors": b"w"}


def test_a_second_fit_and_export_replace_only_our_files():
    assert run("fit", config=job()) == run("export") == 0
    for folder in (NATIVE, OUT / "extension"):
        put(folder, MINE)
    assert run("fit", config=job(new_classes=["fraud"])) == run("export") == 0
    assert read(NATIVE / "labels.json")["classes"][-1] == "fraud"
    assert MINE.items() <= contents(NATIVE).items() and MINE.items() <= contents(OUT / "extension").items()
    assert {path.name for path in OUT.iterdir()} == {"extension", "native", "lightning_logs", "fit.config.yaml"}


def test_an_edited_file_of_ours_is_set_aside(capsys):
    assert run("fit", config=job()) == run("export") == 0
    written = contents(NATIVE)
    put(NATIVE, {"labels.json": b"translated"})
    assert run("export") == 0
    assert contents(NATIVE) == written and contents(OUT / "native.kept-1") == {"labels.json": b"translated"}
    assert "native.kept-1" in capsys.readouterr().out


def as_an_earlier_release_left_it():
    (NATIVE / MANIFEST).unlink()
    record = OUT / "fit.config.yaml"
    record.write_text(record.read_text().partition("\n")[2])


def test_the_folder_of_an_earlier_release_works_and_loses_nothing(capsys):
    assert run("fit", config=job()) == run("export") == 0
    as_an_earlier_release_left_it()
    put(NATIVE, MINE)
    put(OUT, {"compare.json": b'{"failures": ["of which model?"]}'})
    earlier = contents(NATIVE)
    assert run("export", "--model.share=0.1") == 2
    assert "share is None there and 0.1 in the config" in capsys.readouterr().err
    assert run("predict") == run("predict", config=OUT / "fit.config.yaml") == 0
    assert run("fit", config=job(new_classes=["fraud"])) == run("export") == 0
    assert MINE.items() <= contents(NATIVE).items()
    assert set(earlier.values()) <= set(contents().values())


def fill(folder, texts):
    with replacing_folder(folder, {}) as fresh:
        put(fresh, texts)


def test_a_linked_folder_stays_linked_and_loses_the_files_that_are_no_longer_written():
    Path("served").mkdir()
    Path("link").symlink_to("served")
    fill(Path("link"), {"a": b"1", "sub/b": b"1"})
    put(Path("served"), {"sub/mine": b"m"})
    fill(Path("link"), {"sub/c": b"2"})
    assert Path("link").is_symlink() and contents(Path("served")).keys() == {"sub/c", "sub/mine", MANIFEST}


@pytest.mark.parametrize("is_switched", [False, True])
def test_the_next_run_completes_a_switch_that_was_killed(is_switched):
    folder = Path("out/native")
    fill(folder, {"model": b"1"})
    put(folder, MINE)
    folder.rename("out/.native.earlier")
    if is_switched:
        fill(Path("out/new"), {"model": b"2"})
        Path("out/new").rename(folder)
    fill(folder, {"model": b"3"})
    assert (MINE | {"model": b"3"}).items() <= contents(folder).items()
    assert list(Path("out").iterdir()) == [folder]


def test_two_jobs_cannot_share_a_folder(capsys):
    first = job("a/job.yaml")
    assert run("fit", config=first) == 0
    before = contents()
    other_data = {"data": {"class_path": f"{__name__}.Blobs", "init_args": {"seed": 1}}}
    for other in ({"new_classes": ["fraud"]}, {"top": other_data}, {"new_classes": ["x"], "top": {"output": str(OUT)}}):
        assert run("fit", config=job("b/job.yaml", **other)) == 2
        assert f"another job, {Path(first).resolve()}" in capsys.readouterr().err
        assert run("export", config="b/job.yaml") == run("predict", config="b/job.yaml") == 2
    assert contents() == before

    # A fit from the record is the same job's, and a job may be moved.
    assert run("fit", "--model.share=0.1", config=OUT / "fit.config.yaml") == 0
    assert run("fit", config="b/job.yaml") == 2
    shutil.move("a", "c")
    assert run("fit", config=job("c/job.yaml", new_classes=["fraud"])) == 0


def test_every_command_refuses_another_jobs_extension(capsys):
    assert run("fit", config=job()) == 0
    before = contents()
    for command in ("validate", "test", "predict", "compare", "export", "thresholds --above=0.5"):
        assert run(*command.split(), "--model.new_classes=[fraud]") == 2
        assert "new_classes is ['refund'] there and ['fraud'] in the config" in capsys.readouterr().err
    for option, words in {
        "--model.max_cannibalisation=0.1": "max_cannibalisation is None there",
        "--model.extension=lightning_extend.Prototypes": "extension is None there",
        f"--model.base={__name__}.other_base": "another base",
    }.items():
        assert run("export", option) == 2
        assert words in capsys.readouterr().err
    assert run("export", f"--ckpt_path={OUT / 'extension'}", "--model.new_classes=[fraud]") == 2
    assert contents() == before


def test_overrides_on_fit_alone_keep_working(capsys):
    assert run("fit", "--data.seed=3", "--model.memory=1", "--trainer.max_epochs=2", config=job()) == 0
    assert run("export") == run("export", config=OUT / "fit.config.yaml") == 0
    assert run("fit", "--model.share=0.1") == run("export") == 0
    assert "fitted with share, which this config does not set" in capsys.readouterr().out
    assert run("export", "--model.share=0.2") == 2
    assert run("export", "--model.share=0.2", f"--ckpt_path={OUT / 'extension'}") == 0
    # Another file that shares the folder cannot have meant that override.
    assert run("export", config=job("variant.yaml", {"output": str(OUT)})) == 2


def stamps():
    found = [read(OUT / name) for name in ("compare.json", "thresholds.json", f"predictions.{MANIFEST}")]
    found.append(read(NATIVE / MANIFEST))
    found.append(json.loads((OUT / "predict.config.yaml").read_text().splitlines()[0].partition(": ")[2]))
    return {each["extension"] for each in found}


def test_every_output_names_its_extension(capsys):
    assert run("fit", config=job()) == run("compare") == run("thresholds", "--above=0.3") == 0
    assert run("predict") == run("export") == 0
    first = checksum()
    assert stamps() == {first} and first in (OUT / "fit.config.yaml").read_text()
    for folder, name in ((NATIVE, MANIFEST), (OUT, f"predictions.{MANIFEST}")):
        listed = read(folder / name)["files"]
        assert listed and listed == {file: hashlib.sha256(contents(folder)[file]).hexdigest() for file in listed}

    assert run("fit", "--data.seed=1") == 0
    assert checksum() != first and stamps() == {first}
    assert "again: compare.json, thresholds.json, native, predictions.csv." in capsys.readouterr().out


def test_a_refused_or_trial_fit_leaves_the_record():
    assert run("fit", config=job()) == 0
    before = contents()
    assert run("fit", "--model.may_take=[unknown]") == 2
    assert run("fit", "--model.share=0.1", "--trainer.fast_dev_run=true") == 0
    assert contents() == before


def test_export_heeds_the_last_gate_of_its_extension(capsys):
    impossible = "--limits.min_recall=1"
    assert run("fit", config=job()) == 0
    assert run("compare", impossible) == run("export") == 1 and not NATIVE.exists()
    assert "failed its last gate" in capsys.readouterr().err

    # Neither a look with no limits, a broken run nor the same weights under another name gets past it.
    assert run("compare") == 0 and run("compare", "--ckpt_path=gone") == 2
    assert run("export") == run("export", f"--ckpt_path={next(OUT.rglob('*.ckpt'))}") == 1
    assert run("export", "--ignore_gate=true") == 0
    assert "min_recall" in read(NATIVE / MANIFEST)["gate_failures"][0]
    assert run("compare", "--limits.max_drift=0") == run("export") == 0
    assert run("compare", impossible) == 1
    assert run("fit", "--data.seed=1") == run("export") == 0


@posix
@pytest.mark.parametrize(
    ("command", "model", "name", "hook"),
    [
        ("fit", "ours", "SIGTERM", "on_fit_start"),
        ("fit", "ours", "SIGTERM", "on_train_batch_end"),
        ("fit", "ours", "SIGTERM", "on_train_end"),
        ("fit", "ours", "SIGINT", "on_train_batch_end"),
        ("fit", "own", "SIGTERM", "on_train_batch_end"),
        ("fit", "own", "SIGINT", "setup"),
        ("predict", "ours", "SIGTERM", "on_predict_batch_end"),
        ("predict", "own", "SIGINT", "on_predict_batch_end"),
    ],
)
def test_a_signal_fails_the_run_and_saves_nothing(command, model, name, hook):
    job(top={"model": f"{__name__}.Own"} if model == "own" else {})
    assert run("fit") == run("predict") == 0
    before = contents()
    callbacks = [{"class_path": f"{__name__}.Signal", "init_args": {"name": name, "hook": hook}}]
    interrupts = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores them.
    try:
        status = run(command, "--data.seed=1", f"--trainer.callbacks={json.dumps(callbacks)}")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, interrupts)
    assert status == 128 + signal.Signals[name] and contents() == before


def test_predictions_by_batch_leave_no_batch_of_an_earlier_run():
    assert run("predict", config=job(top={"model": f"{__name__}.Own"})) == 0
    put(OUT / "predictions", {"notes.txt": b"mine"})
    assert run("predict", "--trainer.limit_predict_batches=1") == 0
    assert contents(OUT / "predictions").keys() == {"000000.pt", "notes.txt", MANIFEST}


@contextmanager
def room_for(size):
    """No file can grow past that size, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix
def test_a_full_disk_is_a_message_and_leaves_every_file_whole(capsys):
    quiet = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    job(top={"trainer": quiet})
    written = {"fit": "fit.config.yaml", "predict": "predictions.csv", "compare": "compare.json", "export": "native"}
    written["thresholds --above=0.3"] = "thresholds.json"
    written["export --format=program"] = "program"
    written[f"predict --model={__name__}.Own"] = "predictions"
    assert [run(*command.split()) for command in written] == [0] * len(written)
    before = contents()
    for command, name in written.items():
        with room_for(200):
            status = run(*command.split(), "--data.seed=1")
        assert status == 2 and f"Cannot write {OUT / name}: " in capsys.readouterr().err
        assert contents() == before


@pytest.mark.parametrize("command", ["fit", "export"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no", 'YAML reads no in new_classes as true or false. Put the name in quotes: "no"'),
        ("404", "YAML reads 404 in new_classes as a number"),
        pytest.param("café", "Save the file as UTF-8", marks=posix),
    ],
)
def test_a_mistake_in_the_yaml_is_named_with_its_line(command, name, message, capsys):
    lines = Path(job()).read_text().splitlines()
    Path("job.yaml").write_bytes("\n".join(lines).replace("refund", name).encode("cp1252"))
    assert run(command) == 2
    error = capsys.readouterr().err
    assert f"job.yaml, line {lines.index('    - refund') + 1}" in error and message in error


def cp1252_output(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    return output.buffer


def test_a_name_that_the_terminal_lacks_is_saved_and_spelled_out(monkeypatch):
    output = cp1252_output(monkeypatch)
    job(new_classes=["退款"], share=0.01)
    assert run("fit") == run("compare") == run("predict") == run("export", config=OUT / "fit.config.yaml") == 0
    assert read(NATIVE / "labels.json")["classes"][-1] == "退款" and rb"\u9000\u6b3e" in output.getvalue()
    assert "退款" in {row["prediction"] for row in files.read_table(OUT / "predictions.csv")}


def test_a_fit_from_python_spells_it_out_too(monkeypatch):
    output = cp1252_output(monkeypatch)
    module = lx.AddClasses(base(), ["退款"], share=0.01)
    tiny.trainer().fit(module, Blobs().train_dataloader())
    show(module.containment)
    assert module.fitted and rb"\u9000\u6b3e" in output.getvalue()


@pytest.mark.parametrize(("share", "column"), [(0.01, "lowered by"), (0.6, "raised by")])
def test_a_solved_fit_ends_in_plain_words(share, column, capsys):
    assert run("fit", "--trainer.enable_progress_bar=true", config=job(share=share)) == 0
    shown = capsys.readouterr().out
    assert re.findall(r"Epoch 0.*?(\d+/\d+) +(?:\[|\d+:)", shown)[-1] == "1/1"
    table = shown.partition("Containment of the new classes")[2]
    assert column.split()[0] in table and not re.search(r" -\d", table)
    amount = float(re.search(r"^ *refund .* ([\d.]+) *$", table, re.MULTILINE)[1])
    assert amount == pytest.approx(abs(math.log(3 * share / (1 - share))), abs=0.01)


def test_a_copied_folders_config_does_not_reach_the_original(capsys):
    assert run("fit", config=job()) == 0
    archived = checksum()
    shutil.copytree(OUT, "archive")
    assert run("fit", "--data.seed=1") == 0
    assert run("export", config="archive/fit.config.yaml") == 2
    assert "--output" in capsys.readouterr().err
    assert run("export", "--output=archive", config="archive/fit.config.yaml") == 0
    assert read(Path("archive/native", MANIFEST))["extension"] == archived != checksum()


def test_a_failed_gate_holds_in_another_output_folder():
    assert run("fit", config=job()) == 0
    assert run("compare", "--limits", "{min_recall: {'0': 1.0, '1': 1.0, '2': 1.0}}") == 1
    assert run("export", f"--ckpt_path={OUT / 'extension'}", "--output=release") == 1


def test_a_checkpoint_is_checked_as_an_extension_is():
    def naming(outputs):
        arguments = {"base": f"{__name__}.base", "outputs": outputs, "task": "multiclass"}
        return job(top={"model": {"class_path": "lightning_extend.AddOutput", "init_args": arguments}})

    assert run("fit", config=naming(list("abcd"))) == 0
    (checkpoint,) = OUT.rglob("*.ckpt")
    assert run("predict", f"--ckpt_path={checkpoint}") == 0
    assert run("predict", "--ckpt_path=last") == run("validate", "--ckpt_path=best") == 2
    assert run("predict", f"--ckpt_path={checkpoint}", config=naming(list("dcba"))) == 2


def test_a_users_files_under_our_names_are_kept():
    assert run("fit", config=job()) == 0
    put(OUT, {"predictions.csv": b"my inputs", "predict.config.yaml": b"my: config"})
    assert run("predict") == run("predict") == 0
    kept = {name: text for name, text in contents().items() if ".kept-" in name}
    assert kept == {"predictions.kept-1.csv": b"my inputs", "predict.config.kept-1.yaml": b"my: config"}
