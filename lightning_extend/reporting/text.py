"""Names that are safe to print, and short enough to."""

import re
from collections import Counter
from collections.abc import Sequence

# Control characters, lone surrogates and the marks that reverse the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot steer a terminal or break a line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, width: int = 28) -> str:
    """A name that fits beside an axis or in a sentence."""
    text = printable(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def class_labels(names: Sequence[str] | None, count: int) -> list[str]:
    """``count`` distinct names. A class without one goes by its id; a name that repeats gets the id appended."""
    labels = [str(name) for name in (names or ())][:count]
    labels += [str(index) for index in range(len(labels), count)]
    seen = Counter(labels)
    return [f"{label} ({index})" if seen[label] > 1 else label for index, label in enumerate(labels)]
