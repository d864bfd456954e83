"""The benchmarks are too slow to run here and need peers, but what they import from the package must exist."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
IMPORTS = {
    (node.module, alias.name)
    for path in (ROOT / "benchmarks").rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lightning_extend")
    for alias in node.names
}


@pytest.mark.parametrize(("module", "name"), sorted(IMPORTS))
def test_what_a_benchmark_imports_exists(module, name):
    assert hasattr(importlib.__import__(module, fromlist=[name]), name)
