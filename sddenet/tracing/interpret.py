"""A graph's values in plain NumPy, and how far rounding could move them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from sddenet.support.checks import Array

from .graph import Node, ordered
from .operations import ELEMENTWISE, OPERATIONS

Leaves = Callable[[Node], Any]  # the numbers of an input, a parameter or a delay term

COPIES = 32  # a tie goes the same way in all of them once in 2**31
ROUNDING = 2e-7  # relative: that of float32, as a method may hold some values in it
PRODUCT_ROUNDING = 1e-12  # of a product's largest entry, as `solve` errs in all of them alike
MARGIN = 8.0  # times the furthest that a copy strays
SMALLEST, LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
STEPS = {"sign", "rint", "floor", *(name for name, operation in OPERATIONS.items() if operation.boolean)}
ABRUPT_AT_ZERO = {*STEPS, "divide", "power", "log", "log2", "log10", "where"}
SUMS = "add", "subtract", "sum", "matmul"
MOVES = "constant", "view", "join", "pick", "mean"

_NUMPY = "where sqrt power hypot exp expm1 log log1p log2 log10 sin cos tan asin acos atan rint"
_NAMES: dict[str, Any] = {name: getattr(np, name) for name in _NUMPY.split()} | {
    "like": lambda x, value: value,
    "bounded_tanh": np.tanh,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
}


@functools.cache
def _compiled(template: str) -> CodeType:
    return compile(template.format(a="a", b="b", c="c"), "<operation>", "eval")


def population_means(values: Array, population: int) -> Array:
    """For each path along the first axis, where populations lie side by side. A lone row stands for all."""
    if population == 1 or len(values) == 1:
        return values
    return np.repeat(values.reshape(-1, population, *values.shape[1:]).mean(axis=1), population, axis=0)


def node_value(node: Node, args: list[Array], k: int, population: int = 1) -> Array:
    """Of a constant or an operation. Each array is (copies or 1, size)."""
    if node.op in ELEMENTWISE:
        return np.asarray(eval(_compiled(node.template), _NAMES, dict(zip("abc", args, strict=False))))
    if node.op == "constant":
        return np.asarray(node.detail[None, min(k, len(node.detail) - 1)])
    first, copies = args[0], max(map(len, args))
    if node.op == "view":
        return first[:, node.detail : node.detail + node.size]
    if node.op == "pick":
        return np.take_along_axis(first, args[1].astype(int), axis=1)
    if node.op == "mean":
        return population_means(first, population)
    if node.op == "join":
        return np.hstack([np.broadcast_to(arg, (copies, arg.shape[1])) for arg in args])
    if node.op == "sum":
        places = np.arange(copies)[:, None] * node.size + node.detail[0]
        sums = np.bincount(places.ravel(), first[:, node.detail[1]].ravel(), copies * node.size)
        return sums.astype(float).reshape(copies, node.size)
    if node.op == "matmul":
        rows, depth, cols = node.detail
        return np.reshape(first.reshape(-1, rows, depth) @ args[1].reshape(-1, depth, cols), (copies, node.size))
    if node.op == "largest":
        return np.asarray(first.reshape(copies, node.size, -1).max(axis=2))
    return np.asarray(np.interp(first, args[1][0], args[2][0]))


def _value(node: Node, args: list[Array], k: int, leaves: Leaves, population: int = 1) -> Array:
    if args or node.op == "constant":
        return node_value(node, args, k, population)
    return np.asarray(leaves(node), float).reshape(-1, node.size)


def values_on_paths(output: Node, k: int, leaves: Leaves, population: int = 1) -> Array:
    """The output at step k, where it and the leaves are (paths, size)."""
    found: dict[Node, Array] = {}
    for node in ordered([output]):
        found[node] = _value(node, [found[arg] for arg in node.args], k, leaves, population)
    return found[output]


def values(output: Node, k: int, leaves: Leaves) -> Array:
    """The output at step k of one path."""
    return np.asarray(values_on_paths(output, k, leaves)[0])


def _is_count(value: Array) -> bool:
    return bool(np.all(value == np.rint(value[0])))


def _varies(copies: Array) -> bool:
    return not np.array_equal(copies, np.broadcast_to(copies[0], copies.shape), equal_nan=True)


def _hangs_on_rounding(node: Node, args: list[Array], value: Array) -> bool:
    """Whether the copies fall on both sides of a threshold, or leave float32's range."""
    if node.op in ("equal", "not_equal") and _varies(np.sign(args[0] - args[1])):
        return True
    finite = np.isfinite(value)
    return _varies(value if node.op in STEPS else finite) or bool(np.any(abs(value[finite]) > LARGEST))


def rounding(output: Node, k: int, leaves: Leaves) -> Array:
    """How far another order of the same arithmetic could put the output: infinitely far, if it decides a threshold.

    Copies of the computation are disturbed at every operation but those on whole numbers, such as counts.
    """
    rng = np.random.default_rng(0)
    cancelled: set[Node] = set()  # those that come from a sum of which only rounding errors are left
    found: dict[Node, Array] = {}
    for node in ordered([output]):
        args = [found[arg] for arg in node.args]
        value = _value(node, args, k, leaves)
        if not cancelled.isdisjoint(node.args) or (node.op in SUMS and _varies(np.sign(value))):
            cancelled.add(node)
        if _hangs_on_rounding(node, args, value) or (node in cancelled and node.op in ABRUPT_AT_ZERO):
            return np.full(output.size, np.inf)
        exact = node.op in MOVES or node.op in STEPS or (args and all(map(_is_count, [*args, value])))
        if not exact:
            size = np.nan_to_num(abs(value), posinf=0.0)
            size = ROUNDING * size + (PRODUCT_ROUNDING * size.max() if node.op == "matmul" else 0.0)
            value = value + size * rng.uniform(-1, 1, (COPIES, node.size))
        found[node] = value
    strayed = np.nan_to_num(abs(found[output] - values(output, k, leaves)), posinf=0.0)
    return np.asarray(MARGIN * strayed.max(axis=0) + SMALLEST)
