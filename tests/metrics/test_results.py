"""The findings that are built on the metrics."""

import torch

from lightning_extend.analysis.drift import DriftResult
from lightning_extend.metrics import LogitDrift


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
