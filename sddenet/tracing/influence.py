"""Which of a graph's values the control can change, component by component."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sddenet.support.checks import Array

from .graph import Graph, Node, ordered
from .interpret import node_value
from .operations import ELEMENTWISE

Flags = Callable[[Node], Array]  # for an input or a delay term, whether each component is influenced


def _nonzero(node: Node) -> Array:
    return np.asarray(node.detail.any(axis=0)) if node.op == "constant" else np.ones(node.size, bool)


def _through_product(node: Node, left: Array, right: Array) -> Array:
    """A fixed zero in either factor lets nothing through."""
    rows, depth, cols = node.detail
    a, b = map(_nonzero, node.args)
    return np.ravel(
        left.reshape(rows, depth) @ b.reshape(depth, cols) | a.reshape(rows, depth) @ right.reshape(depth, cols)
    )


def influenced(nodes: Iterable[Node], leaves: Flags) -> dict[Node, Array]:
    """A flag for each component of each node, which come after their arguments."""
    flags: dict[Node, Array] = {}
    for node in nodes:
        args = [flags[arg] for arg in node.args]
        if not args:
            flags[node] = np.zeros(node.size, bool) if node.op in ("constant", "parameter") else leaves(node)
        elif node.op == "multiply":  # a fixed zero lets nothing through
            flags[node] = np.broadcast_to(
                args[0] & _nonzero(node.args[1]) | args[1] & _nonzero(node.args[0]), node.size
            )
        elif node.op in ELEMENTWISE:
            flags[node] = np.broadcast_to(functools.reduce(np.logical_or, args), node.size)
        elif node.op == "matmul":
            flags[node] = _through_product(node, *args)
        elif node.op == "interp":
            flags[node] = args[0]
        else:  # moves, sums and maxima treat flags as they do numbers
            flags[node] = node_value(node, [arg[None].astype(float) for arg in args], 0)[0] > 0
    return flags


def under_control(step: Graph, nodes: Sequence[Node]) -> dict[Node, Array]:
    """The flags of the `nodes`, given the graph of a step, whose last output is the next state."""
    states = np.zeros(step.outputs[-1].size, bool)

    def leaves(node: Node) -> Array:
        if node.op == "input":
            return np.full(node.size, node.detail == "u")
        if node.detail.signal != "x":
            return np.ones(node.size, bool)
        if node.detail.source or node.detail.on_path:  # any part of an expression or a delay may reach any component
            parts = [part.output for part in (node.detail.source, node.detail.delay) if part]
            flags = influenced(ordered(parts), leaves)
            return np.full(node.size, any(flags[part].any() for part in parts)) | (not node.detail.source and states)
        mixes = node.detail.weights is not None and node.detail.weights.ndim == 4
        return np.full(node.size, states.any()) if mixes else states

    while (reached := influenced(step.nodes, leaves)[step.outputs[-1]] & ~states).any():
        states = states | reached
    return influenced(nodes, leaves)
