"""The findings that are built on the metrics."""

import torch

from lightning_extend.analysis.cannibalisation import CannibalisationResult
from lightning_extend.analysis.drift import DriftResult
from lightning_extend.metrics import Cannibalisation, LogitDrift


def moved_by(change):
    metric, old = LogitDrift(3), torch.randn(4, 3)
    metric.update(old + change, old)
    return metric


def test_the_verdict_names_what_was_watched():
    assert DriftResult({"": moved_by(0)}).verdict().startswith("The old outputs are bit for bit the same")
    for change in (0, 1, torch.nan):
        verdict = DriftResult({"": moved_by(change)}, watched=["backbone"]).verdict()
        assert "'backbone'" in verdict and "old outputs" not in verdict


def test_the_verdict_names_the_parts_that_moved():
    verdict = DriftResult({"colour": moved_by(0), "size": moved_by(1000), "age": moved_by(torch.nan)}).verdict()
    assert "'size', 'age' (2 of 3 parts)" in verdict and "colour" not in verdict


def test_no_rows_are_no_finding():
    assert "untested" in DriftResult({"": LogitDrift(3)}).verdict()


def test_the_table_says_which_new_class_took_each_old_one():
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 3])
    predicted = torch.tensor([4, 4, 3, 0, 1, 1, 3])
    metric = Cannibalisation(3, 2)
    metric.update(torch.eye(5)[predicted], labels)
    rows = CannibalisationResult(metric, list("abcxy")).to_dict()["table"]
    shown = [[row[column] for column in ("class", "kind", "lost", "mostly to", "to x", "to y")] for row in rows]
    assert shown == [
        ["x", "new", None, None, None, None],
        ["y", "new, untested", None, None, None, None],
        ["a", "old", 0.75, "y", 0.25, 0.5],
        ["b", "old", 0, None, 0, 0],
        ["c", "old, untested", None, None, None, None],
    ]
