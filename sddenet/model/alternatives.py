"""Jumps whose height is found by taking the step again, as it would be on their other side.

The step's values do not change. Once training gives such a jump a slope, its height becomes a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.interpret import values_on_paths
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.slopes import SIDES, as_traced, chosen, detached, margin, sloped, substituted

PROBES, PROBED_RANGE = 8, (0.1, 3.0)  # random values, at which two margins are compared
IN_PROPORTION = 1e-6  # relative
MOST_SHARED = 8  # boundaries, as each costs part of a step


class Alternative(NamedTuple):
    condition: Any
    outputs: StepOutputs  # on the other side
    side: Any = 1.0  # 1 where the condition holds, and otherwise -1


def nodes_of(outputs: StepOutputs) -> list[Node]:
    return ordered(node for node in outputs if node is not None)


def changed(outputs: StepOutputs, changes: Mapping[Node, Node], aside: bool = False) -> StepOutputs:
    """The step with some nodes changed. No gradient passes through what is computed again `aside`."""
    present = {name: node for name, node in outputs._asdict().items() if node is not None}
    changes = {old: detached(new) for old, new in changes.items()} if aside else changes
    new = substituted(list(present.values()), changes, detached if aside else None)
    return outputs._replace(**dict(zip(present, new, strict=True)))


def with_heights(taken: StepOutputs, alternatives: Sequence[Alternative]) -> StepOutputs:
    new = {}
    for name, node in taken._asdict().items():
        heights = []
        for condition, other, side in alternatives:
            if getattr(other, name) is not node:
                difference = as_traced(detached(node)) - as_traced(getattr(other, name))
                heights.append(chosen(condition, side * difference, 0.0))
        if heights:
            new[name] = sloped(node, functools.reduce(np.add, heights, as_traced(node)))
    return taken._replace(**new)


def _probed_margins(comparisons: Sequence[Node], steps: int) -> dict[Node, Array]:
    """Each (probes, size), at the first and the last step. Leaves that read the same thing get the same values."""
    rng, drawn = np.random.default_rng(0), dict[Any, Array]()

    def leaves(node: Node) -> Array:
        return drawn.setdefault((node.detail, node.size), rng.uniform(*PROBED_RANGE, (PROBES, node.size)))

    def probed(node: Node, k: int) -> Array:
        return np.broadcast_to(values_on_paths(margin(node), k, leaves), (PROBES, node.size))

    with np.errstate(all="ignore"):
        return {node: np.vstack([probed(node, 0), probed(node, steps - 1)]) for node in comparisons}


def _on_the_boundary(margins: Array, boundary: Array) -> Array:
    """Which columns of `margins` are a fixed multiple of `boundary`."""
    with np.errstate(all="ignore"):
        known = np.isfinite(boundary) & (boundary != 0)
        margins, boundary = margins[known], boundary[known]
        factors = boundary @ margins / (boundary @ boundary)
        errors = np.linalg.norm(margins - np.outer(boundary, factors), axis=0)
        return np.asarray((errors < IN_PROPORTION * np.linalg.norm(margins, axis=0)) & (len(set(boundary)) > 2))


def _crossed(comparison: Node, components: Array) -> Any:
    holds = as_traced(comparison)
    return np.where(components, 1 - holds, holds)


def _sharp(comparison: Node, components: Array) -> Node:
    """A copy in which these components are no jumps."""
    copy = replace(comparison, args=tuple(arg if arg.op == "constant" else detached(arg) for arg in comparison.args))
    mixed: Any = np.where(components, as_traced(copy), as_traced(comparison))
    return copy if components.all() else cast(Node, mixed.node)


def with_shared_boundaries(outputs: StepOutputs, stop: Node, steps: int) -> StepOutputs:
    """Comparisons that lie on a boundary of the stop become one jump with it, as when ruin both ends a path and costs.

    Given a slope each, they would pull against each other on the two sides, of which the paths see mostly one.
    """
    comparisons = [node for node in nodes_of(outputs) if node.op in SIDES]
    margins = _probed_margins(comparisons, steps)
    groups: list[tuple[Node, int, dict[Node, Array]]] = []  # a component of the stop, and those that share its boundary
    shared = {node: np.zeros(node.size, bool) for node in comparisons}
    for node in filter(shared.__contains__, ordered([stop])):
        for i in range(node.size):
            if not shared[node][i] and len(groups) < MOST_SHARED:
                group = {other: _on_the_boundary(margins[other], margins[node][:, i]) for other in comparisons}
                if sum(map(np.sum, group.values())) > 1:
                    groups.append((node, i, {other: on for other, on in group.items() if on.any()}))
                    shared = {other: shared[other] | group[other] for other in comparisons}
    sharp = {node: _sharp(node, components) for node, components in shared.items() if components.any()}
    taken, alternatives = changed(outputs, sharp), []
    for node, i, group in groups:
        crossed = {sharp[other]: _crossed(sharp[other], on).node for other, on in group.items()}
        side = 2 * as_traced(detached(node))[i] - 1
        alternatives.append(Alternative(as_traced(node)[i], changed(taken, crossed, aside=True), side))
    return with_heights(taken, alternatives)
