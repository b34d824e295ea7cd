"""Feedforward networks that are written once, in NumPy. Their kernels and their adjoints are traced from that."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.parameters import PREPARED
from sddenet.tracing.weights import Weights

from .base import Network
from .layout import Cell, Layout, Matrix

MOST_LAGS = 64  # of each signal; a longer past is read at so many even points


@dataclass(frozen=True)
class Composed(Network):
    """A subclass lists its matrices and says what is done with them, for weights and inputs that are real or traced.

    Traced weights offer only what `tracing.weights.Weights` does. A matrix's last column is its bias, if it has one.
    """

    # It has no memory, so by default it also observes so many past states and past controls. `new_policy` sets them.
    lags: tuple[int, ...] | None = field(default=None, kw_only=True, repr=False)
    family = "composed"
    clocked: ClassVar[tuple[str, ...]] = "hidden0", "output"  # the matrices whose last column but one is the time's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plain:
            raise ValueError(f"The paper has no {type(self).__name__}, so it cannot be `plain`. Leave that out.")
        if self.lags is not None:
            if np.shape(self.lags) != (2,):
                raise ValueError(f"lags must be two counts, of past states and of past controls, not {self.lags!r}.")
            object.__setattr__(self, "lags", tuple(checks.whole("lags", count, 0, MOST_LAGS) for count in self.lags))

    def shapes(self, observed: int, controls: int) -> dict[str, tuple[int, int]]:
        """The last is "output". The outputs are linear in it, and its last two columns are for the time and the one."""
        raise NotImplementedError

    def prepared(self, weights: dict[str, Any], curves: list[Any], steps: int) -> Any:
        """What is worked out once for each path from its standardised curves: (1 or steps, channels), or None."""
        return None

    def outputs(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        """From the observation, the time and a one, and the step's row of what was prepared."""
        raise NotImplementedError

    def layout(self, observed: int, window: int, controls: int) -> Layout:
        """The sources only say which columns are for the time and for a one."""
        matrices, ones = [], [observed + 1]
        for name, (rows, cols) in self.shapes(observed, controls).items():
            if name not in self.clocked:
                ones.append(ones[-1] + cols)
            one = ones[0] if name in self.clocked else ones[-1]
            matrices.append(Matrix(name, rows, cols, one + 1 - cols, 0, 1, False))
        return Layout(Cell(0, controls, 0, matrices[:-1], ones=tuple(ones[1:])), observed, matrices[-1])

    def cell(self, inputs: int, window: int) -> Cell:
        """Its rows follow from its graph, and its matrices from `layout`."""
        return Cell(0, 0, 0, [])


@dataclass(frozen=True)
class Valued(Composed):
    """One that can stand for a value function. Its gradient is written beside its value."""

    def value_and_slopes(self, weights: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        """For inputs along the last axis. The slopes are in the observation alone."""
        raise NotImplementedError

    def outputs(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        value, slopes = self.value_and_slopes(weights, inputs)
        return np.append(value, slopes) if self.with_slopes else value.reshape(1)


class Graphs(NamedTuple):
    cell: Graph
    opening: Graph | None


class Curve(NamedTuple):
    """A known array, and how it is standardised."""

    node: Node
    shape: tuple[int, ...]
    centre: float
    deviation: float

    def standardised(self, values: Any) -> Any:
        return (values.reshape(self.shape) - self.centre) / self.deviation


def step_row(prepared: Any, rows: Any) -> Any:
    """`rows(table)` makes a node of a table that has a row for each step."""
    prepared = lift(prepared)
    if len(prepared) == 1:
        return prepared[0]
    table: Array = np.arange(prepared.size, dtype=float).reshape(prepared.shape)
    return Traced(Node("pick", table.shape[1], (prepared.node, rows(table))), table.shape[1:])


@functools.lru_cache(64)
def traced(network: Composed, observed: int, controls: int, steps: int, curves: tuple[Curve, ...]) -> Graphs:
    weights, start = {}, 0
    for matrix in network.layout(observed, 0, controls).matrices:
        weights[matrix.name], start = Weights(start, matrix.rows, matrix.cols), start + matrix.rows * matrix.cols
    # A copy keeps a curve that is fixed from being folded into the weights' inputs.
    given = [
        curve.standardised(Traced(Node("positive", curve.node.size, (curve.node,)), curve.shape)) for curve in curves
    ]
    prepared, channels, name = network.prepared(weights, given, steps), None, f"The network {network.kind}"
    if prepared is not None:
        stored = Traced(Node("parameter", prepared.size, (), PREPARED), prepared.shape)
        channels = step_row(stored, lambda table: Node("constant", table.shape[1], (), table))
    inputs = Traced(Node("input", observed + 2, (), "inputs"), (observed + 2,))
    outputs = lift(network.outputs(weights, inputs, channels)).reshape(controls)
    return Graphs(Graph([outputs.node], name), None if prepared is None else Graph([prepared.node], name))
