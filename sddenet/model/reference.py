"""The same problem methods on real arrays, one path at a time: the plain reference for every kernel."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import lift

from .step import Rule
from .traced import Model
from .trajectory import Trajectory, with_any_past

__all__ = ["Trajectory", "flat_values", "rollout"]


def flat_values(value: Any) -> Array:
    if isinstance(value, list | tuple):
        return np.concatenate([[], *(flat_values(part) for part in value)])
    return np.ravel(np.asarray(value, float))


class _WithAnyPast:
    """A problem whose methods may read the past of expressions."""

    def __init__(self, problem: Any) -> None:
        self._problem = problem

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._problem, name)
        return with_any_past(member) if callable(member) else member


def rollout(model: Model, policy: Rule, history: Array, noise: Array) -> tuple[Array, Array, float, float]:
    """States, controls, objective and penalty of one path under `policy(t, x, u)`.

    It follows the dynamics, fixed bounds and the constraint, and none of the members that rewrite the step.
    """
    model, policy, transition = copy.copy(model), with_any_past(policy), model.members.transition
    problem, h = _WithAnyPast(model.problem), model.h
    vars(model).update(problem=problem, members=replace(model.members, transition=transition and problem.transition))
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
