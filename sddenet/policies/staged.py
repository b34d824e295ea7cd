"""A policy with an actor and a critic for each step, as Hybrid-Now finds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.model.step import Rule, flattened
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.support import checks
from sddenet.support.checks import Array

from .critic import Critic, Quadratic
from .feedforward import Feedforward, Layered
from .policy import Policy

LARGEST_TERMINAL = 1e30  # that a critic reads


def control_of(actor: Policy, observation: Any) -> Any:
    """One step's control, for real arrays of observations or for a traced one."""
    levels = Layered(actor.with_outputs(scale=actor.outputs.gain, offset=actor.outputs.shift))
    return actor.outputs.at_levels(levels.outputs(observation))


def finite_or_zero(terminal: Any) -> Any:
    """The terminal cost as a critic reads it. Before the horizon it need not be defined."""
    return np.where(abs(terminal) < LARGEST_TERMINAL, terminal, 0.0)


@dataclass(eq=False, kw_only=True, repr=False)
class StagedPolicy(Policy):
    """Its networks differ only in their weights. A critic reads its `terms`, and then the terminal cost on them."""

    actor_weights: Array  # (steps, weights)
    critic: Policy
    critic_weights: Array  # (steps, weights)
    quadratics: Array | None = None  # (steps, numbers): the critics' other parts, if they are not networks alone
    residuals: Array  # (steps,): the root mean square error of each critic, on states that it was not fitted to
    start_value: float  # the first critic's mean over the histories

    @property
    def parameter_count(self) -> int:
        return int(self.actor_weights.size)

    def weights_at(self, k: int) -> dict[str, Array]:
        return self.layout.split(self.actor_weights[k])

    def flat_weights(self) -> Array:
        raise TypeError(
            "A Hybrid-Now policy has a network for each step, so it cannot be trained further or have its gradient "
            "checked. Give a network, or pass this policy as the `guide` of another Hybrid-Now run."
        )

    def rule(self, model: Model) -> Rule:
        """The policy as a function for the tracer, which makes a table of the weights."""
        self.observation(model)

        def hybrid_policy(t: float, x: Any, u: Any) -> Any:
            k = round(t / model.h)
            if self.terms is None:
                observation: Any = flattened(model.problem.observe(t, x, u))
            else:
                observation = np.concatenate([{"x": x, "u": u}[term.signal].read(term.at(k)) for term in self.terms])
            return control_of(self.with_weights(self.actor_weights[k]), observation)

        return hybrid_policy

    def _pasts(self, x: Any, u: Any, k: int) -> tuple[Array, Array]:
        """x and u as (paths, times, components), with the controls before time 0 in front."""
        states, n, m = checks.real_array("x", x), self.state_dim, self.control_dim
        states = states[..., None] if n == 1 and states.ndim < 2 else states
        if states.shape[-1:] != (n,) or states.ndim > 3 or not states.size:
            raise ValueError(f"x has shape {states.shape}, and must be ({n},), (paths, {n}) or (paths, times, {n}).")
        states = states if states.ndim == 3 else states.reshape(-1, 1, n)
        if u is None and k and any(term.signal == "u" for term in self.critic.terms or []):
            raise ValueError("The value depends on past controls. Give those since time 0 as u.")
        shape = len(states), k, m
        taken = np.zeros(shape) if u is None else checks.real_array("u", u)
        if taken.shape != shape:
            raise ValueError(f"u has shape {taken.shape}, and must be (paths, steps before t, control_dim) = {shape}.")
        before = np.broadcast_to(self.past_controls, (len(states), *self.past_controls.shape))
        return states, np.concatenate([before, taken], axis=1)

    def value(self, t: float, x: Any, u: Any = None) -> Array:
        """The objective still to come at time t, for each path. A constraint's penalty counts against it.

        `x` is `(paths, state_dim)`, or with delay the states up to t, `(paths, times, state_dim)`, oldest
        first and constant before that. `u` is the controls since time 0, if the problem reads past ones.
        """
        if self.problem is None:
            raise ValueError("The critics read the terminal cost, which is code. Load with sd.load(path, problem).")
        h = self.horizon / self.steps
        k = checks.whole_steps("t", t, h, 10 * self.steps)
        if k >= self.steps:
            raise ValueError(f"t must be a time of the grid before the horizon, {self.horizon:g}, not {t:g}.")
        rows = []
        for states, taken in zip(*self._pasts(x, u, k), strict=True):
            path = Trajectory(h, 0, states, taken)
            signals = {"x": path.x(0), "u": path.u(0, acting=False)}
            with np.errstate(all="ignore"):
                terminal = finite_or_zero(np.sum(self.problem.terminal(signals["x"])))
            terms = (signals[term.signal].read(term.at(k)) for term in self.critic.terms or [])
            rows.append(np.hstack([*terms, terminal]))
        inputs, network = np.array(rows), self.critic.with_weights(self.critic_weights[k])
        if self.quadratics is None:
            return np.asarray(Feedforward(network).value(inputs))
        return np.asarray(Critic(network, Quadratic.from_flat(self.quadratics[k], inputs.shape[1])).value(inputs))
