"""Which values of a graph, and which adjoints, need no rows of their own. That spares copies, and shortens the tape."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .graph import Graph, Node
from .operations import ELEMENTWISE

PASSING = "{g}"  # the adjoint of an argument that gets the result's own
FORGETFUL = "dense", "matmul", "sum", "pick"  # whose adjoints do not read their results


class Host(NamedTuple):
    """A later node, in whose rows another lies from `start` on."""

    node: Node
    start: int


def is_computed(node: Node) -> bool:
    """Whether the function itself writes its rows."""
    return bool(node.args) and node.op not in ("view", "mean")


def _used_once(graph: Graph) -> set[Node]:
    uses = Counter([*graph.outputs, *(arg for node in graph.nodes for arg in node.args)])
    return {node for node, count in uses.items() if count == 1 and is_computed(node)}


def _adjoint_reads(node: Node, name: str) -> bool:
    """Whether an elementwise operation's adjoint reads its result "y", or its argument "a", "b" or "c"."""
    rules = zip(node.args, ELEMENTWISE[node.op].adjoints, strict=True)
    return any(f"{{{name}}}" in rule for arg, rule in rules if rule and arg.op != "constant")


def _is_forgotten(node: Node) -> bool:
    return not _adjoint_reads(node, "y") if node.op in ELEMENTWISE else node.op in FORGETFUL


def _pieces(join: Node) -> list[tuple[Node, Host]]:
    pieces, start = [], 0
    for arg in join.args:
        pieces.append((arg, Host(join, start)))
        start += arg.size
    return pieces


def value_hosts(graph: Graph) -> dict[Node, Host]:
    """A join's pieces are computed in place. An elementwise result overwrites an argument that is no longer needed."""
    hosts, once = dict[Node, Host](), _used_once(graph)
    for node in graph.nodes:
        if node.op == "join":
            for arg, host in _pieces(node):
                if is_computed(arg):
                    hosts.setdefault(arg, host)
        elif node.op in ELEMENTWISE:
            for name, arg in zip("abc", node.args, strict=False):
                if arg in once and arg.size == node.size and _is_forgotten(arg) and not _adjoint_reads(node, name):
                    hosts[arg] = Host(node, 0)
                    break
    return hosts


def adjoint_hosts(graph: Graph) -> dict[Node, Host]:
    """Of values whose one use hands its adjoint on unchanged. A layer's has its own rows, for the gradient."""
    passed = []
    for node in graph.nodes:
        if node.op == "join":
            passed += _pieces(node)
        elif node.op in ELEMENTWISE:
            rules = zip(node.args, ELEMENTWISE[node.op].adjoints, strict=True)
            passed += [(arg, Host(node, 0)) for arg, rule in rules if rule == PASSING]
    once = _used_once(graph)
    return {arg: host for arg, host in passed if arg in once and arg.op != "dense"}
