"""Fitting an actor. Newton's method moves its output layer, and a descent follows if that leaves anything to gain."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sddenet.methods.fitting import Fit, Fitter
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .effort import Effort
from .lookahead import Lookahead
from .states import gram

REFITS, TRAVELLING = 3, 0.4  # an actor is fitted again if a weight went that share of the way that Adam could take it
NEWTON_STEPS = 6  # at most, counting those that are taken back
STATES, PROBED = 64, 1024  # for each weight of an output; and the fewest on which the curvature is measured
PROBE = 0.1  # of a raw output, whose unit is about the control's scale
HIDDEN_RIDGE = 1e-3  # so that the linear path takes what it can
# As shares of the step's part in the spread of the costs:
WORTHWHILE = 1e-5  # the least gain
FLATTEST = 1e-4  # the least curvature


class _Newton:
    """One curvature stands for that of all states, so that a step is a regression of the slopes on the layer's inputs.

    That is exact for a quadratic cost. For any other it is a good direction, and is taken only if the cost falls.
    """

    def __init__(self, lookahead: Lookahead, seen: Array, actor: Policy, rng: np.random.Generator) -> None:
        self.lookahead, self.actor, self.rng = lookahead, actor, rng
        count = min(len(seen), STATES * actor.layout.output.cols)
        standard, hidden, _ = Feedforward(actor).features(seen[:count])
        self.design = np.hstack([standard, np.broadcast_to([0.0, 1.0], (count, 2)), hidden])  # with an idle clock
        self.hidden_ridge = np.append(np.zeros(standard.shape[1] + 2), np.full(hidden.shape[1], HIDDEN_RIDGE))
        self.cases, self.row_map = lookahead.cases(count, rng), lookahead.actor_costs(actor.outputs)
        self.probed = slice(max(PROBED, 8 * actor.control_dim))
        self.raw = self.design @ actor.weights["output"].T
        self.costs, self.slopes = self._at(self.cases, self.raw)
        self.inverse = self._inverse_curvature()

    def _at(self, cases: Array, raw: Array) -> tuple[Array, Array]:
        found = self.row_map(np.hstack([cases, raw]))
        return found[:, 0], np.where(np.isfinite(found[:, 1:]), found[:, 1:], 0.0)

    def _inverse_curvature(self) -> Array:
        probed = self.probed
        moves = PROBE * self.rng.standard_normal(self.raw[probed].shape)
        changes = self._at(self.cases[probed], self.raw[probed] + moves)[1] - self.slopes[probed]
        hessian = np.linalg.solve(gram(moves), moves.T @ changes / len(moves))
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return np.asarray(axes / np.maximum(abs(curvatures), FLATTEST * self.lookahead.stake) @ axes.T)

    def _gain_apart(self) -> float:
        """The mean gain if each state took a step of its own. It counts the slopes' noise as a gain."""
        return float(np.mean(np.sum(self.slopes @ self.inverse * self.slopes, axis=1)) / 2)

    def descend(self) -> None:
        count, weights = self.design.shape
        least, length, system = WORTHWHILE * self.lookahead.stake, 1.0, None
        for _ in range(NEWTON_STEPS):
            if (apart := self._gain_apart()) <= least:
                return
            system = np.linalg.inv(gram(self.design) + np.diag(self.hidden_ridge)) if system is None else system
            gradient = self.slopes.T @ self.design / count
            step = -length * self.inverse @ gradient @ system
            promise = -np.sum(step * gradient) / 2
            if promise <= least + 2 * weights / count * apart:  # or what a fit to noise alone would promise
                return
            raw = self.raw + self.design @ step.T
            costs, slopes = self._at(self.cases, raw)
            if np.mean((costs - self.costs)[np.isfinite(self.costs)]) < 0:
                weights_now = self.actor.weights
                self.actor = replace(self.actor, weights=weights_now | {"output": weights_now["output"] + step})
                self.raw, self.costs, self.slopes = raw, costs, slopes
                self.inverse = self._inverse_curvature()
            else:
                length /= 4

    def leaves_a_gain(self) -> bool:
        return bool(self._gain_apart() > WORTHWHILE * self.lookahead.stake)


def fit_actor(
    lookahead: Lookahead, seen: Array, actor: Policy, fitter: Fitter, effort: Effort, rng: np.random.Generator
) -> Policy:
    """From the later step's `actor`. `seen` is what it reads in each of the stage's states."""
    if actor.network.slope_bound is None:  # which only a descent keeps to
        newton = _Newton(lookahead, seen, actor, rng)
        newton.descend()
        if not newton.leaves_a_gain():
            return newton.actor
        actor = newton.actor
    problem = lookahead.actor_problem(fitter.dtype)
    iterations, peak = effort.of(warm=lookahead.k + 1 < lookahead.model.steps)
    # The best control may jump from one step to the next, and then a warm start needs higher rates.
    for rate in peak * 2.0 ** np.arange(1 + REFITS):
        before = actor.weights["output"]
        actor, _ = Fit(fitter, problem, actor, iterations, rate, f"the actor of step {lookahead.k}").finish()
        if abs(actor.weights["output"] - before).max() < TRAVELLING * rate * iterations / 2:
            break
    return actor
