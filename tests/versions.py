"""What differs between the oldest and the newest libraries that the tests run on."""

import sys
from importlib import import_module

import pytest
import torch
from sklearn.linear_model import LogisticRegression

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
# An older torch compiles an extended model too, but in several graphs.
COMPILES_ONE_GRAPH = torch.__version__ >= "2.13"


def import_onnxruntime():
    """Skips the rest of a test, but only on a Python for which the ``all`` extra leaves ONNX out."""
    return pytest.importorskip("onnxruntime") if sys.version_info >= (3, 15) else import_module("onnxruntime")


def logistic_regression(alpha, **options):
    """scikit-learn 1.10 takes the penalty as ``alpha``, and earlier releases take its inverse."""
    if "alpha" in LogisticRegression().get_params():
        return LogisticRegression(alpha=alpha, **options)
    return LogisticRegression(C=1 / alpha, **options)
