"""Writing a graph out as tile source: its values, then, if asked, its adjoint.

Every value has rows of its own, and an operation is a loop over them, so the source does not grow
with the dimension. It holds only offsets and the operations' own text; all numbers go into buffers.

Means over a population cut a function into *stages*. One that is not the last leaves the arguments of the next means in
`out`, where the following stage finds their averages. Going back, their adjoints take the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from sddenet.support.checks import Array

from .graph import Graph, Node, smooth_args
from .operations import ELEMENTWISE
from .parameters import PREPARED
from .weights import Use
from .writer import Place, Writer

IMPORTS = """\
from sddenet.kernels.language.arrays import contract, interpolate, largest_adjoint, largest_forward
from sddenet.kernels.language.arrays import pick_adjoint, pick_forward, shared_product, sum_groups
from sddenet.kernels.language.circular import cos, sin
from sddenet.kernels.language.elementary import bounded_tanh, exp, expit, expm1, hypot
from sddenet.kernels.language.elementary import log, log1p, log2, log10, power
from sddenet.kernels.language.lookup import lookup_adjoint, lookup_age_adjoint, lookup_forward
from sddenet.kernels.language.primitives import acos, asin, atan, erf, erfc, rint, sqrt, tan
from sddenet.kernels.language.primitives import features, inline, like, sync, where
from sddenet.kernels.networks.traced import apply_layers
from sddenet.kernels.targets import product
"""
ARGUMENTS = "frame, adj, out, work, table, fixed, indices, past, adj_past, point, backward, kept, stage"
PLACED = "input", "term", "parameter", "mean"  # the nodes whose values lie where the plan says
SIGNATURE = "rows rows rows rows shared shared ints rows rows int bool bool int"


class Home(NamedTuple):
    """Where a network's function keeps its values, and after them the adjoints of its layers' outputs."""

    buffer: str
    start: int
    first_layer: int


def kept_rows(graph: Graph) -> tuple[int, int]:
    """How many of both a network's function has."""
    values = sum(node.size for node in graph.nodes if node.args and node.op not in ("view", "mean"))
    return values, sum(node.size for node in graph.nodes if node.op == "dense")


@dataclass
class Emitted:
    body: str = ""
    work: int = 0  # rows of scratch
    table: list[Array] = field(default_factory=list)  # each (times, size)
    fixed: list[Array] = field(default_factory=list)
    indices: list[Array] = field(default_factory=list)
    exchanges: list[int] = field(default_factory=list)  # the rows that each stage but the last leaves to be averaged
    layers: list[tuple[Use, int, int]] = field(default_factory=list)  # with the rows of their input and their adjoint

    def function(self, name: str, *first_arguments: str) -> str:
        return f"@inline\ndef {name}({', '.join([*first_arguments, ARGUMENTS])}):\n{self.body}"


def _stages(graph: Graph) -> list[list[Node]]:
    """Each starts with its means."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depths[node] = max([0, *(depths[arg] for arg in node.args)]) + (node.op == "mean")
    return [[node for node in graph.nodes if depths[node] == depth] for depth in range(max([0, *depths.values()]) + 1)]


def _is_shared(node: Node) -> bool:
    """Whether all paths have this matrix, and an adjoint's zero stays zero against it."""
    return node.op == "constant" and bool(np.all(abs(node.detail) <= np.finfo(np.float32).max))


def _section(condition: str, writer: Writer) -> list[str]:
    return [f"if {condition}:", *("    " + line for line in writer.lines)] if writer.lines else []


class _Emitter:
    def __init__(self, graph: Graph, row_of: Callable[[Node], int], home: Home | None, everything: bool) -> None:
        self.graph, self.result, self.writer, self.row_of = graph, Emitted(), Writer(), row_of
        self.values: dict[Node, Place] = {}
        self.adjoints: dict[Node, Place] = {}
        self.layers: dict[Node, int] = {}
        self.ends = dict.fromkeys(("table", "fixed", "indices", "work"), 0) | (
            {home.buffer: home.start} if home else {}
        )
        own = home.buffer if home else "work"
        for node in graph.nodes:
            if node.op == "constant":
                buffer = "fixed" if node.matrix and len(node.detail) == 1 else "table"
                self.values[node] = self.store(buffer, node.detail)
            elif node.op in PLACED:
                self.values[node] = Place("past" if node.op == "parameter" else "frame", row_of(node), node.size)
            else:
                self.values[node] = self.rows(node, self.values, own)
        starts = {buffer: self.ends[buffer] for buffer in ("work", own)}
        for node in graph.nodes:
            if node.op == "dense" and home:
                self.adjoints[node] = self.rows(node, {}, own)
                self.add_layers(node, home.first_layer)
            elif node.op == "parameter" and (everything or node.detail == PREPARED):
                self.adjoints[node] = self.values[node]._replace(buffer="adj_past")
            elif node.op == "term" or (node.op == "input" and node.detail in ("u", "inputs", *["noise"] * everything)):
                self.adjoints[node] = self.values[node]._replace(buffer="adj")
            elif node.op == "lookup" or any(arg in self.adjoints for arg in smooth_args(node)):
                # A look-up's trajectory has an adjoint, even if its age has none.
                self.adjoints[node] = self.rows(node, self.adjoints, "work")
        self.own_adjoints = [Place(buffer, start, self.ends[buffer] - start) for buffer, start in starts.items()]
        self.result.work = self.ends["work"]

    def add_layers(self, node: Node, first: int) -> None:
        self.layers[node] = first + len(self.result.layers)
        sides = self.values[node.args[0]], self.adjoints[node]
        for block, use in enumerate(node.detail.parts()):
            starts = [side.start + block * side.size // node.detail.blocks for side in sides]
            # A transposed use adds the same outer product to the gradient, with its factors exchanged.
            source, target = starts[::-1] if use.transposed else starts
            self.result.layers.append((use, source, target))

    def rows(self, node: Node, places: dict[Node, Place], buffer: str) -> Place:
        if node.op == "view":
            return places[node.args[0]].part(node.detail, node.size)
        self.ends[buffer] += node.size
        return Place(buffer, self.ends[buffer] - node.size, node.size)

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

    def pick(self, node: Node, y: Place, source: Place, index: Place) -> None:
        self.writer.call("pick_forward", y, source, index, node.size)

    def pick_adjoint(self, node: Node, g: Place, source: Place, index: Place) -> None:
        self.writer.call("pick_adjoint", self.adjoints[node.args[0]], g, index, node.size)

    def dense(self, node: Node, y: Place, source: Place) -> None:
        layers = "tile", self.layers[node], node.detail.blocks
        self.writer.call("apply_layers", y, source, *layers, node.detail.transposed, False, across=True)

    def dense_adjoint(self, node: Node, g: Place, source: Place) -> None:
        if target := self.adjoints.get(node.args[0]):
            layers = "tile", self.layers[node], node.detail.blocks
            self.writer.call("apply_layers", target, g, *layers, not node.detail.transposed, True, across=True)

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
        elif _is_shared(node.args[0]):
            self.writer.call("shared_product", y, cols, 1, a, depth, 1, b, cols, 1, rows, depth, cols, False)
        elif _is_shared(node.args[1]):  # the transposed product has it on the left
            self.writer.call("shared_product", y, 1, cols, b, 1, cols, a, 1, depth, cols, depth, rows, False)
        else:
            self.writer.call("contract", y, a, depth, 1, b, cols, 1, rows, depth, cols, 0)

    def matmul_adjoint(self, node: Node, g: Place, a: Place, b: Place) -> None:
        (rows, depth, cols), (adj_a, adj_b) = node.detail, map(self.adjoints.get, node.args)
        if adj_a and _is_shared(node.args[1]):
            self.writer.call("shared_product", adj_a, 1, depth, b, cols, 1, g, 1, cols, depth, cols, rows, True)
        elif adj_a:
            self.writer.call("contract", adj_a, g, cols, 1, b, 1, cols, rows, cols, depth, 1)
        if adj_b and node.args[0].op == "constant" and cols == 1:
            self.writer.call("product", adj_b, a, 1, depth, g, depth, rows, True)
        elif adj_b and _is_shared(node.args[0]):
            self.writer.call("shared_product", adj_b, cols, 1, a, 1, depth, g, cols, 1, depth, rows, cols, True)
        elif adj_b:
            self.writer.call("contract", adj_b, a, 1, depth, g, cols, 1, depth, rows, cols, 2)

    def write(self, node: Node, backward: bool) -> None:
        if node.op in _WRITERS:
            forward, adjoint = _WRITERS[node.op]
            method, place = (adjoint, self.adjoints[node]) if backward else (forward, self.values[node])
            method(self, node, place, *(self.values[arg] for arg in node.args))

    def exchanged(self, means: list[Node]) -> list[tuple[Node, Place]]:
        return self.parts(means, Place("out", 0, sum(node.size for node in means)))

    def stage_values(self, nodes: list[Node], means: list[Node], this: str, again: str) -> list[str]:
        """The adjoint computes the values `again`, from the means that the frame has kept."""
        self.writer = Writer()
        for node, part in self.exchanged(means):
            self.writer.each(self.values[node], f"= {part.at(node.size)}", [part])
        if means:
            self.writer.barrier()
        taking, self.writer = _section(f"not backward{this}", self.writer), Writer()
        for node in nodes:
            self.write(node, backward=False)
        return taking + _section(f"not kept{again}", self.writer)

    def stage_adjoint(self, nodes: list[Node], means: list[Node], results: list[Node], is_last: bool) -> None:
        for place in self.own_adjoints if is_last else ():
            if place.size:
                self.writer.each(place, "= 0.0", [])
        self.copy_adjoint(results, Place("out", 0, sum(node.size for node in results)))
        for node in reversed(nodes):
            if node in self.adjoints:
                self.write(node, backward=True)
        for node, part in self.exchanged(means):
            adjoint = self.adjoints.get(node)
            self.writer.each(part, f"= {adjoint.at(node.size) if adjoint else 0.0}", [adjoint] if adjoint else [])

    def emit(self, with_adjoint: bool) -> Emitted:
        stages, lines = _stages(self.graph), list[str]()
        means, last = [[node for node in nodes if node.op == "mean"] for nodes in stages], len(stages) - 1
        self.result.exchanges = [sum(node.size for node in nodes) for nodes in means[1:]]
        for stage, nodes in enumerate(stages):
            this = f" and stage == {stage}" if last else ""
            results = self.graph.outputs if stage == last else [node.args[0] for node in means[stage + 1]]
            lines += self.stage_values(
                nodes, means[stage], this, f" and stage == ({last} if backward else {stage})" * bool(last)
            )
            values = self.writer
            self.writer = values.continued()
            self.copy(results, Place("out", 0, sum(node.size for node in results)))
            self.writer.barrier()
            lines += _section(f"not backward{this}", self.writer)
            if with_adjoint:
                self.writer = values.continued() if stage == last else Writer()
                self.stage_adjoint(nodes, means[stage], results, stage == last)
                self.writer.barrier()
                lines += _section(f"backward{this}", self.writer)
                lines += [f"if backward and stage == {last}:", "    sync()"] * (stage < last)
        self.result.body = "".join(f"    {line}\n" for line in lines)
        return self.result


# How each kind of node is written, forward and back. The rest take no code, or like means, none of their own.
_WRITERS: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    **dict.fromkeys(ELEMENTWISE, (_Emitter.elementwise, _Emitter.elementwise_adjoint)),
    "join": (_Emitter.join, _Emitter.join_adjoint),
    "sum": (_Emitter.sum, _Emitter.sum_adjoint),
    "pick": (_Emitter.pick, _Emitter.pick_adjoint),
    "dense": (_Emitter.dense, _Emitter.dense_adjoint),
    "largest": (_Emitter.largest, _Emitter.largest_adjoint),
    "interp": (_Emitter.interp, _Emitter.interp_adjoint),
    "lookup": (_Emitter.lookup, _Emitter.lookup_adjoint),
    "matmul": (_Emitter.matmul, _Emitter.matmul_adjoint),
}


_emitted: WeakKeyDictionary[Graph, dict[Any, Emitted]] = WeakKeyDictionary()


def emit(
    graph: Graph,
    row_of: Callable[[Node], int],
    with_adjoint: bool = True,
    everything: bool = False,
    home: Home | None = None,
) -> Emitted:
    """`row_of` says where the PLACED nodes lie, and where in the paths a look-up reads.

    With `everything`, the parameters and the noise have adjoints too.
    """
    key = with_adjoint, everything, home, *(row_of(node) for node in graph.nodes if node.op in (*PLACED, "lookup"))
    known = _emitted.setdefault(graph, {})
    if key not in known:
        known[key] = _Emitter(graph, row_of, home, everything).emit(with_adjoint)
    return known[key]
