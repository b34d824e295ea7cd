"""The same problem methods on real arrays, one path at a time: the plain reference for every kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import lift
from sddenet.tracing.terms import Term

from .delays import Past
from .step import Rule
from .traced import Model


class _Signal(Past, np.ndarray):
    """The current value. Its past is in `points`, oldest first, and varies over the last `known` steps."""

    points: Array
    known: int

    def read(self, term: Term) -> Array:
        def latest(count: int) -> Array:
            return self.points[np.maximum(len(self.points) - 1 - np.arange(count), 0)]

        if term.kind == "lag":
            if term == Term("u", "lag", 0):
                return np.array(self)
            return np.array(self.points[max(len(self.points) - 1 - term.steps + (self.signal == "u"), 0)])
        weights = term.memory_weights(self.h, self.known) if term.weights is None else term.weights[0]
        return np.asarray(np.einsum("j,ji->i" if weights.ndim == 1 else "joi,ji->o", weights, latest(len(weights))))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


class Trajectory:
    """The states and controls so far, which it presents as a problem's `x` and `u`."""

    def __init__(self, h: float, steps: int, history: Array, past_controls: Array) -> None:
        self.h, self.start, self.control_start = h, len(history) - 1, len(past_controls)
        self.states = np.vstack([history, np.zeros((steps, history.shape[1]))])
        self.controls = np.vstack([past_controls, np.zeros((steps, past_controls.shape[1]))])
        self._kernels: dict[Any, Any] = {}

    def _signal(self, name: str, points: Array, known: int, current: Array) -> Any:
        signal = current.view(_Signal)
        signal.signal, signal.h, signal.kernels = name, self.h, self._kernels
        signal.points, signal.known = points, known
        signal.flags.writeable = False
        return signal

    def x(self, k: int) -> Any:
        points = self.states[: max(self.start + k, 0) + 1]
        return self._signal("x", points, len(points) - 1, points[-1])

    def u(self, k: int, acting: bool = True) -> Any:
        """Until the policy is `acting`, the current control is NaN; tracing has refused whatever reads it."""
        end = max(self.control_start + k, 0)
        current = self.controls[end] if acting else np.full(self.controls.shape[1], np.nan)
        return self._signal("u", self.controls[: max(end, 1)], end, current)


def flat_values(value: Any) -> Array:
    if isinstance(value, list | tuple):
        return np.concatenate([[], *(flat_values(part) for part in value)])
    return np.ravel(np.asarray(value, float))


def rollout(model: Model, policy: Rule, history: Array, noise: Array) -> tuple[Array, Array, float, float]:
    """States, controls, objective and penalty of one path under `policy(t, x, u)`."""
    problem, h = model.problem, model.h
    path = Trajectory(h, model.steps, history, model.past_controls(model.control_steps))
    objective = penalty = 0.0
    for k, t in enumerate(model.times[:-1]):
        x = path.x(k)
        control = flat_values(policy(t, x, path.u(k, acting=False)))
        path.controls[path.control_start + k] = np.clip(control, model.low, model.high)
        u = path.u(k)
        objective += h * flat_values(problem.running(t, x, u)).item()
        path.states[path.start + k + 1] = model.next_state(t, x, u, noise[k]).value
        penalty += np.sum(lift(model.step_penalty(model.times[k + 1], path.x(k + 1))).value or 0.0)
    objective += flat_values(problem.terminal(path.x(model.steps))).item()
    return path.states[path.start :], path.controls[path.control_start :], objective, penalty
