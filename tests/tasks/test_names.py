"""No line outside tasks/ branches on a task's name, so a new task needs no edit there."""

import ast
from pathlib import Path

import pytest

import lightning_extend as lx
from lightning_extend.tasks import TASKS

PACKAGE = Path(lx.__file__).parent
NAMES = set(TASKS) | {name.upper() for name in TASKS} | {type(task).__name__ for task in TASKS.values()}


def is_a_task(node):
    """Whether the expression is a task's name, object or class, or a collection with one in it."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_a_task, node.elts))
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith("task_named") and any(map(is_a_task, node.args))
    if isinstance(node, ast.Attribute):
        return node.attr in NAMES or (node.attr == "name" and is_a_task(node.value))
    if isinstance(node, ast.Name):
        return node.id in NAMES
    return isinstance(node, ast.Constant) and node.value in NAMES


def compared(node):
    """The expressions by which this node chooses a path."""
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.MatchValue):
        return [node.value]
    if isinstance(node, ast.Dict):
        return node.keys
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
        return node.args[1:]
    return []


def branches(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if any(map(is_a_task, compared(node)))]


@pytest.mark.parametrize(
    "line",
    [
        "task == 'binary'",
        "task not in ('regression', 'other')",
        "task is MULTICLASS",
        "task == tasks.MULTICLASS.name",
        "task is task_named('binary')",
        "isinstance(task, Multilabel)",
        "{'binary': 1}.get(task)",
        "match task:\n case 'multilabel': pass",
    ],
)
def test_the_scan_sees_a_branch(line):
    assert branches(line)


def test_only_the_tasks_know_their_names():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith("tasks/"):
            found += [f"{name}:{line}" for line in branches(path.read_text())]
    assert not found
