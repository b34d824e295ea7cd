"""Bounds on a traced draw, which keep an index inside its data and a Poisson rate within what can be counted."""

from __future__ import annotations

import itertools
import math

import numpy as np

from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.interpret import node_value
from sddenet.tracing.operations import OPERATIONS

Range = tuple[float, float]
ANY = -math.inf, math.inf
MONOTONE = "add subtract multiply negative positive floor rint exp sqrt maximum minimum".split()  # in each argument
PICKING = "join", "view", "pick", "largest"


def _hull(ranges: list[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _corners(node: Node, args: list[Range]) -> Range:
    with np.errstate(all="ignore"):
        values = node_value(node, list(np.array(list(itertools.product(*args))).T), 0)
    return ANY if np.isnan(values).any() else (values.min(), values.max())


def _range(node: Node, args: list[Range]) -> Range:
    if node.op == "input":
        return (0.0, math.nextafter(1.0, 0.0)) if node.detail.kind == "uniform" else ANY
    if node.op in ("constant", "stored"):
        values = node.detail if node.op == "constant" else node.detail.data
        return (float(values.min()), float(values.max())) if not np.isnan(values).any() else ANY
    if node.op in MONOTONE or (node.op == "divide" and args[1][0] > 0):
        return _corners(node, args)
    if node.op in PICKING or node.op == "where":
        return _hull(args[1:] if node.op == "where" else args[:1] if node.op == "pick" else args)
    if node.op == "sum":
        terms = np.bincount(node.detail[0], minlength=node.size)
        return _hull([(n * args[0][0], n * args[0][1]) if n else (0.0, 0.0) for n in (terms.min(), terms.max())])
    if node.op == "search":
        return 0.0, len(node.detail)
    if node.op == "poisson":
        return 0.0, math.inf
    return (0.0, 1.0) if node.op in OPERATIONS and OPERATIONS[node.op].boolean else ANY


def value_range(output: Node) -> Range:
    """All of its values lie within these two, which need not be the closest."""
    found: dict[Node, Range] = {}
    for node in ordered([output]):
        found[node] = _range(node, [found[arg] for arg in node.args])
    return found[output]
