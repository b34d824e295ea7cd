"""Running a user's methods on traced arrays, once for each time of the grid.

`t` is an ordinary number, so anything at all may be done with it. Every call must record the same
operations; the constants that differ from call to call become tables.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import blaming, location

from . import functions  # noqa: F401  (it registers the supported functions)
from .array import lift
from .graph import Graph, Node, next_serial, ordered
from .recording import Recording, recording


def _numbers(node: Node) -> Any:
    return node.detail if node.op == "constant" else node.detail.weights if node.op == "term" else None


def _difference(first: list[Node], other: list[Node]) -> str | None:
    """What, apart from numbers, sets two recordings apart."""
    places, other_places = ({node: i for i, node in enumerate(nodes)} for nodes in (first, other))
    for a, b in zip(first, other, strict=False):
        if a.op == b.op == "term" and (a.detail.signal, a.size) == (b.detail.signal, b.size) and a.detail != b.detail:
            call = f"{a.detail.signal}.{a.detail.kind}"
            return f"its {call} depends on time. A delay, window or decay must be a fixed number"
        same = (a.op, a.size) == (b.op, b.size) and [places[n] for n in a.args] == [other_places[n] for n in b.args]
        if a.op == b.op == "term":
            same = same and a.detail == b.detail and np.shape(a.detail.weights) == np.shape(b.detail.weights)
        if not same or (a.op in ("view", "sum", "matmul", "input") and not np.array_equal(a.detail, b.detail)):
            break
    else:
        if len(first) == len(other):
            return None
    return "it takes different branches at different times. Choose between them with np.where(t < ..., a, b)"


def _changed(node: Node, now: Node) -> bool:
    before = _numbers(node)
    return before is not None and before.tobytes() != _numbers(now).tobytes()


def _nodes(method: Any, call: Callable[[], Any], state: Recording) -> list[Node]:
    with blaming(method), recording(state):
        start = next_serial()
        nodes = ordered([lift(call()).node])
        if any(node.serial < start and node.op != "constant" for node in nodes):
            raise ValueError(
                "it uses a value of x or u that was kept from another call. "
                "Read the past with x.lag, and share work through a helper method."
            )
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
        if _difference(nodes, other) or any(map(_changed, nodes, other)):
            _nodes(method, call, Recording(state.posing, refusing=True))
    return nodes, state


def trace(method: Any, call: Callable[[float], Any], times: Sequence[float] | Array) -> Node:
    """The graph of `call(t)`, whose constants hold their values at every one of `times`."""

    def nodes_at(t: float) -> list[Node]:
        return record(method, lambda: call(t))[0]

    first = nodes_at(times[0])
    Graph(first[-1:], location(method)[0])  # refuses a graph beyond the limits before it is recorded again
    changing: dict[Node, Any] = {}
    for k, t in enumerate([*times, times[0]][1:], 1):
        other = nodes_at(t)
        if difference := _difference(first, other):
            raise ValueError(f"{location(method)[0]}: {difference} (t = {times[0]:g} and t = {t:g} differ).")
        for node, now in zip(first, other, strict=True):
            if not _changed(node, now):
                continue
            if k == len(times):
                raise ValueError(
                    f"{location(method)[0]}: two calls with the same arguments gave different results. "
                    "Draw random numbers only in `history` and `noise`, and keep no state between calls."
                )
            if node not in changing:
                changing[node] = np.repeat(_numbers(node), len(times), axis=0)
            changing[node][k] = _numbers(now)[0]
    for node, table in changing.items():
        node.detail = table if node.op == "constant" else dataclasses.replace(node.detail, weights=table)
    return first[-1]
