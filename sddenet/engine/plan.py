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
)
from sddenet.kernels.networks import activations
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.policies.scaling import OutputMap
from sddenet.support.checks import Array
from sddenet.tracing.emit import Emitted, emit
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.slopes import detached

from .buffer import Buffer
from .pasts import Pasts


@dataclass(frozen=True)
class Plan:
    """All that the targets share. Each derives the rest of its layout from this, and passes that to `pack`."""

    model: Model
    policy: Policy  # a constant one stands in for a rule
    pasts: Pasts
    sizes: Sizes
    frame: FrameRows
    rows: BufferRows
    offsets: Offsets
    layers: tuple[Layer, ...]
    row_of: Callable[[Node], int]  # where in a frame an input or a delay term lies
    functions: dict[str, Emitted]
    cell: str | None  # the module with the network's kernels, if it has a hidden part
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
        return self.pasts.history_size + self.sizes.steps * self.sizes.noises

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


def _rounded_up(bounds: Array, dtype: Any) -> Array:
    """Bounds are rounded inwards, so that they hold exactly in float32 too."""
    with np.errstate(over="ignore"):
        rounded = bounds.astype(dtype)
    return np.where(rounded < bounds, np.nextafter(rounded, dtype.type(np.inf)), rounded)


def _learned(model: Model, policy: Policy) -> range:
    """The steps whose use of the weights the gradient counts."""
    return model.learned or range(-policy.warm, model.steps)


def _frame(
    model: Model, policy: Policy, start: int, end: int, observed: int, is_network: bool
) -> tuple[FrameRows, list[Layer]]:
    """The rows of a frame whose delay terms lie from `start` to `end`, and the layers that act on them."""
    cell, open_loop = policy.layout.cell, policy.network.inputs == "noise"
    carry = end + (observed if open_loop else 0)
    inputs = carry + cell.carry
    hidden = inputs + observed + 2
    memory = hidden + cell.hidden + cell.trends
    adjoints = memory + cell.extra
    is_rectifying = policy.network.family == "feedforward" and policy.network.activation_code == activations.RELU
    layers, weights = list[Layer](), 0
    for matrix in policy.layout.matrices if is_network else []:
        first = max(0 if matrix.warms_up else policy.warm, policy.warm + _learned(model, policy).start)
        places = carry + matrix.source, adjoints + matrix.target, first, weights
        rectified = is_rectifying and matrix is not policy.layout.output
        layers.append(Layer(matrix.rows, matrix.cols, *places, rectified, rectified and bool(layers)))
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
        hidden=hidden, memory=memory, adjoints=adjoints, raw=raw, mirror=mirror, frame_size=size,
    ), layers  # fmt: skip


def _add_function(
    function: Emitted, ints: Buffer, reals: Buffer, steps: range, work: int = 0, kept: bool = False
) -> int:
    """Its tables start at the first of the `steps` at which it runs."""
    varies = len(steps) > 1 and any(len(part) > 1 for part in function.table)
    rows = np.arange(len(steps) if varies else 1)
    table = np.hstack([np.zeros((len(rows), 0)), *(part.take(rows, axis=0, mode="clip") for part in function.table)])
    start, fixed, indices = reals.add(table), reals.add(*function.fixed), ints.add(*function.indices)
    return ints.add(GraphPlaces(start, table.shape[1] * varies, steps.start, fixed, indices, work, kept))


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
    warm, cell = policy.warm, policy.layout.cell
    pasts = Pasts(model, observation, warm)
    observation, terms, origin = pasts.observe, pasts.terms, pasts.origin
    nodes = [*observation.nodes, *pasts.step.nodes]
    sensors = max([0, *(node.size for node in nodes if node.op == "input" and node.detail == "sensor")])
    *term_rows, end = np.cumsum([policy.control_dim + model.noises + sensors, *map(pasts.term_size, terms)]).tolist()
    frame, layers = _frame(model, policy, term_rows[0], end, observation.size, is_network)

    def row_of(node: Node) -> int:
        if node.op == "input":
            return int(getattr(frame, node.detail))
        if node.op == "lookup":
            return pasts.stored(node.detail).path
        return next(int(row) for term, row in zip(terms, term_rows, strict=True) if term.same(node.detail))

    if not model.feedback:
        observation = Graph([detached(node) for node in observation.outputs])
    observe, step = emit(observation, row_of, is_network), emit(pasts.step, row_of)
    terminal = emit(pasts.terminal, row_of)
    # The adjoint of a lone step, whose values may hold whole networks, need not compute them again.
    lone = model.steps == 1
    terminal_work = step.work if lone else 0

    adj_paths = pasts.size + model.steps * model.noises + 1  # normals come in pairs
    out = frame.adjoints + cell.carry  # after the adjoint frame, and the rows that pass a window's adjoint on
    work = out + max(observation.size, pasts.step.size)
    ring = work + max(observe.work, step.work, terminal_work + terminal.work)
    rows = BufferRows(pasts.x.path, pasts.u.path, pasts.size, adj_paths, adj=0, out=out, work=work, ring=ring)

    ints, reals = Buffer(len(layout.PLAN.names)), Buffer()
    tracks = pasts.track_places(reals)
    sizes = Sizes(
        n=model.n, m=model.m, levels=policy.control_dim, applies=StepOutputs.of(model.step).applied is not None,
        noises=model.noises, sensors=sensors, steps=model.steps, warm=warm, origin=origin,
        first_frame=min((layer.first for layer in layers), default=warm), history_points=model.history_steps + 1,
        control_points=pasts.control_points, term_count=len(terms), track_count=len(tracks),
        next_state=pasts.step.size - model.n, observed=observation.size,
        window=cell.window, windowed=policy.windowed, units=cell.hidden, learned_end=_learned(model, policy).stop,
        activation=policy.network.activation_code, seeded=policy.network.seeded(model.n),
        has_cell=cell.carry + cell.hidden > 0, layer_count=len(policy.layout.matrices) * is_network,
        product_count=len(layers), weight_count=policy.layout.size * is_network,
    )  # fmt: skip
    offsets = Offsets(
        terms=ints.add([pasts.term_places(term, row, reals) for term, row in zip(terms, term_rows, strict=True)]),
        tracks=ints.add(tracks),
        maps=ints.add(policy.outputs.maps),
        numbers=reals.add([model.h, math.sqrt(model.h), model.sign, model.penalty * model.h, 0.0, 0.0]),
        times=reals.add(policy.clock),
        centre=reals.add(policy.inputs.centre if is_network else np.zeros(observation.size)),
        inverse_scale=reals.add(policy.inputs.inverse_scale if is_network else np.ones(observation.size)),
        bounds=reals.add(_bounds(model, policy.outputs, np.dtype(dtype))),
        past_controls=reals.add(model.past_controls(pasts.control_points)),
        observe=_add_function(observe, ints, reals, range(pasts.observe_first, model.steps)),
        step=_add_function(step, ints, reals, range(model.steps), kept=lone),
        terminal=_add_function(terminal, ints, reals, range(model.steps, model.steps + 1), terminal_work, kept=True),
    )
    with np.errstate(over="ignore"):
        numbers = np.concatenate(ints.parts), np.concatenate(reals.parts).astype(dtype)
    functions = {"observe": observe, "step": step, "terminal": terminal}
    kernels = policy.network.kernels if sizes.has_cell else None
    return Plan(model, policy, pasts, sizes, frame, rows, offsets, tuple(layers), row_of, functions, kernels, *numbers)
