import pytest

from tests import tiny


@pytest.fixture
def base():
    """In this folder the base has had a shorter training."""
    return tiny.trained_mlp(steps=20)
