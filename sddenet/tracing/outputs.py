"""What the graph of a step gives, and the rows that a graph may read besides the state, the control and the noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .graph import Graph, Node, constant
from .slopes import detached
from .terms import Term

EXTRA = Term("z", "lag", 0)  # the library's own rows, as the step before left them


def sensor_noise(size: int) -> Node:
    """Standard normals that are fresh at every step, those before time 0 too. They are no part of the noise."""
    return Node("input", size, (), "sensor")


class StepOutputs(NamedTuple):
    """In a graph, the cost and the shortfall come first and the next state last, whatever else there is."""

    cost: Node  # for a unit of time
    shortfall: Node
    state: Node
    applied: Node | None = None  # the control that goes on its trajectory, if that is not the policy's output
    extra: Node | None = None  # the next values of EXTRA

    @classmethod
    def of(cls, step: Graph) -> StepOutputs:
        cost, shortfall, *optional, state = step.outputs
        return cls(cost, shortfall, state, *(node if node.size else None for node in optional))

    def graph(self, name: str = "Training's version of a step") -> Graph:
        optional = [node or constant(np.zeros(0)) for node in (self.applied, self.extra)]
        used = any(node.size for node in optional)
        return Graph([self.cost, self.shortfall, *(optional if used else []), self.state], name)

    def detached(self) -> StepOutputs:
        """The same values, through which no gradient passes."""
        applied, extra = (node and detached(node) for node in (self.applied, self.extra))
        return StepOutputs(detached(self.cost), detached(self.shortfall), detached(self.state), applied, extra)
