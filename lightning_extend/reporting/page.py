"""Results as HTML: a self-contained page, or a fragment for a notebook."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from .figures import render
from .table import Showable, Status
from .text import printable

NOTEBOOK_ROWS = 2000  # a cell's output is saved in the notebook


def page(results: Sequence[Showable], facts: Sequence[str], notes: Sequence[tuple[Status, str, str]] = ()) -> str:
    """A page that loads nothing from elsewhere. ``notes`` are verdicts without a section: (status, title, text)."""
    script = _source("page.js")
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    sections = [_section(result) for result in results]
    return _template("page.html").render(sections=sections, facts=facts, notes=notes, script=script, allowed=allowed)


def fragment(result: Showable) -> str:
    return _template("fragment.html").render(section=_section(result, NOTEBOOK_ROWS))


def _section(result: Showable, limit: int | None = None) -> dict[str, Any]:
    whole, figure = result.table(), result.plot()
    table = whole.first(limit)
    return {
        "title": result.title,
        "status": result.status(),
        "verdict": result.verdict(),
        # As an image, an SVG can run no script.
        "figure": base64.b64encode(render(figure, "svg")).decode() if figure.axes else None,
        "columns": list(zip(table.columns, table.numeric(), strict=True)),
        "rows": [list(zip(*row, strict=True)) for row in zip(table.texts(), table.values(), strict=True)],
        "total": len(whole.rows),
        "folded": not table.brief,
    }


def _source(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.FunctionLoader(_source)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    return environment.get_template(name)
