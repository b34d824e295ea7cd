"""A policy as one graph, from a call's inputs and its registers to the control and the next registers.

The controller runs this graph in NumPy, and the export translates it. It is traced from the network's
own `step`, and holds the delay terms, the problem's `observe` and the bounds.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.model.traced import Model
from sddenet.tracing.array import join, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.program import folded
from sddenet.tracing.recording import Recording, recording
from sddenet.tracing.terms import STATE, Term

from .policy import Policy
from .registers import Registers, Window, named_input, traced

X, OBSERVATIONS, NOISE = "x", "observations", "noise"  # the last is the previous step's increment
GIVEN = "given"  # a control that replaces the policy's own, as before time 0; NaN if there is none
BEFORE = Term("x", "lag", 1)


def _term_node(policy: Policy, term: Term) -> Node:
    return Node("term", term.size(policy.state_dim if term.signal == "x" else policy.control_dim), (), term)


def _observation(policy: Policy) -> list[Node]:
    """What the policy reads, from the states and controls."""
    if policy.network.inputs == "noise":
        return [_term_node(policy, STATE)]
    if policy.terms is not None:
        return [_term_node(policy, term) for term in policy.terms]
    if getattr(policy.problem, "observe", None) is None:
        raise ValueError(
            "This policy reads its problem's own `observe`. Load it with sd.load(path, problem), or on the command "
            "line give --problem. Or feed it the observations themselves, with observations=True."
        )
    assert policy.problem is not None
    return policy.observation(Model(policy.problem)).outputs


class Automaton:
    """It is called once for each step from `first` on, and a table's first row belongs to that step.

    A user feeds the last `history_steps` calls before time 0. Any before those repeat the first that is fed.
    With `observations`, what the policy observes is an input, and is not worked out from the states.
    """

    def __init__(self, policy: Policy, observations: bool = False) -> None:
        self.policy, self.observations = policy, observations
        seeded = policy.network.seeded(policy.state_dim)
        if observations and seeded:
            raise ValueError("A plain recurrent policy starts from the oldest state, so it must be fed states.")
        observed = [] if observations else _observation(policy)
        oldest = [_term_node(policy, BEFORE)] if seeded else []
        terms = [node.detail for node in ordered([*observed, *oldest]) if node.op == "term"]

        self.reads_past_states = not observations
        self.history_steps = policy.warm if observations else policy.history_steps
        past_controls = len(policy.past_controls) if any(term.signal == "u" for term in terms) else 0
        self.first = -max(self.history_steps, policy.warm, past_controls)
        self.sizes = {X: policy.state_dim}  # of the inputs that a user feeds
        if observations:
            self.sizes[OBSERVATIONS] = len(policy.inputs)
        elif policy.network.inputs == "noise":
            self.sizes[NOISE] = policy.noise_dim

        self._registers, self._found = Registers(self.first), dict[Node, Node]()
        with recording(Recording(unlimited=True)):
            control = self._trace(terms, observed, oldest)
        following = self._registers.needed_by(control.node)
        self.registers = {name: node.size for name, node in following.items()}
        self.outputs = folded([control.node, *following.values()])

    def reads(self, name: str) -> bool:
        return any(node.op == "input" and node.detail == name for node in ordered(self.outputs))

    def _trace(self, terms: list[Term], observed: list[Node], oldest: list[Node]) -> Any:
        policy, given = self.policy, named_input(GIVEN, self.policy.control_dim)
        signals = {
            "x": (named_input(X, policy.state_dim), -policy.history_steps),
            "u": (given, -len(policy.past_controls)),
        }
        h = policy.horizon / policy.steps
        self._windows = {
            signal: Window(self._registers, current, [term for term in terms if term.signal == signal], start, h)
            for signal, (current, start) in signals.items()
        }
        observation = named_input(OBSERVATIONS, len(policy.inputs)) if self.observations else self._value(observed)
        if NOISE in self.sizes:
            observation = self._open_loop(observation)
        chosen = self._request(observation, self._value(oldest))
        control = np.where(given == given, given, chosen)
        self._windows["u"].push(control)
        return control

    def _value(self, outputs: list[Node]) -> Any:
        """A problem's graph, with its delay terms read from the windows and its tables on the calls' rows."""
        found = self._found
        for node in ordered(outputs):
            if node in found:
                continue
            if node.op == "term":
                found[node] = self._windows[node.detail.signal].read(node.detail).node
            elif node.op == "constant":
                found[node] = lift(self._registers.by_step(node.detail)).node
            else:
                found[node] = replace(node, args=tuple(found[arg] for arg in node.args))
        return join([traced(found[node]) for node in outputs])

    def _open_loop(self, x: Any) -> Any:
        """The state up to time 0, and the sum of the noise since."""
        registers, noise = self._registers, named_input(NOISE, self.policy.noise_dim)
        held = registers.new(x.size + noise.size)
        value = registers.until(0, np.append(x, np.zeros(noise.size)), held + np.append(np.zeros(x.size), noise))
        registers.store(held, value)
        return value

    def _weights(self) -> dict[str, Any]:
        policy = self.policy
        if policy.weights_at(0) is policy.weights:
            return policy.weights
        steps = [policy.weights_at(k) for k in range(policy.steps)]
        return {name: self._registers.by_step(np.array([step[name] for step in steps])) for name in steps[0]}

    def _carried(self, size: int, oldest: Any) -> tuple[Any, Any]:
        """A register of the cell, and its value, which is fresh when the warm-up starts."""
        register = self._registers.new(size)
        if not size:
            return register, register
        start = np.concatenate([oldest, np.zeros(size)])[:size]
        return register, self._registers.until(-self.policy.warm, start, register)

    def _request(self, observation: Any, oldest: Any) -> Any:
        """The network's control, within the fixed bounds."""
        policy, registers, weights = self.policy, self._registers, self._weights()
        layout, cell = policy.layout, policy.layout.cell
        clock = registers.by_step(policy.clock[:, None], -policy.warm)
        inputs = np.concatenate([policy.inputs(observation), clock, [1.0]])
        carry_register, carry = self._carried(cell.carry, oldest)
        memory_register, memory = self._carried(cell.hidden, oldest)
        hidden, next_carry, next_memory = policy.network.step(weights, carry, memory, inputs)
        rows = np.concatenate([carry, inputs, hidden])
        registers.store(carry_register, rows[policy.windowed :][: cell.window] if cell.window else next_carry)
        registers.store(memory_register, next_memory)
        raw = weights["output"] @ rows[layout.output.source :]
        return policy.outputs.at_levels(policy.outputs.gain * raw + policy.outputs.shift)
