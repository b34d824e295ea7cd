"""Writing a graph out as tile source: its values, then, if asked, its adjoint.

Every value has rows of its own, and an operation is a loop over them, so the source does not grow
with the dimension. It holds only offsets and the operations' own text; all numbers go into buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sddenet.support.checks import Array

from .graph import Graph, Node, smooth_args
from .operations import ELEMENTWISE
from .writer import Place, Writer

IMPORTS = """\
from sddenet.kernels.language.arrays import contract, interpolate, largest_adjoint, largest_forward, sum_groups
from sddenet.kernels.language.circular import cos, sin
from sddenet.kernels.language.elementary import bounded_tanh, exp, expit, expm1, hypot
from sddenet.kernels.language.elementary import log, log1p, log2, log10, power
from sddenet.kernels.language.lookup import lookup_adjoint, lookup_age_adjoint, lookup_forward
from sddenet.kernels.language.primitives import acos, asin, atan, erf, erfc, rint, sqrt, tan
from sddenet.kernels.language.primitives import features, inline, like, sync, where
from sddenet.kernels.targets import product
"""
ARGUMENTS = "frame, adj, out, work, table, fixed, indices, past, adj_past, point, backward, kept"
SIGNATURE = "rows rows rows rows shared shared ints rows rows int bool bool"


@dataclass
class Emitted:
    body: str = ""
    work: int = 0  # rows of scratch
    table: list[Array] = field(default_factory=list)  # each (times, size)
    fixed: list[Array] = field(default_factory=list)
    indices: list[Array] = field(default_factory=list)

    def function(self, name: str) -> str:
        return f"@inline\ndef {name}({ARGUMENTS}):\n{self.body}"


class _Emitter:
    def __init__(self, graph: Graph, row_of: Callable[[Node], int]) -> None:
        self.graph, self.result, self.writer, self.row_of = graph, Emitted(), Writer(), row_of
        self.values: dict[Node, Place] = {}
        self.adjoints: dict[Node, Place] = {}
        self.ends = dict.fromkeys(("table", "fixed", "indices"), 0)
        for node in graph.nodes:
            if node.op == "constant":
                buffer = "fixed" if node.matrix and len(node.detail) == 1 else "table"
                self.values[node] = self.store(buffer, node.detail)
            elif node.op in ("input", "term"):
                self.values[node] = Place("frame", row_of(node), node.size)
            else:
                self.values[node] = self.rows(node, self.values)
        self.first_adjoint = self.result.work
        for node in graph.nodes:
            if node.op == "lookup":  # its trajectory has an adjoint, even if its age has none
                self.adjoints[node] = self.rows(node, self.adjoints)
            elif node.op == "term" or (node.op == "input" and node.detail == "u"):
                self.adjoints[node] = self.values[node]._replace(buffer="adj")
            elif any(arg in self.adjoints for arg in smooth_args(node)):
                self.adjoints[node] = self.rows(node, self.adjoints)

    def rows(self, node: Node, places: dict[Node, Place]) -> Place:
        if node.op == "view":
            return places[node.args[0]].part(node.detail, node.size)
        self.result.work += node.size
        return Place("work", self.result.work - node.size, node.size)

    def store(self, buffer: str, numbers: Array) -> Place:
        getattr(self.result, buffer).append(numbers)
        self.ends[buffer] += numbers.shape[-1]
        return Place(buffer, self.ends[buffer] - numbers.shape[-1], numbers.shape[-1])

    def sum_groups(self, target: Place, source: Place, pairs: Array, keep: bool) -> None:
        order = np.argsort(pairs[0], kind="stable")
        starts = np.searchsorted(pairs[0][order], np.arange(target.size + 1)) + target.size + 1
        table = self.store("indices", np.concatenate([starts, pairs[1][order]]))
        self.writer.call("sum_groups", target, source, table, target.size, keep)

    def parts(self, nodes: list[Node] | tuple[Node, ...], whole: Place) -> list[tuple[Node, Place]]:
        ends = np.cumsum([node.size for node in nodes])
        return [(node, whole.part(int(end) - node.size, node.size)) for node, end in zip(nodes, ends, strict=True)]

    def copy(self, nodes: list[Node] | tuple[Node, ...], whole: Place) -> None:
        for node, part in self.parts(nodes, whole):
            if node.size:
                self.writer.each(part, f"= {self.values[node].at(node.size)}", [self.values[node]])

    def copy_adjoint(self, nodes: list[Node] | tuple[Node, ...], whole: Place) -> None:
        for node, part in self.parts(nodes, whole):
            if node in self.adjoints:
                self.writer.each(self.adjoints[node], f"+= {part.at(node.size)}", [part])

    def add_share(self, node: Node, target: Place, share: str) -> None:
        sources = [*(self.values[arg] for arg in node.args), self.values[node], self.adjoints[node]]
        self.writer.each(target, f"+= {share}", sources)

    def elementwise(self, node: Node, y: Place, *args: Place) -> None:
        names = {name: arg.at(node.size) for name, arg in zip("abc", args, strict=False)}
        self.writer.each(y, f"= {node.template.format(**names)}", list(args))

    def elementwise_adjoint(self, node: Node, g: Place, *args: Place) -> None:
        operation, places = ELEMENTWISE[node.op], [self.values[node], g, *args]
        names = {name: place.at(node.size) for name, place in zip("ygabc", places, strict=False)}
        for arg, template in zip(node.args, operation.adjoints, strict=True):
            if arg in self.adjoints and template:
                share = template if operation.linear else f"where({{g}} == 0.0, 0.0, {template})"
                self.add_share(node, self.adjoints[arg], share.format(**names))

    def join(self, node: Node, y: Place, *args: Place) -> None:
        self.copy(node.args, y)

    def join_adjoint(self, node: Node, g: Place, *args: Place) -> None:
        self.copy_adjoint(node.args, g)

    def sum(self, node: Node, y: Place, source: Place) -> None:
        self.sum_groups(y, source, node.detail, False)

    def sum_adjoint(self, node: Node, g: Place, source: Place) -> None:
        self.sum_groups(self.adjoints[node.args[0]], g, node.detail[::-1], True)

    def largest(self, node: Node, y: Place, source: Place) -> None:
        self.writer.call("largest_forward", y, source, node.size, source.size // node.size)

    def largest_adjoint(self, node: Node, g: Place, source: Place) -> None:
        target, y = self.adjoints[node.args[0]], self.values[node]
        self.writer.call("largest_adjoint", target, g, y, source, node.size, source.size // node.size)

    def interp(self, node: Node, y: Place, x: Place, knots: Place, values: Place) -> None:
        self.writer.each(y, f"= interpolate({x.at(node.size)}, {knots}, {values}, {knots.size})[0]", [x, knots, values])

    def interp_adjoint(self, node: Node, g: Place, x: Place, knots: Place, values: Place) -> None:
        slope = f"interpolate({x.at(node.size)}, {knots}, {values}, {knots.size})[1]"
        self.add_share(node, self.adjoints[node.args[0]], f"{g.at(node.size)} * {slope}")

    def track(self, node: Node) -> str:
        """A look-up's last arguments. No thread writes what they name while a traced function reads it."""
        return f"point, {self.store('indices', np.array([self.row_of(node), node.detail.steps]))}, {node.size}"

    def lookup(self, node: Node, y: Place, age: Place) -> None:
        self.writer.call("lookup_forward", y, age, "past", self.track(node))

    def lookup_adjoint(self, node: Node, g: Place, age: Place) -> None:
        self.writer.call("lookup_adjoint", Place("adj_past", 0, node.size), g, age, self.track(node))
        if node.args[0] in self.adjoints:
            self.writer.call("lookup_age_adjoint", self.adjoints[node.args[0]], g, age, "past", self.track(node))

    def matmul(self, node: Node, y: Place, a: Place, b: Place) -> None:
        rows, depth, cols = node.detail
        if node.args[0].op == "constant" and cols == 1:
            self.writer.call("product", y, a, depth, 1, b, rows, depth, False)
        else:
            self.writer.call("contract", y, a, depth, 1, b, cols, 1, rows, depth, cols, 0)

    def matmul_adjoint(self, node: Node, g: Place, a: Place, b: Place) -> None:
        (rows, depth, cols), (adj_a, adj_b) = node.detail, map(self.adjoints.get, node.args)
        if adj_a:
            self.writer.call("contract", adj_a, g, cols, 1, b, 1, cols, rows, cols, depth, 1)
        if adj_b and node.args[0].op == "constant" and cols == 1:
            self.writer.call("product", adj_b, a, 1, depth, g, depth, rows, True)
        elif adj_b:
            self.writer.call("contract", adj_b, a, 1, depth, g, cols, 1, depth, rows, cols, 2)

    def write(self, node: Node, backward: bool) -> None:
        if node.op in _WRITERS:
            forward, adjoint = _WRITERS[node.op]
            method, place = (adjoint, self.adjoints[node]) if backward else (forward, self.values[node])
            method(self, node, place, *(self.values[arg] for arg in node.args))

    def emit(self, with_adjoint: bool) -> Emitted:
        out, outputs = Place("out", 0, self.graph.size), self.graph.outputs
        for node in self.graph.nodes:
            self.write(node, backward=False)
        shared = self.writer
        sections = [["if not kept:", *("    " + line for line in shared.lines)] if shared.lines else []]
        for backward in (False, True) if with_adjoint else (False,):
            self.writer = Writer()
            self.writer.reads, self.writer.writes = shared.reads.copy(), shared.writes.copy()
            if backward:
                if count := self.result.work - self.first_adjoint:
                    self.writer.each(Place("work", self.first_adjoint, count), "= 0.0", [])
                self.copy_adjoint(outputs, out)
                for node in reversed(self.graph.nodes):
                    if node in self.adjoints:
                        self.write(node, backward=True)
            else:
                self.copy(outputs, out)
            self.writer.barrier()
            sections.append(["if backward:" if backward else "if not backward:"])
            sections.append(["    " + line for line in self.writer.lines])
        self.result.body = "".join(f"    {line}\n" for section in sections for line in section)
        return self.result


# How each kind of node is written, forward and back. Constants, inputs, terms and views take no code.
_WRITERS: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    **dict.fromkeys(ELEMENTWISE, (_Emitter.elementwise, _Emitter.elementwise_adjoint)),
    "join": (_Emitter.join, _Emitter.join_adjoint),
    "sum": (_Emitter.sum, _Emitter.sum_adjoint),
    "largest": (_Emitter.largest, _Emitter.largest_adjoint),
    "interp": (_Emitter.interp, _Emitter.interp_adjoint),
    "lookup": (_Emitter.lookup, _Emitter.lookup_adjoint),
    "matmul": (_Emitter.matmul, _Emitter.matmul_adjoint),
}


_emitted: WeakKeyDictionary[Graph, dict[Any, Emitted]] = WeakKeyDictionary()


def emit(graph: Graph, row_of: Callable[[Node], int], with_adjoint: bool = True) -> Emitted:
    """`row_of` says where in the frame an input or a delay term lies, and where in the paths a look-up reads."""
    key = with_adjoint, *(row_of(node) for node in graph.nodes if node.op in ("input", "term", "lookup"))
    known = _emitted.setdefault(graph, {})
    if key not in known:
        known[key] = _Emitter(graph, row_of).emit(with_adjoint)
    return known[key]
