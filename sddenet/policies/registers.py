"""What a deployed policy remembers between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.program import table


def traced(node: Node) -> Any:
    return Traced(node, (node.size,))


def named_input(name: str, size: int) -> Any:
    return traced(Node("input", size, (), name))


class Registers:
    """Vectors that each call hands to the next. They start as zeros, at step `first`, which is 0 or before."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.following: dict[str, Node] = {}  # each one's next value, by the name of its input

    def new(self, size: int) -> Any:
        if not size:
            return np.zeros(0)
        register = named_input(f"register {len(self.following)}", size)
        self.following[register.node.detail] = register.node
        return register

    def store(self, register: Any, value: Any) -> None:
        if register.size:
            self.following[register.node.detail] = lift(value).node

    def needed_by(self, output: Node) -> dict[str, Node]:
        """The next values of the registers that bear on the output, now or in a later call."""
        needed: dict[str, Node] = {}
        while True:
            read = {node.detail for node in ordered([output, *needed.values()]) if node.op == "input"}
            found = {name: node for name, node in self.following.items() if name in read}
            if len(found) == len(needed):
                return needed
            needed = found

    def by_step(self, rows: Array, start: int = 0) -> Any:
        """A value for each step from `start` on. The first row holds before that, and the last row after."""
        if len(rows) == 1:
            return rows[0]
        flat = rows.reshape(len(rows), -1)[np.maximum(np.arange(self.first - start, len(rows)), 0)]
        # The operation keeps the tracer from taking the table for one fixed value.
        return traced(Node("positive", flat.shape[1], (table(flat),))).reshape(rows.shape[1:])

    def until(self, last: int, early: Any, later: Any) -> Any:
        """`early` up to step `last`, and then `later`."""
        return np.where(self.by_step(np.array([[1.0], [0.0]]), last), lift(early), later)
