"""Holding a traced method to what it returns on real arrays, and finding the line where the two part."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import is_users, location

from .array import Traced, lift
from .graph import Node
from .interpret import Leaves, rounding, values
from .parameters import is_parametric
from .recording import in_library, on_one_path, recording
from .trace import record

AGREEMENT = 1e-9  # relative; beyond it, the rounding is worked out
MOST_LINES = 5_000  # that are followed in search of the cause
REMEDY = (
    "Write it another way. The usual causes are a test of an array's type, an array of integers, an np.matrix, "
    "and an array that is changed in place and then read under another name."
)


class Point(NamedTuple):
    """One call of a method, both ways. `k` is the row of the graph's tables."""

    k: int
    leaves: Leaves
    real: Callable[[], Any]
    traced: Callable[[], Any]


class _Line(NamedTuple):
    """A line that has run, and the numbers or arrays that its function then held."""

    file: str
    number: int
    function: str
    held: dict[str, Node]


def _mismatch(node: Node, real: Array, point: Point) -> tuple[float, float] | None:
    """A real value and the graph's, if rounding cannot explain their difference."""
    traced = values(node, point.k, point.leaves)
    if len(traced) != len(real):
        return None
    error = abs(real - traced)
    wrong = np.where(np.isfinite(real), ~(error <= AGREEMENT * abs(real)), np.isfinite(traced))
    if wrong.any():
        allowed = rounding(node, point.k, point.leaves)
        wrong &= ~(error <= allowed) & np.isfinite(allowed)
    return (real[wrong][0], traced[wrong][0]) if wrong.any() else None


def _lines(call: Callable[[], Any]) -> list[_Line]:
    """The user's lines, in the order in which they end."""
    lines: list[_Line] = []
    running: dict[FrameType, int] = {}

    def follow(frame: FrameType, event: str, result: Any) -> Any:
        # Other libraries' code may run at any moment, as garbage is collected.
        if in_library(frame) or len(lines) > MOST_LINES or not is_users(frame.f_code.co_filename):
            return None
        if frame in running:
            held = {}
            for name, value in [*frame.f_locals.items(), ("return", result)]:
                if isinstance(value, Traced | np.ndarray | np.number | np.bool_ | int | float):
                    with suppress(TypeError, ValueError):
                        held[name] = lift(value).node
            lines.append(_Line(frame.f_code.co_filename, running[frame], frame.f_code.co_name, held))
        if event == "line":
            running[frame] = frame.f_lineno
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


def _parting(method: Any, point: Point) -> _Line | None:
    """The first line after which the two calls hold different values, or go different ways."""
    with recording(record(method, point.traced)[1]):
        traced_lines = _lines(point.traced)
    previous = None
    for real, traced in zip(_lines(point.real), traced_lines, strict=False):
        if real[:2] != traced[:2]:
            break
        previous = real
        for name in real.held.keys() & traced.held.keys():
            if real.held[name].fixed and _mismatch(traced.held[name], real.held[name].detail[0], point):
                return real
    return previous


def verify(method: Any, node: Node, point: Point) -> None:
    """Refuse the method if its graph, `node`, differs from its result on real arrays."""
    with np.errstate(all="ignore"), on_one_path():
        try:
            real = lift(point.real()).node
        except Exception:  # some code runs only on recording arrays, such as `y[0] = x` with one state
            return
        if not (real.fixed or is_parametric(real)):
            return
        if not (mismatch := _mismatch(node, values(real, 0, point.leaves), point)):
            return
        place, text = location(method)
        with suppress(Exception):  # the refusal stands without its line
            if line := _parting(method, point):
                place = f"{line.file}, line {line.number}, in {line.function}"
                text = linecache.getline(line.file, line.number).strip()
    raise ValueError(
        f"{place}: this cannot be recorded as NumPy computes it. In a trial, {getattr(method, '__name__', 'it')} gave "
        f"{mismatch[0]:.8g} on real arrays and {mismatch[1]:.8g} on recording ones. {REMEDY}"
        + (f"\n    {text}" if text else "")
    )


def verify_on(method: Any, call: Callable[..., Any], arguments: Sequence[Array]) -> None:
    """Trace `call` and verify it at these arguments, for a method that reads no past."""

    def traced() -> Any:
        return call(*(Traced(Node("input", np.size(a), (), i), np.shape(a)) for i, a in enumerate(arguments)))

    def real() -> Any:
        return call(*(np.array(a, float)[()] for a in arguments))

    verify(method, record(method, traced)[0][-1], Point(0, lambda node: arguments[node.detail], real, traced))
