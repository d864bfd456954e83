"""An extension as JSON values, and back."""

import importlib
import json
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ExtendError, listing
from .extension import Extension

TRAINING_SETTINGS = ("lr", "decays")  # These may be set on an instance, as no score depends on them.


def describe(extension: Extension) -> dict[str, Any]:
    """Of an extension that has chosen its taps. Refuses one that the description would not bring back."""
    kind = type(extension)
    settings = {name: vars(extension)[name] for name in TRAINING_SETTINGS if name in vars(extension)}
    try:
        values = _as_json({"arguments": extension.arguments(), "plan": extension.plan, "settings": settings})
    except (AttributeError, TypeError) as error:
        raise ExtendError(
            f"{kind.__name__} cannot be saved ({error}). Keep each constructor argument in an attribute of the same "
            "name, and use only numbers, strings, lists and dicts."
        ) from error
    own, rebuilt = _plain_attributes(extension), _plain_attributes(kind(**values["arguments"]))
    lost = [name for name in own if name not in rebuilt or own[name] != rebuilt[name]]
    if lost:
        raise ExtendError(
            f"{kind.__name__} cannot be saved: its constructor's arguments do not bring back {listing(lost)}. "
            "Give such a value to the constructor, or keep it in self.plan."
        )
    return {"class": kind.__qualname__, "from": _home(kind)} | values


def construct(described: dict[str, Any]) -> Extension:
    """Only a subclass that the program has itself imported is built: a file never causes an import."""
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{file.name}")
    named = [kind for kind in _subclasses(Extension) if kind.__qualname__ == described["class"]]
    if not named:
        raise ExtendError(f"The extension {described['class']} of {described['from']} is unknown. Import it first.")
    # A script's classes are in __main__ while it trains, and in a module when another program imports it.
    kind = ([kind for kind in named if _home(kind) == described["from"]] or named)[-1]
    extension = kind(**described["arguments"])
    for name, value in described.get("settings", {}).items():
        if name in TRAINING_SETTINGS:
            setattr(extension, name, value)
    return extension


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _plain_attributes(extension: Extension) -> dict[str, Any]:
    """The numbers, strings and flags of an extension, on which its scores may depend."""
    exempt = (*TRAINING_SETTINGS, "training")
    attributes = vars(extension).items()
    return {name: x for name, x in attributes if isinstance(x, int | float | str) and name not in exempt}


def _home(kind: type) -> str:
    return "lightning_extend" if kind.__module__.startswith("lightning_extend.") else kind.__module__


def _subclasses(kind: type[Extension]) -> Iterator[type[Extension]]:
    for child in kind.__subclasses__():
        if (child.__module__, child.__name__) != (kind.__module__, kind.__name__):  # torch.export makes proxies.
            yield child
        yield from _subclasses(child)
