"""A W&B workspace for everything that the callbacks log."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

STEP = "trainer/global_step"


class _Section(NamedTuple):
    name: str
    lines: dict[str, list[str] | str]  # by title: the keys, or a pattern where the user's names are part of them
    results: list[str]  # the keys of the results whose chart and table it shows


_SECTIONS = [
    _Section(
        "Drift of the old outputs",
        {
            "Absolute change": ["drift/max", "drift/mean"],
            "KL divergence, old to new": ["drift/kl"],
            "Top old class changed": ["drift/flip_rate"],
            "Mean change by class": "^drift/(.+/)?class/",
        },
        ["drift"],
    ),
    _Section(
        "Cannibalisation",
        {
            "Old examples lost to new classes": ["cannibalisation/rate", "cannibalisation/worst"],
            "Right before, wrong now": ["cannibalisation/negative_flip_rate"],
            "Probability given to new classes": ["cannibalisation/mass"],
            "Loss by class": "^cannibalisation/class/",
        },
        ["cannibalisation"],
    ),
    _Section("Depth probe", {}, ["probe"]),
    _Section(
        "Convergence: ICK and SVCCA",
        {"Gain of a re-fit": ["ick/gain"], "Re-fit kept": ["ick/accepted"], "Similarity to earlier self": "^svcca/"},
        ["ick", "svcca"],
    ),
    _Section(
        "Forgetting",
        {"Errors": ["forgetting/old_error", "forgetting/new_error", "forgetting/combined_error"]},
        ["forgetting"],
    ),
]


def build_dashboard(entity: str, project: str) -> "Workspace":
    """The workspace, unsaved. Building it contacts nobody."""
    import wandb_workspaces.reports.v2 as wr
    import wandb_workspaces.workspaces as ws

    def panels(section: _Section) -> list[Any]:
        found: list[Any] = []
        for title, keys in section.lines.items():
            lines: dict[str, Any] = {"metric_regex": keys} if isinstance(keys, str) else {"y": keys}
            found.append(wr.LinePlot(title=title, x=STEP, **lines))
        for key in section.results:
            found.append(wr.MediaBrowser(media_keys=[f"charts/{key}"], num_columns=1))
            found.append(wr.WeavePanelSummaryTable(table_name=f"tables/{key}"))
        return found

    sections = [ws.Section(name=section.name, panels=panels(section), is_open=True) for section in _SECTIONS]
    return ws.Workspace(
        entity=entity,
        project=project,
        name="lightning-extend",
        sections=sections,
        settings=ws.WorkspaceSettings(x_axis=STEP),
    )


def dashboard(entity: str, project: str, publish: bool = False) -> None:
    """Builds a Weights & Biases workspace for the callbacks' keys, and lists its sections.

    Args:
        entity: The W&B user or team.
        project: The W&B project.
        publish: Saves it there as a new view, which needs a login. Otherwise W&B is not contacted.
    """
    workspace = build_dashboard(entity, project)
    for section in workspace.sections:
        print(f"{section.name}: {len(section.panels)} panels")
    print(workspace.save().url if publish else "Not published. Add --publish true to save it to W&B.")
