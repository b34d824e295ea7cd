"""Parameters that stay in a graph, where any other is folded into its constants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from sddenet.support.checks import Array

from .graph import Node, copied, ordered
from .interpret import values_on_paths
from .recording import current
from .terms import Expression

PREPARED = "prepared"  # as a parameter's `detail`: what a network's opening has left for its steps
VARIES = "a parameter that varies (one that is sd.Random, or whose sensitivity is wanted)"
MOST_ASSUMPTIONS = 256


@dataclass(eq=False)
class Parameter:
    """The `detail` of a node. Its value is one path's own, and the same at every step."""

    shape: tuple[int, ...]
    samples: Array  # (draws, size); the first stands in wherever one value is needed
    assumptions: list[Expression] = field(default_factory=list)  # conditions that its code was told are true

    def node(self) -> Node:
        return Node("parameter", self.samples.shape[1], (), self)


def is_parametric(node: Node) -> bool:
    """Whether it depends on parameters, and on nothing else that varies."""
    if current().functions:  # a draw has values in its parameters' places, and may be a long chain to walk
        return False
    waiting, seen, found = [node], {node}, False
    while waiting:
        part = waiting.pop()
        if part.op in ("input", "term", "mean", "dense"):
            return False
        found |= part.op == "parameter"
        waiting += (fresh := [arg for arg in part.args if arg not in seen])
        seen.update(fresh)
    return found


def parameters_in(outputs: Iterable[Node]) -> Iterator[Parameter]:
    """With those inside delay terms."""
    for node in ordered(outputs):
        if node.op == "parameter":
            yield node.detail
        elif node.op == "term":
            yield from parameters_in(part.output for part in (node.detail.source, node.detail.delay) if part)


def evaluated(node: Node, values: Mapping[Parameter, Array]) -> Array:
    """A parametric node, where it and the parameters' `values` are (draws, size)."""
    with np.errstate(all="ignore"):
        return values_on_paths(node, 0, lambda leaf: values[leaf.detail])


def on_samples(node: Node) -> Array:
    """Each parameter's samples come in another order, as all were drawn with one seed."""
    read = list(dict.fromkeys(parameters_in([node])))
    count = max(len(parameter.samples) for parameter in read)
    rows = [(np.arange(count) + i) % len(parameter.samples) for i, parameter in enumerate(read)]
    return evaluated(node, {parameter: parameter.samples[own] for parameter, own in zip(read, rows, strict=True)})


def assume(condition: Node) -> None:
    """Have every later draw checked against a parametric condition."""
    known, stated = next(parameters_in([condition])).assumptions, Expression(tuple(copied(ordered([condition]))))
    if not any(stated.same(other) for other in known):
        known[:] = [*known[1 - MOST_ASSUMPTIONS :], stated]
