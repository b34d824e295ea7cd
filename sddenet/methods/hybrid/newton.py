"""Newton's method on an actor's output layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sddenet.policies.feedforward import Layered
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .states import gram

Costs = Callable[[Array], tuple[Array, Array]]  # the controls of the first states -> their costs, and the slopes

STEPS = 6  # at most, counting those that are taken back
PROBED = 1024  # the fewest states on which the curvature is measured
PROBE, NUDGE = 0.1, 1e-5  # of a raw output, whose unit is about the control's scale
HIDDEN_RIDGE = 1e-3  # so that the linear path takes what it can
# As shares of the step's part in the spread of the costs:
WORTHWHILE = 1e-5  # the least gain
FLATTEST = 1e-4  # the least curvature


class OutputLayer:
    """An actor's output layer, on the states that it has `seen`."""

    def __init__(self, actor: Policy, seen: Array) -> None:
        standard, hidden, _ = Layered(actor).features(seen)
        self.actor, self.hidden = actor, hidden.shape[1]
        self.design = np.hstack([standard, np.broadcast_to([0.0, 1.0], (len(seen), 2)), hidden])  # with an idle clock
        self.raw = self.design @ actor.weights["output"].T
        self._inverse: Array | None = None

    def regressed(self, moves: Array) -> Array:
        """The change of weights that comes nearest to these changes of the raw outputs."""
        if self._inverse is None:
            ridge = np.append(np.zeros(self.design.shape[1] - self.hidden), np.full(self.hidden, HIDDEN_RIDGE))
            self._inverse = np.linalg.inv(gram(self.design) + np.diag(ridge))
        return np.asarray(moves.T @ self.design / len(moves) @ self._inverse)

    def move(self, change: Array) -> None:
        self.actor = replace(self.actor, weights=self.actor.weights | {"output": self.actor.weights["output"] + change})
        self.raw = self.design @ self.actor.weights["output"].T


class Newton:
    """One curvature stands for that of all states, so that a step is a regression on the layer's inputs.

    That is exact for a quadratic cost. For any other it is a good direction, and is taken only if the cost falls.
    """

    def __init__(self, layer: OutputLayer, costs: Costs, stake: float, rng: np.random.Generator) -> None:
        self.layer, self._costs, self.stake, self.rng = layer, costs, stake, rng
        self.costs, self.slopes = self._at(layer.raw)

    def _at(self, raw: Array) -> tuple[Array, Array]:
        outputs = self.layer.actor.outputs
        below, controls, above = (
            outputs.at_levels(outputs.gain * (raw + side * NUDGE) + outputs.shift) for side in (-1, 0, 1)
        )
        costs, slopes = self._costs(controls)
        return costs, np.where(np.isfinite(slopes), slopes, 0.0) * (above - below) / (2 * NUDGE)

    def _inverse_curvature(self) -> Array:
        probed = self.layer.raw[: max(PROBED, 8 * self.slopes.shape[1])]
        moves = PROBE * self.rng.standard_normal(probed.shape)
        changes = self._at(probed + moves)[1] - self.slopes[: len(probed)]
        hessian = np.linalg.solve(gram(moves), moves.T @ changes / len(moves))
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return np.asarray(axes / np.maximum(abs(curvatures), FLATTEST * self.stake) @ axes.T)

    def _gain(self, moves: Array) -> float:
        return float(-np.sum(moves * self.slopes) / len(moves) / 2)

    def descend(self) -> bool:
        """Returns whether no state has anything left to gain. Noise in the slopes counts as a gain."""
        layer, least, length, inverse = self.layer, WORTHWHILE * self.stake, 1.0, self._inverse_curvature()
        noise_share = 2 * layer.design.shape[1] / len(layer.design)  # twice what a fit to noise alone would promise
        for _ in range(STEPS):
            own = -self.slopes @ inverse  # the moves of the raw outputs, if each state took a step of its own
            if self._gain(own) <= least:
                return True
            change = length * layer.regressed(own)
            moves = layer.design @ change.T
            if self._gain(moves) <= least + noise_share * self._gain(own):
                break
            costs, slopes = self._at(layer.raw + moves)
            if np.mean((costs - self.costs)[np.isfinite(self.costs)]) < 0:
                layer.move(change)
                self.costs, self.slopes = costs, slopes
                if self._gain(-slopes @ inverse) > least:
                    inverse = self._inverse_curvature()
            else:
                length /= 4
        return False
