"""Rewriting every delay term into what the kernels read: plain terms, look-ups and tracks.

A *track* holds the past values of an expression. Each step appends one, as it does the control, so a term
with the signal "u" reads a track as it would the control. With the signal "x" it reads it as a state one step late.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array

from .graph import Graph, Node, ordered
from .terms import FOREVER, Expression, Term


class Track(NamedTuple):
    node: Node  # lowered: what a step appends
    latest: Node  # not lowered: what the latest point holds at any step, such as those up to time 0


def _table(values: Any, matrix: bool = False) -> Node:
    """A constant from its (times, size) values, or from one number."""
    rows = np.atleast_2d(np.asarray(values, float))
    return Node("constant", rows.shape[1], (), rows, matrix)


def _spread(node: Node, size: int) -> Node:
    if node.size == size:
        return node
    return Node("sum", size, (node,), np.stack([np.arange(size), np.zeros(size, int)]))


def _operation(op: str, *args: Node) -> Node:
    """Elementwise. The kernel spreads a single constant by itself."""
    size = max(arg.size for arg in args)
    return Node(op, size, tuple(arg if arg.op == "constant" else _spread(arg, size) for arg in args))


def _combination(*parts: tuple[float, Node]) -> Node:
    products = [node if weight == 1 else _operation("multiply", node, _table(weight)) for weight, node in parts]
    total = products[0]
    for product in products[1:]:
        total = _operation("add", total, product)
    return total


def _retimed(table: Array, shift: int) -> Array:
    """The table, starting `shift` steps later. If its rows are then all alike, it keeps one."""
    if len(table) == 1:
        return table
    rows = table[np.clip(np.arange(shift, max(len(table), shift + 1)), 0, len(table) - 1)]
    return rows[:1] if np.all(rows == rows[0]) else rows


class _Context(NamedTuple):
    """How the nodes of one graph or expression enter the lowered graph."""

    first: int  # the step of the lowered tables' first rows
    shift: int  # from that of the tables as they are
    control: Node | None  # what the input "u" stands for, if not itself


class Lowering:
    """Lowers the graphs of one rollout, which share its `tracks`. Term.track counts them from 1.

    `applied` is the step's control, if that is not its input "u". Inside a term, "u" always means the applied control.
    """

    def __init__(self, h: float, applied: Node | None = None) -> None:
        self.h, self.tracks = h, list[Track]()
        self._keys: list[Term] = []
        self._sources: list[tuple[Expression, int, Node]] = []  # each is computed once in a graph
        self._step: dict[Node, Node] = {}  # the lowered nodes of graphs whose tables start at step 0
        self._applied: Node | None = None
        if applied:
            self._applied = self._nodes(ordered([applied]), _Context(0, 0, None), self._step)
            self._complete_tracks()

    def graph(self, graph: Graph, first: int = 0) -> Graph:
        """Its tables start at step 0, and the result's start at `first`. A plain graph is returned as it is."""
        if not first and all(term.plain for term in graph.terms):
            return graph
        lowered = {} if first else self._step
        self._nodes(graph.nodes, _Context(first, first, None), lowered)
        self._complete_tracks()
        return Graph([lowered[node] for node in graph.outputs], "A method with its delays")

    def _nodes(self, nodes: Sequence[Node], context: _Context, lowered: dict[Node, Node]) -> Node:
        """Adds to `lowered`, and returns the last."""
        for node in nodes:
            if node in lowered:
                continue
            if node.op == "term":
                lowered[node] = self._term(node.detail, node.size, context)
            elif node.op == "constant":
                lowered[node] = replace(node, detail=_retimed(node.detail, context.shift))
            elif node.op == "input" and node.detail == "u":
                lowered[node] = context.control or node
            else:
                lowered[node] = replace(node, args=tuple(lowered[arg] for arg in node.args))
        return lowered[nodes[-1]]

    def _expression(self, expression: Expression, first: int, shift: int) -> Node:
        return self._nodes(expression.nodes, _Context(first, shift, self._applied), {})

    def _current(self, term: Term, size: int, first: int) -> Node:
        """The value that the term's signal or source has at the step itself."""
        if term.source:
            for source, its_first, node in self._sources:
                if its_first == first and source.same(term.source):
                    return node
            node = self._expression(term.source, first, first - term.source.first)
            self._sources.append((term.source, first, node))
            return node
        if term.signal == "u":
            return self._applied or Node("input", size, (), "u")
        return Node("term", size, (), Term("x", "lag", 0))

    def _track(self, key: Term) -> int:
        """The number of the track that holds this lag of one step, or that carries this infinite memory."""
        if not any(key.same(known) for known in self._keys):
            self._keys.append(key)
        return next(number for number, known in enumerate(self._keys, 1) if key.same(known))

    def _stored(self, term: Term) -> int:
        """The track of the term's source, or 0 if it has none."""
        return self._track(Term(term.signal, "lag", 1, source=term.source)) if term.source else 0

    def _complete_tracks(self) -> None:
        """This waits until the applied control is lowered, as that may read the past of expressions that hold it."""
        while len(self.tracks) < len(self._keys):
            key = self._keys[len(self.tracks)]
            size = key.size(0)
            current, latest = self._current(key, size, 0), Node("term", size, (), key)
            if key.steps == FOREVER:
                fade, near, far = self._recursion(key)
                current = _combination((fade, self._carried(key, size)), (fade * near + far, current))
                if near:
                    now = Node("term", size, (), Term("x", "lag", 0, source=key.source))
                    latest = _combination((1.0, latest), (-near, now))
            self.tracks.append(Track(current, latest))

    def _lag(self, term: Term, steps: int, size: int, first: int) -> Node:
        if steps == 0:
            return self._current(term, size, first)
        return Node("term", size, (), Term("u" if term.source else term.signal, "lag", steps, track=self._stored(term)))

    def _term(self, term: Term, size: int, context: _Context) -> Node:
        first = context.first
        if term.weights is not None and len(term.weights) > 1:
            weights = _retimed(term.weights, context.shift)
            term = replace(term, weights=weights, first=first if len(weights) > 1 else 0)
        if term.plain:
            return Node("term", size, (), term)
        if term.delay:
            return self._moving_lag(term, self._expression(term.delay, first, context.shift), size, first)
        if term.kind == "lag":
            shares = (1 - term.short, term.steps), (term.short, term.steps - 1)
            return _combination(*((share, self._lag(term, steps, size, first)) for share, steps in shares if share))
        if term.kind == "weighted":
            return self._weighted(term, size, first)
        return self._endless(term, size, first) if term.steps == FOREVER else self._window(term, size, first)

    def _moving_lag(self, term: Term, delay: Node, size: int, first: int) -> Node:
        late = int(term.signal == "u" or term.source is not None)  # steps by which the latest stored point is
        age = _operation("maximum", _operation("subtract", delay, _table(late)), _table(0)) if late else delay
        reads = Term(term.signal, "lag", max(term.steps - late, 1), track=self._stored(term))
        stored = Node("lookup", size, (_spread(age, size),), reads)
        if term.nearest >= late:
            return stored
        share = _operation("maximum", _operation("subtract", _table(1), delay), _table(0))  # of the current value
        gap = _operation("subtract", self._current(term, size, first), stored)
        return _operation("add", stored, _operation("multiply", gap, share))

    def _weighted(self, term: Term, size: int, first: int) -> Node:
        assert term.source is not None and term.weights is not None
        stored = replace(term, signal="u", source=None, track=self._stored(term))
        if term.signal == "u":
            return Node("term", size, (), stored)
        current, newest = self._current(term, size, first), term.weights[:, 0]
        factor = _table(newest.reshape(len(newest), -1), newest.ndim > 1)
        if newest.ndim > 1:
            total = Node("matmul", size, (factor, current), (size, current.size, 1))
        else:
            total = _operation("multiply", current, factor)
        if term.steps == 0:
            return total
        return _operation("add", total, Node("term", size, (), replace(stored, weights=term.weights[:, 1:])))

    def _window(self, term: Term, size: int, first: int) -> Node:
        """The whole cells follow the kernel's recursion, and lags add the part of a cell that is left."""
        cells = term.steps - (term.short > 0)
        whole = Term(term.signal, "memory", cells, term.decay, term.quadrature, track=self._stored(term))
        if term.source is None or term.signal == "u" or cells == 0:
            parts = [(1.0, Node("term", size, (), whole))]
        else:  # the track is a step late, so it gives all cells but the newest
            fade, newest = term.recursion(self.h)
            parts = [(fade, Node("term", size, (), replace(whole, steps=cells - 1)))]
            parts += [(weight, self._lag(term, steps, size, first)) for steps, weight in enumerate(newest)]
        if term.short:
            rest, known = term.memory_weights(self.h, 0), whole.memory_weights(self.h, 0)
            rest[: len(known)] -= known
            late = int(term.signal == "u")
            parts += [(rest[j], self._lag(term, j + late, size, first)) for j in range(cells, len(rest))]
        return _combination(*parts)

    def _recursion(self, term: Term) -> tuple[float, float, float]:
        """A memory's factor in a step, and its weights on the current value and the one before."""
        fade, newest = term.recursion(self.h)
        return fade, newest[0] if term.signal == "x" else 0.0, newest[-1]

    def _carried(self, term: Term, size: int) -> Node:
        """All of an infinite memory but the current value's part."""
        return Node("term", size, (), Term("u", "lag", 1, track=self._track(term)))

    def _endless(self, term: Term, size: int, first: int) -> Node:
        near, carried = self._recursion(term)[1], self._carried(term, size)
        return _combination((1.0, carried), (near, self._current(term, size, first))) if near else carried
