"""compare.json, which remembers each extension that has failed its limits until that extension passes."""

from pathlib import Path
from typing import Any

from ..logs import give_up
from .outputs import read_json

COMPARISON = "compare.json"


def verdict(output: Path, extension: str | None, limits: dict[str, Any], failures: list[str]) -> dict[str, Any]:
    """The gate's keys in the next compare.json. A comparison of another model, or with no limits, clears nothing."""
    failed = read_json(output / COMPARISON).get("failed_extensions", {})
    if extension is not None and failures:
        failed[extension] = failures
    elif limits:
        failed.pop(extension, None)
    return {"limits": limits, "failures": failures, "failed_extensions": failed}


def failures_of(output: Path, extension: str) -> list[str]:
    """How the extension failed the last gate that it met."""
    comparison = read_json(output / COMPARISON)
    if comparison.get("failures") and "extension" not in comparison:
        give_up(f"the failed gate in {output / COMPARISON}", "it does not say which model failed. Run compare again")
    return comparison.get("failed_extensions", {}).get(extension, [])
