"""The values of a typed table, as the text that a CSV file would hold for them."""

import datetime
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

from ..errors import ExtendError, listing
from .sources import is_a
from .tables import MAX_CELL_CHARACTERS

LARGEST_EXACT_FLOAT = 2**53


def native(value: Any) -> Any:
    """The Python value for one of numpy's, with None for any that is missing."""
    if is_a(value, "numpy", "generic") or is_a(value, "numpy", "ndarray"):
        value = value.tolist()
    if is_a(value, "pandas.api.typing", "NAType") or is_a(value, "pandas.api.typing", "NaTType"):
        return None
    if isinstance(value, list | tuple):
        return [native(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def cell_text(value: Any, takes_list: bool = False) -> str:
    """A message from here continues a sentence that names the row and the column."""
    if value is None:
        return ""
    if isinstance(value, str):
        return _checked(value.strip())
    if isinstance(value, float) and value.is_integer() and abs(value) < LARGEST_EXACT_FLOAT:
        return str(int(value))  # One missing value turns a column of whole numbers into floats.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and value.tzinfo is None:
        return str(value.date())  # Excel and pandas keep a date as its midnight.
    if isinstance(value, int | float | Decimal | UUID | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, list) and takes_list:
        if None in value:
            raise ExtendError("lists a missing label. Take it out, or give each class a column.")
        names = [cell_text(item) for item in value]
        if barred := [name for name in names if "|" in name]:
            raise ExtendError(f"lists {listing(barred)}, but a bar separates labels. List each label by itself.")
        return "|".join(names)
    raise ExtendError(f"holds a value of the type {type(value).__name__}. Convert the column to text or numbers.")


def _checked(text: str) -> str:
    if len(text) > MAX_CELL_CHARACTERS:
        raise ExtendError(f"is over the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ExtendError("holds half of a character, as when a text is cut inside an emoji. Remove it.") from None
    return text


def are_flags(cells: Sequence[str]) -> bool:
    """Whether each list has a 0 or 1 for every class. Read as ids, those would name the first two classes."""
    lists = [cell.split("|") for cell in set(cells) if cell]
    lengths = {len(items) for items in lists}
    return len(lengths) == 1 and lengths != {1} and all(set(items) <= {"0", "1"} for items in lists)
