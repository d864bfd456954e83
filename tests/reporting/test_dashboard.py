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
from tests.users import AddedHead, Plain, overlapping

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic V1 style", "ignore:You defined a `validation_step`")

EXAMPLES = Path(__file__).parents[2] / "examples"
STEP = "trainer/global_step"
ODD_PREFIX = "v1.2 (a|b)+[c]^$"
FEATURES = {
    "Budget": ("budget/", "tables/budget", "charts/budget"),
    "Traffic": ("cannibalisation/traffic", "tables/containment", "charts/containment"),
    "Freezing": ("freeze/", "tables/freeze", "charts/freeze"),
    "Growth": ("growth/", "tables/growth", "charts/growth"),
}


def run_of_every_feature(prefix):
    logger = offline_wandb.logger(prefix=prefix)
    base, (x, y) = tiny.trained(tiny.mlp(), *tiny.blobs(90, 3), steps=20), overlapping(200)
    train = tiny.loader(*overlapping(600, seed=1))
    val = {"old": tiny.loader(x[y < 3], y[y < 3], 200), "new": tiny.loader(x[y == 3], y[y == 3], 200)}
    kinds = [lx.DepthProbe, lx.LogitDrift, lx.Cannibalisation, lx.ICKRefit, lx.LayerConvergence, lx.Forgetting]
    trainer = tiny.trainer(logger=logger, callbacks=[kind() for kind in kinds])
    trainer.fit(lx.AddClasses(base, ["d"], trainable="all"), train, val)

    traffic, truth = overlapping(800, seed=2)
    budgeted = lx.AddClasses(base, ["d"], max_cannibalisation=0.1, old_traffic=traffic[truth < 3])
    tiny.trainer(logger=logger).fit(budgeted, train, val)
    tiny.trainer(logger=logger, callbacks=[lx.GraphFreeze("old_head")]).fit(AddedHead(), train)

    old = [tiny.loader(*tiny.blobs(90, 3, seed=seed)) for seed in (1, 2)]
    tiny.trainer(logger=logger).fit(lx.AddLayer(base, after="2"), *old)
    lx.grow(lx.AddLayer(base, after="2"), *old, steps=1, trainer=lambda: tiny.trainer(logger=logger))
    return offline_wandb.read(logger)


def keys_shown(panel, logged):
    if pattern := getattr(panel, "metric_regex", None):
        return [key for key in logged if re.search(pattern, key)]
    if table := getattr(panel, "table_name", None):
        outermost = re.split(r"(?<!\\)\.", table)[0]  # W&B's queries take a bare dot for nesting.
        return [outermost.replace(r"\.", ".")]
    return getattr(panel, "y", None) or panel.media_keys


@pytest.mark.parametrize("prefix", ["", ODD_PREFIX])
def test_every_panel_shows_a_key_of_a_real_run(prefix):
    run, workspace = run_of_every_feature(prefix), build_dashboard("team", "project", prefix)
    start = f"{prefix}-" if prefix else ""
    shown = {section.name: set() for section in workspace.sections}
    for section in workspace.sections:
        for panel in section.panels:
            keys = keys_shown(panel, run.keys)
            assert keys and all(run.steps(key) for key in keys), panel
            assert getattr(panel, "x", STEP) == STEP
            shown[section.name].update(keys)

    def logged(*stems):
        return {key for key in run.keys if key.startswith(tuple(start + stem for stem in stems))}

    assert {name: shown[name] for name in FEATURES} == {name: logged(*stems) for name, stems in FEATURES.items()}
    assert logged("tables/", "charts/") <= set.union(*shown.values())
    assert all(run.file(key).stat().st_size for key in logged("tables/", "charts/"))
    assert f"{start}cannibalisation/rate" in workspace._to_model().model_dump_json()  # what publishing would send

    # Nothing gets past the prefix, and every key has the panels' x axis.
    assert {key for key in run.keys | run.summary_keys if not key.startswith((start, "_"))} <= {STEP}
    assert run.step_metrics.pop(STEP) == ""
    assert set(run.step_metrics.values()) == {STEP} and "*" in run.step_metrics


@pytest.mark.parametrize(
    ("prefix", "other"),
    [("", "a"), ("a", "ba"), ("a.b", "axb"), ("a|b", "b"), ("a*", "aa"), ("[ab]", "a"), ("a{2}", "aa"), (r"\d(", "1(")],
)
def test_a_pattern_takes_the_prefix_as_text(prefix, other):
    panels = [panel for section in build_dashboard("team", "project", prefix).sections for panel in section.panels]
    keys = ["drift/class/a", "cannibalisation/class/a", "svcca/0", "growth/validation_gain"]
    own = [f"{prefix}-{key}" if prefix else key for key in keys]
    logged = own + [f"{other}-{key}" for key in keys]
    found = [keys_shown(panel, logged) for panel in panels if getattr(panel, "metric_regex", None)]
    assert found == [[key] for key in own]


@pytest.mark.parametrize("prefix", ["", "1.10", "null", "a: [b]"])
def test_the_command_builds_without_publishing(capsys, prefix):
    options = ["--prefix", prefix] if prefix else []
    assert main(["dashboard", "--entity", "team", "--project", "project", *options]) == 0
    printed = capsys.readouterr().out
    assert "Not published" in printed
    assert (f"starts with '{prefix}-'" in printed) == bool(prefix)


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
