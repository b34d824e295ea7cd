"""A problem's parameters: listing them, catching misspelt ones, and building the problem again with others."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import Any, TypeVar, cast

import numpy as np

from sddenet.support import checks
from sddenet.support.errors import blaming
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import ordered
from sddenet.tracing.terms import Expression

from .problem import Statement
from .synonyms import contradicts_grid, stands_for

GENERATED = "__repr__", "__eq__", "__hash__"  # a dataclass's, which read every field
Stated = TypeVar("Stated", bound=Statement)
Convert = Callable[[str, Any, Any], Any]  # (a name, its new value, an example of its kind) -> the value to use


def _owners(problem: Statement) -> list[Any]:
    """The user's own classes, from the most general on, and then the instance."""
    ours = object, Statement, *Statement.__subclasses__()
    return [*(kind for kind in reversed(type(problem).__mro__) if kind not in ours), problem]


def parameters(problem: Statement) -> dict[str, Any]:
    """A problem's public data: its dataclass fields, and the attributes of it and its classes."""
    names = [field.name for field in dataclasses.fields(problem)] if dataclasses.is_dataclass(problem) else []
    for owner in _owners(problem):
        for name, value in vars(owner).items():
            is_method = hasattr(value, "__get__") or (name in problem._methods and (callable(value) or value is None))
            if not name.startswith("_") and not is_method:
                names.append(name)
    return {name: getattr(problem, name) for name in names}


def constructor_arguments(kind: type) -> dict[str, inspect.Parameter]:
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {name: item for name, item in inspect.signature(kind).parameters.items() if item.kind in named}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Traced) and isinstance(b, Traced):
        return Expression(tuple(ordered([a.node]))).same(Expression(tuple(ordered([b.node]))))
    with suppress(ValueError, TypeError):
        return a is b or np.array_equal(a, b)
    return False


def _made(kind: type[Stated], arguments: dict[str, Any], attributes: dict[str, Any]) -> Stated:
    """The constructor sees the `attributes` in place of the class's own."""
    if not attributes:
        return kind(**arguments)
    problem = kind.__new__(kind)
    vars(problem).update(attributes)
    kind.__init__(problem, **arguments)
    return problem


def _reconstructed(source: Stated, values: dict[str, Any], attributes: dict[str, Any]) -> Stated | None:
    """A new instance with these constructor arguments changed, or None if the old ones cannot be read off `source`."""
    kind, names = type(source), constructor_arguments(type(source))
    if not all(hasattr(source, name) for name in names):
        return None
    current = {name: getattr(source, name) for name in names}
    fresh = kind(**current)
    if not all(_same(getattr(fresh, name), value) for name, value in current.items()):
        return None
    problem = _made(kind, current | values, attributes)
    for name, value in vars(source).items():  # keep what was set after it was made
        derived = name in vars(fresh) and (name.startswith("_") or _same(value, vars(fresh)[name]))
        if not derived and not isinstance(getattr(kind, name, None), cached_property):
            vars(problem)[name] = value
    return problem


def rebuilt(source: Stated | type[Stated], values: dict[str, Any], convert: Convert = lambda n, v, e: v) -> Stated:
    """A problem like `source`, an instance or a class, with new values.

    They go through the constructor where it takes them, so that whatever it derives from them follows.
    """
    kind = source if isinstance(source, type) else type(source)
    arguments = constructor_arguments(kind)
    given = {name: convert(name, values[name], getattr(source, name, None)) for name in values.keys() & arguments}
    stated = [name for name in values.keys() - arguments if not hasattr(getattr(kind, name, property), "__get__")]
    early = {name: convert(name, values[name], getattr(source, name)) for name in stated}
    with blaming(kind):
        if isinstance(source, type):
            built: Stated | None = _made(kind, given, early)
        else:
            built = _reconstructed(source, given, early) if given or early else None
    problem = built or cast(Stated, copy.copy(source))
    for name in sorted(values.keys() - (arguments if built else ())):
        if isinstance(getattr(kind, name, None), property):
            raise ValueError(f"{kind.__name__} derives {name} from other parameters. Change one of those.")
        checks.choice("parameter", name, list(dict.fromkeys([*arguments, *parameters(problem), *kind._settings])))
        object.__setattr__(problem, name, convert(name, values[name], getattr(problem, name, None)))
        for cached in [key for key in vars(problem) if isinstance(getattr(kind, key, None), cached_property)]:
            del vars(problem)[cached]
    return problem


def _attributes_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _attributes_read(inner)


def _code(member: Any) -> CodeType | None:
    """Of a method or a property, under any decorators."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return getattr(inspect.unwrap(function), "__code__", None)


def own_members(problem: Statement) -> dict[str, Any]:
    return {name: value for owner in _owners(problem) for name, value in vars(owner).items()}


def names_read(problem: Statement, methods: Iterable[str] | None = None) -> set[str]:
    """The attributes that these methods of the user's read, or else any of them, with the helpers that they call."""
    own = {name: value for name, value in own_members(problem).items() if name not in GENERATED}
    waiting, found = list(own if methods is None else methods), set[str]()
    while waiting:
        member = own.pop(waiting.pop(), None)
        if hasattr(member, "__get__") and (code := _code(member)):
            read = set(_attributes_read(code))
            found |= read
            waiting += read
    return found


def check_spelling(problem: Statement, base: type[Statement]) -> None:
    """Refuse a near miss of a member, such as `difusion`, or another word for it, such as `x0`, if nothing reads it."""
    own, methods, settings = own_members(problem), base._methods, base._settings
    for name, value in own.items():
        if name.startswith("_") or hasattr(base, name) or name in settings + methods:
            continue
        unset = [known for known in (methods if callable(value) else settings) if known not in own]
        meant = difflib.get_close_matches(name.lower(), unset, n=1, cutoff=0.82)
        meant += [known for known in ("running", "terminal") if known in unset and name.startswith(known)]
        if meant and name not in names_read(problem):
            code = _code(value)
            place = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
            raise ValueError(
                f"{place}{type(problem).__name__} defines `{name}` but not `{meant[0]}`. "
                f"Rename it to `{meant[0]}`, or to `_{name}` if it is something of your own."
            )
        # A class's `dt` is held to the class's grid, as an instance may be given another.
        declared = getattr(type(problem), name, None)
        holder = type(problem) if declared is value else None if declared is None else problem
        remedy = stands_for(name, value, [known for known in methods + settings if known not in own])
        if (remedy := remedy or contradicts_grid(name, value, holder)) and name not in names_read(problem):
            raise ValueError(
                f"{type(problem).__name__} defines `{name}`, which nothing reads. "
                f"{remedy}, or rename it to `_{name}` if it is something of your own."
            )
