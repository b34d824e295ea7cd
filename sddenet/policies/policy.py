"""A network with its weights, and with everything else that it takes to compute a control."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sddenet.model import controls, sensors
from sddenet.model.control_sets import ControlSet
from sddenet.model.population import means_in, require_population
from sddenet.model.traced import Model
from sddenet.support import limits
from sddenet.support.checks import Array
from sddenet.tracing.array import lift
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.parameters import parameters_in
from sddenet.tracing.terms import STATE, Term, reaching, unique

from . import pipeline
from .known import Known
from .networks import MLP, composed
from .networks.base import Network
from .networks.layout import Layout
from .scaling import OutputMap, Standardiser

if TYPE_CHECKING:
    from sddenet.model.problem import Problem

    from .controller import Controller


@dataclass(eq=False)
class Policy:
    """A network that reads the standardised observation, the step's entry of `clock`, and a one."""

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
    inputs: Standardiser
    outputs: OutputMap
    weights: dict[str, Array] = field(default_factory=dict)
    problem: Problem | None = None  # only for its `observe`, and for bounds that move
    control_set: tuple[ControlSet, ...] = ()  # if it is more than bounds; the outputs are then a request
    moving_bounds: bool = False  # whether the problem's `control_bounds` is a method
    stationary: bool = False  # whether it has no clock, and so runs for any number of steps
    sensed: bool = False  # whether it was made for readings with sensor noise
    known: tuple[Known, ...] = ()  # the parameters that it is told

    def __post_init__(self) -> None:
        if self.network.exchanges_inputs:
            self.inputs = self.inputs.tied(self.network.input_labels(len(self.inputs)))

    @property
    def control_dim(self) -> int:
        return len(self.outputs.maps)

    @property
    def warm(self) -> int:
        """Steps of the history that the network reads."""
        return len(self.clock) - self.steps

    @property
    def curves(self) -> list[Known]:
        """The known parameters that the network takes whole."""
        return [known for known in self.known if _is_curve(self.network, known)]

    @property
    def told(self) -> list[Known]:
        """The others, which end its observation."""
        return [known for known in self.known if not _is_curve(self.network, known)]

    @property
    def reading_size(self) -> int:
        """Of its observation, without those."""
        return len(self.inputs) - sum(known.size for known in self.told)

    @property
    def parameter_count(self) -> int:
        return self.layout.size

    @cached_property
    def layout(self) -> Layout:
        return self.network.layout(len(self.inputs), self.warm * self.windowed, self.control_dim)

    def weights_at(self, k: int) -> dict[str, Array]:
        return self.weights

    def flat_weights(self) -> Array:
        return np.concatenate([self.weights[matrix.name].ravel() for matrix in self.layout.matrices])

    def fields(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(Policy)}

    def with_weights(self, flat: Array) -> Policy:
        return dataclasses.replace(self, weights=self.layout.split(np.array(flat, dtype=float)))

    def with_outputs(self, **changes: Array) -> Policy:
        return dataclasses.replace(self, outputs=dataclasses.replace(self.outputs, **changes))

    def over(self, steps: int) -> Policy:
        """A stationary policy, for another number of steps."""
        clock = np.zeros(self.warm + steps)
        return dataclasses.replace(self, steps=steps, horizon=self.horizon / self.steps * steps, clock=clock)

    def on(self, model: Model) -> Policy:
        """The policy with the model's kind of control, and if it has no clock, for the model's length."""
        self._check_kind(model)
        fitted = dataclasses.replace(self, **_kind_of_control(model))
        if not self.stationary:
            return fitted
        if not math.isclose(h := self.horizon / self.steps, model.h, rel_tol=1e-9):
            raise ValueError(
                f"The policy was trained with a step of horizon / steps = {h:g}, and {model.name} has {model.h:g}. "
                "Change `horizon` and `steps` together, or train one for this problem."
            )
        return dataclasses.replace(fitted.over(model.steps), horizon=model.horizon, stationary=model.stationary)

    def control_graph(self) -> Graph | None:
        """From the outputs, which are the input "u", to the control to apply. None if they are the same."""
        if not self.moving_bounds:
            control = controls.applied(self.control_set, None) if self.control_set else None
        elif self.problem is None:
            raise ValueError(
                "This policy keeps to its problem's `control_bounds`. Load it with sd.load(path, problem)."
            )
        else:
            control = Model(self.problem).stated.control
        return control and Graph([control.control.node], "The control")

    def _check_kind(self, model: Model) -> None:
        if model.stationary and not self.stationary:
            raise ValueError(f"The policy has a clock, and {model.name} is `stationary`. Train one for this problem.")
        own, other = (
            [part.kind for part in parts if not controls.is_box([part])]
            for parts in (self.control_set, model.control_set)
        )
        if own and own != other:
            raise ValueError(
                f"The policy was trained with a `control_set` of {' and '.join(own)}, which {model.name} lacks. "
                "Train one for this problem."
            )

    def observation(self, model: Model) -> Graph:
        """What the policy reads, on a problem that must have its grid and dimensions."""
        self._check_kind(model)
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
        if graph.size != self.reading_size:
            raise ValueError(
                f"The policy reads {self.reading_size} values, and {model.name}.observe gives {graph.size}."
            )
        if model.population == 1 and self.terms and any(means_in(graph.outputs)):
            require_population(model, "The policy reads a population's means")
        told = [known.node(model.family) for known in self.told]
        return Graph([*graph.outputs, *told], "The observation") if told else graph

    def graphs(self, model: Model) -> composed.Graphs | None:
        """Of a network that is written in NumPy."""
        if not isinstance(self.network, composed.Composed):
            return None
        curves = []
        for known in self.curves:
            value = known.stated(model.family)
            node = model.family.nodes.setdefault(known.name, lift(value).node)
            curves.append(composed.Curve(node, value.shape, known.centre, known.deviation))
        return composed.traced(self.network, len(self.inputs), self.control_dim, self.steps, tuple(curves))

    def warn_if_outside(self, model: Model) -> None:
        """Of the range of known parameters that it was trained on."""
        for known in self.known:
            known.warn_if_outside(known.stated(model.family), stacklevel=5)

    def controller(self, *, observations: bool = False, paths: int | None = None) -> Controller:
        """The policy as a live controller, in NumPy alone: of one path, or of `paths` at once."""
        from .controller import Controller

        return Controller(self, observations, paths)

    def export(
        self, path: str | os.PathLike[str], *, observations: bool | None = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Write the policy as an ONNX file, and return its metadata. docs/deploying.md says how to feed it.

        With `observations`, what the policy observes is a further input. That is the default for a noisy `observe`.
        """
        from .export import export

        return export(self, path, observations, overwrite)

    def __repr__(self) -> str:
        return f"<Policy {self.network!r}, {self.parameter_count:,} parameters>"


def _is_curve(network: Network, known: Known) -> bool:
    return network.reads_curves and bool(known.shape)


def _observation(model: Model, network: Network, terms: list[Term] | None) -> Graph:
    if network.inputs == "noise":
        return Graph([Node("input", model.n + model.noises, (), "open_loop")], "The observation")
    if terms is not None:
        nodes = [Node("term", model.term_size(term), (), term) for term in terms]
        if nodes and model.members.sensor_noise is not None and model.readings is None:
            nodes = [sensors.sensed_terms(nodes, model.members.sensor_noise)]
        return Graph(nodes, "The observation")
    if model.observe is None:
        raise ValueError(f"The policy was trained on a problem's own `observe`, and {model.name} has none.")
    return model.observe


def _default_terms(model: Model) -> tuple[list[Term], int]:
    """x, the previous control if the problem reads past controls, and the problem's means and delay terms.

    A term that a varying parameter enters is left to the network's memory, as it may give a hidden one away.
    With sensor noise there is one reading of x a step, so its delay terms are left to the network's memory.
    """
    fixed = [term for term in model.terms if not any(parameters_in([Node("term", 0, (), term)]))]
    terms = unique(seen for term in [*fixed, *model.averages] if (seen := term.observable()))
    if model.members.sensor_noise is not None:
        terms = [STATE, *(term for term in terms if not sensors.reads_state(term))]
    if any(term.signal == "u" for term in model.terms):
        return unique([STATE, Term("u", "lag", 1), *terms]), model.n + model.m
    return terms, model.n


def _with_lags(model: Model, network: composed.Composed) -> tuple[Network, list[Term]]:
    """The states and controls within the delays' reach. On another grid, it keeps to the same times."""
    reads = [read for term in model.terms for read in term.reads()]
    reaches = {signal: max([0, *(read.steps for read in reads if read.signal == signal)]) for signal in "xu"}
    if model.members.sensor_noise is not None:
        reaches["x"] = 0
    counts = network.lags or tuple(min(reach, composed.MOST_LAGS) * (reach > 1) for reach in reaches.values())
    lags = [
        Term(signal, "lag", **reaching(max(reach * (index + 1) / count, signal == "u")))
        for (signal, reach), count in zip(reaches.items(), counts, strict=True)
        for index in range(count)
    ]
    return dataclasses.replace(network, lags=counts), lags


def _kind_of_control(model: Model) -> dict[str, Any]:
    parts = () if controls.is_box(model.control_set) else model.control_set
    return {"control_set": parts, "moving_bounds": model.bounds is not None}


def _unweighted(
    model: Model, network: Network, terms: list[Term] | None, windowed: int, clock: Array, outputs: OutputMap,
    known: tuple[Known, ...] = (),
) -> Policy:  # fmt: skip
    """A policy on raw inputs, as yet without weights."""
    read = _observation(model, network, terms).size
    observed = read + sum(one.size for one in known if not _is_curve(network, one))
    grid = model.horizon, model.steps, model.n, model.noises, model.history_steps
    inputs, past = Standardiser(np.zeros(observed), np.ones(observed)), model.past_controls(model.control_steps)
    return Policy(
        network, *grid, past, terms, windowed or read, 0 * clock if model.stationary else clock, inputs, outputs,
        problem=model.problem if terms is None or model.bounds else None,
        stationary=model.stationary, sensed=model.members.sensor_noise is not None, known=known,
        **_kind_of_control(model),
    )  # fmt: skip


def new_policy(
    model: Model, network: Network, random_history: bool, rng: np.random.Generator, knowing: bool = True
) -> Policy:
    """A policy with Glorot weights and zero biases, which reads raw inputs and maps its outputs on a scale of one.

    Unless it is `knowing`, it is not told the known parameters.
    """
    if model.stationary and network.inputs == "noise":
        raise ValueError(f"An open loop is a plan in time, and {model.name} is `stationary`. Use other `inputs`.")
    own_terms = network.inputs == "observed" and model.observe is None
    terms, windowed = _default_terms(model) if own_terms else ([STATE] if network.inputs == "state" else None, 0)
    network, warm = network.resolved(model, own_terms, random_history)
    if terms and own_terms and network.heeds_lags:
        terms += pipeline.on_their_way(terms)
    if terms and own_terms and isinstance(network, composed.Composed):
        network, lags = _with_lags(model, network)
        terms += lags
    known = tuple(Known.of(model.family.names[parameter], parameter) for parameter in model.family.known if knowing)
    read = model.readings if terms is None and model.readings else _observation(model, network, terms)
    told = [one.node(model.family) for one in known if not _is_curve(network, one)]
    network = network.arranged(model, [*read.outputs, *told])
    k = np.arange(-warm, model.steps)
    passed = pipeline.progress(model.steps, model.terms if network.heeds_lags else [])
    standard_time = (passed[np.maximum(k, 0)] - 0.5) * 12**0.5 + np.minimum(k, 0) / max(warm, 1)
    low, high = (model.low, model.high) if network.bounds is None else np.clip([model.low, model.high], *network.bounds)
    outputs = OutputMap.within(low, high, network.output)
    clock = k * model.h if network.plain else standard_time
    policy = _unweighted(model, network, terms, windowed, clock, outputs, known)
    layout = policy.layout
    limits.require_memory(64 * layout.size, f"A network of {layout.size:,} weights", "Use a smaller one.")
    for matrix in layout.matrices:
        weighted = ~np.isin(matrix.source + np.arange(matrix.cols), [layout.one, *layout.cell.ones])
        bound = math.sqrt(6 / (matrix.rows // matrix.gates + weighted.sum()))
        drawn = rng.uniform(-bound, bound, (matrix.rows, matrix.cols)) * weighted
        policy.weights[matrix.name] = 0 * drawn if matrix is layout.output and not network.plain else drawn
    network.initialised(policy.weights, rng)
    return policy


def constant_policy(model: Model, control: Any = 0.0, terms: Sequence[Term] = ()) -> Policy:
    """The same control at all times: an output layer with biases alone. It observes the `terms`, to no effect."""
    outputs = OutputMap.clipping(model.low, model.high)
    policy = _unweighted(model, MLP((), 0.0), list(terms), 0, np.zeros(model.steps), outputs)
    weights = np.zeros(policy.parameter_count)
    policy.layout.output_column(weights, policy.layout.one)[...] = control
    return policy.with_weights(weights)
