"""The manual's Python blocks run, in order, one namespace per page."""

import re
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_code_runs(page):
    import wandb

    # What the pages take as given: a trained three-class base, and loaders of those classes and a fourth.
    given = {name: tiny.loader(*tiny.blobs(1200, 4, seed=seed)) for seed, name in enumerate(["train", "val", "test"])}
    given |= {"base": tiny.trained_mlp(), "x": tiny.blobs(8, 4)[0], "__name__": "__docs__"}
    try:
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), given)
    finally:
        wandb.finish()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
