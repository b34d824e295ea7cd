"""Joining the recordings of one method at many times into one graph, whose numbers are tables by step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.support import limits
from sddenet.support.checks import Array

from .graph import Node, copied
from .terms import FOREVER, Expression, Term

FADED = 30.0  # decay × time, beyond which an infinite memory has forgotten
Times = Sequence[float] | Array
BRANCHES = "it takes different branches at different times. Choose between arrays with np.where(t < ..., a, b)"


class Mismatch(ValueError):
    """Recordings that cannot be joined."""


def _term_difference(a: Term, b: Term) -> str | None:
    if a == b and a.weights is b.weights:
        return None

    def form(term: Term) -> tuple[Any, ...]:
        shape = () if term.weights is None else term.weights.shape[2:]
        return term.signal, term.kind, term.quadrature, term.steps == FOREVER, term.on_path, term.source is None, shape

    if form(a) != form(b):
        return BRANCHES
    if a.steps == FOREVER and a.decay != b.decay:
        return "the decay of an infinite memory depends on time. Make it a fixed number, or give a window"
    return None


def difference(first: Sequence[Node], other: Sequence[Node]) -> str | None:
    """What, apart from numbers, sets two recordings apart."""
    twins = dict(zip(first, other, strict=False))
    for a, b in twins.items():
        if a.op != b.op or a.size != b.size or tuple(map(twins.get, a.args)) != b.args:
            return BRANCHES
        if a.op in ("view", "matmul", "input", "parameter") and a.detail != b.detail:
            return BRANCHES
        if a.op == "sum" and not np.array_equal(a.detail, b.detail):
            return BRANCHES
        if a.op == "term" and (found := _term_difference(a.detail, b.detail)):
            return found
    return None if len(first) == len(other) else BRANCHES


def changed(node: Node, now: Node) -> bool:
    if node.op == "term":
        return not node.detail.same(now.detail)
    return node.op == "constant" and node.detail.tobytes() != now.detail.tobytes()


class _Recordings:
    """Calls that must all record what the `first` did. It keeps their terms."""

    def __init__(self, first: list[Node], time: float, nodes_at: Callable[[float], Sequence[Node]]) -> None:
        self.first, self.time, self._nodes_at = copied(first), time, nodes_at
        self._first_terms = [node.detail for node in first if node.op == "term"]
        self._terms = {time: self._first_terms}

    def nodes_at(self, t: float) -> Sequence[Node]:
        nodes = self._nodes_at(t)
        if found := difference(self.first, nodes):
            raise Mismatch(f"{found} (t = {self.time:g} and t = {t:g} differ).")
        pairs = zip(self._first_terms, (node.detail for node in nodes if node.op == "term"), strict=True)
        self._terms[t] = [usual if usual.same(term) else term for usual, term in pairs]
        return nodes

    def term(self, index: int) -> Callable[[float], Term]:
        def at(t: float) -> Term:
            if t not in self._terms:
                self.nodes_at(t)
            return self._terms[t][index]

        return at


def _nodes_of(expression: Expression | None) -> tuple[Node, ...]:
    assert expression is not None
    return expression.nodes


class Tabulator:
    """For a method that is called at these times of a grid whose step is h."""

    def __init__(self, h: float, times: Times) -> None:
        self.h, self.times = h, times

    def tabulate(self, first: list[Node], nodes_at: Callable[[float], Sequence[Node]], times: Times) -> Node:
        """Give `first`, which is the recording at the first of the times, the numbers of all. Returns its result."""
        recordings, tables = _Recordings(first, times[0], nodes_at), dict[Node, Array]()
        for k, t in enumerate(times[1:], 1):
            for node, now in zip(first, recordings.nodes_at(t), strict=True):
                if node.op == "constant" and changed(node, now):
                    if node not in tables:
                        tables[node] = np.repeat(node.detail, len(times), axis=0)
                    tables[node][k] = now.detail[0]
        for node, table in tables.items():
            node.detail = table
        for index, node in enumerate([node for node in first if node.op == "term"]):
            node.detail = self._term(recordings.term(index), times)
            if node.detail == Term("u", "lag", 0):
                node.op, node.detail = "input", "u"
        return first[-1]

    def _expression(self, nodes_at: Callable[[float], Sequence[Node]], times: Times, first: int = 0) -> Expression:
        nodes = copied(nodes_at(times[0]))
        self.tabulate(nodes, nodes_at, times)
        return Expression(tuple(nodes), first)

    def _term(self, term_at: Callable[[float], Term], times: Times) -> Term:
        versions = [term_at(t) for t in times]
        term = self._joined(versions)
        if term.on_path:
            term = replace(term, delay=self._expression(lambda t: _nodes_of(term_at(t).delay), times))
        if term.source:
            term = replace(term, source=self._source(lambda t: _nodes_of(term_at(t).source), term, times))
        return term

    def _joined(self, versions: list[Term]) -> Term:
        """One term for these, but for its source and a delay that differs from path to path."""
        term, steps = versions[0], max(version.steps for version in versions)
        bare = replace(term, source=None)
        if all(other is term or bare.same(replace(other, source=None)) for other in versions) or term.on_path:
            return replace(term, steps=steps)
        if term.kind == "lag":
            delays = np.array([[version.steps - version.short] for version in versions])
            table = Expression((Node("constant", 1, (), delays),))
            return replace(term, steps=steps, short=0.0, delay=table, nearest=int(delays.min() >= 1))
        steps = max(steps, term.signal == "u")
        shape = len(versions), steps + (term.signal == "x"), *term.point_weights(self.h).shape[1:]
        limits.require_memory(32 * math.prod(shape), "A window that changes with time", "Use fewer steps.")
        weights = np.zeros(shape)
        for row, version in zip(weights, versions, strict=True):
            own = version.point_weights(self.h)
            row[: len(own)] = own
        return Term(term.signal, "weighted", steps, weights=weights, source=term.source)

    def _grid(self, steps: Iterable[int]) -> list[float]:
        """Where the method's own times hold a step, they are used, as they may differ in the last digit."""
        own = {round(t / self.h): t for t in self.times}
        return [own.get(k, np.float64(k * self.h)) for k in steps]

    def _source(self, nodes_at: Callable[[float], Sequence[Node]], term: Term, times: Times) -> Expression:
        """An expression is needed at every step that the term reads, those before time 0 too."""
        reach = math.ceil(min(FADED / (term.decay * self.h), limits.STEPS)) if term.steps == FOREVER else term.steps
        begin, end = min(round(times[0] / self.h), 0) - reach, max(round(times[-1] / self.h), 0) + 1
        from_zero = self._expression(nodes_at, self._grid(range(end)))
        try:
            # Few formulas change with time, and a probe spares those that do not a call for each step of the past.
            probes = self._grid(sorted({begin, begin // 2, max(begin, -1), 0}))
            if not from_zero.varies and not self._expression(nodes_at, probes).varies:
                return from_zero
            whole = self._expression(nodes_at, self._grid(range(begin, end)), begin)
            for table in (node.detail for node in whole.nodes if node.op == "constant"):
                if np.any(np.isnan(table[:-begin]) & ~np.isnan(table[-1])):
                    raise ValueError("it is not a number there")
            return whole
        except (TypeError, ValueError) as error:
            if not from_zero.varies:  # so the failure lies in another part of the method
                return from_zero
            raise Mismatch(
                f"it reads the past of an expression that changes with time, so it is also called with t back to "
                f"{begin * self.h:g}, and that failed ({error.__cause__ or error}). "
                "Use max(t, 0) where t < 0 has no meaning."
            ) from error
