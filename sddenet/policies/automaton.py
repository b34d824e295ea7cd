"""A policy as one graph, from a call's inputs and its registers to the control and the next registers.

The controller runs this graph in NumPy, and the export translates it. It is traced from the network's
own `step`, and holds the delay terms, the problem's `observe` and the bounds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sddenet.model.family import Family
from sddenet.model.traced import Model
from sddenet.tracing.array import join
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.program import folded, table
from sddenet.tracing.recording import Recording, recording
from sddenet.tracing.terms import STATE, Term

from .networks.composed import Composed, Curve, step_row
from .pasts import Need, Pasts, needs_of
from .policy import Policy
from .registers import Registers, named_input

X, OBSERVATIONS, NOISE = "x", "observations", "noise"  # the last is the previous step's increment
GIVEN = "given"  # a control that replaces the policy's own, as before time 0; NaN if there is none
GIVE_PROBLEM = "Load it with sd.load(path, problem), or on the command line give --problem."
BEFORE = Term("x", "lag", 1)
TAKEN = X, OBSERVATIONS, NOISE, GIVEN, "u", "memory", "next_memory"
Shapes = dict[str, tuple[int, ...]]


def _term_node(policy: Policy, term: Term) -> Node:
    return Node("term", term.size(policy.state_dim if term.signal == "x" else policy.control_dim), (), term)


def _observation(policy: Policy) -> list[Node]:
    """What the policy reads, from the states and controls, without any sensor's noise."""
    if policy.network.inputs == "noise":
        return [_term_node(policy, STATE)]
    if policy.terms is not None:
        return [_term_node(policy, term) for term in policy.terms]
    if getattr(policy.problem, "observe", None) is None:
        raise ValueError(
            f"This policy reads its problem's own `observe`. {GIVE_PROBLEM} "
            "Or feed it the observations themselves, with observations=True or --observations."
        )
    assert policy.problem is not None
    model = Model(policy.problem)
    policy.on(model).observation(model)  # which checks that they fit
    assert model.readings is not None
    return model.readings.outputs


def _projection(policy: Policy) -> list[Node]:
    """From the network's request, as the input "u", to the control."""
    if policy.moving_bounds and policy.problem is None:
        raise ValueError(f"This policy keeps to its problem's `control_bounds`. {GIVE_PROBLEM}")
    graph = policy.control_graph()
    return graph.outputs if graph else [Node("input", policy.control_dim, (), "u")]


def lacks_problem(policy: Policy) -> bool:
    """Whether it cannot be fed states, for want of code that a file does not hold."""
    own_observe = policy.terms is None and policy.network.inputs != "noise"
    return policy.problem is None and (own_observe or policy.moving_bounds)


class Automaton:
    """It is called once for each step from `first` on, and a table's first row belongs to that step.

    A user feeds the last `history_steps` calls before time 0. Any before those repeat the first that is fed.
    With `observations`, what the policy observes is an input, and is not worked out from the states.
    Each known parameter is an input of its own name, and a curve may come in another of the `shapes`.
    """

    def __init__(self, policy: Policy, observations: bool = False, shapes: Shapes | None = None) -> None:
        self.policy, self.observations = policy, observations
        self.shapes = {known.name: (shapes or {}).get(known.name, known.shape) for known in policy.known}
        seeded = policy.network.seeded(policy.state_dim)
        if observations and seeded:
            raise ValueError("A plain recurrent policy starts from the oldest state, so it must be fed states.")
        observed = [] if observations else _observation(policy)
        oldest = [_term_node(policy, BEFORE)] if seeded else []
        projection = _projection(policy)
        needs = needs_of(
            [*observed, *oldest, *projection], {"x": -policy.history_steps, "u": -len(policy.past_controls)}
        )

        of_states = [need for need in needs if need.signal == "x" and need.source is None]
        self.reads_states = bool(of_states)
        self.remembers_states = self.reads_states and any(
            need.steps and (need.source or need.signal == "x") for need in needs
        )
        self.history_steps = policy.history_steps
        if observations:
            self.history_steps = max(policy.warm, policy.history_steps if self.remembers_states else 0)
        self.first = min(-self.history_steps, -policy.warm, *(need.start for need in needs))
        self.steps = None if policy.stationary else policy.steps
        self.sizes = {X: policy.state_dim}  # of the inputs that a user feeds
        if observations:
            self.sizes[OBSERVATIONS] = policy.reading_size
        elif policy.network.inputs == "noise":
            self.sizes[NOISE] = policy.noise_dim

        for name, shape in self.shapes.items():
            if name in TAKEN:
                raise ValueError(f"The parameter `{name}` has the name of one of a controller's own inputs. Rename it.")
            self.sizes[name] = math.prod(shape)

        self._registers = Registers(self.first)
        with recording(Recording(unlimited=True)):
            control = self._trace(needs, observed, oldest, projection)
        following = self._registers.needed_by(control.node)
        self.registers = {name: node.size for name, node in following.items()}
        self.outputs = folded([control.node, *following.values()])
        self.pools = any(node.op == "mean" for node in ordered(self.outputs))  # whether its paths are one population

    def _parameter(self, node: Node) -> Any:
        name = Family(self.policy.problem).names[node.detail]
        if name not in self.shapes:
            raise ValueError(
                f"This policy's problem reads the hidden parameter `{name}` in `observe` or in `control_bounds`. "
                "Feed it the observations, with observations=True, or load it with a problem that has the true value."
            )
        return named_input(name, node.size)

    def _trace(self, needs: list[Need], observed: list[Node], oldest: list[Node], projection: list[Node]) -> Any:
        policy, given = self.policy, named_input(GIVEN, self.policy.control_dim)
        pasts = Pasts(
            self._registers,
            needs,
            policy.horizon / policy.steps,
            named_input(X, policy.state_dim),
            given,
            self._parameter,
        )
        observation = named_input(OBSERVATIONS, policy.reading_size) if self.observations else pasts.value(observed)
        if NOISE in self.sizes:
            observation = self._open_loop(observation)
        observation = join([observation, *(named_input(known.name, known.size) for known in policy.told)])
        chosen = pasts.value(projection, self._request(observation, pasts.value(oldest)))
        control = np.where(given == given, given, chosen)
        pasts.push(control)
        return control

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
        policy, network = self.policy, self.policy.network
        clock = self._registers.by_step(policy.clock[:, None], -policy.warm)
        inputs, weights = np.concatenate([policy.inputs(observation), clock, [1.0]]), self._weights()
        if isinstance(network, Composed):
            raw = network.outputs(weights, inputs, self._channels(network, weights))
        else:
            raw = self._stepped(weights, inputs, oldest)
        return policy.outputs.at_levels(policy.outputs.gain * raw + policy.outputs.shift)

    def _channels(self, network: Composed, weights: dict[str, Any]) -> Any:
        """The step's row of what the network prepares from the curves, which it does up to time 0."""
        registers, curves = self._registers, []
        for known in self.policy.curves:
            given = named_input(known.name, self.sizes[known.name])
            curves.append(Curve(given.node, self.shapes[known.name], known.centre, known.deviation).standardised(given))
        if (prepared := network.prepared(weights, curves, self.policy.steps)) is None:
            return None
        kept = registers.new(prepared.size)
        registers.store(kept, value := registers.until(0, prepared.ravel(), kept))
        return step_row(
            value.reshape(prepared.shape), lambda rows: table(rows[np.maximum(range(self.first, len(rows)), 0)])
        )

    def _stepped(self, weights: dict[str, Any], inputs: Any, oldest: Any) -> Any:
        """The raw outputs of a cell and an output layer."""
        policy, registers = self.policy, self._registers
        layout, cell = policy.layout, policy.layout.cell
        carry_register, carry = self._carried(cell.carry, oldest)
        memory_register, memory = self._carried(cell.hidden, oldest)
        hidden, next_carry, next_memory = policy.network.step(weights, carry, memory, inputs)
        rows = np.concatenate([carry, inputs, hidden])
        registers.store(carry_register, rows[policy.windowed :][: cell.window] if cell.window else next_carry)
        registers.store(memory_register, next_memory)
        return weights["output"] @ rows[layout.output.source :]
