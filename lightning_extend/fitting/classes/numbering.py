"""Whether the labels number the old classes as the base does."""

from collections import Counter
from collections.abc import Sequence

from ...errors import ExtendError

FEWEST_ROWS = 8
AGREES = 0.5  # The least share of a label's rows that another numbering must explain.
MOST = 0.7  # The least share of the labels that it must explain so well.
BETTER = 5  # How many times as many rows it must explain as the given one does.
# Sorting a new name in among the old ones is so common a slip that less shows it, if the base is very sure.
SORTED_AGREES, SORTED_BETTER = 0.8, 1.7

Votes = Counter[tuple[int, int]]


def check_numbering(votes: Votes, rows: Sequence[int], names: Sequence[str], old: int) -> None:
    """Refuses labels that the base matches well under another numbering, and badly under the given one.

    Args:
        votes: For each label and old class, how many rows of the label the base clearly gives to the class.
        rows: How many rows of each label the base has scored.
    """
    match = _best_match(votes, rows)
    # Under a true numbering each label but the new classes' has an old class of its own. A weak base has no such thing.
    explained = sum(votes[pair] >= AGREES * rows[pair[0]] for pair in match.items())
    if explained < MOST * (sum(map(bool, rows)) - (len(rows) - old)):
        return
    moved, displaced = _changes(match, rows, old)
    # The row that suggested a match is left out, or any base would match labels that have one row each.
    judged = sum(rows[label] - 1 for label in moved)
    if judged < FEWEST_ROWS or not displaced:
        return
    renumbered = sum(votes[pair] - 1 for pair in moved.items()) / judged
    given = sum(votes[label, label] for label in displaced) / sum(rows[label] for label in displaced)
    targets = [match[label] for label in sorted(match)]
    as_if_sorted = targets == sorted(targets) and renumbered >= SORTED_AGREES
    if renumbered >= AGREES and renumbered >= (SORTED_BETTER if as_if_sorted else BETTER) * given:
        first = sorted(moved.items(), key=lambda pair: -votes[pair])[:3]
        found = ", ".join(f"the label {label} is its class {target} ({names[target]!r})" for label, target in first)
        raise ExtendError(
            f"The labels seem to follow another numbering than the base's: {found}. The base agrees with "
            f"{renumbered:.0%} of the rows that way, and with {given:.0%} as they are. Keep the base's ids for the old "
            f"classes, and number the new ones from {old} on. class_encode_column and LabelEncoder sort the names, "
            "so map the labels by name instead."
        )


def _best_match(votes: Votes, rows: Sequence[int]) -> dict[int, int]:
    """Pairs each label with at most one old class, the clearest pairs first. The given numbering has a head start."""

    def clearness(pair: tuple[int, int]) -> float:
        # A share, as a large new class would otherwise claim the old class that it resembles.
        return votes[pair] / (rows[pair[0]] + 1) * (SORTED_BETTER if pair[0] == pair[1] else 1)

    match: dict[int, int] = {}
    taken: set[int] = set()
    for label, target in sorted(sorted(votes), key=clearness, reverse=True):
        if label not in match and target not in taken:
            match[label] = target
            taken.add(target)
    return match


def _changes(match: dict[int, int], rows: Sequence[int], old: int) -> tuple[dict[int, int], list[int]]:
    """The labels that the match gives to another class, and the old labels that lose their own."""
    shown = [label for label in range(old) if rows[label]]
    displaced = [label for label in shown if match.get(label) != label]
    most_move = len(displaced) >= 2 and 2 * len(displaced) > len(shown)
    # A class that resembles an absent one is no sign of another numbering, unless most old classes do.
    moved = {
        label: target
        for label, target in match.items()
        if label != target and (rows[target] or (most_move and label < old))
    }
    return moved, [label for label in displaced if most_move or label in moved or label in moved.values()]
