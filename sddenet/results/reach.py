"""What a problem's methods can read, found from their bytecode and without running them."""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from sddenet.support.errors import is_users

HASHED = 2**27  # numbers of one array, or bytes of one file. A longer array is thinned, and a longer file cut
_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_CONSTANT = "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"
_NAMING = *_ATTRIBUTE, *_CONSTANT, "IMPORT_FROM"  # text may be a key, or go to `getattr`
_WRAPPED = "__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords"
Place = tuple[int, str]  # an owner's id, and a name in it


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    inner = [step for item in code.co_consts if isinstance(item, CodeType) for step in _instructions(item)]
    return [*dis.get_instructions(code), *inner]


def _definitions(owner: Any, name: str) -> list[Any]:
    """The attribute as the object and each of its classes hold it, so that `super()` is covered."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    found = [held[name] for held in (getattr(owner, "__dict__", {}), *map(vars, classes)) if name in held]
    return [getattr(owner, name, None) if isinstance(item, MemberDescriptorType) else item for item in found]


def _own_attributes(member: Any) -> Iterator[str]:
    """The names that a method or a property reads from `self`."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    if isinstance(function, FunctionType) and (code := inspect.unwrap(function).__code__).co_argcount:
        for before, step in itertools.pairwise(_instructions(code)):
            pushed = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if step.opname in _ATTRIBUTE and before.opname not in _ATTRIBUTE and pushed == code.co_varnames[:1]:
                yield step.argval


def attributes_read(problem: object, members: list[str]) -> set[str]:
    """The `members`, and every `self.name` that they lead to without `super()`."""
    found, waiting = set(members), list(members)
    while waiting:
        new = {name for member in _definitions(problem, waiting.pop())[:1] for name in _own_attributes(member)} - found
        found |= new
        waiting += new
    return found


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _numbers(value: Any) -> np.ndarray | None:
    """As float32, so that other machines agree. None for whatever will not convert, in whichever way it refuses."""
    with suppress(Exception), np.errstate(over="ignore"):
        size = getattr(value, "size", 0)
        array = np.asarray(value[:: size // HASHED + 1] if isinstance(size, int) and size > HASHED else value)
        if array.size and array.dtype.kind in "biuf":
            return np.ascontiguousarray(array, np.float32)
    return None


class _Search:
    """From a method to the numbers in its code, globals, closures and objects, and so on through what it calls.

    Of an object it takes the attributes whose names occur in any of the code. It does not enter libraries.
    """

    def __init__(self, problem: object) -> None:
        self.own_package = {_package(type(problem))} - {"sddenet"}
        self.hashes: dict[Place, list[bytes]] = defaultdict(list)
        self.names: set[str] = set()
        self.objects: dict[int, tuple[Any, set[str]]] = {}  # each with the names that were looked up in it
        self.opened: dict[int, Any] = {}

    def _is_library(self, module: str, file: str | None) -> bool:
        return module.partition(".")[0] not in self.own_package and not (file and is_users(file))

    def _function(self, function: FunctionType) -> None:
        steps = _instructions(function.__code__)
        self.names |= {step.argval for step in steps if step.opname in _NAMING and isinstance(step.argval, str)}
        for step in steps:
            if step.opname == "LOAD_GLOBAL":
                self.visit((id(function.__globals__), step.argval), function.__globals__.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                self.visit((id(function), ""), sys.modules.get(step.argval))
            elif step.opname in _CONSTANT and not isinstance(step.argval, CodeType):
                self.visit((id(function), ""), step.argval)
        for default in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
            self.visit((id(function), "defaults"), default)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                self.visit((id(cell), ""), cell.cell_contents)

    def _parts(self, value: Any) -> list[Any]:
        """What a container or a wrapper holds. Of a dictionary of settings, only the keys that the code names."""
        if isinstance(value, Mapping):
            return [value[key] for key in [key for key in value if key in self.names] or value]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, slice):  # a constant in some versions of Python, and its numbers in others
            return [value.start, value.stop, value.step]
        if isinstance(value, np.ndarray):
            return list(value.flat) if value.dtype == object else [value[name] for name in value.dtype.names or ()]
        if hasattr(type(value), "columns") and hasattr(type(value), "items"):  # a table that is not all numbers
            return [column for _, column in value.items()]
        if _package(type(value)) == "scipy":  # a distribution or an interpolant
            return [item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")]
        return [getattr(value, name, None) for name in _WRAPPED if _definitions(value, name)]

    def visit(self, place: Place, value: Any) -> None:
        is_data = isinstance(value, Real | list | tuple) or hasattr(type(value), "__array__")
        if is_data and (numbers := _numbers(value)) is not None:
            self.hashes[place].append(hashlib.sha256(numbers.data).digest())
        elif isinstance(value, str | os.PathLike):
            if os.path.isfile(value):
                with suppress(OSError), open(value, "rb") as stream:
                    self.hashes[place].append(hashlib.sha256(stream.read(HASHED)).digest())
        elif value is not None and id(value) not in self.opened:
            self.opened[id(value)] = value
            if isinstance(value, ModuleType) and self._is_library(value.__name__, getattr(value, "__file__", None)):
                return
            if isinstance(value, FunctionType) and not self._is_library(_package(value), value.__code__.co_filename):
                self._function(value)
            if hasattr(value, "__dict__") or hasattr(type(value), "__slots__"):
                self.objects[id(value)] = value, set()
            for part in [] if isinstance(value, type) else self._parts(value):
                self.visit(place, part)

    def run(self, problem: object, method: str) -> dict[Place, list[bytes]]:
        self.names |= {method, "__call__"}
        self.visit((0, ""), problem)
        while waiting := [entry for entry in self.objects.values() if self.names - entry[1]]:
            for owner, done in waiting:
                for name in sorted(self.names - done):
                    done.add(name)
                    for item in _definitions(owner, name):
                        self.visit((id(owner), name), item)
        return self.hashes


def data_read(problem: object, method: str) -> dict[Place, list[bytes]]:
    """Hashes of the numbers and files that a method can reach, by where each is held."""
    return _Search(problem).run(problem, method)
