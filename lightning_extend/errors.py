"""The errors that this package raises."""

import difflib
from collections.abc import Iterable
from typing import get_args


class ExtendError(ValueError):
    """The model, data, file or setting cannot do what was asked. The message names the cause and the remedy."""


class OutputMovedError(ExtendError):
    """Something that the old outputs depend on has changed, or a setting would change it."""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message, cut short if there are many."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def nearest(name: str, names: Iterable[str]) -> str:
    """The known names most like a mistyped one."""
    return listing(difflib.get_close_matches(name, list(names), n=5, cutoff=0))


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuses a value that the ``Literal`` type ``choices`` does not list."""
    if value not in get_args(choices):
        raise ExtendError(f"{name}={value!r} is unknown. Choose one of {listing(get_args(choices))}.")
