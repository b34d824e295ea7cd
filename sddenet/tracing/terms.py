"""Delay terms: the values that a graph reads from the past of the state, the control or an expression of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sddenet.support.checks import Array

FOREVER = -1


@dataclass(frozen=True, eq=False)
class Expression:
    """A graph inside a term. Its tables by step start at step `first`, and hold their end rows beyond their ends."""

    nodes: tuple[Any, ...]  # each `graph.Node` after its arguments, so the result is last
    first: int = 0

    @property
    def output(self) -> Any:
        return self.nodes[-1]

    @property
    def terms(self) -> list[Term]:
        return [node.detail for node in self.nodes if node.op == "term"]

    @property
    def reads_control(self) -> bool:
        return reads_control(self.nodes)

    @property
    def varies(self) -> bool:
        """Whether its formula changes with time."""
        tables = (len(node.detail) > 1 for node in self.nodes if node.op == "constant")
        return any(tables) or any(term.varies for term in self.terms)

    def same(self, other: Expression) -> bool:
        if (self.first, len(self.nodes)) != (other.first, len(other.nodes)):
            return False
        twins = dict(zip(self.nodes, other.nodes, strict=True))
        return all(
            (a.op, a.size, a.formula, tuple(twins[arg] for arg in a.args)) == (b.op, b.size, b.formula, b.args)
            and (a.detail.same(b.detail) if a.op == "term" else _same_numbers(a.detail, b.detail))
            for a, b in twins.items()
        )


def _same_numbers(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return type(a) is type(b) and bool(a == b)


def _same_expression(a: Expression | None, b: Expression | None) -> bool:
    return a is b or (a is not None and b is not None and a.same(b))


def reads_control(nodes: Iterable[Any]) -> bool:
    """Whether any of the nodes needs the control of its own step."""
    return any(
        node.detail.reads_control if node.op == "term" else node.op == "input" and node.detail == "u" for node in nodes
    )


@dataclass(frozen=True)
class Term:
    """One value read from the past of `signal`, "x" or "u".

    With a `source` it reads the past of that expression, which goes as "u" if it holds the current control (it is
    then constant over a step), and otherwise as "x". A "weighted" term has weights `(times, points)` or
    `(times, points, outputs, components)`, latest point first, with one time unless they change from step to step.
    """

    signal: str
    kind: str
    steps: int  # how far back it reaches, or FOREVER
    decay: float = 0.0
    quadrature: str = "midpoint"
    weights: Array | None = field(default=None, compare=False)
    short: float = 0.0  # the share of a step by which a fixed delay or a memory's window falls short of `steps`
    delay: Expression | None = None  # in steps, for a lag that changes with time or with the path
    nearest: int = 0  # steps, below which `delay` is not taken
    source: Expression | None = None
    # Only `lowering` sets these two.
    track: int = 0  # from 1 on, the stored values that it reads in place of the signal's
    first: int = 0  # the step of the weights' first row

    @property
    def plain(self) -> bool:
        """Whether it reads whole steps of the signal itself, as the kernels' terms do."""
        return not self.short and self.delay is None and self.source is None

    @property
    def on_path(self) -> bool:
        """Whether its delay differs from path to path."""
        return self.delay is not None and self.delay.output.op != "constant"

    @property
    def varies(self) -> bool:
        """Whether its formula changes with time."""
        inner = any(part.varies for part in (self.delay, self.source) if part)
        return inner or (self.weights is not None and len(self.weights) > 1)

    @property
    def reads_control(self) -> bool:
        """Whether it needs the current control: in its delay, or because that may be less than a step."""
        least = self.nearest if self.delay else self.steps - self.short
        return (self.signal == "u" and self.kind == "lag" and least < 1) or bool(
            self.delay and self.delay.reads_control
        )

    def same(self, other: Term) -> bool:
        if self is other:
            return True
        if self.delay is self.source is None:
            return self == other and _same_weights(self.weights, other.weights)
        inner = _same_expression(self.delay, other.delay) and _same_expression(self.source, other.source)
        return inner and replace(self, delay=None, source=None).same(replace(other, delay=None, source=None))

    def same_sum(self, other: Term, h: float) -> bool:
        """Whether two fixed terms of x or u give the same sum, though one may have been made from a table by step."""
        if self.same(other):
            return True
        if self.signal != other.signal or FOREVER in (self.steps, other.steps) or self.weights is None or other.delay:
            return False
        own, others = self.point_weights(h), other.point_weights(h)
        return _same_weights(own[: len(others)], others) and not own[len(others) :].any()

    def size(self, components: int) -> int:
        """Given the components of its signal."""
        if self.weights is not None and self.weights.ndim == 4:
            return int(self.weights.shape[2])
        return int(self.source.output.size) if self.source else components

    def at(self, k: int) -> Term:
        """The term with the weights of step k alone, or with its delay then if all paths share that."""
        if self.delay and not self.on_path:
            delay = max(_row(self.delay.output.detail, k).item(), self.nearest)
            return replace(self, delay=None, nearest=0, **reaching(delay))
        return self if self.weights is None else replace(self, weights=_row(self.weights, k - self.first), first=0)

    def observable(self) -> Term | None:
        """As much of it as is known before the control is chosen."""
        if not self.reads_control:
            return self
        if self.delay is None:
            return replace(self, steps=1, short=0.0)
        return None if self.delay.reads_control else replace(self, nearest=1)

    def reads(self) -> Iterator[Term]:
        """Terms of x and u themselves that together reach as far back as this one."""
        for inner in self.delay.terms if self.delay else []:
            yield from inner.reads()
        if self.source is None:
            yield self
            return
        current = [Term("u", "lag", 0)] if self.signal == "u" else []
        for inner in [*current, *(read for term in self.source.terms for read in term.reads())]:
            yield Term(inner.signal, "lag", max(self.steps, 0) + max(inner.steps, 0))
            for memory in self, inner:
                if memory.steps == FOREVER:
                    yield Term(inner.signal, "memory", FOREVER, memory.decay)

    def memory_weights(self, h: float, known: int) -> Array:
        """A memory's weights, latest point first, when the signal varies over `known` past steps."""
        cells = known if self.steps == FOREVER else self.steps - self.short
        weights = quadrature_weights(lambda s: np.exp(self.decay * s), cells, h, self.quadrature, self.signal)
        if self.steps == FOREVER:  # the constant past before that is integrated exactly
            weights[-1] += math.exp(-self.decay * cells * h) / self.decay
        return weights

    def recursion(self, h: float) -> tuple[float, Array]:
        """A step multiplies a memory by the first, and adds the second's weights on the latest points."""
        return math.exp(-self.decay * h), replace(self, steps=1, short=0.0).memory_weights(h, 0)

    def point_weights(self, h: float) -> Array:
        """Its weights as a "weighted" term would hold them at one time. It must be fixed, finite and past."""
        if self.weights is not None:
            return np.asarray(self.weights[0])
        if self.kind == "memory":
            return self.memory_weights(h, 0)
        weights = np.zeros(self.steps + (self.signal == "x"))
        weights[-1] = 1 - self.short
        if self.short:
            weights[-2] = self.short
        return weights


STATE = Term("x", "lag", 0)


def _row(table: Array, k: int) -> Array:
    return table[None, min(max(k, 0), len(table) - 1)]


def _same_weights(a: Array | None, b: Array | None) -> bool:
    return a is b or np.array_equal(np.asarray(a), np.asarray(b))


def reaching(length: float) -> dict[str, Any]:
    """A term's `steps` and `short`, for a length in steps."""
    return {"steps": math.ceil(length), "short": min(float(math.ceil(length) - length), math.nextafter(1, 0))}


def quadrature_weights(kernel: Callable[[Array], Array], cells: float, h: float, quadrature: str, signal: str) -> Array:
    """Weights for ∫ kernel(s) S(t + s) ds over `cells` steps, latest point first. The last cell may be a part of one.

    The state is known at the ends of each cell, and is linear between them; a control is constant over it.
    """
    count = math.ceil(cells)
    ends = np.minimum(np.arange(count + 1), cells)
    if quadrature == "midpoint":  # an empty window still has a shape
        near = far = kernel(-(ends[:-1] + ends[1:] if count else np.ones(1)) / 2 * h)[:count]
    else:
        values = kernel(-ends * h)
        near, far = values[:-1], values[1:]
    parts = np.diff(ends).reshape(-1, *[1] * (near.ndim - 1))  # of a whole cell, and also where its far end lies
    weights = np.zeros((max(count + (signal == "x"), 1), *near.shape[1:]))
    weights[:count] += (near + (1 - parts) * far) * parts * h / 2
    weights[len(weights) - count :] += parts * far * parts * h / 2
    return weights


def unique(terms: Iterable[Term]) -> list[Term]:
    found: list[Term] = []
    for term in terms:
        if not any(term.same(other) for other in found):
            found.append(term)
    return found
