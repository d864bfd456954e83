"""Imports point down the layout."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_extend as lx

PACKAGE = Path(lx.__file__).parent
LAYERS = ["cli", "data", "callbacks", "modules", "fitting", "runtime", "analysis", "reporting", "metrics"]
LAYERS += ["model", "extensions", "tasks", "solvers", "activations", "graph", "batches", "errors", "logs"]
LAYERS += ["torch_internals"]
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_down(path):
    rank = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for name in imports(path):
        top, *rest = name.split(".")
        if top == "lightning_extend":
            assert rest and rest[0] in LAYERS[rank:], name
        if rank >= LAYERS.index("model"):
            assert top not in ("lightning", "torchmetrics", "wandb", "matplotlib", "rich"), name


def test_a_lower_part_loads_nothing_above_it():
    code = "import sys, lightning_extend.model.extended, lightning_extend.extensions.head; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    above = {f"lightning_extend.{name}" for name in LAYERS[: LAYERS.index("model")]}
    assert not loaded & (above | {"lightning", "torchmetrics", "wandb"})


@pytest.mark.parametrize("name", lx.__all__)
def test_public_name_loads_and_is_documented(name):
    assert getattr(lx, name).__doc__
