"""The package's logger, on which every fallback says what it gives up."""

import logging

logger = logging.getLogger("lightning_extend")


class Fallbacks:
    """Reports each thing that its owner gives up once, however often the cause recurs."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def give_up(self, what: str, reason: str) -> None:
        """``what`` is a noun phrase, such as "the cache of training rows", and ``reason`` a clause."""
        if what not in self._reported:
            self._reported.add(what)
            give_up(what, reason)


def give_up(what: str, reason: str) -> None:
    """For a decision that is made only once. At the level of a warning, so that it shows with no set-up."""
    logger.warning("Gave up %s, because %s.", what, reason)
