"""Refusing a parameter's value that a file would record and the problem would not use."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from sddenet.model.parameters import parameters

from .provenance import behave_alike, class_defaults, plain, typed_values
from .reach import attributes_read

Build = Callable[[dict[str, Any]], Any]  # from values to a problem or a PDE
_REPORTED = "state_names", "control_names", "exact"  # read by the library, beside the methods and the settings
_REFUSED = ValueError, TypeError, ArithmeticError


@functools.cache
def _class_formulas(kind: type) -> dict[str, set[str]]:
    """For each value in a class's body, the names that it is computed from, once, as the class is defined."""
    formulas: dict[str, set[str]] = {}
    with suppress(OSError, TypeError, SyntaxError):  # there is no source
        for line in ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body:  # type: ignore[attr-defined]
            if isinstance(line, ast.Assign | ast.AnnAssign) and line.value and not isinstance(line.value, ast.Lambda):
                names = [node for node in ast.walk(line) if isinstance(node, ast.Name)]
                read = {node.id for node in names if isinstance(node.ctx, ast.Load)} & formulas.keys()
                read = read.union(*(formulas[name] for name in read))
                formulas |= {node.id: read for node in names if isinstance(node.ctx, ast.Store)}
    return formulas


def _is_default(problem: Any, kind: type, name: str) -> bool:
    return name in vars(kind) and bool(plain(getattr(problem, name)) == plain(vars(kind)[name]))


def _require_fresh(problem: Any, name: str, given: Iterable[str]) -> None:
    """Refuse a new value that leaves behind another, which the class's body derives from it."""
    if plain(getattr(problem, name, None)) == plain(getattr(type(problem), name, None)):
        return
    for kind in type(problem).__mro__:
        if name in vars(kind) and not _is_default(problem, kind, name):
            left = parameters(problem).keys() - {*given, *(typed_values(problem) or ())}
            for derived, sources in _class_formulas(kind).items():
                if name in sources and derived in left and _is_default(problem, kind, derived):
                    raise ValueError(
                        f"Changing {name} has no effect on {derived}, which {kind.__name__} computes from it once, "
                        f"as the class is defined. Make {derived} a property, or give it a value too."
                    )


def _same(held: Any, value: Any) -> bool:
    """Whether a parameter is the given value, which may have been made a list of one, or text."""
    return plain(held) in (plain(value), [plain(value)], str(value))


def _is_read(problem: Any, name: str, value: Any) -> bool:
    """Whether the problem holds the value where its methods, or the library, read it."""
    read = attributes_read(problem, [*problem._methods, *problem._settings, *_REPORTED])
    return name in read and _same(getattr(problem, name, None), value)


def _acts(build: Build, others: dict[str, Any], name: str, values: list[Any]) -> bool:
    """Whether the values, and the one that they replace, do not all come to the same problem."""
    try:
        first = build(others | {name: values[0]})
        if not all(behave_alike(first, build(others | {name: value})) for value in values[1:]):
            return True
        try:
            without = build(others)
        except Exception:  # it has no default, and a user's function may say so in any way
            return len(values) == 1
        current = getattr(without, name, None), class_defaults(without).get(name)
        unchanged = len(values) == 1 and any(_same(held, values[0]) for held in current)
        return unchanged or not behave_alike(first, without)
    except _REFUSED:  # only the value makes the problem valid, or else its run will say what is wrong
        return True


def require_effects(build: Build, grid: Mapping[str, list[Any]], names: Iterable[str]) -> None:
    """Refuse any of the `names` that changes nothing anywhere on the grid.

    Only a name that no method reads directly costs a trace.
    """
    ends = [{name: values[end] for name, values in grid.items()} for end in (0, -1)]
    try:
        problems = [build(ends[0]), *([build(ends[1])] if ends[1] != ends[0] else [])]
    except _REFUSED:  # whoever builds it in earnest says why
        return
    for name in names:
        for problem in problems:
            _require_fresh(problem, name, grid)
        if _is_read(problems[0], name, grid[name][0]):
            continue
        rest = {other: values for other, values in grid.items() if other != name}
        points = (dict(zip(rest, values, strict=True)) for values in itertools.product(*rest.values()))
        if not any(_acts(build, others, name, grid[name]) for others in points):
            raise ValueError(
                f"Changing {name} has no effect on {type(problems[0]).__name__}: none of its methods uses the new "
                f"value. Read self.{name} in them, make whatever follows from it a property, or leave it out."
            )
