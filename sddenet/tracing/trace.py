"""Running a user's methods on traced arrays, once for each time of the grid.

`t` is an ordinary number, so anything at all may be done with it. Every call must record the same
operations; the constants that differ from call to call become tables.
"""

from __future__ import annotations

import dis
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from sddenet.support.checks import Array
from sddenet.support.errors import blaming, location

from . import functions  # noqa: F401  (it registers the supported functions)
from .array import lift
from .graph import Graph, Node, copied, next_serial, ordered
from .recording import Recording, recording
from .tables import Mismatch, Tabulator, changed, difference
from .terms import reads_control

BY_NAME = {"locals", "vars", "eval", "exec", "evaluate", "query", "f_locals"}  # what may read a caller's variables


def _recorded(method: Any, call: Callable[[], Any], state: Recording) -> list[Node]:
    with blaming(method), recording(state):
        start = next_serial()
        nodes = ordered([lift(call()).node])
        if any(node.serial < start and node.op in ("input", "term") for node in nodes):
            raise ValueError(
                "it uses a value of x or u that was kept from another call. "
                "Read the past with x.lag, and share work through a helper method."
            )
        return nodes


def _nodes(method: Any, call: Callable[[], Any], state: Recording) -> list[Node]:
    """A policy may use the current control in an expression of which it reads only the past."""
    try:
        return _recorded(method, call, state)
    except ValueError:
        if not state.asked_control:
            raise
        state.lending = True
        nodes = _recorded(method, call, state)
        if reads_control(nodes):
            raise
        return nodes


def record(method: Any, call: Callable[[], Any]) -> tuple[list[Node], Recording]:
    """The nodes of one call, and how it was made."""
    state = Recording(posing=True)
    try:
        nodes = _nodes(method, call, state)
    except (TypeError, ValueError):
        if not state.asked_type:
            raise
        state = Recording()  # its branch for plain numbers cannot be traced, and the general one may be
        nodes = _nodes(method, call, state)
    # A comparison hides the NaN in an updated plain array, so the call must not depend on what is left there.
    for filler in (math.inf, -math.inf) if state.updated_plain else ():
        other = _nodes(method, call, Recording(state.posing, filler))
        if not _same(nodes, other):
            _nodes(method, call, Recording(state.posing, refusing=True))
    return nodes, state


def _ignores_time(method: Any) -> bool:
    """Whether it is a Python function whose code never names its first argument, nor reads its variables by name."""
    function, position = (method.__func__, 1) if inspect.ismethod(method) else (method, 0)
    if not inspect.isfunction(function) or function.__code__.co_argcount <= position:
        return False
    code, named = function.__code__, set[Any]()
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.haslocal:  # one instruction may load two variables
            named.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return code.co_varnames[position] not in {*named, *code.co_cellvars} and BY_NAME.isdisjoint(code.co_names)


def _same(first: list[Node], other: list[Node]) -> bool:
    return not (difference(first, other) or any(map(changed, first, other)))


def trace(method: Any, call: Callable[[float], Any], times: Sequence[float] | Array) -> Node:
    """The graph of `call(t)`, whose constants hold their values at every one of `times`.

    `call` may depend on t only by passing it to `method` as the first argument.
    """

    def nodes_at(t: float) -> list[Node]:
        return record(method, lambda: call(t))[0]

    first, state = record(method, lambda: call(times[0]))
    place = location(method)[0]
    Graph(first[-1:], place)  # refuses a graph beyond the limits before it is recorded again
    if _ignores_time(method) and _same(first, nodes_at(times[-1])):
        return Tabulator(state.h, [0.0]).tabulate(copied(first), lambda t: first, [0.0])
    try:
        node = Tabulator(state.h, times).tabulate(copied(first), nodes_at, times)
        if not _same(first, nodes_at(times[0])):
            raise Mismatch(
                "two calls with the same arguments gave different results. "
                "Draw random numbers only in `history` and `noise`, and keep no state between calls."
            )
        return node
    except Mismatch as error:
        raise ValueError(f"{place}: {error}") from error.__cause__
