"""A deployed policy's delay terms, read from windows that it keeps in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sddenet.tracing.array import join, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.terms import FOREVER, Expression, Term

from .registers import Registers, traced


def all_terms(outputs: Sequence[Node]) -> Iterator[Term]:
    """With those inside their sources and delays."""
    for node in ordered(outputs):
        if node.op == "term":
            yield node.detail
            yield from all_terms([part.output for part in (node.detail.source, node.detail.delay) if part])


@dataclass
class Need:
    """What is read of one signal: x, u, or an expression that goes as one of them."""

    signal: str
    source: Expression | None
    start: int  # the step up to which it is constant
    steps: int = 0  # how far back

    def covers(self, term: Term) -> bool:
        if self.source is None or term.source is None:
            return self.source is term.source and self.signal == term.signal
        return self.source.same(term.source)


def needs_of(outputs: Sequence[Node], starts: dict[str, int]) -> list[Need]:
    """`starts` has the steps up to which x and u are constant."""
    needs: list[Need] = []
    for term in all_terms(outputs):
        if not (need := next((need for need in needs if need.covers(term)), None)):
            start = min(starts[read.signal] for read in [term, *term.reads()])
            needs.append(need := Need(term.signal, term.source, min(start, term.source.first if term.source else 0)))
        need.steps = max(need.steps, 1 if term.steps == FOREVER else term.steps)
    return needs


class Window:
    """A signal's values at the steps before this one, latest first. In the first call, all are `initial`."""

    def __init__(self, registers: Registers, need: Need, initial: Any) -> None:
        self.registers, self.need, self.width = registers, need, initial.size
        count = max(need.steps, int(need.signal == "u"))
        self._stored = registers.new(count * self.width)
        self.older = lift(self._stored)
        if count:
            self.older = registers.until(registers.first, np.tile(initial, count), self._stored)

    def push(self, newest: Any) -> None:
        self.registers.store(self._stored, join([newest, self.older[: -self.width]]))


def _weighted(weights: Any, points: Any) -> Any:
    """Of (points, components), for weights (points,) or (outputs, points, components)."""
    if weights.ndim == 1:
        return weights @ points[: len(weights)]
    return weights.reshape(len(weights), -1) @ points[: weights.shape[1]].ravel()


@dataclass
class Moment:
    """How a graph is read: what its input "u" is, and the step at which its tables start."""

    control: Any = None
    first: int = 0
    found: dict[Node, Node] = field(default_factory=dict)


class Pasts:
    """Turns a problem's graphs into graphs of the state `x` and the registers.

    `given` is the control of the first call, which is before time 0 whenever a control's past is read.
    """

    def __init__(
        self,
        registers: Registers,
        needs: Sequence[Need],
        h: float,
        x: Any,
        given: Any,
        parameter: Callable[[Node], Any],
    ) -> None:
        self.parameter = parameter
        self.registers, self.needs, self.h, self.x, self.given = registers, needs, h, x, given
        self._windows: list[Window] = []
        self._moments: dict[tuple[Node | None, int], Moment] = {}

    def value(self, outputs: Sequence[Node], control: Any = None, first: int = 0) -> Any:
        """The outputs, end to end. `control` stands for their input "u"."""
        moment = self._moments.setdefault((None if control is None else control.node, first), Moment(control, first))
        for node in ordered(outputs):
            if node not in moment.found:
                moment.found[node] = self._node(node, moment)
        return join([traced(moment.found[node]) for node in outputs])

    def push(self, control: Any) -> None:
        """End the call, whose control this was."""
        for window in self._windows:
            window.push(self._current(window.need, control))

    def _node(self, node: Node, moment: Moment) -> Node:
        if node.op == "term":
            return lift(self._term(node.detail, moment)).node
        if node.op == "constant":
            return lift(self.registers.by_step(node.detail, moment.first)).node
        if node.op == "parameter":
            return lift(self.parameter(node)).node
        if node.op == "input":
            return lift(moment.control).node
        return replace(node, args=tuple(moment.found[arg] for arg in node.args))

    def _current(self, need: Need, control: Any) -> Any:
        if need.source:
            return self.value([need.source.output], control if need.signal == "u" else None, need.source.first)
        return self.x if need.signal == "x" else control

    def _window(self, term: Term) -> Window:
        if not (window := next((window for window in self._windows if window.need.covers(term)), None)):
            need = next(need for need in self.needs if need.covers(term))
            self._windows.append(window := Window(self.registers, need, self._current(need, self.given)))
        return window

    def _points(self, window: Window, nearest: int, control: Any) -> Any:
        """(points, components), latest first, from the current value or from the one a step ago."""
        points = window.older if nearest else join([self._current(window.need, control), window.older])
        return points.reshape(-1, window.width)

    def _term(self, term: Term, moment: Moment) -> Any:
        window = self._window(term)
        if term.kind == "lag":
            return self._lag(term, window, moment)
        points = self._points(window, int(term.signal == "u"), None)
        if term.steps == FOREVER:
            return self._endless(term, points, window.need.start)
        if term.weights is None:
            return _weighted(term.memory_weights(self.h, 0), points)
        weights = term.weights if term.weights.ndim == 2 else term.weights.swapaxes(1, 2)
        return _weighted(self.registers.by_step(weights, moment.first), points)

    def _lag(self, term: Term, window: Window, moment: Moment) -> Any:
        if term.delay:
            points = self._points(window, term.nearest, moment.control)
            delay = np.maximum(self.value([term.delay.output], moment.control, moment.first), term.nearest)
            return _weighted(np.maximum(1 - abs(delay - np.arange(term.nearest, term.steps + 1)), 0.0), points)

        def point(steps: int) -> Any:
            if steps == 0:
                return self._current(window.need, moment.control)
            return window.older[(steps - 1) * window.width : steps * window.width]

        older = point(term.steps)
        return older + term.short * (point(term.steps - 1) - older) if term.short else older

    def _endless(self, term: Term, points: Any, start: int) -> Any:
        """While the signal is constant, its memory is known exactly."""
        fade, newest = term.recursion(self.h)
        previous = self.registers.new(points.shape[1])
        value = self.registers.until(start, points[0] / term.decay, fade * previous + _weighted(newest, points))
        self.registers.store(previous, value)
        return value
