"""Running one graph many times in NumPy, on many paths at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from sddenet.support.checks import Array

from .graph import Node, ordered
from .interpret import node_value

_SPECIAL = {name: getattr(special, name) for name in ("erf", "erfc", "expit")}
_OPERATORS = "add", "subtract", "multiply", "divide", "negative", "square"
_UFUNCS = {name: getattr(np, name) for name in (*_OPERATORS, "maximum", "minimum", "tanh", "exp", "log1p")} | _SPECIAL


def table(rows: Any) -> Node:
    """A constant with a row for each step. It ends where the rows stop changing, as the last one holds for ever."""
    rows = np.asarray(rows, float)
    same = (rows == rows[-1]) | (np.isnan(rows) & np.isnan(rows[-1]))
    changes = np.flatnonzero(~same.all(axis=1))
    return Node("constant", rows.shape[1], (), rows[: changes[-1] + 2 if len(changes) else 1])


def _evaluated(node: Node) -> Node:
    """An operation on constants, as a constant, unless that would be a wider table than theirs."""
    count = max(len(arg.detail) for arg in node.args)
    widens = count > 1 and node.size > sum(arg.size for arg in node.args if not arg.fixed)
    if widens or (node.op == "interp" and not (node.args[1].fixed and node.args[2].fixed)):
        return node
    rows = [arg.detail if arg.fixed else arg.detail[np.minimum(range(count), len(arg.detail) - 1)] for arg in node.args]
    with np.errstate(all="ignore"):
        return table(np.broadcast_to(node_value(node, rows, 0), (count, node.size)))


def _simpler(node: Node) -> Node:
    if all(arg.op == "constant" for arg in node.args):
        return _evaluated(node)
    first, same = node.args[0], None
    if node.op in ("positive", "sloped"):
        same = first
    elif node.op == "where" and first.fixed and len(np.unique(first.detail != 0)) == 1:
        same = node.args[1 if first.detail.any() else 2]
    elif node.op in ("add", "multiply"):
        for value, other in node.args, node.args[::-1]:
            if other.fixed and np.all(other.detail == (0 if node.op == "add" else 1)):
                same = value
    return same if same is not None and same.size == node.size else node


def folded(outputs: Sequence[Node], known: Mapping[str, Node] | None = None, first: int = 0) -> list[Node]:
    """The outputs, with all that is the same on every path worked out beforehand.

    Inputs that are `known` by name are replaced, and the tables begin at their row `first`.
    """
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        if node.op == "constant":
            new[node] = node if node.fixed else table(node.detail[min(first, len(node.detail) - 1) :])
        elif node.args:
            new[node] = _simpler(replace(node, args=tuple(new[arg] for arg in node.args)))
        else:
            new[node] = (known or {}).get(node.detail, node)
    return [new[node] for node in outputs]


def _step_value(node: Node, *args: Array) -> Array:
    return node_value(node, list(args), 0)


def _product(rows: int, depth: int, matrix: Array, vectors: Array) -> Array:
    return vectors @ matrix.reshape(rows, depth).T


def _joined(*parts: Array) -> Array:
    try:
        return np.concatenate(parts, axis=1)
    except ValueError:  # some are the same on every path
        paths = max(map(len, parts))
        return np.concatenate([np.repeat(part, paths, 0) if len(part) < paths else part for part in parts], axis=1)


def _function(node: Node) -> Callable[..., Array]:
    """What `node_value` does, with a short cut for the operations that a network is made of."""
    if node.op in _UFUNCS and node.formula is None:
        return _UFUNCS[node.op]
    if node.op == "view":
        columns = np.s_[:, node.detail : node.detail + node.size]
        return lambda values: values[columns]
    if node.op == "join":
        return _joined
    if node.op == "mean":  # all the paths are one population
        return lambda values: values.mean(axis=0, keepdims=True)
    if node.op == "sum" and np.array_equal(node.detail[0], np.arange(node.size)):
        return lambda values: values.take(node.detail[1], axis=1)
    if node.op == "matmul" and node.args[0].op == "constant" and node.detail[2] == 1:
        return functools.partial(_product, *node.detail[:2])
    return functools.partial(_step_value, node)


class Program:
    """A graph whose leaves are named inputs and constants. Each value is (paths or 1, size)."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        nodes = ordered(outputs)
        places = {node: place for place, node in enumerate(nodes)}
        self._nodes = list(outputs)
        self._fixed: list[Any] = [node.detail if node.fixed else None for node in nodes]
        self._inputs = [(places[node], node.detail) for node in nodes if node.op == "input"]
        self._tables = [(places[node], node.detail) for node in nodes if node.op == "constant" and not node.fixed]
        self._steps = [
            (places[node], _function(node), [places[arg] for arg in node.args]) for node in nodes if node.args
        ]
        self._outputs = [places[node] for node in outputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._nodes,)

    def __call__(self, inputs: Mapping[str, Array], row: int) -> list[Array]:
        values = self._fixed.copy()
        for place, name in self._inputs:
            values[place] = inputs[name]
        for place, rows in self._tables:
            values[place] = rows[None, min(row, len(rows) - 1)]
        with np.errstate(all="ignore"):  # as in the unused branch of a `where`
            for place, function, args in self._steps:
                values[place] = function(*[values[arg] for arg in args])
        return [values[place] for place in self._outputs]
