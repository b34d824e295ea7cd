"""Recorded computations on flat vectors. Shapes belong to `array.Traced`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sddenet.support import limits
from sddenet.support.checks import Array

from .operations import ELEMENTWISE
from .terms import Term

next_serial = itertools.count().__next__
FORMULAS = {  # that a node may have
    "mean": "{a} / rint(1.0 / {b})",  # a product with a count's inverse b, as 49 * (1 / 49) is below 1
    "gap": "where({a} == {b}, 0.0, {a} - {b})",  # a difference, where two infinities are no distance apart
}


@dataclass(eq=False, slots=True)
class Node:
    """A vector of `size` values. Besides the elementwise operations, `op` is one of:

    constant  `detail` is (times, size), with one time unless it changes with the step
    input     `detail` names rows of the frame: "u", "noise", "sensor", "open_loop" or "inputs"
    parameter `detail` is a Parameter
    term      `detail` is a Term
    lookup    a trajectory between its points, the argument's number of points before its latest; see `lowering`
    view      `size` values of the argument, from `detail` on
    join      the arguments, end to end
    sum       out[i] = Σ argument[j] over the pairs (i, j) in the columns of `detail`
    matmul    `detail` is (rows, depth, cols)
    largest   the largest of each run of the argument
    interp    the arguments are x, the knots and their values
    pick      argument[indices], where the indices are a second, constant argument
    mean      the argument's average over the path's population
    dense     trainable weights times each run of the argument; `detail` is a `weights.Use`
    """

    op: str
    size: int
    args: tuple[Node, ...] = ()
    detail: Any = None
    matrix: bool = False  # a constant that is too large to store again for every step
    serial: int = field(default_factory=next_serial)  # tells which call made it
    formula: str | None = None  # for an elementwise operation's value, where the usual one misses NumPy's

    @property
    def fixed(self) -> bool:
        """Whether it is the same on every path and at every step."""
        return self.op == "constant" and len(self.detail) == 1

    @property
    def template(self) -> str:
        """The source of an elementwise operation's value."""
        return self.formula or ELEMENTWISE[self.op].value


def constant(value: Array) -> Node:
    return Node("constant", value.size, (), np.array(value, dtype=float).reshape(1, -1), value.ndim > 1)


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """The nodes that the outputs need, each after its arguments."""
    done: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def copied(nodes: Sequence[Node]) -> list[Node]:
    """Of nodes that each come after their arguments."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = replace(node, args=tuple(copies[arg] for arg in node.args))
    return list(copies.values())


class Graph:
    def __init__(self, outputs: list[Node], name: str = "Training's version of a method") -> None:
        self.outputs, self.nodes = outputs, ordered(outputs)
        computed = [node for node in self.nodes if node.args and node.op != "view"]
        values = sum(node.size for node in computed)
        if len(computed) > limits.OPERATIONS or values > limits.VALUES:
            raise ValueError(
                f"{name} takes {len(computed):,} operations on {values:,} values; "
                f"the limits are {limits.OPERATIONS:,} and {limits.VALUES:,}. "
                "Replace Python loops with array operations, and sums of lags with `weighted`."
            )

    @property
    def size(self) -> int:
        return sum(node.size for node in self.outputs)

    @property
    def terms(self) -> list[Term]:
        return [node.detail for node in self.nodes if node.op == "term"]


def smooth_args(node: Node) -> list[Node]:
    """The arguments that a gradient passes to."""
    operation = ELEMENTWISE.get(node.op)
    return [arg for i, arg in enumerate(node.args) if operation is None or operation.adjoints[i]]


def signals(outputs: Iterable[Node], steps: int) -> set[str]:
    """Which of "x", "u" and "z" a gradient reaches from the outputs. A lag of `steps` or more reads only history."""
    reached, found = set(outputs), set()
    for node in reversed(ordered(reached)):
        if node in reached:
            reached.update(smooth_args(node))
            if node.op == "input":
                found.add(node.detail)
            elif node.op == "term":
                term = node.detail
                found |= signals([term.delay.output], steps) if term.delay else set()
                if term.kind != "lag" or term.delay or term.steps - (term.short > 0) < steps:
                    found |= signals([term.source.output], steps) if term.source else {term.signal}
    return found & {"x", "u", "z"}
