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
from sddenet.model.population import require_population
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.policies.scaling import OutputMap
from sddenet.support.checks import Array
from sddenet.tracing.emit import Emitted, Home, emit, kept_rows
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.parameters import PREPARED
from sddenet.tracing.slopes import detached

from .buffer import Buffer
from .cells import traced_cell, written_cell
from .frames import frame_rows, learned, traced_layers
from .pasts import Pasts
from .phases import Exchanges
from .workload import Workload

OVERRUN = 32  # rows past an opening's, which the CPU's gradient may read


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
    row_of: Callable[[Node], int]  # where in a frame an input, a mean or a delay term lies
    functions: dict[str, Emitted]
    cell: str | None  # the source of the network's kernels, if it has a hidden part
    exchanges: Exchanges
    paths_size: int  # rows of the trajectories and the noise, of the former's adjoints, and of a network's opening
    ints: Array  # those that follow the header
    reals: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reals.dtype

    @property
    def in_phases(self) -> bool:
        """Whether its tiles advance together."""
        return self.sizes.population > 1 or self.exchanges.widest > 0

    @property
    def drawn_size(self) -> int:
        """Numbers in one path's history, parameters and noise."""
        return self.pasts.history_size + self.pasts.parameters + self.sizes.steps * self.sizes.noises

    def workload(self, paths: int, passes: float = 1.0) -> Workload:
        sizes, reach = self.sizes, sum(max(term.steps, 0) for term in self.pasts.terms)
        rows, passes = self.frame.frame_size + self.rows.ring, passes * self.dtype.itemsize / 4
        return Workload(sizes.warm + sizes.steps + 1, sizes.weight_count, rows, paths, passes, reach)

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


def _add_function(
    function: Emitted, ints: Buffer, reals: Buffer, steps: range, work: int = 0, kept: bool = False
) -> int:
    """Its tables start at the first of the `steps` at which it runs."""
    varies = len(steps) > 1 and any(len(part) > 1 for part in function.table)
    rows = np.arange(len(steps) if varies else 1)
    table = np.hstack([np.zeros((len(rows), 0)), *(part.take(rows, axis=0, mode="clip") for part in function.table)])
    start, fixed, indices = reals.add(table), reals.add(*function.fixed), ints.add(*function.indices)
    return ints.add(
        GraphPlaces(start, table.shape[1] * varies, steps.start, fixed, indices, work, kept, len(function.exchanges))
    )


def _bounds(model: Model, outputs: OutputMap, dtype: np.dtype[Any]) -> Array:
    """Each control's numbers, as `kernels.rollout.controls` reads them."""
    low, high = np.clip([outputs.low, outputs.high], model.low, model.high)
    low, high = _rounded_up(low, dtype), -_rounded_up(-high, dtype)
    return np.column_stack([outputs.offset, outputs.scale, outputs.gain, outputs.shift, low, high])


def _row_finder(
    model: Model, pasts: Pasts, frame: FrameRows, placed: list[int], means: list[Node]
) -> Callable[[Node], int]:
    """`placed` has the first row of each delay term, and then of each mean."""
    rows_of_means = dict(zip(means, placed[len(pasts.terms) :], strict=False))

    def row_of(node: Node) -> int:
        if node.op == "input":
            return int(getattr(frame, node.detail))
        if node.op == "parameter":
            return pasts.parameters if node.detail == PREPARED else int(model.family.columns[node.detail].start)
        if node.op == "lookup":
            return pasts.stored(node.detail).path
        if node.op == "mean":
            return rows_of_means[node]
        return next(row for term, row in zip(pasts.terms, placed, strict=False) if term.same(node.detail))

    return row_of


def make_plan(model: Model, given: Policy | Rule | Graph, dtype: str) -> Plan:
    """A graph stands for a rule whose first outputs are the control. A recording holds the rest too."""
    is_network, everything = isinstance(given, Policy), model.differentiated
    policy = given if isinstance(given, Policy) else constant_policy(model)
    if isinstance(given, Policy):
        observation = given.observation(model)
    else:
        observation = given if isinstance(given, Graph) else model.rule(given)
    warm, cell, (traced, opening) = policy.warm, policy.layout.cell, policy.graphs(model) or (None, None)
    pasts = Pasts(model, observation, warm, opening.size if opening else 0)
    observation, terms, origin = pasts.observe, pasts.terms, pasts.origin
    if not model.feedback:
        observation = Graph([detached(node) for node in observation.outputs])
    nodes = [node for graph in (observation, pasts.step, pasts.terminal, traced) if graph for node in graph.nodes]
    sensors = max([0, *(node.size for node in nodes if node.op == "input" and node.detail == "sensor")])
    means = list(dict.fromkeys(node for node in nodes if node.op == "mean"))
    first_rows = [
        policy.control_dim + model.noises + sensors,
        *map(pasts.term_size, terms),
        *(node.size for node in means),
    ]
    placed = np.cumsum(first_rows).tolist()
    frame, layers = frame_rows(model, policy, placed[0], placed[-1], observation.size, is_network, traced)
    row_of, layer_count = _row_finder(model, pasts, frame, placed, means), len(policy.layout.matrices) * bool(layers)

    observe = emit(observation, row_of, is_network or everything, everything)
    step, terminal = (emit(graph, row_of, True, everything) for graph in (pasts.step, pasts.terminal))
    adj_paths = pasts.size + model.steps * model.noises + 1  # normals come in pairs
    paths_size, each_step, at_start = adj_paths + pasts.size, Emitted(), Emitted()
    source = written_cell(policy.network.kernels) if cell.carry + cell.hidden and not traced else None
    if traced:
        each_step = emit(traced, row_of, True, everything, Home("frame", frame.memory, 0))
        if each_step.exchanges:
            require_population(model, "The network pools a population's features")
        if opening:
            at_start = emit(opening, row_of, True, everything, Home("past", paths_size, len(each_step.layers)))
            paths_size += sum(kept_rows(opening)) + OVERRUN
        layers = [layer for function in (each_step, at_start) for layer in traced_layers(model, policy, function)]
        source = traced_cell(each_step, at_start if opening else None)
    exchanges = Exchanges(*(tuple(function.exchanges) for function in (observe, each_step, step, terminal)))
    # The adjoint of a lone step, whose values may hold whole networks, need not compute them again.
    lone = model.steps == 1
    terminal_work = step.work if lone else 0

    out = frame.adjoints + cell.carry  # after the adjoint frame, and the rows that pass a window's adjoint on
    work = out + max(
        observation.size, pasts.step.size, exchanges.widest, policy.control_dim, pasts.x.path - pasts.parameters
    )
    ring = work + max(observe.work, step.work, terminal_work + terminal.work, each_step.work, at_start.work)
    rows = BufferRows(pasts.x.path, pasts.u.path, pasts.size, adj_paths, adj=0, out=out, work=work, ring=ring)

    ints, reals = Buffer(len(layout.PLAN.names)), Buffer()
    tracks = pasts.track_places(reals)
    sizes = Sizes(
        n=model.n, m=model.m, levels=policy.control_dim, applies=StepOutputs.of(model.step).applied is not None,
        noises=model.noises, sensors=sensors, steps=model.steps, warm=warm, origin=origin,
        first_frame=0 if everything else min((layer.first for layer in layers), default=warm),
        earliest=-origin - 1 if everything else 1, history_points=model.history_steps + 1,
        control_points=pasts.control_points, term_count=len(terms), track_count=len(tracks),
        next_state=pasts.step.size - model.n, observed=observation.size,
        window=cell.window, windowed=policy.windowed, units=cell.hidden, learned_end=learned(model, policy).stop,
        activation=policy.network.activation_code, seeded=policy.network.seeded(model.n),
        has_cell=source is not None, layer_count=layer_count, product_count=len(layers) - len(at_start.layers),
        opening_count=len(at_start.layers), weight_count=policy.layout.size * is_network,
        parameters=pasts.parameters, parameters_at=pasts.history_size, tilts=pasts.tilts,
        population=model.population, common=model.common,
    )  # fmt: skip
    offsets = Offsets(
        terms=ints.add([pasts.term_places(term, row, reals) for term, row in zip(terms, placed, strict=False)]),
        tracks=ints.add(tracks),
        maps=ints.add(policy.outputs.maps),
        numbers=reals.add(
            [model.h, math.sqrt(model.h), model.sign, model.penalty * model.h, *[0.0] * (2 + pasts.tilts)]
        ),
        times=reals.add(policy.clock),
        centre=reals.add(policy.inputs.centre if is_network else np.zeros(observation.size)),
        inverse_scale=reals.add(policy.inputs.inverse_scale if is_network else np.ones(observation.size)),
        bounds=reals.add(_bounds(model, policy.outputs, np.dtype(dtype))),
        past_controls=reals.add(model.past_controls(pasts.control_points)),
        observe=_add_function(observe, ints, reals, range(pasts.observe_first, model.steps)),
        step=_add_function(step, ints, reals, range(model.steps), kept=lone),
        cell=_add_function(each_step, ints, reals, range(model.steps)),
        opening=_add_function(at_start, ints, reals, range(1)),
        terminal=_add_function(terminal, ints, reals, range(model.steps, model.steps + 1), terminal_work, kept=True),
    )
    with np.errstate(over="ignore"):
        numbers = np.concatenate(ints.parts), np.concatenate(reals.parts).astype(dtype)
    functions = {"observe": observe, "step": step, "terminal": terminal}
    return Plan(
        model, policy, pasts, sizes, frame, rows, offsets, tuple(layers), row_of, functions, source, exchanges,
        paths_size, *numbers,
    )  # fmt: skip
