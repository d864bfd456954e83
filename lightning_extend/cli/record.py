"""The saved config of a run, and how it tells one job's extension from another's."""

import json
import locale
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import ExtendError
from ..modules.add_classes import AddClasses
from ..modules.add_output import AddOutput
from ..modules.base import ExtendModule

FIT_RECORD = "fit.config.yaml"
HEADER = "# lightning-extend: "  # A comment, so that the record is still a config for every release.
# The base is told by its weights, wherever they lie. The others are data, or change only how the work is done.
FREE_ARGUMENTS = ("base", "cache", "memory", "example", "io", "old_traffic")


@dataclass
class Record:
    """A run's full config as YAML, the checksum of the extension that it made or used, and the user's config file."""

    text: str = ""
    extension: str | None = None
    source: Path | None = None
    config: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.config = yaml.safe_load(self.text) or {}

    @classmethod
    def read(cls, path: Path) -> "Record":
        """An empty record if the file has no header: earlier releases wrote theirs also for a fit that failed."""
        if not path.is_file():
            return cls()
        header, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
        if not header.startswith(HEADER):
            return cls()
        try:
            facts = json.loads(header.removeprefix(HEADER))
            source = facts["config"] and (path.parent.resolve() / facts["config"]).resolve()
            return cls(text, facts["extension"], source)
        except (ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise ExtendError(f"{path} is damaged. Restore it, or delete it.") from error

    def write(self, path: Path) -> None:
        source = self.source and _relative(self.source, path.parent.resolve())
        text = self.text
        if not text.isascii() and locale.getpreferredencoding(False).lower() != "utf-8":
            text = yaml.safe_dump(self.config, sort_keys=False)  # Its escapes read the same in any encoding.
        header = HEADER + json.dumps({"extension": self.extension, "config": source})
        path.write_text(f"{header}\n{text}", encoding="utf-8")


def _relative(path: Path, folder: Path) -> str:
    """So that a project may be moved or copied as a whole."""
    return Path(os.path.relpath(path, folder) if path.anchor == folder.anchor else path).as_posix()


def purpose(module: ExtendModule) -> dict[str, Any]:
    """What a module adds."""
    facts: dict[str, Any] = {"model": module.saved_as, "task": module.task}
    if isinstance(module, AddClasses):
        facts["new_classes"] = module.new_classes
    if isinstance(module, AddOutput):
        facts |= {"name": module.name, "outputs": module.output_names or module.outputs}
    return facts


def saved_options(module: ExtendModule) -> dict[str, Any]:
    """The settings that an extension's own file holds, which is all that is known of one with no record."""
    if isinstance(module, AddClasses | AddOutput):
        return _binding(module.goal.options())
    return {"trainable": module.goal.trainable}


def settings(model: dict[str, Any] | None) -> dict[str, Any]:
    """The arguments in a config's model section that shape the extension."""
    return _binding((model or {}).get("init_args", {}))


def _binding(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in FREE_ARGUMENTS}


def stated(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def differences(saved: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """A clause for each value that differs. An argument that only one side knows is another release's."""
    for name in sorted(saved.keys() & wanted.keys()):
        was, now = saved[name], wanted[name]
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, prefix if name == "init_args" else f"{prefix}{name}.")
        elif was != now:
            yield f"{prefix}{name} is {was!r} there and {now!r} in the config"
