"""What differs between the oldest and the newest libraries that the tests run on."""

import sys
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from sklearn.linear_model import LogisticRegression

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
# An older torch compiles an extended model too, but in several graphs.
COMPILES_ONE_GRAPH = torch.__version__ >= "2.13"
# An older torch writes simple models to ONNX, but not every extension.
WRITES_ANY_ONNX = torch.__version__ >= "2.9"
SWITCHES_ATTENTION = Version(version("transformers")) >= Version("5")  # BERT obeys ``set_attn_implementation``.


def import_onnxruntime(any_extension=False):
    """Skips the rest of a test on too old a torch, or on a Python for which the ``all`` extra leaves ONNX out."""
    if any_extension and not WRITES_ANY_ONNX:
        pytest.skip("This torch cannot write every extension to ONNX.")
    return pytest.importorskip("onnxruntime") if sys.version_info >= (3, 15) else import_module("onnxruntime")


def logistic_regression(alpha, **options):
    """scikit-learn 1.10 takes the penalty as ``alpha``, and earlier releases take its inverse."""
    if "alpha" in LogisticRegression().get_params():
        return LogisticRegression(alpha=alpha, **options)
    return LogisticRegression(C=1 / alpha, **options)
