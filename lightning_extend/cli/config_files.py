"""Mistakes in a YAML file that the parser would report with no file, line or remedy."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import yaml

from ..errors import ExtendError

LISTS_OF_NAMES = ("new_classes", "class_names", "outputs")
NOT_TEXT = {"bool": "true or false", "int": "a number", "float": "a number", "null": "nothing"}


def check_config_files(args: Sequence[str]) -> None:
    named = [value for option, value in pairwise(args) if option in ("-c", "--config")]
    named += [arg.removeprefix("--config=") for arg in args if arg.startswith("--config=")]
    for name in named:
        if "\n" not in name and not name.startswith("{") and Path(name).is_file():  # A config may be given inline.
            _check_names(Path(name), _text_of(Path(name)))


def _text_of(path: Path) -> str:
    try:
        return path.read_text()  # The parser reads it in this same default encoding.
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ExtendError(f"{path}, line {line}, is not {error.encoding} text. Save the file as UTF-8.") from error


def _check_names(path: Path, text: str) -> None:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return  # The parser reads the file next, and reports this with its line.
    for argument, name in _names_in(root):
        meaning = NOT_TEXT.get(name.tag.rpartition(":")[2])
        if meaning is not None:
            raise ExtendError(
                f"{path}, line {name.start_mark.line + 1}: YAML reads {name.value} in {argument} as {meaning}. "
                f'Put the name in quotes: "{name.value}".'
            )


def _names_in(root: yaml.Node | None) -> Iterator[tuple[str, yaml.Node]]:
    """Only our own classes' arguments are known to hold names."""
    for section in map(_entries, _entries(root).values()):
        if "class_path" in section and str(section["class_path"].value).startswith("lightning_extend."):
            for argument, names in _entries(section.get("init_args")).items():
                if argument in LISTS_OF_NAMES and isinstance(names, yaml.SequenceNode):
                    yield from ((argument, name) for name in names.value)


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}
