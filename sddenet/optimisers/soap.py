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
from sddenet.policies.policy import Policy

from .adam import Adam
from .base import Optimiser

SOAP_PACE = 2.0  # in `train`, its learning rate is this many times Adam's
SOAP_SIDE = 512  # of the largest weight matrix that it takes on there, as its cost grows with the cube
MEMORY = 0.95  # of the running covariances, which take in every other gradient


def soap_suits(policy: Policy) -> bool:
    """At that pace it needs the bounded units of a recurrent network."""
    small = max(max(matrix.shape) for matrix in policy.weights.values()) <= SOAP_SIDE
    return small and policy.network.family != "feedforward"


def refresh_interval(shapes: Iterable[tuple[int, ...]]) -> int:
    """Steps between two sets of axes. It grows with the layers, so that finding them stays a part of the cost."""
    return max(10, *(max(shape) // 3 for shape in shapes))


class Soap:
    """An `Optimiser`. Its inner Adam works on the latest move alone, in the rotated axes."""

    repeatable = False

    def __init__(self, engine: Engine) -> None:
        xp, dtype = engine.xp, engine.dtype
        self._gradient, self._unit, self._move = (xp.zeros_like(engine.weights) for _ in range(3))
        self._adam = Adam(xp, self._move, beta2=0.99, clip=True)
        self.xp, self.skipped, self._to_host = xp, self._adam.skipped, engine.to_host
        self._layers, self._gradients, self._units, self._moves, self._means = (
            list(engine.plan.policy.layout.split(flat).values())
            for flat in (engine.weights, self._gradient, self._unit, self._move, self._adam.mean)
        )
        self._covariances = [[xp.zeros((n, n), dtype) for n in move.shape] for move in self._moves]
        self._axes = [[xp.eye(n, dtype=dtype) for n in move.shape] for move in self._moves]
        self._refresh = refresh_interval(move.shape for move in self._moves)

    def prepare(self, rate: float) -> None:
        self._adam.prepare(rate)

    def _factors(self) -> dict[str, Any]:
        kinds = {"covariance": self._covariances, "axes": self._axes}
        return {f"{k}{i}": array for k, pairs in kinds.items() for i, array in enumerate(itertools.chain(*pairs))}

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
                vectors[...] = self.xp.asarray(np.linalg.eigh(self._to_host(covariance))[1])
            mean[...] = axes[0].T @ plain @ axes[1]

    def step(self, gradient: Any, scale: float, loss_sum: Any) -> Any:
        self._gradient[...] = gradient
        if self._adam.steps % 2 == 1:
            self._update_covariances()
        if self._adam.steps % self._refresh == 1:
            self._turn()
        for matrix, (left, right) in zip(self._gradients, self._axes, strict=True):
            matrix[...] = left.T @ matrix @ right
        self._move[...] = 0
        good = self._adam.step(self._gradient, scale, loss_sum)
        for layer, move, (left, right) in zip(self._layers, self._moves, self._axes, strict=True):
            layer += left @ move @ right.T
        return good
