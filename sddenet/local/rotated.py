"""Adam along the principal axes of each layer's gradients, the method known as SOAP.

A tanh network's units are nearly collinear, so plain Adam stalls on a regression long before it
is precise. The axes and the moments are kept from one fit to the next, whose losses are alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..adam import SKIPPED, Adam
from ..engine.base import Engine

MEMORY = 0.95  # of the running covariances, which take in every other gradient


def refresh_interval(shapes: Iterable[tuple[int, ...]]) -> int:
    """Steps between two sets of axes. It grows with the layers, so that finding them stays a part of the cost."""
    return max(10, *(max(shape) // 3 for shape in shapes))


def _matrices(engine: Engine, flat: Any) -> list[Any]:
    """Views of a flat array on the engine's device, one for each layer."""
    layers = engine.plan.policy.shape.layers
    ends = itertools.accumulate(layer.rows * layer.cols for layer in layers)
    return [
        flat[end - layer.rows * layer.cols : end].reshape(layer.rows, layer.cols)
        for layer, end in zip(layers, ends, strict=True)
    ]


class RotatedAdam(Adam):
    """`weights` holds only the latest move, in the rotated axes. It is added to those of the engine that is `bound`."""

    repeatable = False

    def __init__(self, engine: Engine) -> None:
        xp, dtype = engine.xp, engine.dtype
        super().__init__(xp, xp.zeros_like(engine.weights), beta2=0.99, clip=True)
        self._gradient, self._unit = xp.zeros_like(self.weights), xp.zeros_like(self.weights)
        self._gradients, self._units, self._moves, self._means = (
            _matrices(engine, flat) for flat in (self._gradient, self._unit, self.weights, self.mean)
        )
        self._covariances = [[xp.zeros((n, n), dtype) for n in move.shape] for move in self._moves]
        self._axes = [[xp.eye(n, dtype=dtype) for n in move.shape] for move in self._moves]
        self._refresh = refresh_interval(move.shape for move in self._moves)

    def bound(self, engine: Engine) -> RotatedAdam:
        """Ready for a new fit of the same network."""
        self._engine, self._layers = engine, _matrices(engine, engine.weights)
        self.mean[...] = self.counters[SKIPPED] = 0
        return self

    def _watch(self) -> None:
        """Every gradient counts alike, and one that is not finite counts as zero."""
        xp = self.xp
        unit = self._gradient / xp.linalg.norm(self._gradient)
        self._unit[...] = xp.where(xp.isfinite(unit), unit, 0)
        for matrix, (left, right) in zip(self._units, self._covariances, strict=True):
            for covariance, product in (left, matrix @ matrix.T), (right, matrix.T @ matrix):
                covariance *= MEMORY
                covariance += product

    def _turn(self) -> None:
        """The second moments stay as they are: the axes come in order of size, and move slowly."""
        for covariances, axes, mean in zip(self._covariances, self._axes, self._means, strict=True):
            plain = axes[0] @ mean @ axes[1].T
            for covariance, vectors in zip(covariances, axes, strict=True):
                vectors[...] = self.xp.asarray(np.linalg.eigh(self._engine.to_host(covariance))[1])
            mean[...] = axes[0].T @ plain @ axes[1]

    def step(self, gradient: Any, scale: float, witness: Any) -> Any:
        self._gradient[...] = gradient
        if self.steps % 2 == 1:
            self._watch()
        if self.steps % self._refresh == 1:
            self._turn()
        for matrix, (left, right) in zip(self._gradients, self._axes, strict=True):
            matrix[...] = left.T @ matrix @ right
        self.weights[...] = 0
        good = super().step(self._gradient, scale, witness)
        for layer, move, (left, right) in zip(self._layers, self._moves, self._axes, strict=True):
            layer += left @ move @ right.T
        return good
