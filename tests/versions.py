"""What differs between the oldest and the newest libraries that the tests run on."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")


def logistic_regression(alpha, **options):
    """scikit-learn 1.10 takes the penalty as ``alpha``, and earlier releases take its inverse."""
    if "alpha" in LogisticRegression().get_params():
        return LogisticRegression(alpha=alpha, **options)
    return LogisticRegression(C=1 / alpha, **options)
