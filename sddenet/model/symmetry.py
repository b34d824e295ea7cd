"""Finding the exchangeable parts of a state, by relabelling them and seeing whether the equations notice.

A *table* has a row for each part, with the indices of that part's components. Components in no row are shared.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import values_on_paths
from sddenet.tracing.trace import trace

from .pde import Equation
from .sampling import Sampler, generator
from .traced import Model
from .trajectory import Trajectory

MOST_SHARED = 8  # components before and after the parts, in a table that is searched for
PROBES = 16
TOLERANCE = 1e-6  # of a result's size; a parameter may have been rounded to float32
NUDGE = 1e-4  # of a step's noise
REMEDY = (
    "They must enter every equation alike, with the same parameters and bounds. "
    "If they lie in an unusual order, give `parts`, with a row of indices for each. Otherwise use {}."
)


def _tables(size: int) -> list[Array]:
    """Parts that lie one after another, or component by component. The finest come first."""
    found = []
    for shared in range(min(MOST_SHARED, size - 2) + 1):
        for first in range(shared + 1):
            run = first + np.arange(size - shared)
            for each in (each for each in range(1, len(run) // 2 + 1) if len(run) % each == 0):
                found += [run.reshape(-1, each), run.reshape(each, -1).T][: min(each, 2)]
    return sorted(found, key=lambda table: (-len(table), -table.size))


def _shuffles(count: int) -> list[Array]:
    """A cycle of all the parts and one of all but the first, which together generate every permutation."""
    return [np.roll(np.arange(count), -1), np.append(0, np.roll(np.arange(1, count), -1))]


def _order(size: int, table: Array, shuffle: Array) -> Array:
    order = np.arange(size)
    order[table] = table[shuffle]
    return order


def _close(one: Array, other: Array) -> Array:
    size = np.max(abs(one), axis=0, where=np.isfinite(one), initial=0.0)
    return np.isclose(one, other, TOLERANCE, TOLERANCE**2 * size, equal_nan=True)


def _candidates(size: int, stated: Any) -> list[Array]:
    """What is `stated` is a table, a number of parts, or None."""
    if not isinstance(stated, tuple):
        return [table for table in _tables(size) if stated in (None, len(table))]
    if np.max(stated) >= size:
        raise ValueError(f"`parts` has the index {np.max(stated)}, and the state has only {size} components.")
    return [np.array(stated)]


def _refusal(name: str, stated: Any, lacking: str, other: str) -> ValueError:
    if stated is None:
        return ValueError(f"sd.DeepSet found {lacking} in {name}. {REMEDY.format(other)}")
    return ValueError(f"{name} does not stay the same when the given `parts` are exchanged. {REMEDY.format(other)}")


def equation_parts(equation: Equation, points: Array, stated: Any = None) -> Array:
    """The table under which a PDE is the same at these points. Its start need not be."""
    pde, dim, rng = equation.pde, equation.dim, generator("symmetry")
    shapes = {"x": (dim,), "u": (), "gradient": (dim,)}
    given = {name: rng.standard_normal((len(points), math.prod(shape))) for name, shape in shapes.items()}
    given["x"] = points

    def invariants(t: float) -> Any:
        """Of σ, only σσᵀ counts."""
        x, u, gradient = (Traced(Node("input", math.prod(shape), (), name), shape) for name, shape in shapes.items())
        found = [equation.number("terminal", x), 0.0 if pde.obstacle is None else equation.number("obstacle", t, x)]
        if pde.hamiltonian is not None:
            hessian = u * (np.outer(gradient, gradient) + np.eye(dim))
            return lift([*found, equation.number("hamiltonian", t, x, u, gradient, hessian)])
        z = equation.sigma_times(t, x, gradient, transposed=True)
        return lift([*found, equation.drift(t, x) @ gradient, z @ z, equation.number("driver", t, x, u, z)])

    def at(node: Node, order: Array) -> Array:
        with np.errstate(all="ignore"):
            moved = given | {name: given[name][:, order] for name in ("x", "gradient")}
            return values_on_paths(node, 0, lambda leaf: moved[leaf.detail])

    times = equation.h * np.unique([0, equation.steps // 2, equation.steps - 1])
    nodes = [trace(pde.terminal, invariants, [t]) for t in times.tolist()]
    usual = {node: at(node, np.arange(dim)) for node in nodes}
    for table in _candidates(dim, stated):
        orders = [_order(dim, table, shuffle) for shuffle in _shuffles(len(table))]
        if all(_close(usual[node], at(node, order)).all() for node in nodes for order in orders):
            return table
    raise _refusal(equation.name, stated, "no exchangeable parts", "sd.MLP")


class _Probe:
    """A problem's graphs at one step, on random pasts whose parts are relabelled."""

    def __init__(self, model: Model, k: int, starts: Array) -> None:
        self.model, self.k, rng = model, k, generator("symmetry", k)
        # The probes range from near the start to far from it, and every other one is positive throughout.
        sizes = np.geomspace(0.1, 3.0, PROBES)[:, None, None]
        signs = np.where(np.arange(PROBES) % 2, 1.0, -1.0)[:, None, None]

        def scattered(steps: int, centre: Array) -> Array:
            moves = sizes * rng.standard_normal((PROBES, steps, len(centre)))
            return np.where(centre != 0, centre * np.exp(moves), np.where(signs > 0, abs(moves), moves))

        self.states = scattered(model.history_steps + k + 1, starts)
        self.controls = scattered(model.control_steps + k + 1, np.zeros(model.m))
        self.parameters = model.family.split(model.family.draw(rng, PROBES)) if model.family.drawn else {}

    def leaves(self, parts: Array, drives: Array | None, shuffle: Array) -> Callable[[Node], Array]:
        """Without `drives`, all controls are equal. A random parameter moves with the parts if its size fits them."""
        model, k = self.model, self.k
        states = self.states[..., _order(model.n, parts, shuffle)]
        controls = self.controls[..., [0] * model.m if drives is None else _order(model.m, drives, shuffle)]
        path = Trajectory(model.h, k + 1, states[:, : model.history_steps + 1], controls[:, : model.control_steps])
        path.states[:, :-1], path.controls[...] = states, controls
        orders = {len(parts): shuffle, model.n: _order(model.n, parts, shuffle)}
        for parameter, values in self.parameters.items():
            path.parameters[parameter] = values[:, orders.get(values.shape[1], slice(None))]

        def leaf(node: Node) -> Array:
            if node.op == "input" and node.detail != "u":
                return np.zeros(node.size)
            return path.read(node.detail.at(k), k) if node.op == "term" else path.values(node, k)

        return leaf

    def values(self, nodes: Sequence[Node], leaves: Callable[[Node], Array]) -> Array:
        with np.errstate(all="ignore"):
            found = [values_on_paths(node, self.k, leaves) for node in nodes]
        return np.hstack([np.broadcast_to(part, (PROBES, part.shape[1])) for part in found])

    def _covariance(self, leaves: Callable[[Node], Array]) -> Array:
        """Of the next state on one path, for small noise. How the noises are numbered does not matter."""
        nudges = NUDGE * math.sqrt(self.model.h) * np.eye(self.model.noises)

        def nudged(node: Node) -> Array:
            is_noise = node.op == "input" and node.detail == "noise"
            return np.vstack([nudges, -nudges]) if is_noise else np.reshape(leaves(node), (-1, node.size))[-1]

        motion = list(self.model.motion.values())[-1]
        with np.errstate(all="ignore"):
            moved = np.broadcast_to(values_on_paths(motion, self.k, nudged), (2 * len(nudges), self.model.n))
            responses = moved[: len(nudges)] - moved[len(nudges) :]
            return np.asarray(responses.T @ responses)

    def agrees(self, parts: Array, drives: Array | None) -> bool:
        model, stated = self.model, self.model.stated
        numbers = [stated.step.cost, stated.step.shortfall, *stated.end, *([stated.stop] if stated.stop else [])]
        usual = self.leaves(parts, drives, np.arange(len(parts)))
        for shuffle in _shuffles(len(parts)):
            moved, order = self.leaves(parts, drives, shuffle), _order(model.n, parts, shuffle)
            pairs: list[tuple[list[Node], Any]] = [(numbers, slice(None)), ([stated.step.state], order)]
            if model.bounds is not None and drives is not None:
                of_controls = _order(model.m, drives, shuffle)
                pairs.append(([model.bounds], np.append(of_controls, model.m + of_controls)))
            for nodes, columns in pairs:
                if not _close(self.values(nodes, usual)[:, columns], self.values(nodes, moved)).all():
                    return False
            wanted, found = self._covariance(usual)[np.ix_(order, order)], self._covariance(moved)
            if np.any(abs(wanted - found) > 100 * TOLERANCE * np.sqrt(np.outer(*[np.diag(wanted)] * 2))):
                return False
        return True


def _control_tables(model: Model, count: int) -> Iterator[Array]:
    """Those whose parts have the same bounds, and last the one by which all controls are shared."""
    for table in _tables(model.m):
        if len(table) == count and all((ends[table] == ends[table[0]]).all() for ends in (model.low, model.high)):
            yield table
    yield np.zeros((count, 0), int)


def _observed_parts(probe: _Probe, parts: Array, drives: Array, observation: Sequence[Node]) -> Array | None:
    """The first part's values are those that only its own move changes. A cycle leads from them to the others'."""
    usual, cycled, others = (
        probe.values(observation, probe.leaves(parts, drives, shuffle))
        for shuffle in (np.arange(len(parts)), *_shuffles(len(parts)))
    )
    stays = _close(usual, others).all(axis=0)
    unclaimed, columns = np.array(~(stays & _close(usual, cycled).all(axis=0))), []
    while (firsts := np.flatnonzero(unclaimed & stays)).size:
        column = [int(firsts[0])]
        unclaimed[column[0]] = False
        for _ in parts[1:]:
            matches = np.flatnonzero(unclaimed & _close(usual, cycled[:, column[-1], None]).all(axis=0))
            if not matches.size:
                return None
            column.append(int(matches[0]))
            unclaimed[column[-1]] = False
        columns.append(column)
    return None if unclaimed.any() or not columns else np.array(columns).T


def problem_parts(model: Model, observation: Sequence[Node], stated: Any = None) -> tuple[Array, Array, Array]:
    """The tables of the state, the observation and the controls."""
    history = Sampler(model, 0, "symmetry", "float64").draws(0, 1).history
    starts = np.asarray(history[0, -1], float)
    probes = [_Probe(model, k, starts) for k in sorted({0, model.steps // 2, model.steps - 1})]
    for parts in _candidates(model.n, stated):
        if not probes[0].agrees(parts, None):
            continue
        for drives in _control_tables(model, len(parts)):
            if not all(probe.agrees(parts, drives) for probe in probes):
                continue
            if (reads := _observed_parts(probes[-1], parts, drives, observation)) is None:
                raise ValueError(
                    f"{model.name} has {len(parts)} exchangeable parts, but what its policy observes is not the same "
                    "values for each part, beside some that all share. Change `observe`, or use sd.LSTM()."
                )
            return parts, reads, drives
    raise _refusal(model.name, stated, "neither a population that interacts nor exchangeable parts", "sd.LSTM()")
