"""Checking the class names that a user gives."""

from collections.abc import Sequence

from ...errors import ExtendError, nearest
from ...model.extended import ExtendedModel
from ...model.names import is_encoder, spellings


def name_old_classes(original: ExtendedModel, given: Sequence[str] | None) -> None:
    """Gives the base the user's names, which may end in those of its earlier additions. An encoder has none."""
    if given is None:
        if is_encoder(original.base):
            original.base_names = []
        return
    names, added = [str(name) for name in given], _added_names(original)
    if len(set(names)) < len(names) and names != original.class_names:
        twice = next(name for name in names if names.count(name) > 1)
        raise ExtendError(f"class_names lists {twice!r} twice. Give each class its own name.")
    if added and names[-len(added) :] == added:
        names = names[: -len(added)]
    original.base_names = names


def _added_names(original: ExtendedModel) -> list[str]:
    return [name for addition in original.additions for name in addition.class_names]


def check_new_names(original: ExtendedModel, new: Sequence[str]) -> None:
    old = original.class_names or _added_names(original)
    if isinstance(new, str) or not new or not all(isinstance(name, str) and name.strip() for name in new):
        raise ExtendError(f"The new classes must be a list of names, such as ['refund'], not {new!r}.")
    known = list(old)
    for name in new:
        for index, other in enumerate(known):
            if spellings(name, synonyms=False) & spellings(other, synonyms=index < len(old)):
                where = f"already the base's class {index}" if index < len(old) else "listed twice"
                raise ExtendError(f"The class {name!r} is {where} ({other!r}). Leave it out, or give it another name.")
        known.append(name)


def class_ids(wanted: Sequence[str | int], names: Sequence[str], argument: str) -> set[int]:
    ids: set[int] = set()
    for name in [wanted] if isinstance(wanted, str) else wanted:
        exact = [i for i, known in enumerate(names) if name in (i, known)]
        found = exact or [i for i, known in enumerate(names) if spellings(str(name), synonyms=False) & spellings(known)]
        if not found:
            raise ExtendError(f"{argument} lists {name!r}, an unknown class. Did you mean {nearest(str(name), names)}?")
        ids.update(found)
    return ids
