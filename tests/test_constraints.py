"""``make test-oldest`` runs on exactly the floors that the package declares, and ``make test`` within its bounds."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def unfolded(lines):
    """The requirements, with each of the package's own extras replaced by what it holds."""
    for requirement in map(Requirement, lines):
        if requirement.name != PROJECT["name"]:
            yield requirement
            continue
        for extra in sorted(requirement.extras):
            yield from unfolded(PROJECT["optional-dependencies"][extra])


def required(extra):
    return list(unfolded(PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]))


def pinned(requirement, file):
    """Each version that the file gives it. There may be one for each platform."""
    lines = (ROOT / "constraints" / file).read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    own = [pin for pin in pins if pin.name == canonicalize_name(requirement.name)]
    return [Version(clause.version) for pin in own for clause in pin.specifier]


@pytest.mark.parametrize("requirement", required("test"), ids=lambda requirement: requirement.name)
def test_the_oldest_pin_is_the_floor(requirement):
    floors = [Version(clause.version) for clause in requirement.specifier if clause.operator == ">="]
    assert len(floors) == 1, "Give it a floor in pyproject.toml."
    assert pinned(requirement, "oldest.txt") == floors, "Run make constraints, or name a floor that is a release."


@pytest.mark.parametrize("requirement", required("dev"), ids=lambda requirement: requirement.name)
def test_the_newest_pin_is_allowed(requirement):
    versions = pinned(requirement, "newest.txt")
    assert versions and all(version in requirement.specifier for version in versions), "Run make constraints."


def test_every_extra_for_users_is_tested():
    extras = set(PROJECT["optional-dependencies"]) - {"dev", "benchmarks"}
    assert {str(each) for extra in extras for each in required(extra)} == set(map(str, required("test")))


def test_the_oldest_python_is_the_floor():
    assert f"\nOLDEST := {PROJECT['requires-python'].removeprefix('>=')}\n" in (ROOT / "Makefile").read_text()
