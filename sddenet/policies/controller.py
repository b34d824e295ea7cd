"""A trained policy at work, one observation at a time, in NumPy alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.model.drawing import shaped_history
from sddenet.model.reference import flat_values
from sddenet.model.trajectory import Trajectory
from sddenet.support import checks
from sddenet.support.checks import Array

from .policy import Policy


class Controller:
    """`reset` it with a history, then call `step` with the state at times 0, h, 2h, ...

    With `observations`, it takes what the policy observes in place of the state. A policy trained
    on a problem's own `observe` then needs neither the problem nor the hidden part of the state.
    """

    def __init__(self, policy: Policy, observations: bool = False) -> None:
        self.policy, self.observations, self.h = policy, observations, policy.horizon / policy.steps
        self._own_observe = policy.terms is None and policy.network.inputs != "noise"
        if self._own_observe and not observations and getattr(policy.problem, "observe", None) is None:
            raise ValueError(
                "This policy reads its problem's own `observe`. Load it with sd.load(path, problem), "
                "or feed it the observations themselves through controller(observations=True)."
            )
        self.k: int | None = None

    def reset(self, history: Any, control_history: Any = None) -> None:
        """Start at time 0.

        `history` is X at the `policy.history_steps + 1` times up to and including 0, oldest first,
        or one value for all of them. With `observations`, it is the observations at the
        `policy.warm` times before 0. `control_history` is the controls before 0, oldest first.
        """
        policy, cell = self.policy, self.policy.layout.cell
        seeded = policy.network.seeded(policy.state_dim)
        self.k, self._carry, self._memory = None, np.zeros(cell.carry), np.zeros(cell.hidden)
        self._noise = np.zeros(policy.noise_dim)
        if self.observations:
            if seeded:
                raise ValueError("A plain recurrent policy starts from the oldest state, so it must be fed states.")
            seen: Array = np.zeros(0)
            if policy.warm:
                seen = shaped_history("history", history, 1, policy.warm, len(policy.inputs))[0]
        else:
            states = shaped_history("history", history, 1, policy.history_steps + 1, policy.state_dim)[0]
            past = policy.past_controls
            if control_history is not None:
                past = shaped_history("control_history", control_history, 1, *past.shape)[0]
            self._path = Trajectory(self.h, policy.steps, states, past)
            oldest = self._path.x(-policy.warm - 1)[:seeded]
            self._carry[:seeded] = self._memory[:seeded] = oldest
            seen = np.array([self._observe(k) for k in range(-policy.warm, 0)])
        for k, observation in enumerate(seen, -policy.warm):
            self._advance(observation, k)
        self.k = 0

    def step(self, x: Any, *, applied: Any = None, noise: Any = None) -> Array:
        """The control for the coming step.

        `applied` is the previous step's control, if it was not the one returned. `noise` is the
        previous step's increment, which only a policy with inputs="noise" needs.
        """
        policy, k = self.policy, self.k
        if k is None:
            raise ValueError("Call reset(history) before the first step.")
        if k == policy.steps:
            raise ValueError(f"The policy's {policy.steps} steps are over. Call reset(history) to start again.")
        if self.observations:
            control = self._advance(self._vector("The observation", x, len(policy.inputs)), k)
        else:
            path, state = self._path, self._vector("x", x, policy.state_dim)
            if applied is not None:
                path.controls[path.control_start + k - 1] = self._vector("applied", applied, policy.control_dim)
            if k and policy.network.inputs == "noise":
                self._noise += self._vector("noise", noise, policy.noise_dim)
            path.states[path.start + k] = state
            control = path.controls[path.control_start + k] = self._advance(self._observe(k), k)
        self.k = k + 1
        return control

    @staticmethod
    def _vector(name: str, value: Any, size: int) -> Array:
        array = checks.real_array(name, value)
        if array.size != size:
            raise ValueError(f"{name} has shape {array.shape}, and must hold {size} number{'s' * (size > 1)}.")
        return array.ravel()

    def _observe(self, k: int) -> Array:
        policy, path = self.policy, self._path
        if policy.network.inputs == "noise":
            return np.append(path.x(min(k, 0)), self._noise)
        signals = {"x": path.x(k), "u": path.u(k, acting=False)}
        if policy.terms is None:
            assert policy.problem is not None
            t = np.float64(max(k, 0)) * policy.horizon / policy.steps
            with np.errstate(all="ignore"):  # as in the unused branch of a `where`
                return flat_values(policy.problem.observe(t, signals["x"], signals["u"]))
        return flat_values([signals[term.signal].read(term.at(k)) for term in policy.terms])

    def _advance(self, observation: Array, k: int) -> Array:
        policy, layout, carry, weights = self.policy, self.policy.layout, self._carry, self.policy.weights_at(k)
        inputs = np.append(policy.inputs(observation), (policy.clock[policy.warm + k], 1.0))
        hidden, self._carry, self._memory = policy.network.step(weights, carry, self._memory, inputs)
        rows = np.concatenate([carry, inputs, hidden])
        if layout.cell.window:
            self._carry = rows[policy.windowed :][: layout.cell.window]
        raw = weights["output"] @ rows[layout.output.source :]
        return np.asarray(policy.outputs.at_levels(policy.outputs.gain * raw + policy.outputs.shift))
