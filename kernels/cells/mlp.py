"""A feedforward network on a sliding window, equation (5) of Han & Hu.

The carry is the window's older part, oldest first; the first `windowed` inputs shift into it.
Each hidden layer but the last lies among the extra rows, followed by a one for the next bias.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dense import dense_adjoint, dense_forward
from ..elementary import sigmoid, tanh
from ..layout import Tile, layer_at
from ..primitives import Real, Rows, features, inline, sync, where
from . import Layer, Shape

RELU, TANH, SIGMOID, IDENTITY = range(4)
ACTIVATIONS: dict[str, Any] = {
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": lambda z: 0.5 + 0.5 * np.tanh(0.5 * z),
    "identity": lambda z: z,
}


def shape(widths: Sequence[int], inputs: int, carry: int) -> Shape:
    last = widths[-1] if widths else 0
    layers, source, cols, target, extra = [], 0, carry + inputs, 0, 0
    for index, width in enumerate(widths):
        layers.append(Layer(f"hidden{index}", width, cols, source, target, warms_up=False))
        source, cols, target = carry + inputs + last + extra, width + 1, target + width
        extra += cols if index + 1 < len(widths) else 0
    return Shape(carry, last, extra, layers)


@inline
def _activate(kind: int, z: Real) -> Real:
    if kind == RELU:
        return where(z < 0.0, 0.0, z)
    if kind == TANH:
        return tanh(z)
    return sigmoid(z) if kind == SIGMOID else z


@inline
def _activate_adjoint(kind: int, y: Real, adj_y: Real) -> Real:
    if kind == RELU:
        return where(y > 0.0, adj_y, 0.0)
    if kind == TANH:
        return adj_y * (1.0 - y * y)
    return adj_y * y * (1.0 - y) if kind == SIGMOID else adj_y


@inline
def _output_row(tile: Tile, index: int) -> int:
    return tile.plan.hidden if index + 2 == tile.plan.layer_count else layer_at(tile, index + 1).source


@inline
def forward(tile: Tile, frame: Rows, following: Rows, acting: bool) -> None:
    plan, kind = tile.plan, tile.plan.activation
    newer, window = frame[plan.carry + plan.windowed :], following[plan.carry :]
    for j in features(plan.inputs - plan.carry):
        window[j] = newer[j]
    for index in range(plan.layer_count - 1 if acting else 0):
        layer, out = layer_at(tile, index), frame[_output_row(tile, index) :]
        dense_forward(tile, layer, frame, out)
        sync()
        for j in features(layer.rows):
            out[j] = _activate(kind, out[j])
        for j in features(1 if index + 2 < plan.layer_count else 0):
            out[layer.rows + j] = 1.0
        sync()
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, acting: bool) -> None:
    """`passed`, just beyond the adjoint frame, hands the window's adjoint to the step before."""
    plan, kind = tile.plan, tile.plan.activation
    index = plan.layer_count - 2 if acting else -1
    while index >= 0:
        layer, row = layer_at(tile, index), _output_row(tile, index)
        out, adj_out, adj_z = frame[row:], adj[row:], frame[layer.target :]
        for j in features(layer.rows):
            adj_z[j] = _activate_adjoint(kind, out[j], adj_out[j])
            adj_out[j] = 0.0
        sync()
        dense_adjoint(tile, layer, frame, adj)
        sync()
        index -= 1
    size, step = plan.inputs - plan.carry, plan.windowed
    if acting and size > 0:
        window, passed = adj[plan.carry :], adj[plan.adjoints :]
        for j in features(size):
            window[step + j] += passed[j]
        sync()
        for j in features(size):
            passed[j], window[j] = window[j], 0.0
    sync()


def reference(weights: dict[str, Any], activation: str, inputs: Any) -> Any:
    hidden = np.zeros(0)
    for index in range(len(weights) - 1):
        hidden = ACTIVATIONS[activation](weights[f"hidden{index}"] @ inputs)
        inputs = np.append(hidden, 1.0)
    return hidden
