"""Delay terms: the values that a graph reads from the past of the state or the control."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from sddenet.support.checks import Array

FOREVER = -1


@dataclass(frozen=True)
class Term:
    """One value read from the past of `signal`, "x" or "u".

    A "weighted" term has weights `(times, points)` or `(times, points, outputs, components)`,
    latest point first, with one time unless they change from step to step.
    """

    signal: str
    kind: str
    steps: int  # how far back it reaches, or FOREVER
    decay: float = 0.0
    quadrature: str = "midpoint"
    weights: Array | None = field(default=None, compare=False)

    def same(self, other: Term) -> bool:
        return self == other and np.array_equal(np.asarray(self.weights), np.asarray(other.weights))

    def size(self, components: int) -> int:
        return self.weights.shape[2] if self.weights is not None and self.weights.ndim == 4 else components

    def at(self, k: int) -> Term:
        """The term with the weights of step k alone."""
        if self.weights is None:
            return self
        return replace(self, weights=self.weights[None, min(max(k, 0), len(self.weights) - 1)])

    def memory_weights(self, h: float, known: int) -> Array:
        """A memory's weights, latest point first, when the signal varies over `known` past steps."""
        cells = known if self.steps == FOREVER else self.steps
        weights = quadrature_weights(lambda s: np.exp(self.decay * s), cells, h, self.quadrature, self.signal)
        if self.steps == FOREVER:  # the constant past before that is integrated exactly
            weights[-1] += math.exp(-self.decay * cells * h) / self.decay
        return weights

    def recursion(self, h: float) -> tuple[float, Array]:
        """A step multiplies a memory by the first, and adds the second's weights on the latest points."""
        return math.exp(-self.decay * h), replace(self, steps=1).memory_weights(h, 0)


STATE = Term("x", "lag", 0)


def quadrature_weights(kernel: Callable[[Array], Array], cells: int, h: float, quadrature: str, signal: str) -> Array:
    """Weights for ∫ kernel(s) S(t + s) ds over `cells` steps, latest point first.

    The state is known at the ends of each cell; a control is constant over it.
    """
    if quadrature == "midpoint":
        near = far = kernel(-(np.arange(max(cells, 1)) + 0.5) * h)[:cells]  # an empty window still has a shape
    else:
        ends = kernel(-np.arange(cells + 1) * h)
        near, far = ends[:-1], ends[1:]
    weights = np.zeros((max(cells + (signal == "x"), 1), *near.shape[1:]))
    weights[:cells] += near * h / 2
    weights[len(weights) - cells :] += far * h / 2
    return weights


def unique(terms: Iterable[Term]) -> list[Term]:
    found: list[Term] = []
    for term in terms:
        if not any(term.same(other) for other in found):
            found.append(term)
    return found
