"""Giving a graph's jumps and kinks a slope. Its values stay exactly as they are, and only its gradient changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from sddenet.support.checks import Array

from .array import Traced, elementwise, lift
from .graph import Graph, Node, constant, ordered
from .interpret import SUMS

SIDES = {"greater": 1.0, "greater_equal": 1.0, "less": -1.0, "less_equal": -1.0}
STAIRS = "sign", "floor", "rint"
JUMPS = {*SIDES, *STAIRS}
LARGEST_RELEASED = 1e12  # a path that goes on past its end is held again before it overflows
_LOGIC: dict[str, Callable[..., Any]] = {  # on numbers between 0 and 1
    "logical_and": lambda a, b: a * b,
    "logical_or": lambda a, b: a + b - a * b,
    "logical_xor": lambda a, b: a + b - 2 * a * b,
    "not_equal": lambda a, b: a + b - 2 * a * b,
    "equal": lambda a, b: 1 - a - b + 2 * a * b,
    "logical_not": lambda a: 1 - a,
}


class Slope(NamedTuple):
    """For each component of a jump."""

    width: Array  # of its margin
    weight: Array  # 1, or 2 where the paths come at it from one side alone


def as_traced(node: Node) -> Any:
    if node.op == "constant" and not node.fixed:  # the tracer takes a bare constant for the same at all times
        node = Node("positive", node.size, (node,))
    return Traced(node, (node.size,))


def detached(node: Node) -> Node:
    """Its value, through which no gradient passes."""
    return Node("sloped", node.size, (node, constant(np.zeros(1))))


def without_slope(value: Any) -> Any:
    """`detached`, for a traced array. A comparison of such values is no jump."""
    array = lift(value)
    return array if array.node.fixed else Traced(detached(array.node), array.shape)


def _where(op: str, condition: Any, a: Any, b: Any) -> Any:
    result = elementwise("where", np.where, condition, a, b)
    return result if result.node.fixed else Traced(replace(result.node, op=op), result.shape)


def chosen(condition: Any, a: Any, b: Any) -> Any:
    """A `where` whose condition's adjoint is the difference between the branches."""
    return _where("choice", condition, a, b)


def held(condition: Any, state: Any, following: Any) -> Any:
    """The state stays where it is if the path has ended. In training it goes on, to show what the path gave up."""
    return _where("held", condition, state, following)


def _released(node: Node) -> Node:
    ended, state, following = map(as_traced, node.args)
    return cast(Node, np.where(np.where(abs(following) < LARGEST_RELEASED, 0.0, ended), state, following).node)


def substituted(
    outputs: Sequence[Node], changes: Mapping[Node, Node], others: Callable[[Node], Node] | None = None
) -> list[Node]:
    """The outputs with some nodes changed. `others` is applied to the unchanged values that changed nodes read."""
    new = dict(changes)

    def argument(node: Node) -> Node:
        return new[node] if node in new else others(node) if others and node.op != "constant" else node

    for node in ordered(outputs):
        if node not in new and any(arg in new for arg in node.args):
            new[node] = replace(node, args=tuple(map(argument, node.args)))
    return [new.get(node, node) for node in outputs]


def margin(node: Node) -> Node:
    """How far a jump's argument is beyond the nearest place where it jumps up."""
    first = as_traced(node.args[0])
    if node.op in SIDES:
        return cast(Node, (SIDES[node.op] * (first - as_traced(node.args[1]))).node)
    if node.op == "sign":
        return node.args[0]
    return cast(Node, (first - (np.rint(first) if node.op == "floor" else np.floor(first) + 0.5)).node)


def _rewritten(graph: Graph, change: Callable[[Node, Node], Node]) -> Graph:
    """`change` gets each node as it was, and again on its new arguments."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = change(node, replace(node, args=tuple(new[arg] for arg in node.args))) if node.args else node
    return Graph([new[node] for node in graph.outputs])


def sloped(node: Node, surrogate: Any) -> Node:
    """Its value, with the surrogate's gradient."""
    return Node("sloped", node.size, (node, surrogate.node))


def _truth(node: Node) -> Any:
    """1 where it is not zero, with its own slope.

    A count's members decide its truth only while it is zero, which is on one side of their jumps.
    """
    value = as_traced(node)
    surrogate = value * (2.0 * (value == 0)) if node.op in SUMS else value
    return as_traced(sloped((value != 0).node, surrogate))


def _is_positive_test(node: Node) -> bool:
    return node.op == "greater" and node.args[1].op == "constant" and not node.args[1].detail.any()


def with_jump_slopes(graph: Graph, slopes: Mapping[Node, Slope]) -> Graph:
    """Each of these jumps gets the slope of a logistic step, and the logic and choices made of them pass it on."""
    counts: set[Node] = set()  # the new nodes that have a slope through these jumps alone

    def change(old: Node, node: Node) -> Node:
        moving = [arg for arg in node.args if arg.op != "constant"]
        if node.op == "held":
            return _released(node)
        if old in slopes:
            width, weight = slopes[old]
            rise = (2.0 if node.op == "sign" else 1.0) * weight
            node = sloped(node, rise * elementwise("expit", None, as_traced(margin(node)) * (2 / width)))
        elif counts.isdisjoint(node.args):
            return node
        elif node.op in _LOGIC:
            node = sloped(
                node, _LOGIC[node.op](*(_truth(arg) if arg in counts else as_traced(arg) != 0 for arg in node.args))
            )
        elif _is_positive_test(node):  # as in `any`
            node = sloped(node, _truth(node.args[0]))
        elif node.op in SIDES:
            node = sloped(node, np.clip(as_traced(margin(node)), -1.5, 1.5))
        elif node.op == "where" and node.args[0] in counts:
            return replace(node, op="choice")
        elif not counts.issuperset(moving):
            return node
        counts.add(node)
        return node

    return _rewritten(graph, change)


def hinge_of(shortfall: Node) -> Node | None:
    """The `maximum(-margins, 0)` that a constraint's shortfall sums, under any weight and any flag."""
    while shortfall.op in ("multiply", "sloped", "choice"):
        shortfall = shortfall.args[2 if shortfall.op == "choice" else 0]
    node = shortfall.args[0] if shortfall.op == "sum" else shortfall
    return node if node.op == "maximum" else None


def with_soft_hinge(graph: Graph, hinge: Node | None, widths: Array) -> Graph:
    """The hinge gets the slope of a softplus."""

    def change(old: Node, node: Node) -> Node:
        return sloped(node, widths * np.logaddexp(as_traced(node.args[0]) / widths, 0.0)) if old is hinge else node

    return _rewritten(graph, change)
