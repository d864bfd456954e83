"""Imports point down the layout, with no circle, and each idea has its one place."""

import ast
import functools
import graphlib
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_extend as lx
from lightning_extend.fitting.classes.learner import ClassLearner
from tests import tiny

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


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def import_graph(files):
    """Every import counts, also inside a function or under ``TYPE_CHECKING``."""
    names = set(map(name_of, files))

    def file_of(imported):
        return imported if imported in names else imported.rpartition(".")[0]

    return {name_of(path): {file_of(name) for name in imports(path)} & names for path in files}


def test_no_files_import_each_other_in_a_circle():
    assert circle_in(import_graph(FILES)) is None


@pytest.mark.parametrize("way_back", ["if TYPE_CHECKING:\n    from .a import A", "def f():\n    from . import a"])
def test_a_hidden_circle_would_be_found(way_back, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "PACKAGE", tmp_path)
    (tmp_path / "a.py").write_text("from .b import B")
    (tmp_path / "b.py").write_text(way_back)
    assert circle_in(import_graph(sorted(tmp_path.glob("*.py")))) is not None


def test_no_two_files_call_each_other_on_the_way_from_the_loader_to_the_solver():
    calls, files = set(), {str(path): str(path.relative_to(PACKAGE)) for path in FILES}

    def note(frame, event, argument):
        # A generator that is resumed hands over its next item. That is a return, though Python reports a call.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls.add((files.get(frame.f_back.f_code.co_filename), files.get(frame.f_code.co_filename)))

    def solve(learner, batches):
        sys.setprofile(note)
        try:
            real_solve(learner, batches)
        finally:
            sys.setprofile(None)

    real_solve = ClassLearner.solve
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClassLearner, "solve", solve)
        tiny.trainer().fit(lx.AddClasses(tiny.mlp().eval(), ["d"]), tiny.loader(*tiny.blobs(80, 4)))
    calls = {(caller, called) for caller, called in calls if caller and called and caller != called}
    assert ("fitting/classes/solving.py", "solvers/softmax.py") in calls
    assert sorted(pair for pair in calls if pair[::-1] in calls) == []


def test_only_the_runtime_and_the_modules_see_the_lightning_module():
    for path in (PACKAGE / "fitting").rglob("*.py"):
        assert not re.search(r"\bLightningModule\b[,:)\n]|\.lightning_module\b", path.read_text()), path


@functools.cache
def own_private_names():
    """Those that the package defines, as methods or on ``self``."""
    names = {"_replace", "_asdict", "_fields"}  # A named tuple's are public.
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and path.name != "torch_internals.py":
                names.add(node.name)
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return names


def private_attributes(path):
    attributes = {node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
    return {name for name in attributes if re.fullmatch(r"_[a-z]\w*", name)} - own_private_names()


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_private_names_of_other_libraries_stay_in_two_files(path):
    # The command subclasses LightningCLI, whose methods are its own.
    if not str(path.relative_to(PACKAGE)).startswith(("runtime/internals.py", "torch_internals.py", "cli/")):
        assert private_attributes(path) == set()
        assert [name for name in imports(path) if re.search(r"^(torch|lightning)\..*\b_[a-zA-Z]", name)] == []
    assert not re.search(r"suppress\((Base)?Exception", path.read_text())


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
