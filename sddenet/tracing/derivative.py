"""A traced function's gradient as a graph of its own, for where the gradient is itself a result.

The emitter's adjoint serves training, and leaves only the weights' gradient behind. This one can be returned,
used in further operations, and differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from . import functions  # noqa: F401  (it registers the supported functions)
from .array import Traced, lift, take
from .graph import Node, constant, ordered, smooth_args
from .operations import ELEMENTWISE
from .slopes import as_traced, sloped

Shares = Callable[[Node, Any, int], Any]  # (a node, its adjoint, an argument's place) -> what that argument gets
_NAMES = {name: getattr(np, name) for name in ("where", "sqrt", "exp", "log", "sin", "cos")}


@functools.cache
def _compiled(template: str) -> CodeType:
    return compile(template.format(**{name: name for name in "ygabc"}), "<adjoint>", "eval")


def _elementwise(node: Node, adjoint: Any, place: int) -> Any:
    """An adjoint of zero gives a share of zero, even where the operation's slope is not finite."""
    operation, args = ELEMENTWISE[node.op], dict(zip("abc", map(as_traced, node.args), strict=False))
    share = lift(eval(_compiled(operation.adjoints[place]), _NAMES, args | {"y": as_traced(node), "g": adjoint}))
    is_scaling = node.op == "multiply" and node.args[1 - place].fixed and np.isfinite(node.args[1 - place].detail).all()
    if operation.linear or is_scaling:
        return share
    guarded = Node("where", node.size, (adjoint.node, share.node, constant(np.zeros(1))))
    return as_traced(sloped(guarded, share))


def _view(node: Node, adjoint: Any, place: int) -> Any:
    index = np.full(node.args[0].size, -1)  # which gives zeros
    index[node.detail : node.detail + node.size] = np.arange(node.size)
    return take(adjoint, index)


def _join(node: Node, adjoint: Any, place: int) -> Any:
    start = sum(arg.size for arg in node.args[:place])
    return take(adjoint, start + np.arange(node.args[place].size))


def _sum(node: Node, adjoint: Any, place: int) -> Any:
    size, (targets, sources) = node.args[0].size, node.detail
    if adjoint.node.fixed:
        return np.bincount(sources, adjoint.value[targets], size)
    return as_traced(Node("sum", size, (adjoint.node,), node.detail[::-1]))


def _matmul(node: Node, adjoint: Any, place: int) -> Any:
    rows, depth, cols = node.detail
    adjoint = adjoint.reshape(rows, cols)
    if place == 0:
        return adjoint @ as_traced(node.args[1]).reshape(depth, cols).T
    return as_traced(node.args[0]).reshape(rows, depth).T @ adjoint


def _largest(node: Node, adjoint: Any, place: int) -> Any:
    """Equals share it."""
    wins = (as_traced(node.args[0]).reshape(node.size, -1) == as_traced(node)[:, None]).astype(float)
    return wins * (adjoint / wins.sum(axis=1))[:, None]


def _interp(node: Node, adjoint: Any, place: int) -> Any:
    x, knots, values = map(as_traced, node.args)
    within = (x[:, None] >= knots[:-1]) & (x[:, None] < knots[1:])
    with np.errstate(all="ignore"):  # no point lies between two equal knots
        slopes = (values[1:] - values[:-1]) / (knots[1:] - knots[:-1])
    return adjoint * np.where(within, slopes, 0.0).sum(axis=1)


_SHARES: dict[str, Shares] = dict.fromkeys(ELEMENTWISE, _elementwise) | {
    "view": _view,
    "join": _join,
    "sum": _sum,
    "matmul": _matmul,
    "largest": _largest,
    "interp": _interp,
}


def value_and_slope(function: Callable[[Any], Any], point: Any) -> tuple[Any, Any]:
    """The function's one number at a traced point, and its gradient there, which has the point's shape."""
    start = Node("positive", point.size, (point.node,))  # so that other uses of the point count as constants
    value = lift(function(Traced(start, point.shape)))
    nodes, moving = ordered([value.node]), {start}
    for node in nodes:
        if not moving.isdisjoint(smooth_args(node)):
            moving.add(node)
    adjoints: dict[Node, Any] = {value.node: lift(np.ones(1))}
    for node in reversed(nodes):
        if node is start or node not in moving or node not in adjoints:
            continue
        for place, arg in enumerate(node.args):
            if arg in moving and (node.op not in ELEMENTWISE or ELEMENTWISE[node.op].adjoints[place]):
                share = lift(_SHARES[node.op](node, adjoints[node], place)).flatten()
                adjoints[arg] = adjoints[arg] + share if arg in adjoints else share
    return value, adjoints.get(start, lift(np.zeros(point.size))).reshape(point.shape)
