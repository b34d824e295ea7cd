"""What a deployed policy remembers between calls, and the delay terms that it reads from there."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, join, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.program import table
from sddenet.tracing.terms import FOREVER, Term


def traced(node: Node) -> Any:
    return Traced(node, (node.size,))


def named_input(name: str, size: int) -> Any:
    return traced(Node("input", size, (), name))


class Registers:
    """Vectors that each call hands to the next. They start as zeros, at step `first`, which is 0 or before."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.following: dict[str, Node] = {}  # each one's next value, by the name of its input

    def new(self, size: int) -> Any:
        if not size:
            return np.zeros(0)
        register = named_input(f"register {len(self.following)}", size)
        self.following[register.node.detail] = register.node
        return register

    def store(self, register: Any, value: Any) -> None:
        if register.size:
            self.following[register.node.detail] = lift(value).node

    def needed_by(self, output: Node) -> dict[str, Node]:
        """The next values of the registers that bear on the output, now or in a later call."""
        needed: dict[str, Node] = {}
        while True:
            read = {node.detail for node in ordered([output, *needed.values()]) if node.op == "input"}
            found = {name: node for name, node in self.following.items() if name in read}
            if len(found) == len(needed):
                return needed
            needed = found

    def by_step(self, rows: Array, start: int = 0) -> Any:
        """A value for each step from `start` on. The first row holds before that, and the last row after."""
        if len(rows) == 1:
            return rows[0]
        flat = rows.reshape(len(rows), -1)[np.maximum(np.arange(self.first - start, len(rows)), 0)]
        # The operation keeps the tracer from taking the table for one fixed value.
        return traced(Node("positive", flat.shape[1], (table(flat),))).reshape(rows.shape[1:])

    def until(self, last: int, early: Any, later: Any) -> Any:
        """`early` up to step `last`, and then `later`."""
        return np.where(self.by_step(np.array([[1.0], [0.0]]), last), lift(early), later)


def points_read(term: Term) -> int:
    """How many of a signal's latest points the term needs."""
    steps = 1 if term.steps == FOREVER else term.steps
    return max(steps + (term.signal == "x"), 1)


class Window:
    """The latest points of one signal, latest first. Before step `start` the signal is constant.

    A state's latest point is `current`, which is known when the call begins. A control is `push`ed at
    the end of the call, and `current` is read only in the first call, as all of its past.
    """

    def __init__(self, registers: Registers, current: Any, terms: Iterable[Term], start: int, h: float) -> None:
        self.registers, self.start, self.h, self.width = registers, start, h, current.size
        terms = list(terms)
        self.is_state = any(term.signal == "x" for term in terms)
        count = max(map(points_read, terms), default=0) - self.is_state
        self._stored = registers.new(count * self.width)
        self._older = lift(self._stored)
        if count:
            self._older = registers.until(registers.first, np.tile(current, count), self._stored)
        self.points = join([current, self._older]) if self.is_state else self._older
        if self.is_state:
            self.push(current)

    def push(self, newest: Any) -> None:
        self.registers.store(self._stored, join([lift(newest), self._older[: -self.width]]))

    def _weighted(self, weights: Any) -> Any:
        """For weights (points,) or (outputs, points * components)."""
        if weights.ndim == 2:
            return weights @ self.points[: weights.shape[1]]
        return weights @ self.points[: len(weights) * self.width].reshape(-1, self.width)

    def _endless_memory(self, term: Term) -> Any:
        factor, weights = term.recursion(self.h)
        previous = self.registers.new(self.width)
        constant_past = self.points[: self.width] / term.decay
        value = self.registers.until(self.start, constant_past, factor * previous + self._weighted(weights))
        self.registers.store(previous, value)
        return value

    def read(self, term: Term) -> Any:
        if term.kind == "lag":
            return self.points[(points_read(term) - 1) * self.width :][: self.width]
        if term.steps == FOREVER:
            return self._endless_memory(term)
        if term.weights is None:
            return self._weighted(term.memory_weights(self.h, 0))
        weights = term.weights
        if weights.ndim == 4:
            weights = weights.swapaxes(1, 2).reshape(len(weights), weights.shape[2], -1)
        return self._weighted(self.registers.by_step(weights))
