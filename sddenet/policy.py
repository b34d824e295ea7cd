"""A network with its weights, and with everything else that it takes to compute a control."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from . import checks, limits
from .checks import Array
from .kernels import controls
from .kernels.cells import Layer, Shape
from .model import STATE, Model
from .networks import MLP, Network, Recurrent, SlopedMLP
from .past import Term
from .tracing.graph import Graph, Node, unique

if TYPE_CHECKING:
    from .controller import Controller
    from .problem import Problem


@dataclass(eq=False)
class Policy:
    """control = clip(offset + scale * map(gain * network(inputs) + shift), low, high), by component.

    The inputs are `(observation - centre) * spread`, the step's entry of `clock`, and a one.
    """

    network: Network  # with every size filled in
    horizon: float
    steps: int
    state_dim: int
    noise_dim: int
    history_steps: int
    past_controls: Array  # (steps before time 0, control_dim)
    terms: list[Term] | None  # the observation, or None if the problem's `observe` or the noise is
    windowed: int  # how many of the observed values enter an MLP's window
    clock: Array  # (warm + steps,)
    centre: Array
    spread: Array
    maps: Array
    offset: Array
    scale: Array
    gain: Array
    shift: Array
    low: Array
    high: Array
    weights: dict[str, Array] = field(default_factory=dict)
    problem: Problem | None = None  # only for its `observe`

    @property
    def control_dim(self) -> int:
        return len(self.maps)

    @property
    def warm(self) -> int:
        """Steps of the history that the network reads."""
        return len(self.clock) - self.steps

    @property
    def parameter_count(self) -> int:
        return sum(layer.rows * layer.cols for layer in self.shape.layers)

    @property
    def seeded(self) -> int:
        """Units whose state starts from the oldest x."""
        network = self.network
        return min(self.state_dim, network.hidden or 0) if isinstance(network, Recurrent) and network.plain else 0

    @property
    def shape(self) -> Shape:
        """The cell's rows and layers, with the output layer last."""
        inputs, network = len(self.centre) + 2, self.network
        if isinstance(network, MLP):
            shape, linear = network.cell.shape(network.hidden, inputs, self.warm * self.windowed), 0
        else:
            shape = network.cell.shape(network.hidden, inputs)
            linear = shape.carry
        source = shape.carry + inputs - 1 if network.plain and shape.layers else linear
        cols, target = shape.carry + inputs + shape.hidden - source, sum(layer.rows for layer in shape.layers)
        rows = 1 if isinstance(network, SlopedMLP) else self.control_dim
        return shape._replace(layers=[*shape.layers, Layer("output", rows, cols, source, target, warms_up=False)])

    def weights_at(self, k: int) -> dict[str, Array]:
        return self.weights

    def flat_weights(self) -> Array:
        return np.concatenate([self.weights[layer.name].ravel() for layer in self.shape.layers])

    def tensors(self, flat: Array) -> dict[str, Array]:
        """A flat vector, such as a gradient, cut into one matrix per layer."""
        layers = self.shape.layers
        parts = np.split(flat, np.cumsum([layer.rows * layer.cols for layer in layers])[:-1])
        return {layer.name: part.reshape(layer.rows, layer.cols) for layer, part in zip(layers, parts, strict=True)}

    def with_weights(self, flat: Array) -> Policy:
        return dataclasses.replace(self, weights=self.tensors(np.array(flat, dtype=float)))

    def observation(self, model: Model) -> Graph:
        """What the policy reads, on a problem that must have its grid and dimensions."""
        pairs = {
            "steps": (self.steps, model.steps),
            "horizon": (self.horizon, model.horizon),
            "state_dim": (self.state_dim, model.n),
            "control_dim": (self.control_dim, model.m),
            "noise_dim": (self.noise_dim if self.network.inputs == "noise" else model.noises, model.noises),
        }
        for name, (own, other) in pairs.items():
            if not math.isclose(own, other, rel_tol=1e-12):
                raise ValueError(
                    f"The policy was trained with {name} = {own:g}, and {model.name} has {other:g}. "
                    "Train one for this problem."
                )
        graph = _observation(model, self.network, self.terms)
        if graph.size != len(self.centre):
            raise ValueError(
                f"The policy reads {len(self.centre)} values, and {model.name}.observe gives {graph.size}."
            )
        return graph

    def controller(self, *, observations: bool = False) -> Controller:
        """The policy as a live controller, in NumPy alone."""
        from .controller import Controller

        return Controller(self, observations)

    def __repr__(self) -> str:
        return f"<Policy {self.network!r}, {self.parameter_count:,} parameters>"


def _observation(model: Model, network: Network, terms: list[Term] | None) -> Graph:
    if network.inputs == "noise":
        return Graph([Node("input", model.n + model.noises, (), "driver")], "The observation")
    if terms is not None:
        return Graph(
            [Node("term", t.size(model.n if t.signal == "x" else model.m), (), t) for t in terms], "The observation"
        )
    if model.observe is None:
        raise ValueError(f"The policy was trained on a problem's own `observe`, and {model.name} has none.")
    return model.observe


def _default_terms(model: Model) -> tuple[list[Term], int]:
    """x, the previous control if the problem reads past controls, and the problem's delay terms."""
    if any(term.signal == "u" for term in model.terms):
        return unique([STATE, Term("u", "lag", 1), *model.terms]), model.n + model.m
    return model.terms, model.n


def _resolved(model: Model, network: Network, random_history: bool, own_terms: bool) -> tuple[Network, int]:
    """The network with its sizes filled in, and the number of steps of history that it reads."""
    width = 16 * math.ceil((model.n + model.m + 12) / 16)
    if isinstance(network, MLP):
        reach = model.reach if own_terms else max(model.reach, model.history_steps)
        warm = reach if network.window is None else checks.whole_steps("window", network.window, model.h, limits.STEPS)
        hidden = (2 * width, 2 * width) if network.hidden is None else network.hidden
        return dataclasses.replace(network, hidden=hidden, window=warm * model.h), warm
    assert isinstance(network, Recurrent)
    if network.warmup is not None:
        warm = checks.whole_steps("warmup", network.warmup, model.h, limits.STEPS)
    elif network.plain:
        warm = max(model.history_steps - 1, 0)
    else:  # an infinite memory among the inputs already sums up all that its history matters for
        warm = min(model.history_steps, model.reach if own_terms else limits.STEPS) if random_history else 0
    return dataclasses.replace(network, hidden=network.hidden or width, warmup=warm * model.h), warm


def _grid(model: Model) -> tuple[float, int, int, int, int, Array]:
    """What a policy keeps of its problem, in the order of its fields."""
    return (
        model.horizon,
        model.steps,
        model.n,
        model.noises,
        model.history_steps,
        model.past_controls(model.control_steps),
    )


def new_policy(model: Model, network: Network, random_history: bool, rng: np.random.Generator) -> Policy:
    """A policy with fresh weights, which reads raw inputs and maps its outputs on a scale of one."""
    own_terms = network.inputs == "observed" and model.observe is None
    terms, windowed = _default_terms(model) if own_terms else ([STATE] if network.inputs == "state" else None, 0)
    observed = _observation(model, network, terms).size
    network, warm = _resolved(model, network, random_history, own_terms)
    k = np.arange(-warm, model.steps)
    clock = (
        k * model.h
        if network.plain
        else (np.maximum(k, 0) / model.steps - 0.5) * 12**0.5 + np.minimum(k, 0) / max(warm, 1)
    )
    low, high = (model.low, model.high) if network.bounds is None else np.clip([model.low, model.high], *network.bounds)
    policy = Policy(
        network,
        *_grid(model),
        terms,
        windowed or observed,
        clock,
        np.zeros(observed),
        np.ones(observed),
        *output_maps(low, high, network.output),
        np.ones(model.m),
        np.zeros(model.m),
        low,
        high,
        problem=model.problem if terms is None else None,
    )
    limits.require_memory(
        64 * policy.parameter_count, f"A network of {policy.parameter_count:,} weights", "Use a smaller one."
    )
    shape = policy.shape
    ones = {
        shape.carry + observed + 1,
        *(layer.source + layer.cols - 1 for layer in shape.layers[1:-1] if isinstance(network, MLP)),
    }
    for layer in shape.layers:
        weighted = np.array([layer.source + j not in ones for j in range(layer.cols)])
        bound = math.sqrt(6 / (layer.rows // layer.gates + weighted.sum()))
        start_at_zero = layer.name == "output" and not network.plain
        policy.weights[layer.name] = (
            rng.uniform(-bound, bound, (layer.rows, layer.cols)) * weighted * (not start_at_zero)
        )
    return policy


def output_maps(low: Array, high: Array, output: str) -> tuple[Array, Array, Array]:
    """For each component, the map, offset and scale that keep it within its bounds."""
    below, above = np.isfinite(low), np.isfinite(high)
    one_sided = controls.RELU if output == "relu" else controls.SOFTPLUS
    maps = np.select([below & above, below | above], [controls.SIGMOID, one_sided], controls.IDENTITY)
    return maps, np.select([below, above], [low, high], 0.0), np.select([below & above, above], [high - low, -1.0], 1.0)


def constant_policy(model: Model, control: Any = 0.0) -> Policy:
    """The same control at all times: an output layer on the clock and a one, and nothing else."""
    m = model.m
    return Policy(
        MLP((), 0.0),
        *_grid(model),
        [],
        0,
        np.zeros(model.steps),
        np.zeros(0),
        np.zeros(0),
        np.full(m, controls.IDENTITY),
        np.zeros(m),
        np.ones(m),
        np.ones(m),
        np.zeros(m),
        model.low,
        model.high,
        {"output": np.column_stack([np.zeros(m), np.broadcast_to(control, m)])},
    )
