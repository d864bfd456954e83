"""A W&B workspace for everything that the modules and callbacks log."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

STEP = "trainer/global_step"  # Lightning puts no prefix before this key.
PREFIX_JOINER = "-"  # WandbLogger puts it between its prefix and a key.


class _Section(NamedTuple):
    name: str
    lines: dict[str, list[str] | str]  # by title: the keys, or a pattern for the start of keys that vary
    results: list[str]  # the keys of the results whose chart and table it shows
    has_charts: bool = True


_SECTIONS = [
    _Section(
        "Drift of the old outputs",
        {
            "Absolute change": ["drift/max", "drift/mean"],
            "KL divergence, old to new": ["drift/kl"],
            "Top old class changed": ["drift/flip_rate"],
            "Mean change by class": "drift/(.+/)?class/",
        },
        ["drift"],
    ),
    _Section(
        "Cannibalisation",
        {
            "Old examples lost to new classes": ["cannibalisation/rate", "cannibalisation/worst"],
            "Right before, wrong now": ["cannibalisation/negative_flip_rate"],
            "Probability given to new classes": ["cannibalisation/mass"],
            "Loss by class": "cannibalisation/class/",
        },
        ["cannibalisation"],
    ),
    _Section("Depth probe", {}, ["probe"]),
    _Section(
        "Convergence: ICK and SVCCA",
        {"Gain of a re-fit": ["ick/gain"], "Re-fit kept": ["ick/accepted"], "Similarity to earlier self": "svcca/"},
        ["ick", "svcca"],
    ),
    _Section(
        "Forgetting",
        {"Errors": ["forgetting/old_error", "forgetting/new_error", "forgetting/combined_error"]},
        ["forgetting"],
    ),
    _Section(
        "Budget",
        {
            "Old examples lost, after the shift": ["budget/rate", "budget/worst"],
            "Recall of the new classes": ["budget/recall"],
            "New scores lowered by": ["budget/shift"],
        },
        ["budget"],
    ),
    _Section("Traffic", {"Old traffic taken": ["cannibalisation/traffic"]}, ["containment"], has_charts=False),
    _Section("Freezing", {"Parameters": ["freeze/frozen", "freeze/trainable"]}, ["freeze"]),
    _Section(
        "Growth",
        {"Gain over the previous network": "growth/(validation|development)_gain", "Step kept": ["growth/kept"]},
        ["growth"],
    ),
]


def build_dashboard(entity: str, project: str, prefix: str = "") -> "Workspace":
    """The workspace, unsaved, for the runs of a ``WandbLogger`` with that ``prefix``. Building it contacts nobody."""
    import wandb_workspaces.workspaces as ws

    start = prefix + PREFIX_JOINER if prefix else ""
    sections = [ws.Section(name=section.name, panels=_panels(section, start), is_open=True) for section in _SECTIONS]
    return ws.Workspace(
        entity=entity,
        project=project,
        name="lightning-extend",
        sections=sections,
        settings=ws.WorkspaceSettings(x_axis=STEP),
    )


def _panels(section: _Section, start: str) -> list[Any]:
    """``start`` is the text that comes before every key."""
    import wandb_workspaces.reports.v2 as wr

    panels: list[Any] = []
    for title, keys in section.lines.items():
        if isinstance(keys, str):
            panels.append(wr.LinePlot(title=title, x=STEP, metric_regex=f"^{_in_pattern(start)}{keys}"))
        else:
            panels.append(wr.LinePlot(title=title, x=STEP, y=[start + key for key in keys]))
    for key in section.results:
        if section.has_charts:
            panels.append(wr.MediaBrowser(media_keys=[f"{start}charts/{key}"], num_columns=1))
        panels.append(wr.WeavePanelSummaryTable(table_name=_in_query(f"{start}tables/{key}")))
    return panels


def _in_pattern(text: str) -> str:
    """``re.escape`` would also escape hyphens and spaces, which a browser's patterns may refuse."""
    return re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", text)


def _in_query(key: str) -> str:
    """A query reads a bare dot as a step into a nested value."""
    return key.replace(".", r"\.")


def dashboard(entity: str, project: str, publish: bool = False, prefix: str = "") -> None:
    """Builds a Weights & Biases workspace for this package's keys, and lists its sections.

    Args:
        entity: The W&B user or team.
        project: The W&B project.
        publish: Saves it there as a new view, which needs a login. Otherwise W&B is not contacted.
        prefix: The prefix= of the runs' WandbLogger.
    """
    workspace = build_dashboard(entity, project, prefix)
    if prefix:
        print(f"Each key starts with {prefix + PREFIX_JOINER!r}.")
    for section in workspace.sections:
        print(f"{section.name}: {len(section.panels)} panels")
    print(workspace.save().url if publish else "Not published. Add --publish true to save it to W&B.")
