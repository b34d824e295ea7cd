"""A trained policy at work, one observation at a time, on one path or many, in NumPy alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sddenet.model.drawing import shaped_history
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.graph import constant, ordered
from sddenet.tracing.program import Program, folded

from .automaton import GIVEN, NOISE, OBSERVATIONS, Automaton, Shapes, X
from .policy import Policy

Inputs = dict[str, Array]  # each (paths or 1, size)


def _for_bounds(how: str, states: Any) -> Any:
    if states is None:
        raise ValueError(f"This policy's `control_bounds` read the state, so beside the observations give {how}.")
    return states


class Controller:
    """`reset` it with a history, then call `step` with the state at times 0, h, 2h, ...

    With `paths`, every array has a first axis of that length. With `observations`, it takes what the policy
    observes in place of the state. A policy trained on a problem's own `observe` then needs neither the
    problem nor the hidden part of the state. The paths of a policy that reads means are one population.
    """

    def __init__(self, policy: Policy, observations: bool = False, paths: int | None = None) -> None:
        self.policy, self.observations, self.h = policy, observations, policy.horizon / policy.steps
        self.paths = None if paths is None else checks.whole("paths", paths, 1, limits.PATHS)
        self._count = self.paths or 1
        self._build({})
        self._registers: Inputs = {}
        self._known: Inputs = {}
        self._previous: Inputs | None = None  # the inputs of the last call, with the registers that it met
        self.k: int | None = None

    def _build(self, shapes: Shapes) -> None:
        policy = self.policy
        self._automaton = automaton = Automaton(policy, self.observations, shapes)
        if automaton.pools and self.paths is None:
            raise ValueError(
                "This policy reads a population's means, so run all its members: controller(paths=members)."
            )
        values = sum(node.size for node in ordered(automaton.outputs) if node.op not in ("constant", "view"))
        limits.require_memory(8 * values * self._count, f"A controller of {self._count:,} paths", "Use fewer.")
        self._not_given = np.full((1, policy.control_dim), np.nan)
        self._general = Program(automaton.outputs)
        # After time 0, all that concerns the start drops out.
        self._running = Program(folded(automaton.outputs, {GIVEN: constant(self._not_given)}, 1 - automaton.first))

    def _parameters(self, given: Mapping[str, Any]) -> Inputs:
        policy, found, shapes = self.policy, {}, {}
        names = [known.name for known in policy.known]
        if sorted(given) != sorted(names):
            wanted = ", ".join(f"{name!r}: ..." for name in names)
            raise ValueError(f"The policy reads {', '.join(names) or 'no parameters'}. Give parameters={{{wanted}}}.")
        for known in policy.known:
            value = checks.real_array(known.name, given[known.name])
            each = self.paths is not None and value.ndim == len(known.shape) + 1 and len(value) == self.paths
            shapes[known.name] = shape = value.shape[each:]
            if shape != known.shape and not (known in policy.curves and len(shape) == len(known.shape)):
                raise ValueError(
                    f"{known.name} has shape {value.shape}, and must have {known.shape}, or one for each path."
                )
            known.warn_if_outside(value, stacklevel=4)
            found[known.name] = value.reshape(len(value) if each else 1, -1).copy()
        if shapes != self._automaton.shapes:
            self._build(shapes)
        return found

    def reset(
        self,
        history: Any,
        control_history: Any = None,
        *,
        states: Any = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """Start at time 0.

        `history` is X at the `policy.history_steps + 1` times up to and including 0, oldest first,
        or one value for all of them. With `observations`, it is the observations at the
        `policy.warm` times before 0. `control_history` is the controls before 0, oldest first.
        With `observations`, `states` is the history of X, which only bounds that read its past need.
        `parameters` has the value of each known one, by name.
        """
        self.k, self._known = None, self._parameters(parameters or {})
        policy, automaton = self.policy, self._automaton
        pasts = {name: np.zeros((1, 1, size)) for name, size in automaton.sizes.items()}
        if not self.observations:
            pasts[X] = self._before_zero("history", history)
        elif automaton.remembers_states:
            pasts[X] = self._before_zero("states", _for_bounds("its history, with reset(..., states=...)", states))
        if self.observations and policy.warm:
            pasts[OBSERVATIONS] = shaped_history("history", history, self._count, policy.warm, policy.reading_size)
        pasts[GIVEN] = policy.past_controls[None]
        if control_history is not None:
            pasts[GIVEN] = shaped_history("control_history", control_history, self._count, *policy.past_controls.shape)
        self._registers = {name: np.zeros((1, size)) for name, size in automaton.registers.items()}
        self._previous = None
        for k in range(automaton.first, 0):
            inputs = {name: past[:, max(past.shape[1] + k, 0)].copy() for name, past in pasts.items()}
            self._previous = inputs | self._known | self._registers
            _, self._registers = self._call(self._general, self._previous, k - automaton.first)
        self.k = 0

    def step(self, x: Any, *, applied: Any = None, noise: Any = None, state: Any = None) -> Array:
        """The control for the coming step.

        `applied` is the previous step's control, if it was not the one returned. `noise` is the
        previous step's increment, which only a policy with inputs="noise" needs. With `observations`,
        `state` is X, which only bounds that read it need.
        """
        policy, automaton, k = self.policy, self._automaton, self.k
        if k is None:
            raise ValueError("Call reset(history) before the first step.")
        if k == automaton.steps:
            raise ValueError(f"The policy's {policy.steps} steps are over. Call reset(history) to start again.")
        if self.observations:
            inputs = {OBSERVATIONS: self._rows("The observation", x, policy.reading_size)}
            if automaton.reads_states:
                inputs[X] = self._rows("state", _for_bounds("it, with step(..., state=...)", state), policy.state_dim)
        else:
            inputs = {X: self._rows("x", x, policy.state_dim)}
        if NOISE in automaton.sizes:
            inputs[NOISE] = self._rows("noise", noise, policy.noise_dim) if k else np.zeros((1, policy.noise_dim))
        inputs |= self._registers if applied is None else self._registers_after(applied, k - 1)
        inputs |= self._known | {GIVEN: self._not_given}
        if k:
            control, registers = self._call(self._running, inputs, k - 1)
        else:
            control, registers = self._call(self._general, inputs, -automaton.first)
        if policy.moving_bounds:
            self._require_room(control, k)
        self._previous, self._registers, self.k = inputs, registers, k + 1
        if self.paths is None:
            return control[0].copy()
        return np.array(np.broadcast_to(control, (self.paths, policy.control_dim)))

    def _require_room(self, control: Array, k: int) -> None:
        if len(crossed := np.flatnonzero(np.isnan(control).any(axis=1))):
            where = "" if self.paths is None else f" on {len(crossed):,} of the paths, first on path {crossed[0]}"
            raise ValueError(
                f"`control_bounds` leave no control at t = {k * self.h:g}{where}, or what the policy reads is not "
                "defined there. The step was not taken. Check the state, or widen the bounds."
            )

    def _before_zero(self, name: str, history: Any) -> Array:
        steps = self.policy.history_steps
        return shaped_history(name, history, self._count, steps + 1, self.policy.state_dim)[:, : max(steps, 1)]

    def _call(self, program: Program, inputs: Inputs, row: int) -> tuple[Array, Inputs]:
        control, *registers = program(inputs, row)
        return control, dict(zip(self._automaton.registers, registers, strict=True))

    def _registers_after(self, applied: Any, k: int) -> Inputs:
        """Take step k again, with this control."""
        given = self._rows("applied", applied, self.policy.control_dim)
        if self._previous is None:
            return self._registers
        return self._call(self._general, self._previous | {GIVEN: given}, k - self._automaton.first)[1]

    def _rows(self, name: str, value: Any, size: int) -> Array:
        """A copy, of shape (paths, size)."""
        array = checks.real_array(name, value)
        if self.paths is None and array.size != size:
            raise ValueError(f"{name} has shape {array.shape}, and must hold {size} number{'s' * (size > 1)}.")
        if self.paths is not None and array.shape != (self.paths, size) and (*array.shape, 1) != (self.paths, size):
            raise ValueError(f"{name} has shape {array.shape}, and must have a row for each path: {self.paths, size}.")
        return array.reshape(self._count, size).copy()
