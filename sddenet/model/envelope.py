"""The fixed bounds that a graph's values evidently keep to, on every path and at every time."""

from __future__ import annotations

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.interpret import node_value

INCREASING = "view", "join", "sum", "largest", "add", "maximum", "minimum", "positive", "tanh", "expit", "exp"
Range = tuple[Array, Array]  # each (times or 1, size)


def _range(node: Node, args: list[Range]) -> Range:
    if node.op == "constant":
        return node.detail, node.detail
    if node.op in INCREASING:
        return node_value(node, [low for low, _ in args], 0), node_value(node, [high for _, high in args], 0)
    if node.op == "negative":
        return -args[0][1], -args[0][0]
    if node.op == "subtract":
        return args[0][0] - args[1][1], args[0][1] - args[1][0]
    if node.op == "where":
        return np.minimum(args[1][0], args[2][0]), np.maximum(args[1][1], args[2][1])
    return np.full((1, node.size), -np.inf), np.full((1, node.size), np.inf)


def envelope(output: Node) -> tuple[Array, Array]:
    """The least and the greatest value of each component. They are infinite where it takes more to see them."""
    found: dict[Node, Range] = {}
    with np.errstate(all="ignore"):
        for node in ordered([output]):
            low, high = _range(node, [found[arg] for arg in node.args])
            low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
            found[node] = np.broadcast_to(low, (len(low), node.size)), np.broadcast_to(high, (len(high), node.size))
    return found[output][0].min(axis=0), found[output][1].max(axis=0)
