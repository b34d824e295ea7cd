"""Adam along the principal axes of each layer's gradients, the method known as SOAP.

A tanh network's units are nearly collinear, so plain Adam stalls on a regression long before it
is precise. The axes and the moments are kept from one fit to the next, whose losses are alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from sddenet.engine.base import Engine

from .adam import Adam
from .base import Optimiser

LONGEST_SIDE = 512  # of a matrix that has its axes found, as that costs the side's cube
EARLY_TURNS = 3, 7  # steps, as the first axes come from one gradient
MEMORY = 0.95  # of the running covariances, which take in every other gradient
TURNS_EACH = 3  # intervals between turns, after which a descent that may slow down first does


def refresh_interval(shapes: Iterable[tuple[int, ...]]) -> int:
    """Steps between two sets of axes. It grows with the layers, so that finding them stays a part of the cost."""
    return max([10, *(side // 3 for shape in shapes for side in shape if side <= LONGEST_SIDE)])


class _Side:
    """The principal axes of one side of a matrix's gradients. Matrices come with that side first."""

    def __init__(self, engine: Engine, size: int, ridge: float) -> None:
        self.engine, self.ridge = engine, ridge
        self.covariance, self.axes = (
            engine.xp.zeros((size, size), engine.dtype),
            engine.xp.eye(size, dtype=engine.dtype),
        )

    def observe(self, gradient: Any) -> None:
        self.covariance *= MEMORY
        self.covariance += self.engine.product(gradient, gradient.T)

    def turn(self) -> None:
        covariance = self.engine.to_host(self.covariance)
        covariance += np.diag(self.ridge * covariance.trace() * np.linspace(0, 1, len(covariance)))
        self.axes[...] = self.engine.xp.asarray(np.linalg.eigh(covariance)[1])


class _Layer:
    """A matrix's sides. One that is too long, or has one entry, keeps the plain axes."""

    def __init__(self, engine: Engine, shape: tuple[int, int], ridge: float) -> None:
        self.left, self.right = (_Side(engine, size, ridge) if 1 < size <= LONGEST_SIDE else None for size in shape)
        self.sides, self.product = [side for side in (self.left, self.right) if side], engine.product

    def observe(self, gradient: Any) -> None:
        if self.left:
            self.left.observe(gradient)
        if self.right:
            self.right.observe(gradient.T)

    def rotated(self, matrix: Any) -> Any:
        matrix = self.product(self.left.axes.T, matrix) if self.left else matrix
        return self.product(matrix, self.right.axes) if self.right else matrix

    def plain(self, matrix: Any) -> Any:
        matrix = self.product(self.left.axes, matrix) if self.left else matrix
        return self.product(matrix, self.right.axes.T) if self.right else matrix


class Soap:
    """An `Optimiser`. Its inner Adam works on the latest move alone, in the rotated axes.

    `damping` is a share of the gradient's size. Without it, rounding picks the axes that no gradient has yet shown.
    As the steps add up, turns and the covariances' updates come up to `slowest` times less often.
    """

    portable = False

    def __init__(self, engine: Engine, beta1: float = 0.9, damping: float = 0.0, slowest: int = 1) -> None:
        xp = engine.xp
        self._gradient, self._unit, self._move = (xp.zeros_like(engine.weights) for _ in range(3))
        self._adam = Adam(xp, self._move, beta1=beta1, beta2=0.99, epsilon=max(damping, 1e-8), clip=True)
        self.xp, self.skipped, self._repeat = xp, self._adam.skipped, engine.repeat
        self._squared_length = engine.squared_length
        self._least, self._most = (xp.zeros((), engine.dtype) for _ in range(2))  # of a move
        self._weights, self._gradients, self._units, self._moves, self._means = (
            list(engine.plan.policy.layout.split(flat).values())
            for flat in (engine.weights, self._gradient, self._unit, self._move, self._adam.mean)
        )
        self._layers = [_Layer(engine, move.shape, damping) for move in self._moves]
        self._refresh = refresh_interval(move.shape for move in self._moves)
        self._slowest = slowest

    def prepare(self, rate: float, gradient: Any) -> None:
        """Only a turn of the axes waits for the device."""
        self._adam.prepare(rate)
        self._least.fill(-rate)
        self._most.fill(rate)
        self._gradient[...], steps = gradient, self._adam.steps
        spacing = min(1 << (steps // (TURNS_EACH * self._refresh)).bit_length(), self._slowest)
        if steps % (2 * spacing) == 1:
            self._repeat("covariances", self._update_covariances)
        if steps % (self._refresh * spacing) == 1 or steps in EARLY_TURNS:
            self._turn()

    def _factors(self) -> dict[str, Any]:
        sides = itertools.chain(*(layer.sides for layer in self._layers))
        return {f"{name}{i}": getattr(side, name) for i, side in enumerate(sides) for name in ("covariance", "axes")}

    def state(self) -> dict[str, Any]:
        return self._adam.state() | self._factors()

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.restore(state)
        for name, array in self._factors().items():
            array[...] = self.xp.asarray(state[name])

    @classmethod
    def following(cls, earlier: Optimiser | None, engine: Engine) -> Soap:
        """For a new fit of the same network, with the axes and the second moments of the last."""
        soap = cls(engine)
        if earlier is not None:
            soap.restore(earlier.state())
            soap._adam.mean[...] = soap.skipped[...] = 0
        return soap

    def _update_covariances(self) -> None:
        """Every gradient counts alike, and one that is not finite counts as zero."""
        xp, gradient = self.xp, self._gradient
        unit = gradient / xp.sqrt(self._squared_length(gradient))
        self._unit[...] = xp.where(xp.isfinite(unit), unit, 0)
        for layer, matrix in zip(self._layers, self._units, strict=True):
            layer.observe(matrix)

    def _turn(self) -> None:
        """The second moments stay as they are: the axes come in order of size, and move slowly."""
        for layer, mean in zip(self._layers, self._means, strict=True):
            plain = layer.plain(mean).copy()
            for side in layer.sides:
                side.turn()
            mean[...] = layer.rotated(plain)

    def step(self, gradient: Any, scale: float, loss_sum: Any) -> Any:
        for layer, matrix in zip(self._layers, self._gradients, strict=True):
            matrix[...] = layer.rotated(matrix)
        self._move[...] = 0
        good = self._adam.step(self._gradient, scale, loss_sum)
        # A turn can bring momentum onto an axis whose second moment is next to nothing.
        self.xp.minimum(self.xp.maximum(self._move, self._least, out=self._move), self._most, out=self._move)
        for weights, layer, move in zip(self._weights, self._layers, self._moves, strict=True):
            weights += layer.plain(move)
        return good
