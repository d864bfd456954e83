"""The shortest way to a base with one more class."""

import lightning_extend as lx
from tests import tiny


def add_class(base, train, val=None, trainer=None, **options):
    """A fitted ``AddClasses``. ``trainer`` holds the options of the Trainer."""
    module = lx.AddClasses(base, ["d"], **options)
    tiny.trainer(**trainer or {}).fit(module, train, val)
    return module
