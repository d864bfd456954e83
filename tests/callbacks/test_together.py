"""The callbacks all at once."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_extend as lx
from lightning_extend.cli import main
from tests import files, offline_wandb, tiny
from tests.heads import Classifier, changed, state

ROOT = Path(__file__).parents[2]
X, Y = tiny.blobs(96, 4)


class Augmented(Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return X[row] + 0.1 * (torch.randn(8) + random.random() + np.random.rand()), Y[row]


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (Augmented()[(row + self.epoch) % len(Y)] for row in torch.randperm(len(Y)).tolist())


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 16, shuffle=True),
    "seeded": lambda: DataLoader(Augmented(), 16, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "persistent_workers": lambda: DataLoader(Augmented(), 16, shuffle=True, num_workers=1, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(), 16),
}


@pytest.mark.filterwarnings("ignore:.*sampler has shuffling enabled")
@pytest.mark.parametrize("kind", LOADERS)
def test_observers_leave_a_run_bit_identical(kind):
    def run(*callbacks):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        module = Classifier(tiny.mlp(4), partial(torch.optim.lr_scheduler.StepLR, step_size=1), lr=0.01)
        val = {"old": LOADERS[kind](), "new": LOADERS[kind]()}
        module.validation_step = lambda batch, batch_idx, dataloader_idx: module(batch[0])
        tiny.trainer(callbacks=list(callbacks), max_epochs=2).fit(module, LOADERS[kind](), val)
        return module

    observers = [lx.DepthProbe(), lx.ICKRefit(apply=False), lx.LayerConvergence()]
    observers += [lx.LogitDrift(), lx.Cannibalisation(3), lx.Forgetting()]
    report = [lx.Report("report.html")] * (kind == "shuffled")  # it reads no data, and drawing is slow
    assert not changed(state(run()), run(*observers, *report))
    assert all(observer.result is not None for observer in observers)
    assert not report or "Layer convergence" in Path("report.html").read_text()


def run_example(name, monkeypatch, more, **data):
    """The example as it stands, on a tiny base and tiny photos."""
    monkeypatch.syspath_prepend(ROOT)
    kinds = {"daisy": 0, "dandelion": 2, "roses": 3, "sunflowers": 4, "tulips": 5}
    files.write_folder("flowers/train", kinds | more, 25)
    config = yaml.safe_load((ROOT / "examples" / name).read_text())
    config["model"]["init_args"]["base"]["init_args"]["name"] = files.save_image_model("base", ["daisy", "moss"])
    config["data"]["init_args"] |= data
    config["trainer"] |= {"accelerator": "cpu", "enable_progress_bar": False}
    config["trainer"]["logger"]["init_args"]["save_dir"] = str(Path.cwd())
    Path("job.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config", "job.yaml"]) == 0
    return offline_wandb.read()


@pytest.mark.slow
def test_fine_tuning_from_yaml(monkeypatch):
    run = run_example("fine_tune.yaml", monkeypatch, {"moss": 1})
    validations = run.steps("val/accuracy")
    assert run.steps("ick/gain") == validations[1::2]
    assert run.steps("drift/max") == run.steps("cannibalisation/rate") == validations
    assert len(run.values("svcca/layer1.0")) == 4 and run.file("charts/svcca").exists()
    assert any(key.startswith("probe/") for key in run.keys) and run.values("drift/max")[-1] > 0
    for row, scored in zip(run.table("tables/ick"), run.values("val/accuracy")[::-2], strict=True):
        assert row["after" if row["kept"] else "before"] == pytest.approx(scored)


def test_two_heads_from_yaml(monkeypatch):
    run = run_example("two_heads.yaml", monkeypatch, {}, image_size=16)
    assert run.values("drift/max") == [0, 0] and run.values("ick/accepted") == [1]
    assert run.values("val/accuracy")[-1] == pytest.approx(run.table("tables/ick")[0]["after"])
    learning = {row["tensor"] for row in run.table("tables/freeze") if row["state"] == "learns"}
    assert learning == {"new_head.weight", "new_head.bias"} and run.values("freeze/frozen")[0] > 0
