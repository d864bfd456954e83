"""W&B: the workspace, the artifact and the sweep. Nothing here contacts a server."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import lightning_extend as lx
from lightning_extend.cli import main
from lightning_extend.reporting.dashboard import build_dashboard
from tests import offline_wandb, tiny
from tests.users import Plain, overlapping

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic V1 style", "ignore:You defined a `validation_step`")

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_every_panel_shows_a_key_of_a_real_run():
    base, (x, y) = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20), overlapping(200)
    val = {"old": tiny.loader(x[y < 3], y[y < 3], 200), "new": tiny.loader(x[y == 3], y[y == 3], 200)}
    module, logger = lx.AddClasses(base, ["d"], trainable="all"), offline_wandb.logger()
    kinds = [lx.DepthProbe, lx.LogitDrift, lx.Cannibalisation, lx.ICKRefit, lx.LayerConvergence, lx.Forgetting]
    trainer = tiny.trainer(logger=logger, callbacks=[kind() for kind in kinds])
    trainer.fit(module, tiny.loader(*overlapping(600, seed=1)), val)
    run, workspace = offline_wandb.read(logger), build_dashboard("team", "project")
    shown = set()
    for panel in (panel for section in workspace.sections for panel in section.panels):
        if pattern := getattr(panel, "metric_regex", None):
            keys = [key for key in run.keys if re.search(pattern, key)]
        else:
            keys = getattr(panel, "y", None) or getattr(panel, "media_keys", None) or [panel.table_name]
        assert keys and all(run.steps(key) for key in keys), panel
        assert getattr(panel, "x", "trainer/global_step") == "trainer/global_step"
        shown |= set(keys)
    assert {key for key in run.keys if key.startswith(("tables/", "charts/"))} <= shown
    assert "cannibalisation/rate" in workspace._to_model().model_dump_json()  # what publishing would send


def test_the_command_builds_without_publishing(capsys):
    assert main(["dashboard", "--entity", "team", "--project", "project"]) == 0
    assert "Not published" in capsys.readouterr().out


def test_the_artifact_loads_as_the_trained_extension():
    base, data = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20), overlapping(200)
    module, logger = lx.AddClasses(base, ["d"]), offline_wandb.logger()
    tiny.trainer(logger=logger, callbacks=[lx.ExtensionArtifact("with-d")]).fit(module, tiny.loader(*data))
    (artifact,) = offline_wandb.read(logger).artifacts
    assert (artifact["name"], artifact["type"]) == ("with-d", "model")
    Path("fetched").mkdir()
    for name, staged in artifact["files"].items():
        shutil.copy(staged, Path("fetched", name))
    assert torch.equal(tiny.run(lx.load("fetched", base), data[0]), tiny.run(module, data[0]))


def test_the_artifact_refuses_before_the_run():
    with pytest.raises(lx.ExtendError, match="only letters"):
        lx.ExtensionArtifact("a b")
    for module, message in [
        (lx.AddClasses(tiny.mlp(), ["d"]), "needs a WandbLogger"),
        (Plain(tiny.mlp()), "log_model"),
    ]:
        with pytest.raises(lx.ExtendError, match=message):
            tiny.trainer(callbacks=[lx.ExtensionArtifact()]).fit(module, tiny.loader(*overlapping(8)))


def test_the_sweep_sets_real_options(capsys, monkeypatch):
    sweep = yaml.safe_load((EXAMPLES / "sweep.yaml").read_text())
    chosen = [f"--{name}={options['values'][-1]}" for name, options in sweep["parameters"].items()]
    monkeypatch.chdir(EXAMPLES.parent)
    with pytest.raises(SystemExit, match="0"):
        main([*sweep["command"][1:-1], *chosen, "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["init_args"]["distill"], config["trainer"]["max_epochs"]) == (3, 5)
