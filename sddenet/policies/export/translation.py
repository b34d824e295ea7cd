"""A traced graph as ONNX nodes. Every value is (paths, size), but for a fixed constant, which has one row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.operations import ELEMENTWISE

from .functions import FUNCTIONS, at_most, where
from .tensors import Builder, Tensor, integers


class Translation:
    """`row` is (paths, 1), and says which row of the tables each path is at."""

    def __init__(self, builder: Builder, inputs: Mapping[str, Tensor], row: Tensor) -> None:
        self.builder, self.inputs, self.row = builder, inputs, row
        self._column = builder.column = row.apply("Shape")
        self._found: dict[Node, Tensor] = {}

    def outputs(self, nodes: Sequence[Node]) -> list[Tensor]:
        for node in ordered(nodes):
            if node.args:
                self._found[node] = (Translation._elementwise if node.op in ELEMENTWISE else RULES[node.op])(self, node)
        return [self._on_paths(node) for node in nodes]

    def _value(self, node: Node) -> Tensor:
        """Leaves are written when they are first needed, as some rules store a constant in a shape of their own."""
        if node not in self._found:
            if node.op == "input":
                self._found[node] = self.inputs[node.detail]
            elif node.fixed:
                self._found[node] = self.builder.tensor(node.detail)
            else:
                index = self._row_in(node).as_index().reshape(-1)
                self._found[node] = self.builder.stored(node.detail).apply("Gather", index, axis=0)
        return self._found[node]

    def _row_in(self, table: Node) -> Tensor:
        return at_most(self.row, len(table.detail) - 1)

    def _on_paths(self, node: Node) -> Tensor:
        return self._value(node).apply("Expand", self._column) if node.fixed else self._value(node)

    def _elementwise(self, node: Node) -> Tensor:
        """The operation's own formula, which is this package's text, is run on tensors."""
        args = dict(zip("abc", map(self._value, node.args), strict=False))
        return eval(node.template.format(a="a", b="b", c="c"), dict(FUNCTIONS), args)

    def _view(self, node: Node) -> Tensor:
        return self._value(node.args[0]).columns(node.detail, node.size)

    def _join(self, node: Node) -> Tensor:
        return self.builder.apply("Concat", *map(self._on_paths, node.args), axis=1)

    def _sum(self, node: Node) -> Tensor:
        """Each result gathers its terms, and zeros up to the longest sum's length."""
        source = node.args[0]
        targets, sources = node.detail[:, np.argsort(node.detail[0], kind="stable")]
        places = np.arange(len(targets)) - np.searchsorted(targets, targets)
        index = np.full((node.size, places.max(initial=0) + 1), source.size, np.int64)
        index[targets, places] = sources
        values = self._value(source)
        if len(targets) < index.size:
            values = values.apply("Concat", self.builder.apply("Expand", 0.0, self._column), axis=1)
        if index.shape[1] == 1:
            return values.apply("Gather", index[:, 0], axis=1)
        return values.apply("Gather", index, axis=1).apply("ReduceSum", integers(2), keepdims=0)

    def _matmul(self, node: Node) -> Tensor:
        """MatMul never meets a product with a number, which onnxruntime would fuse into it in float32."""
        (left, right), (rows, depth, cols) = node.args, node.detail
        if left.fixed and cols == 1:
            return self._value(right).apply("Gemm", self.builder.stored(left.detail.reshape(rows, depth)), transB=1)
        product = (
            self._value(left).reshape(-1, rows, depth).apply("MatMul", self._value(right).reshape(-1, depth, cols))
        )
        return product.reshape(-1, node.size)

    def _pick(self, node: Node) -> Tensor:
        return self._on_paths(node.args[0]).apply("GatherElements", self._on_paths(node.args[1]).as_index(), axis=1)

    def _mean(self, node: Node) -> Tensor:
        """All the paths are one population."""
        return self._value(node.args[0]).apply("ReduceMean", axes=[0]).apply("Expand", self._column)

    def _largest(self, node: Node) -> Tensor:
        """ReduceMax may pass over a NaN."""
        runs = self._value(node.args[0]).reshape(-1, node.size, node.args[0].size // node.size)
        broken = where(runs == runs, 0.0, runs).apply("ReduceSum", integers(2), keepdims=0)
        return runs.apply("ReduceMax", axes=[2], keepdims=0) + broken

    def _interp(self, node: Node) -> Tensor:
        """A bisection finds the last knot that is not above x."""
        x, count = self._on_paths(node.args[0]), node.args[1].size

        def entry(table: Node, index: Tensor) -> Tensor:
            index = index if table.fixed else index + count * self._row_in(table)
            return self.builder.stored(table.detail.ravel()).apply("Gather", index.as_index(), axis=0)

        knots, values = node.args[1:]
        below = where(x == x, 0.0, 0.0)
        for power in reversed(range((count - 1).bit_length())):
            further = at_most(below + 2**power, count - 1)
            below = where(entry(knots, further) <= x, further, below)
        above = at_most(below + 1, count - 1)
        knot, value = entry(knots, below), entry(values, below)
        slope = (entry(values, above) - value) / (entry(knots, above) - knot)
        return where((x <= knot) | (below == count - 1) & (x == x), value, value + slope * (x - knot))


RULES: dict[str, Callable[[Translation, Node], Tensor]] = {  # for the operations that are not elementwise
    "view": Translation._view,
    "join": Translation._join,
    "sum": Translation._sum,
    "matmul": Translation._matmul,
    "pick": Translation._pick,
    "mean": Translation._mean,
    "largest": Translation._largest,
    "interp": Translation._interp,
}
