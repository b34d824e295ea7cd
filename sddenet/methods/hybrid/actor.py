"""Fitting an actor. Newton's method moves its output layer, and a descent follows if that leaves anything to gain.

Both only follow slopes, so they can stay at a bound or on the wrong side of a jump. An actor that ends worse than
the guide's controls therefore starts again, from an imitation of those.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.kernels.rollout.controls import SIGMOID, SOFTPLUS
from sddenet.methods.fitting import Fit, Fitter, OneStep
from sddenet.policies.policy import Policy
from sddenet.policies.scaling import OutputMap
from sddenet.policies.staged import control_of
from sddenet.support.checks import Array

from .effort import Effort
from .lookahead import Lookahead
from .newton import Newton, OutputLayer

REFITS, TRAVELLING = 3, 0.4  # an actor is fitted again if a weight went that share of the way that Adam could take it
STATES = 64  # for each weight of an output, on which Newton's method works and actors are ranked
COMPARED = 1024  # states, on which an actor is compared with the guide
BEHIND, SIGNIFICANT = 1e-3, 3.0  # an actor is worse than the guide: by that share of the stake, and standard errors
MARGIN = 0.005  # of a map's range or scale: an imitation stays this far inside a bound, where the map has some slope


def _raw_outputs(outputs: OutputMap, controls: Array) -> Array:
    """Those that give these controls, or nearly."""
    mapped = (controls - outputs.offset) / outputs.scale
    above, between = np.maximum(mapped, MARGIN), np.clip(mapped, MARGIN, 1 - MARGIN)
    inverses = {SOFTPLUS: above + np.log(-np.expm1(-above)), SIGMOID: np.log(between / (1 - between))}
    levels = np.select([outputs.maps == kind for kind in inverses], list(inverses.values()), mapped)
    return np.asarray((levels - outputs.shift) / outputs.gain)


def _is_a_loss(savings: Array, stake: float) -> bool:
    if not (len(savings) and np.isfinite(savings).all()):
        return bool(len(savings))
    return bool(-savings.mean() > BEHIND * stake + SIGNIFICANT * savings.std() / len(savings) ** 0.5)


class Acting:
    """The search for one step's actor. `seen` is what it reads in each of the stage's states."""

    def __init__(
        self, lookahead: Lookahead, seen: Array, fitter: Fitter, effort: Effort, rng: np.random.Generator
    ) -> None:
        self.lookahead, self.seen, self.fitter, self.effort, self.rng = lookahead, seen, fitter, effort, rng
        self.what = f"the actor of step {lookahead.k}"

    def _descended(self, actor: Policy) -> Policy:
        """The best control may jump from one step to the next, and then a warm start needs higher rates."""
        problem = self.lookahead.actor_problem(self.fitter.dtype)
        iterations, peak = self.effort.of(warm=self.lookahead.k + 1 < self.lookahead.model.steps)
        for rate in peak * 2.0 ** np.arange(1 + REFITS):
            before = actor.weights["output"]
            actor, _ = Fit(self.fitter, problem, actor, iterations, rate, self.what).finish()
            if abs(actor.weights["output"] - before).max() < TRAVELLING * rate * iterations / 2:
                break
        return actor

    def _imitation(self, actor: Policy) -> Policy:
        """Of the guide's controls, in raw outputs, as a map has next to no slope at a bound."""
        layer, size = OutputLayer(actor, self.seen), self.seen.shape[1]
        wanted, far = _raw_outputs(actor.outputs, self.lookahead.stage.middle), np.full(actor.control_dim, np.inf)
        layer.move(layer.regressed(wanted - layer.raw))

        def misfit(row: Any, raw: Any, noise: Any) -> Any:
            return np.sum((raw - row[size:]) ** 2)

        rows = np.hstack([self.seen, wanted], dtype=self.fitter.dtype)
        problem = OneStep(rows, size, misfit, outputs=actor.control_dim, noises=1)
        unmapped = replace(layer.actor, outputs=OutputMap.clipping(-far, far))
        fitted, _ = Fit(self.fitter, problem, unmapped, *self.effort, self.what, paired=False).finish()
        return replace(actor, weights=fitted.weights)

    def fitted(self, later: Policy) -> Policy:
        """From the actor of the step after."""
        if later.network.slope_bound is not None:  # which only a descent keeps to, and the guide need not
            return self._descended(later)
        lookahead, seen = self.lookahead, self.seen[: STATES * later.layout.output.cols]
        costs = lookahead.control_costs(lookahead.cases(len(seen), self.rng))

        def improved(actor: Policy) -> Policy:
            newton = Newton(OutputLayer(actor, seen), costs, lookahead.stake, self.rng)
            return newton.layer.actor if newton.descend() else self._descended(newton.layer.actor)

        def savings(actor: Policy, count: int) -> Array:
            """Over the guide's controls, in the first states where those have a finite cost."""
            guided = costs(lookahead.stage.middle[: len(seen)][:count])[0]
            saved = guided - costs(control_of(actor, seen[:count]))[0]
            return np.asarray(np.where(np.isnan(saved), -np.inf, saved)[np.isfinite(guided)])

        own = improved(later)
        if not _is_a_loss(savings(own, COMPARED), lookahead.stake):
            return own
        imitation = self._imitation(own)
        return max(own, imitation, improved(imitation), key=lambda actor: savings(actor, len(seen)).mean())
