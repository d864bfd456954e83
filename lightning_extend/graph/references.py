"""What a Python object refers to, through closures, default arguments and globals as well as attributes."""

import dis
import gc
import logging
import site
import sysconfig
import weakref
from collections.abc import Iterator
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ..torch_internals import without_compilation

# The search ends at these. Some hold nothing, and through the others it would reach the whole program.
LEAVES = (str, bytes, int, float, type(None), Tensor, type, ModuleType, FrameType, logging.Logger)
CONTAINERS = (dict, list, tuple, set, frozenset)
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def reachable(start: Any, skipped: set[int]) -> Iterator[tuple[Any, bool]]:
    """Each object that ``start`` leads to, itself included, and whether the way there goes through a global.

    It passes over the objects whose ids are in ``skipped``. Beyond a global it enters only containers and callables:
    that a function reads a program's settings does not mean that it uses all that they refer to.
    """
    seen: set[int] = set()
    held: list[Any] = [start]
    named: list[Any] = []  # what globals lead to, which comes last
    while held or named:
        is_global = not held
        value = named.pop() if is_global else held.pop()
        if id(value) in seen or id(value) in skipped:
            continue
        seen.add(id(value))
        yield value, is_global
        if not is_global:
            held += _held_by(value)
        elif callable(value) or isinstance(value, CONTAINERS):
            named += _held_by(value)
        if isinstance(value, FunctionType):
            named += globals_used(value).values()


def globals_used(function: FunctionType) -> dict[str, Any]:
    """The globals that a function of the user's reads. An installed library's cannot name the user's model."""
    if _is_installed(function):
        return {}
    names = _global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def filled(cell: CellType) -> bool:
    """A cell is empty if the variable that it stands for was deleted, or never set."""
    return cell != CellType()


def forward_methods(kind: type) -> Iterator[FunctionType]:
    """The user's methods that a call of this class's instances may run: ``forward``, and those that it names."""
    waiting, seen = ["forward", "__call__"], set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        for owner in kind.__mro__:
            for method in _functions_in(vars(owner).get(name)):
                if not _is_installed(method):
                    waiting += [used for code in _with_nested(method.__code__) for used in code.co_names]
                    yield method


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """A class member's function, and those that it decorates."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    while isinstance(member, FunctionType):
        yield member
        member = vars(member).get("__wrapped__")


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, LEAVES):
        return []
    if isinstance(value, weakref.ref):
        return [value()]
    if not isinstance(value, FunctionType):
        return gc.get_referents(value)
    if without_compilation(value) is not value:
        return [without_compilation(value)]
    captured = [cell.cell_contents for cell in value.__closure__ or () if filled(cell)]
    return [*captured, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]


def _is_installed(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(LIBRARY_FOLDERS)


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> set[str]:
    instructions = (instruction for part in _with_nested(code) for instruction in dis.get_instructions(part))
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
