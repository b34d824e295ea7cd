"""Writing a graph out as tile source: its values, then, if asked, its adjoint.

Every value has rows of its own, and an operation is a loop over them, so the source does not grow
with the dimension. It holds only offsets and the rules' own text; all numbers go into buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .graph import Graph, Node, smooth_args
from .rules import RULES

IMPORTS = """\
from sddenet.kernels.arrays import contract, interpolate, largest_adjoint, largest_forward, sum_groups
from sddenet.kernels.elementary import exp, expit, expm1, log, log1p, power, tanh
from sddenet.kernels.primitives import acos, asin, atan, cos, erf, erfc, rint, sin, sqrt, tan
from sddenet.kernels.primitives import features, inline, like, sync, where
from sddenet.kernels.target import product
"""
ARGUMENTS = "frame, adj, out, work, table, fixed, indices, backward, kept"
SIGNATURE = "rows rows rows rows shared shared ints bool bool"


class Place(NamedTuple):
    buffer: str
    start: int
    size: int

    def at(self, size: int) -> str:
        return f"{self.buffer}[{self.start}{' + i' if self.size == size > 1 else ''}]"

    def part(self, start: int, size: int) -> Place:
        return Place(self.buffer, self.start + start, size)

    def overlaps(self, other: Place) -> bool:
        return self.buffer == other.buffer and -other.size < other.start - self.start < self.size

    def __str__(self) -> str:
        return f"{self.buffer}[{self.start}:]"


class _Writer:
    """Puts statements of one size in one loop, and a barrier only where threads exchange rows.

    An access is recorded with its owner: in a loop, row `start + i` falls to the thread that has
    i, so two accesses are safe together if they start at the same row, or both have one thread.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.loop = 0
        self.reads: list[tuple[Place, int | None]] = []
        self.writes: list[tuple[Place, int | None]] = []

    def barrier(self) -> None:
        self.lines.append("sync()")
        self.loop, self.reads, self.writes = 0, [], []

    def _access(self, target: Place, sources: list[Place], size: int) -> None:
        def clash(place: Place, earlier: list[tuple[Place, int | None]]) -> bool:
            return any(
                place.overlaps(other) and not (size and its and (size == its == 1 or place.start == other.start))
                for other, its in earlier
            )

        if clash(target, self.reads + self.writes) or any(clash(source, self.writes) for source in sources):
            self.barrier()
        self.writes.append((target, size))
        self.reads += [(source, size) for source in sources]

    def each(self, target: Place, statement: str, sources: list[Place]) -> None:
        self._access(target, sources, target.size)
        if self.loop != target.size:
            self.lines.append(f"for i in features({target.size}):")
            self.loop = target.size
        self.lines.append(f"    {target.at(target.size)} {statement}")

    def call(self, function: str, target: Place, *args: object) -> None:
        sources = [arg for arg in args if isinstance(arg, Place)]
        alone = all(place.size == 1 for place in (target, *sources))  # one thread does it all
        self._access(target, sources, int(alone))
        self.lines.append(f"{function}({', '.join(map(str, (target, *args)))})")
        self.loop = 0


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
        self.graph, self.result, self.writer = graph, Emitted(), _Writer()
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
            if node.op == "term" or (node.op == "input" and node.detail == "u"):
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

    def forward(self, node: Node) -> None:
        y, args, write = self.values[node], [self.values[arg] for arg in node.args], self.writer
        if node.op in RULES:
            names = {name: arg.at(node.size) for name, arg in zip("abc", args, strict=False)}
            write.each(y, f"= {RULES[node.op].value.format(**names)}", args)
        elif node.op == "join":
            self.copy(node.args, y)
        elif node.op == "sum":
            self.sum_groups(y, args[0], node.detail, False)
        elif node.op == "largest":
            write.call("largest_forward", y, args[0], node.size, args[0].size // node.size)
        elif node.op == "interp":
            write.each(y, f"= interpolate({args[0].at(node.size)}, {args[1]}, {args[2]}, {args[1].size})[0]", args)
        elif node.op == "matmul":
            (rows, depth, cols), (a, b) = node.detail, args
            if node.args[0].op == "constant" and cols == 1:
                write.call("product", y, a, depth, 1, b, rows, depth, False)
            else:
                write.call("contract", y, a, depth, 1, b, cols, 1, rows, depth, cols, 0)

    def adjoint(self, node: Node) -> None:
        y, g, write = self.values[node], self.adjoints[node], self.writer
        args, targets = [self.values[arg] for arg in node.args], [self.adjoints.get(arg) for arg in node.args]

        def add(target: Place, share: str, linear: bool) -> None:
            share = share if linear else f"where({g.at(node.size)} == 0.0, 0.0, {share})"
            write.each(target, f"+= {share}", [*args, y, g])

        if node.op in RULES:
            names = {name: place.at(node.size) for name, place in zip("ygabc", [y, g, *args], strict=False)}
            for target, share in zip(targets, RULES[node.op].adjoints, strict=True):
                if target and share:
                    add(target, share.format(**names), RULES[node.op].linear)
        elif node.op == "join":
            self.copy_adjoint(node.args, g)
        elif node.op == "matmul":
            (rows, depth, cols), (a, b) = node.detail, args
            if targets[0]:
                write.call("contract", targets[0], g, cols, 1, b, 1, cols, rows, cols, depth, 1)
            if targets[1] and node.args[0].op == "constant" and cols == 1:
                write.call("product", targets[1], a, 1, depth, g, depth, rows, True)
            elif targets[1]:
                write.call("contract", targets[1], a, 1, depth, g, cols, 1, depth, rows, cols, 2)
        elif node.op == "sum" and targets[0]:
            self.sum_groups(targets[0], g, node.detail[::-1], True)
        elif node.op == "largest" and targets[0]:
            write.call("largest_adjoint", targets[0], g, y, args[0], node.size, args[0].size // node.size)
        elif node.op == "interp" and targets[0]:
            slope = f"interpolate({args[0].at(node.size)}, {args[1]}, {args[2]}, {args[1].size})[1]"
            add(targets[0], f"{g.at(node.size)} * {slope}", True)

    def emit(self, with_adjoint: bool) -> Emitted:
        out, outputs = Place("out", 0, self.graph.size), self.graph.outputs
        for node in self.graph.nodes:
            self.forward(node)
        shared = self.writer
        sections = [["if not kept:", *("    " + line for line in shared.lines)] if shared.lines else []]
        for backward in (False, True) if with_adjoint else (False,):
            self.writer = _Writer()
            self.writer.reads, self.writer.writes = shared.reads.copy(), shared.writes.copy()
            if backward:
                if count := self.result.work - self.first_adjoint:
                    self.writer.each(Place("work", self.first_adjoint, count), "= 0.0", [])
                self.copy_adjoint(outputs, out)
                for node in reversed(self.graph.nodes):
                    if node in self.adjoints and node.args:
                        self.adjoint(node)
            else:
                self.copy(outputs, out)
            self.writer.barrier()
            sections.append(["if backward:" if backward else "if not backward:"])
            sections.append(["    " + line for line in self.writer.lines])
        self.result.body = "".join(f"    {line}\n" for section in sections for line in section)
        return self.result


def emit(graph: Graph, row_of: Callable[[Node], int], with_adjoint: bool = True) -> Emitted:
    """`row_of` says where in the frame an input or a delay term lies."""
    return _Emitter(graph, row_of).emit(with_adjoint)
