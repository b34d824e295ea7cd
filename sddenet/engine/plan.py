"""The memory layout and the generated source for one policy on one problem; see `kernels.layout`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.kernels import layout
from sddenet.kernels.layout import (
    BlockPlaces,
    BufferRows,
    FrameRows,
    GraphPlaces,
    Layer,
    LayerStorage,
    Offsets,
    Sizes,
    TargetSizes,
    TermPlaces,
    TrackPlaces,
)
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.policies.scaling import OutputMap
from sddenet.support.checks import Array
from sddenet.tracing.emit import Emitted, emit
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.outputs import EXTRA, StepOutputs
from sddenet.tracing.slopes import detached
from sddenet.tracing.terms import FOREVER, Term, unique

# A growing recursion amplifies its rounding errors. Beyond this growth, a memory is summed afresh.
LARGEST_GROWTH = 20.0


@dataclass(frozen=True)
class Plan:
    """All that the targets share. Each derives the rest of its layout from this, and passes that to `pack`."""

    model: Model
    policy: Policy  # a constant one stands in for a rule
    sizes: Sizes
    frame: FrameRows
    rows: BufferRows
    offsets: Offsets
    layers: tuple[Layer, ...]
    extra: slice  # of the paths buffer: the trajectory of the library's own rows
    row_of: Callable[[Node], int]  # where in a frame an input or a delay term lies
    functions: dict[str, Emitted]
    cell: str | None  # the module with the network's kernels, if it has a hidden part
    term_reach: int  # steps, summed over the delay terms
    ints: Array  # those that follow the header
    reals: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reals.dtype

    @property
    def paths_size(self) -> int:
        """Rows that the trajectories, the noise and the trajectories' adjoints need."""
        return self.rows.adj_paths + self.rows.noise_path

    @property
    def drawn_size(self) -> int:
        """Numbers in one path's history and noise."""
        return self.sizes.history_points * self.sizes.n + self.sizes.steps * self.sizes.noises

    def pack(
        self, paths_size: int, scratch_size: int, storage: Sequence[LayerStorage], block: BlockPlaces | None = None
    ) -> Array:
        """The kernel's integers. `storage` has an entry for each layer."""
        layers = [field for layer, stored in zip(self.layers, storage, strict=True) for field in (*layer, *stored)]
        start = len(layout.PLAN.names) + len(self.ints)
        target = TargetSizes(paths_size, scratch_size, layers=start, block=start + len(layers))
        ints = np.concatenate([self.sizes, self.frame, self.rows, self.offsets, target, self.ints, layers, block or ()])
        if max(ints.max(), self.reals.size) >= 2**31:
            raise ValueError(f"{self.model.name} needs over 2^31 numbers a path. Use fewer steps or dimensions.")
        return ints.astype(np.int32)


class _Buffer:
    def __init__(self, start: int = 0) -> None:
        self.parts: list[Array] = []
        self.size = start

    def add(self, *arrays: Any) -> int:
        """Append the arrays, and return where the first lies."""
        start = self.size
        for array in arrays:
            self.parts.append(np.ravel(array))
            self.size += self.parts[-1].size
        return start


def _rounded_up(bounds: Array, dtype: Any) -> Array:
    """Bounds are rounded inwards, so that they hold exactly in float32 too."""
    with np.errstate(over="ignore"):
        rounded = bounds.astype(dtype)
    return np.where(rounded < bounds, np.nextafter(rounded, dtype.type(np.inf)), rounded)


def _frame(
    model: Model, policy: Policy, start: int, end: int, observed: int, is_network: bool
) -> tuple[FrameRows, list[Layer]]:
    """The rows of a frame whose delay terms lie from `start` to `end`, and the layers that act on them."""
    cell, open_loop = policy.layout.cell, policy.network.inputs == "noise"
    carry = end + (observed if open_loop else 0)
    inputs = carry + cell.carry
    hidden = inputs + observed + 2
    adjoints = hidden + cell.hidden + cell.extra
    layers, weights = [], 0
    for matrix in policy.layout.matrices if is_network else []:
        first = 0 if matrix.warms_up else policy.warm
        layers.append(Layer(matrix.rows, matrix.cols, carry + matrix.source, adjoints + matrix.target, first, weights))
        weights += matrix.rows * matrix.cols
    raw = layers[-1].target if is_network else inputs  # a rule's result is its observation
    size, mirror = raw + policy.control_dim if is_network else adjoints, 0
    if policy.network.with_slopes:
        mirror = size - inputs
        size += mirror + max(layer.rows for layer in layers)
        layers += [layer._replace(source=layer.source + mirror, target=layer.target + mirror) for layer in layers]
    return FrameRows(
        u=0, noise=policy.control_dim, sensor=policy.control_dim + model.noises, x=start,
        open_loop=end if open_loop else 0, carry=carry, inputs=inputs,
        hidden=hidden, memory=hidden + cell.hidden, adjoints=adjoints, raw=raw, mirror=mirror, frame_size=size,
    ), layers  # fmt: skip


def _weighted(places: TermPlaces, weights: Array, reals: _Buffer) -> TermPlaces:
    oldest_first = weights[:, ::-1].swapaxes(1, 2) if weights.ndim == 4 else weights[:, ::-1]
    places = places._replace(kind=layout.MATRIX if weights.ndim == 4 else layout.WEIGHTED, lag=weights.shape[1] - 1)
    return places._replace(weights=reals.add(oldest_first), weights_stride=weights[0].size, last_row=len(weights) - 1)


def _term_places(
    model: Model, term: Term, path: int, components: int, target: int, warm: int, reals: _Buffer
) -> TermPlaces:
    lag = term.steps - (term.signal == "u")
    places = TermPlaces(path, components, target, term.size(components), layout.LAG, lag)
    if term.kind != "memory":
        return places if term.weights is None else _weighted(places, term.weights, reals)
    known = model.history_steps if term.signal == "x" else model.control_steps
    start = -min(warm, known) if term.steps == FOREVER else -warm
    places = _weighted(places, term.memory_weights(model.h, known + start)[None], reals)
    if term.steps == 0 or -term.decay * model.h * (warm + model.steps) > math.log(LARGEST_GROWTH):
        return places
    # A step adds the newest cell and, with a finite window, drops the one that has left it.
    fade, newest = term.recursion(model.h)
    newest = np.append(newest, 0.0)[:2]
    dropped = np.zeros(2) if term.steps == FOREVER else -(fade**term.steps) * newest
    recursion = reals.add(fade, newest, dropped if term.signal == "x" else dropped[::-1])
    return places._replace(kind=layout.MEMORY, start=start, recursion=recursion)


def _add_function(function: Emitted, ints: _Buffer, reals: _Buffer, work: int = 0, kept: bool = False) -> int:
    times = max((len(part) for part in function.table), default=1)
    columns = [np.broadcast_to(part, (times, part.shape[1])) for part in function.table]
    table = np.hstack([np.zeros((times, 0)), *columns])
    start, stride = reals.add(table), table.shape[1] if times > 1 else 0
    return ints.add(GraphPlaces(start, stride, 0, reals.add(*function.fixed), ints.add(*function.indices), work, kept))


def _bounds(model: Model, outputs: OutputMap, dtype: np.dtype[Any]) -> Array:
    """Each control's numbers, as `kernels.rollout.controls` reads them."""
    low, high = np.clip([outputs.low, outputs.high], model.low, model.high)
    low, high = _rounded_up(low, dtype), -_rounded_up(-high, dtype)
    return np.column_stack([outputs.offset, outputs.scale, outputs.gain, outputs.shift, low, high])


def make_plan(model: Model, given: Policy | Rule | Graph, dtype: str) -> Plan:
    """A graph stands for a rule whose first outputs are the control. A recording holds the rest too."""
    is_network = isinstance(given, Policy)
    policy = given if isinstance(given, Policy) else constant_policy(model)
    if isinstance(given, Policy):
        observation = given.observation(model)
    else:
        observation = given if isinstance(given, Graph) else model.rule(given)
    outputs, extra_start = StepOutputs.of(model.step), getattr(model, "extra_start", np.zeros(0))
    terms = unique([*model.terms, *observation.terms, *([EXTRA] if extra_start.size else [])])
    warm, cell = policy.warm, policy.layout.cell
    nodes = [*observation.nodes, *model.step.nodes]
    sensors = max([0, *(node.size for node in nodes if node.op == "input" and node.detail == "sensor")])
    components = {"x": model.n, "u": model.m, "z": extra_start.size}
    term_sizes = [term.size(components[term.signal]) for term in terms]
    *term_rows, end = np.cumsum([policy.control_dim + model.noises + sensors, *term_sizes]).tolist()
    frame, layers = _frame(model, policy, term_rows[0], end, observation.size, is_network)

    def row_of(node: Node) -> int:
        if node.op == "input":
            return int(getattr(frame, node.detail))
        return next(int(row) for term, row in zip(terms, term_rows, strict=True) if term.same(node.detail))

    if not model.feedback:
        observation = Graph([detached(node) for node in observation.outputs])
    observe, step = emit(observation, row_of, is_network), emit(model.step, row_of)
    terminal = emit(model.terminal, row_of)
    # The adjoint of a lone step, whose values may hold whole networks, need not compute them again.
    lone = model.steps == 1
    terminal_work = step.work if lone else 0

    origin = max(warm + max(1, *(term.steps for term in terms)), model.control_steps)
    points = origin + model.steps + 1
    u_path, z_path, noise_path = (points * np.cumsum(list(components.values()))).tolist()
    adj_paths = noise_path + model.steps * model.noises + 1  # normals come in pairs
    out = frame.adjoints + cell.carry  # after the adjoint frame, and the rows that pass a window's adjoint on
    work = out + max(observation.size, model.step.size)
    ring = work + max(observe.work, step.work, terminal_work + terminal.work)
    rows = BufferRows(0, u_path, noise_path, adj_paths, adj=0, out=out, work=work, ring=ring)

    sizes = Sizes(
        levels=policy.control_dim, applies=outputs.applied is not None, sensors=sensors,
        track_count=extra_start.size > 0, next_state=model.step.size - model.n,
        n=model.n, m=model.m, noises=model.noises, steps=model.steps, warm=warm, origin=origin,
        first_frame=min((layer.first for layer in layers), default=warm), history_points=model.history_steps + 1,
        term_count=len(terms), observed=observation.size, windowed=policy.windowed, units=cell.hidden,
        activation=policy.network.activation_code, seeded=policy.network.seeded(model.n),
        has_cell=cell.carry + cell.hidden > 0, layer_count=len(policy.layout.matrices) * is_network,
        product_count=len(layers), weight_count=policy.layout.size * is_network,
    )  # fmt: skip
    ints, reals = _Buffer(len(layout.PLAN.names)), _Buffer()
    paths = {"x": rows.x_path, "u": u_path, "z": z_path}
    extra_past = reals.add(np.tile(extra_start, origin + 1))
    places = [
        _term_places(model, term, paths[term.signal], components[term.signal], row, warm, reals)
        for term, row in zip(terms, term_rows, strict=True)
    ]
    offsets = Offsets(
        terms=ints.add(places),
        tracks=ints.add(TrackPlaces(z_path, extra_start.size, sizes.next_state - extra_start.size, extra_past, False)),
        maps=ints.add(policy.outputs.maps),
        numbers=reals.add([model.h, math.sqrt(model.h), model.sign, model.penalty * model.h, 0.0, 0.0]),
        times=reals.add(policy.clock),
        centre=reals.add(policy.inputs.centre if is_network else np.zeros(observation.size)),
        inverse_scale=reals.add(policy.inputs.inverse_scale if is_network else np.ones(observation.size)),
        bounds=reals.add(_bounds(model, policy.outputs, np.dtype(dtype))),
        past_controls=reals.add(model.past_controls(origin + 1)),
        observe=_add_function(observe, ints, reals),
        step=_add_function(step, ints, reals, kept=lone),
        terminal=_add_function(terminal, ints, reals, terminal_work, kept=True),
    )
    with np.errstate(over="ignore"):
        numbers = np.concatenate(ints.parts), np.concatenate(reals.parts).astype(dtype)
    functions = {"observe": observe, "step": step, "terminal": terminal}
    kernels, reach = policy.network.kernels if sizes.has_cell else None, sum(max(term.steps, 0) for term in terms)
    return Plan(
        model,
        policy,
        sizes,
        frame,
        rows,
        offsets,
        tuple(layers),
        slice(z_path, noise_path),
        row_of,
        functions,
        kernels,
        reach,
        *numbers,
    )
