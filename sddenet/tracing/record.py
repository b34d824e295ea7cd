"""Running a user's methods on traced arrays, once for each time of the grid.

`t` is an ordinary number, so anything at all may be done with it. Every call must record the same
operations; the constants that differ from call to call become tables.
"""

from __future__ import annotations

import dataclasses
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..past import Past, Term
from . import functions  # noqa: F401  (it registers the supported functions)
from .array import Traced, lift
from .graph import Graph, Node, next_serial, ordered

_PACKAGE = Path(__file__).parents[1], Path(__file__).parents[2] / "cli"  # the second in a checkout
_LIBRARIES = (str(Path(np.__file__).parents[1]), sysconfig.get_path("stdlib"), "<")
NO_CURRENT_CONTROL = (
    "a policy or an observation cannot read the current control, which is not chosen yet. "
    "Read its past, such as u.lag(h) for the previous step."
)


class Signal(Past, Traced):
    """x or u. Without a `current` node, only its past can be read."""

    writable = False

    def __init__(self, signal: str, width: int, h: float, current: Node | None, kernels: dict[Any, Any]) -> None:
        Traced.__init__(self, current or Node("input", width), (width,))
        self.signal, self.h, self.kernels, self._has_current = signal, h, kernels, current is not None

    @property
    def node(self) -> Node:
        if not self._has_current:
            raise ValueError(NO_CURRENT_CONTROL)
        return self._node

    def _read(self, term: Term) -> Traced:
        if term == Term("u", "lag", 0):
            return self.copy()
        size = term.size(self.size)
        return Traced(Node("term", size, (), term), (size,))


def _is_users(filename: str) -> bool:
    if filename.startswith(("<stdin", "<string", "<ipython", "<python-input")):
        return True
    return not filename.startswith(_LIBRARIES) and not any(Path(filename).is_relative_to(own) for own in _PACKAGE)


def _location(method: Any, error: BaseException | None = None) -> tuple[str, str]:
    """The user's innermost line in a traceback, or else the method's first, and its text."""
    name, code = getattr(method, "__name__", str(method)), getattr(method, "__code__", None)
    frames = traceback.extract_tb(error.__traceback__) if error else []
    frames = [f for f in frames if _is_users(f.filename) or (code and f.filename == code.co_filename)]
    if frames:
        return f"{frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}", frames[-1].line or ""
    return (f"{code.co_filename}, line {code.co_firstlineno}, in {name}" if code else name), ""


@contextmanager
def blaming(method: Any) -> Iterator[None]:
    """Report whatever goes wrong in a user's method as a ValueError or TypeError at their own line."""
    try:
        with np.errstate(all="ignore"):  # as in the unused branch of a `where`
            yield
    except Exception as error:
        if hasattr(error, "blamed"):  # by a method that this one called
            raise
        place, text = _location(method, error)
        hidden = error.__cause__ if "with a sequence" in str(error) else None  # NumPy wraps our own message
        cause = hidden or error
        message = str(cause) if isinstance(cause, ValueError | TypeError) else f"{type(cause).__name__}: {cause}"
        kind = TypeError if isinstance(cause, TypeError | AttributeError) else ValueError
        report: Any = kind(f"{place}: {message}" + (f"\n    {text}" if text else ""))
        report.blamed = True
        raise report from error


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


def record(method: Any, call: Callable[[float], Any], times: Sequence[float] | Array) -> Node:
    """The graph of `call(t)`, whose constants hold their values at every one of `times`."""

    def nodes_at(t: float) -> list[Node]:
        with blaming(method):
            start = next_serial()
            nodes = ordered([lift(call(t)).node])
            if any(node.serial < start and node.op != "constant" for node in nodes):
                raise ValueError(
                    "it uses a value of x or u that was kept from another call. "
                    "Read the past with x.lag, and share work through a helper method."
                )
            return nodes

    first = nodes_at(times[0])
    Graph(first[-1:], _location(method)[0])  # refuses a graph beyond the limits before it is recorded again
    changing: dict[Node, Any] = {}
    for k, t in enumerate([*times, times[0]][1:], 1):
        other = nodes_at(t)
        if difference := _difference(first, other):
            raise ValueError(f"{_location(method)[0]}: {difference} (t = {times[0]:g} and t = {t:g} differ).")
        for node, now in zip(first, other, strict=True):
            before, after = _numbers(node), _numbers(now)
            if before is None or before.tobytes() == after.tobytes():
                continue
            if k == len(times):
                raise ValueError(
                    f"{_location(method)[0]}: two calls with the same arguments gave different results. "
                    "Draw random numbers only in `history` and `noise`, and keep no state between calls."
                )
            if node not in changing:
                changing[node] = np.repeat(before, len(times), axis=0)
            changing[node][k] = after[0]
    for node, table in changing.items():
        node.detail = table if node.op == "constant" else dataclasses.replace(node.detail, weights=table)
    return first[-1]
