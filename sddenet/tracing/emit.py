"""Writing a graph out as tile source: its values, then, if asked, its adjoint.

Every value has rows, and an operation is a loop over them, so the source does not grow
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
from .sharing import Host, adjoint_hosts, is_computed, value_hosts
from .weights import Use
from .writer import Place, Sums, Writer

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
    hosts = value_hosts(graph)
    values = sum(node.size for node in graph.nodes if is_computed(node) and node not in hosts)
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
        self.layers: dict[Node, int] = {}
        self.ends = dict.fromkeys(("table", "fixed", "indices", "work"), 0) | (
            {home.buffer: home.start} if home else {}
        )
        own = home.buffer if home else "work"
        values, adjoints, differentiated = dict[Node, Place](), dict[Node, Place](), dict[Node, None]()
        for node in graph.nodes:
            if node.op == "constant":
                values[node] = self.store("fixed" if node.matrix and len(node.detail) == 1 else "table", node.detail)
            elif node.op in PLACED:
                values[node] = Place("past" if node.op == "parameter" else "frame", row_of(node), node.size)
        self.values = self.placed(graph.nodes, values, value_hosts(graph), own)
        starts = {buffer: self.ends[buffer] for buffer in ("work", own)}
        for node in graph.nodes:
            if node.op == "dense" and home:
                adjoints[node] = self.rows(own, node.size)
            elif node.op == "parameter" and (everything or node.detail == PREPARED):
                adjoints[node] = values[node]._replace(buffer="adj_past")
            elif node.op == "term" or (node.op == "input" and node.detail in ("u", "inputs", *["noise"] * everything)):
                adjoints[node] = values[node]._replace(buffer="adj")
            # A look-up's trajectory has an adjoint, even if its age has none.
            if node in adjoints or node.op == "lookup" or any(arg in differentiated for arg in smooth_args(node)):
                differentiated[node] = None
        self.adjoints = self.placed(list(differentiated), adjoints, adjoint_hosts(graph), "work")
        self.sums = Sums([Place(buffer, start, self.ends[buffer] - start) for buffer, start in starts.items()])
        self.result.work = self.ends["work"]
        for node in graph.nodes:
            if node.op == "dense" and home:
                self.add_layers(node, home.first_layer)

    def placed(
        self, nodes: list[Node], given: dict[Node, Place], hosts: dict[Node, Host], buffer: str
    ) -> dict[Node, Place]:
        """The rows of all these nodes. A host comes after its guests, and a view after its base."""
        places = given | {
            node: self.rows(buffer, node.size)
            for node in nodes
            if node not in given and node not in hosts and node.op != "view"
        }
        for node in reversed(nodes):
            if host := hosts.get(node):
                places[node] = places[host.node].part(host.start, node.size)
        for node in nodes:
            if node.op == "view":
                places[node] = places[node.args[0]].part(node.detail, node.size)
        return places

    def add_layers(self, node: Node, first: int) -> None:
        self.layers[node] = first + len(self.result.layers)
        sides = self.values[node.args[0]], self.adjoints[node]
        for block, use in enumerate(node.detail.parts()):
            starts = [side.start + block * side.size // node.detail.blocks for side in sides]
            # A transposed use adds the same outer product to the gradient, with its factors exchanged.
            source, target = starts[::-1] if use.transposed else starts
            self.result.layers.append((use, source, target))

    def rows(self, buffer: str, size: int) -> Place:
        self.ends[buffer] += size
        return Place(buffer, self.ends[buffer] - size, size)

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
            if node.size and self.values[node] != part:
                self.writer.each(part, f"= {self.values[node].at(node.size)}", [self.values[node]])

    def copy_adjoint(self, nodes: list[Node] | tuple[Node, ...], whole: Place) -> None:
        for node, part in self.parts(nodes, whole):
            if node.size and self.adjoints.get(node, part) != part:
                self.add(self.adjoints[node], part.at(node.size), [part])

    def add(self, target: Place, term: str, sources: list[Place]) -> None:
        self.writer.each(target, f"{'+=' if self.sums.adds(target) else '='} {term}", sources)

    def add_share(self, node: Node, target: Place, share: str) -> None:
        sources = [*(self.values[arg] for arg in node.args), self.values[node], self.adjoints[node]]
        self.add(target, share, sources)

    def elementwise(self, node: Node, y: Place, *args: Place) -> None:
        names = {name: arg.at(node.size) for name, arg in zip("abc", args, strict=False)}
        self.writer.each(y, f"= {node.template.format(**names)}", list(args))

    def elementwise_adjoint(self, node: Node, g: Place, *args: Place) -> None:
        operation, places = ELEMENTWISE[node.op], [self.values[node], g, *args]
        names = {name: place.at(node.size) for name, place in zip("ygabc", places, strict=False)}
        for arg, template in zip(node.args, operation.adjoints, strict=True):
            if template and self.adjoints.get(arg, g) != g:
                share = template if operation.linear else f"where({{g}} == 0.0, 0.0, {template})"
                self.add_share(node, self.adjoints[arg], share.format(**names))

    def join(self, node: Node, y: Place, *args: Place) -> None:
        self.copy(node.args, y)

    def join_adjoint(self, node: Node, g: Place, *args: Place) -> None:
        self.copy_adjoint(node.args, g)

    def sum(self, node: Node, y: Place, source: Place) -> None:
        self.sum_groups(y, source, node.detail, False)

    def sum_adjoint(self, node: Node, g: Place, source: Place) -> None:
        target = self.adjoints[node.args[0]]
        self.sum_groups(target, g, node.detail[::-1], self.sums.adds(target))

    def pick(self, node: Node, y: Place, source: Place, index: Place) -> None:
        self.writer.call("pick_forward", y, source, index, node.size)

    def pick_adjoint(self, node: Node, g: Place, source: Place, index: Place) -> None:
        self.writer.call("pick_adjoint", self.sums.ready(self.adjoints[node.args[0]]), g, index, node.size)

    def dense(self, node: Node, y: Place, source: Place) -> None:
        layers = "tile", self.layers[node], node.detail.blocks, node.detail.transposed
        self.writer.call("apply_layers", y, source, *layers, False, across=True)

    def dense_adjoint(self, node: Node, g: Place, source: Place) -> None:
        if target := self.adjoints.get(node.args[0]):
            layers = "tile", self.layers[node], node.detail.blocks, not node.detail.transposed
            self.writer.call("apply_layers", target, g, *layers, self.sums.adds(target), across=True)

    def largest(self, node: Node, y: Place, source: Place) -> None:
        self.writer.call("largest_forward", y, source, node.size, source.size // node.size)

    def largest_adjoint(self, node: Node, g: Place, source: Place) -> None:
        target, y = self.sums.ready(self.adjoints[node.args[0]]), self.values[node]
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
            target = self.sums.ready(self.adjoints[node.args[0]])
            self.writer.call("lookup_age_adjoint", target, g, age, "past", self.track(node))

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
            keep = self.sums.adds(adj_a)
            self.writer.call("shared_product", adj_a, 1, depth, b, cols, 1, g, 1, cols, depth, cols, rows, keep)
        elif adj_a:
            self.writer.call("contract", self.sums.ready(adj_a), g, cols, 1, b, 1, cols, rows, cols, depth, 1)
        if adj_b and node.args[0].op == "constant" and cols == 1:
            self.writer.call("product", adj_b, a, 1, depth, g, depth, rows, self.sums.adds(adj_b))
        elif adj_b and _is_shared(node.args[0]):
            keep = self.sums.adds(adj_b)
            self.writer.call("shared_product", adj_b, cols, 1, a, 1, depth, g, cols, 1, depth, rows, cols, keep)
        elif adj_b:
            self.writer.call("contract", self.sums.ready(adj_b), a, 1, depth, g, cols, 1, depth, rows, cols, 2)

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

    def stage_adjoint(self, nodes: list[Node], means: list[Node], results: list[Node]) -> None:
        self.copy_adjoint(results, Place("out", 0, sum(node.size for node in results)))
        for node in reversed(nodes):
            if node.op in _WRITERS and node in self.adjoints:
                is_zero = self.sums.is_blank(self.adjoints[node])
                if not is_zero or node.op == "dense":
                    self.sums.ready(self.adjoints[node])
                    self.write(node, backward=True)
        for node, part in self.exchanged(means):
            sources = [self.sums.ready(self.adjoints[node])] if node in self.adjoints else []
            self.writer.each(part, f"= {sources[0].at(node.size) if sources else 0.0}", sources)
        self.writer.barrier()

    def clearing(self) -> list[str]:
        writer = Writer()
        for place in self.sums.to_clear():
            writer.each(place, "= 0.0", [])
        return [*writer.lines, "sync()"] if writer.lines else []

    def emit(self, with_adjoint: bool) -> Emitted:
        """The stages are written from the last, which is the order in which their adjoints run."""
        stages, lines = _stages(self.graph), list[str]()
        means, last = [[node for node in nodes if node.op == "mean"] for nodes in stages], len(stages) - 1
        self.result.exchanges = [sum(node.size for node in nodes) for nodes in means[1:]]
        sections: list[tuple[list[str], Writer | None]] = []
        for stage, nodes in reversed(list(enumerate(stages))):
            this = f" and stage == {stage}" if last else ""
            results = self.graph.outputs if stage == last else [node.args[0] for node in means[stage + 1]]
            forward = self.stage_values(
                nodes, means[stage], this, f" and stage == ({last} if backward else {stage})" * bool(last)
            )
            values = self.writer
            self.writer = values.continued()
            self.copy(results, Place("out", 0, sum(node.size for node in results)))
            self.writer.barrier()
            forward += _section(f"not backward{this}", self.writer)
            if with_adjoint:
                self.writer = values.continued() if stage == last else Writer()
                self.stage_adjoint(nodes, means[stage], results)
            sections.insert(0, (forward, self.writer if with_adjoint else None))
        for stage, (forward, adjoint) in enumerate(sections):
            lines += forward
            if adjoint:
                adjoint.lines[:0] = self.clearing() if stage == last else []
                lines += _section(f"backward and stage == {stage}" if last else "backward", adjoint)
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
