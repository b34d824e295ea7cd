"""A traced draw as instructions for `kernels.draws`, and the same instructions in NumPy.

An operand is a row of the work, or if it is negative, the complement of a place among the program's numbers. So
whatever only moves values takes no instruction.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sddenet.kernels import draws
from sddenet.kernels.rollout.noise import threefry
from sddenet.support.checks import Array
from sddenet.support.errors import Untraceable
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.interpret import node_value
from sddenet.tracing.operations import OPERATIONS

from .functions import Basic, poisson_counts

MULTIPLY_ADD, POISSON = "{a} * {b} + {c}", "poisson({a}, {b})"
# Every kernel has these formulas, so that most problems share one.
_USUAL = "add subtract multiply divide negative floor less greater where maximum minimum"
USUAL = (MULTIPLY_ADD, *(OPERATIONS[name].value for name in _USUAL.split()))
MOST_WORK = 64  # items for each number that is drawn or given; beyond that, NumPy's matrix products are faster
Source = Callable[[Basic, int], Array]  # so many of those numbers, as (count, paths)


class Instruction(NamedTuple):
    operation: int | str  # one of the kernel's own, or a formula
    items: Array  # (runs, length, 4): a target and three operands. The items of a run come one after another


def counted_numbers(key: tuple[int, int], paths: range, basic: Basic, count: int) -> Array:
    """A `Source`, given a key and some paths: those that the kernel makes."""
    counters = basic.counter + np.arange((count + 1) // 2 if basic.kind == "normal" else count, dtype=np.uint32)
    words = np.broadcast_arrays(np.arange(paths.start, paths.stop, dtype=np.uint32), counters[:, None])
    a, b = threefry(*np.array(key, np.uint32)[:, None], *words)
    if basic.kind == "uniform":
        return np.asarray(((a >> 1) + ((b >> 11) + 0.5) * 0.5**21) * 0.5**31)
    radius, angle = np.sqrt(-2 * np.log(((a >> 1) + 0.5) * 0.5**31)), np.pi / 2 * (((b >> 1) + 0.5) * 0.5**30 - 1)
    pairs = radius * np.sin(angle), np.where(b & 1, -radius, radius) * np.cos(angle)
    return np.stack(pairs, axis=1).reshape(-1, len(paths))[:count]


class Program:
    """For one path's `output`."""

    def __init__(self, output: Node) -> None:
        self.instructions: list[Instruction] = []
        self.size, self.rows, self._items = output.size, 0, 0
        self._parts, self._stored, self._end = [np.zeros(1)], dict[object, int](), 1  # the first number is a zero
        nodes, found = ordered([output]), dict[Node, Array]()
        self._most = MOST_WORK * (output.size + sum(node.size for node in nodes if node.op == "input"))
        for node in nodes:
            found[node] = self._lowered(node, *(found[arg] for arg in node.args))
        self._add(draws.GIVE, np.arange(output.size), found[output])
        self.numbers, self._parts = np.concatenate(self._parts), []
        used = {operation for operation, _ in self.instructions if isinstance(operation, str)}
        self.formulas = (*USUAL, *sorted(used.difference(USUAL)))

    def _new_rows(self, count: int) -> Array:
        self.rows += count
        return np.arange(self.rows - count, self.rows)

    def _keep(self, numbers: Array) -> int:
        self._parts.append(np.asarray(numbers, float).ravel())
        self._end += numbers.size
        return self._end - numbers.size

    def _add(self, operation: int | str, target: Array, *operands: Array | int) -> Array:
        """Each is (runs,) or (runs, length)."""
        self._items += np.broadcast(target, *operands).size
        if self._items > self._most:
            raise Untraceable("it does so much with each number that NumPy is faster.")
        items = np.stack(np.broadcast_arrays(target, *operands, *[~0] * (3 - len(operands))), axis=-1)
        if items.size:
            self.instructions.append(Instruction(operation, items.reshape(len(items), -1, 4)))
        return target

    def _folded(self, operation: str, runs: Array) -> Array:
        """Each row's operands, combined."""
        target = self._new_rows(len(runs))[:, None]
        earlier = np.hstack([runs[:, :1], np.broadcast_to(target, runs[:, 2:].shape)])
        return (
            runs[:, 0]
            if runs.shape[1] == 1
            else self._add(OPERATIONS[operation].value, target, earlier, runs[:, 1:])[:, 0]
        )

    def _sum(self, node: Node, source: Array) -> Array:
        groups, members = node.detail[:, np.argsort(node.detail[0], kind="stable")]
        place = np.arange(len(groups)) - np.searchsorted(groups, groups)
        runs = np.full((node.size, place.max(initial=0) + 1), ~0)
        runs[groups, place] = source[members]
        return runs[:, 0] if runs.shape[1] == 1 else self._folded("add", runs)

    def _scan(self, node: Node, source: Array) -> Array:
        operation, length = node.detail
        runs, results = source.reshape(-1, length), self._new_rows(node.size).reshape(-1, length)
        results[:, 0] = runs[:, 0]
        self._add(OPERATIONS[operation].value, results[:, 1:], results[:, :-1], runs[:, 1:])
        return results.ravel()

    def _matmul(self, node: Node, a: Array, b: Array) -> Array:
        (rows, depth, cols), target = node.detail, self._new_rows(node.size)[:, None]
        if node.size * depth > self._most:
            raise Untraceable("it has a matrix product that is faster in NumPy.")
        left, right = np.repeat(a.reshape(rows, depth), cols, axis=0), np.tile(b.reshape(depth, cols).T, (rows, 1))
        return self._add(MULTIPLY_ADD, target, left, right, np.where(np.arange(depth), target, ~0))[:, 0]

    def _read(self, node: Node, index: Array) -> Array:
        data, offsets = node.detail
        key = data.ctypes.data, data.shape, data.strides, data.dtype
        if key not in self._stored:
            if not np.isfinite(data).all():
                raise Untraceable("its data are not all finite.")
            self._stored[key] = self._keep(data)
        return self._add(
            draws.STORED, self._new_rows(node.size), index, self._stored[key] + offsets, data.size - offsets
        )

    def _basic(self, node: Node) -> Array:
        kind, counter = node.detail
        if kind == "uniform":
            return self._add(draws.UNIFORM, self._new_rows(node.size), counter + np.arange(node.size))
        rows = self._new_rows(node.size + node.size % 2)
        self._add(draws.NORMAL, rows[::2], counter + np.arange(len(rows) // 2))
        return rows[: node.size]

    def _lowered(self, node: Node, *args: Array) -> Array:
        """The operands that hold its values."""
        if node.op in OPERATIONS or node.op == "poisson":
            return self._add(POISSON if node.op == "poisson" else node.template, self._new_rows(node.size), *args)
        match node.op:
            case "constant":
                return ~(self._keep(node.detail) + np.arange(node.size))
            case "view":
                return args[0][node.detail : node.detail + node.size]
            case "join":
                return np.concatenate(args)
            case "pick":
                return np.asarray(args[0][node.args[1].detail[0].astype(int)])
            case "largest":
                return self._folded("maximum", args[0].reshape(node.size, -1))
            case "search":
                return self._add(
                    draws.SEARCH, self._new_rows(node.size), args[0], self._keep(node.detail), len(node.detail)
                )
            case "input" if isinstance(node.detail, Basic):
                return self._basic(node)
        writers: dict[str, Callable[..., Array]] = {
            "sum": self._sum, "scan": self._scan, "matmul": self._matmul, "stored": self._read,
        }  # fmt: skip
        if node.op not in writers:
            raise Untraceable(f"a draw cannot hold a node of the kind {node.op!r}.")
        return writers[node.op](node, *args)

    @cached_property
    def ints(self) -> Array:
        """As the kernel reads it: the number of instructions, each one's record, and then their items."""
        start, records = 1 + draws.INSTRUCTION_SIZE * len(self.instructions), []
        for operation, items in self.instructions:
            code = operation if isinstance(operation, int) else draws.FORMULA + self.formulas.index(operation)
            records += [code, *items.shape[:2], start]
            start += items.size
        tables = (items.ravel() for _, items in self.instructions)
        return np.concatenate([[len(self.instructions)], records, *tables]).astype(np.int32)

    def run(self, source: Source, paths: int) -> Array:
        """In NumPy. The result is (paths, size)."""
        work = np.empty((self.rows + 1, paths))

        def values(operands: Array) -> Array:
            if operands.min() >= 0:
                return np.asarray(work[operands])
            fixed = self.numbers[np.maximum(~operands, 0), None]
            return (
                fixed if operands.max() < 0 else np.where(operands[:, None] < 0, fixed, work[np.maximum(operands, 0)])
            )

        with np.errstate(all="ignore"):
            for operation, items in self.instructions[:-1]:
                for target, a, b, c in items.transpose(1, 2, 0):
                    if operation in (draws.NORMAL, draws.UNIFORM):
                        kind, count = ("normal", 2 * len(a)) if operation == draws.NORMAL else ("uniform", len(a))
                        work[target[0] : target[0] + count] = source(Basic(kind, int(a[0])), count)
                    elif operation == draws.STORED:
                        work[target] = self.numbers[b[:, None] + np.nan_to_num(values(a)).astype(int)]
                    elif operation == draws.SEARCH:
                        work[target] = np.searchsorted(self.numbers[b[0] : b[0] + c[0]], values(a), "right")
                    elif operation == POISSON:
                        work[target] = poisson_counts(values(a), values(b))
                    else:
                        work[target] = node_value(Node("add", 0, formula=str(operation)), [*map(values, (a, b, c))], 0)
        return np.broadcast_to(values(self.instructions[-1].items[:, 0, 1]), (self.size, paths)).T
